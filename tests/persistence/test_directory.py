"""Damaged, foreign and unwritable data directories."""

import errno
import random
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.store.server.storage.persistence import directory
from tests.persistence.support import RestartableServer, get_entry_path, read_tree
from tests.support import ServerProcess, make_random_bytes


def test_directory_of_format_1_opens(tmp_path):
    """The files were written by the first release with a data directory. They must never be regenerated."""
    with RestartableServer(shutil.copytree(Path(__file__).parent / "format1", tmp_path / "data"), lease=0.1) as server:
        client = server.connect()
        assert (client.get("small"), client.lookup("small").version) == ({"step": 7}, 100)
        assert np.array_equal(client.get("large"), np.arange(1 << 14, dtype=np.int32))
        assert client.get("sharded")["w"].tolist() == [0, 1, 2, 3]
        with pytest.raises(ferry.Lost, match="version 5"):
            client.get("lost")
        assert client.queue("open", maxsize=8, max_bytes=4096).get_many(3, min_count=3, timeout=5) == ["a", "b", "c"]
        assert [*client.queue("closed")] == [1]


def damage_file(path, rng):
    data = bytearray(path.read_bytes())
    index = rng.randrange(min(len(data), rng.choice([40, 1 << 30])))
    data[index] ^= 1 << rng.randrange(8)
    path.write_bytes(data if rng.random() < 0.7 else data[:index])


@pytest.mark.parametrize("seed", range(24))
def test_damaged_file_costs_only_its_own_entry(server, seed):
    rng, client, value = random.Random(seed), server.connect(), make_random_bytes(seed % 3 << 16)
    queues = {name: client.queue(name) for name in "ab"}
    for name in "ab":
        client.put(value, name=name)
        queues[name].put(value)
    server.stop()
    kind, suffix = [("names", "queues")[seed & 1], ("head", "data")[seed >> 1 & 1]]
    damage_file(get_entry_path(server.directory, kind, "a", suffix), rng)
    server.start()
    for name in "ab":
        for read_kind, read in {"names": client.get, "queues": lambda name: queues[name].get(timeout=0)}.items():
            if (read_kind, name) == (kind, "a"):
                with pytest.raises(ferry.Lost):
                    read(name)
            else:
                assert np.array_equal(read(name), value)


@pytest.mark.parametrize("epoch", [1 << 20, 1 << 62])
def test_damaged_format_file_costs_no_value(server, monkeypatch, epoch):
    server.connect().put(1, name="x")
    server.connect().queue("q").put(1)
    server.stop()
    (server.directory / "format.json").write_bytes(b"\xff\0")
    monkeypatch.setattr(directory, "generate_epoch", lambda: epoch)
    server.start()
    queue = server.connect().queue("q")
    server.restart()
    assert (server.connect().get("x"), queue.size(), queue.get()) == (1, 1, 1)


def test_open_queue_raises_lost_after_a_restart_on_a_read_only_disk(server, monkeypatch):
    def refuse_write(path, flags):
        raise OSError(errno.EROFS, "Read-only file system")

    client = server.connect()
    client.queue("saved").put("item")
    server.restart()
    monkeypatch.setattr(directory, "_open_private", refuse_write)
    queue = client.queue("unsaved")
    for is_repaired in (False, False, True):
        queue.put(1)
        server.stop()
        if is_repaired:
            monkeypatch.undo()
        server.start()
        with pytest.raises(ferry.Lost):
            queue.size()
        assert queue.size() == 0
    assert client.queue("saved").get() == "item"


def test_unusable_directory_is_refused_and_left_untouched(server):
    server.connect().put(make_random_bytes(1 << 21), name="x")
    with pytest.raises(ferry.Unavailable, match="locked by another server"):
        ferry.Server(data_directory=server.directory)
    server.stop()
    before = read_tree(server.directory)
    with pytest.raises(ferry.Full, match="do not fit under memory_limit=1,048,576"):
        ferry.Server(data_directory=server.directory, memory_limit=1 << 20)
    assert read_tree(server.directory) == before
    (format_path := server.directory / "format.json").write_bytes(newer := b'{"format": 2}')
    with pytest.raises(ferry.InvalidArgument, match="has format 2"):
        ferry.Server(data_directory=server.directory)
    with pytest.raises(ferry.InvalidArgument, match="is not a directory"):
        ferry.Server(data_directory=format_path)
    assert read_tree(server.directory) == before | {format_path: newer}


def test_failing_disk_leaves_server_serving_and_recovers(tmp_path):
    """A limit on file sizes makes writes fail as a full disk does."""
    with ServerProcess(data_directory=str(tmp_path)) as server, ferry.connect(server.address) as client:
        for name in "xy":
            client.put("old", name=name, durable=True)
        limits = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
        with pytest.raises(ferry.Full, match="'x' is in the server's memory only"):
            client.put("new", name="x", durable=True)
        assert client.get("x") == "new"
        assert "cannot write to the data directory" in client.stats()["data_directory"]["error"]
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, limits)
        client.flush(durable=True)
        assert client.stats()["data_directory"] == {"path": str(tmp_path), "unsaved_names": 0, "error": None}
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
        client.put("new", name="y")
        server.restart()
        assert client.get("x") == "new"
        with pytest.raises(ferry.Lost):
            client.get("y")


def test_directory_that_cannot_be_created_leaves_server_serving(tmp_path, caplog):
    with RestartableServer(tmp_path / ("x" * 300)) as server:
        client = server.connect()
        client.queue("q").put(1)
        with pytest.raises(ferry.Unavailable, match="cannot write to the data directory"):
            client.put(1, name="x", durable=True)
        assert client.get("x") == client.queue("q").get() == 1
    assert "serving from memory" in caplog.text and "were not saved" in caplog.text
