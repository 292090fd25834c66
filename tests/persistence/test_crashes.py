"""What a server has after SIGKILL. For the long run, set KILL_COUNT=200 and pass `--timeout 0`."""

import contextlib
import os
import random
import threading

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import ServerProcess, wait_until

# Background saves then overlap with the puts.
SAVE_AT_ONCE = (
    "from tensorferry.store.server.storage.persistence import saver\n"
    "saver._SAVE_DELAY_SECONDS, saver._TICK_SECONDS = 0, 0.002"
)


def test_kill_keeps_saved_entries_and_reports_the_others(tmp_path):
    with ServerProcess(data_directory=str(tmp_path)) as server, ferry.connect(server.address) as client:
        drained, filled = client.queue("drained"), client.queue("filled", maxsize=9)
        drained.put(0)
        with drained.reserve():
            filled.put(1)
        client.queue("unopened").put(1)
        filled.close()
        client.put("saved", name="background")
        wait_until(lambda: not client.stats()["data_directory"]["unsaved_names"])
        for name in ("flushed", "replaced", "deleted"):
            client.put("saved", name=name, version=10)
        client.flush(durable=True)
        client.put("saved", name="durable", durable=True)
        client.delete("deleted")
        client.put("unsaved", name="replaced")
        server.restart()
        with pytest.raises(ferry.Lost, match="'replaced'"):
            client.flush(durable=True)
        with pytest.raises(ferry.Lost):
            filled.get()
        server.restart()
        assert {name: client.get(name) for name in client.names()} == dict.fromkeys(
            ["background", "durable", "flushed"], "saved"
        )
        for read in (client.get, client.lookup, lambda name: client.lookup(name, newer_than=10)):
            with pytest.raises(ferry.Lost, match="version 11 of 'replaced'"):
                read("replaced")
        with pytest.raises(ferry.Timeout):
            client.lookup("replaced", newer_than=11, timeout=0)
        assert client.stats()["names"]["replaced"] == {"version": 11, "bytes": 0, "lost": True}
        assert client.put(0, name="replaced").version == 12
        assert (drained.size(), [*filled], client.stats()["queues"]["filled"]["maxsize"]) == (0, [], 9)
        for expected in (ferry.Lost, ferry.Timeout):
            with pytest.raises(expected):
                client.queue("unopened").get(timeout=0)


def make_value(name, version):
    return np.full(10 ** int(name), version, np.int32)


def read_state(client, name):
    """The version of `name` or None, and whether it is lost."""
    if (entry := client.stats()["names"].get(name)) is None:
        return None, False
    if "lost" in entry:
        with pytest.raises(ferry.Lost):
            client.get(name)
    else:
        assert np.array_equal(client.get(name), make_value(name, entry["version"]))
    return entry["version"], "lost" in entry


def test_kill_at_seeded_moments_leaves_nothing_torn_or_stale(tmp_path):
    versions, saved = dict.fromkeys("1456"), set()
    with ServerProcess(data_directory=str(tmp_path), prelude=SAVE_AT_ONCE) as server:
        for seed in range(int(os.environ.get("KILL_COUNT", 6))):
            rng = random.Random(seed)
            killer = threading.Timer(rng.uniform(0.005, 0.1), server.process.kill)
            with ferry.connect(server.address, reconnect=0) as client, contextlib.suppress(ferry.Unavailable):
                killer.start()
                while True:
                    name = rng.choice([*versions])
                    next_version = None if versions[name] and rng.random() < 0.1 else (versions[name] or 0) + 1
                    saved.discard(name)
                    if next_version is None:
                        client.delete(name)
                    else:
                        is_durable = rng.random() < 0.5
                        handle = client.put(make_value(name, next_version), name=name, durable=is_durable)
                        assert handle.version == next_version
                        saved |= {name} if is_durable else set()
                    versions[name] = next_version
            killer.join()
            server.restart()
            with ferry.connect(server.address) as client:
                for checked in versions:
                    version, is_lost = read_state(client, checked)
                    # The interrupted request may or may not have been applied.
                    assert version == versions[checked] or (checked, version) == (name, next_version), seed
                    assert not (is_lost and checked in saved), seed
                    versions[checked] = version
