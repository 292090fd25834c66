"""Leases, restarts and the lifetime of shared memory."""

import gc
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import ROOT, ServerProcess, make_random_bytes, read_memory_status, run_python, wait_until


def start(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT)


def end(process):
    process.kill()
    process.communicate()


HOLDER = """
import sys, tensorferry as ferry
from tests.support import make_random_bytes
client = ferry.connect(sys.argv[1], transport=sys.argv[2])
view = client.get(handle := client.put(make_random_bytes(1 << 20)))
print("holding", flush=True)
sys.stdin.readline()
print((client.get(handle) == make_random_bytes(1 << 20)).all(), flush=True)
"""


def test_a_stopped_client_keeps_its_values_and_a_killed_one_does_not(transport):
    with ferry.Server(lease=0.2) as server:
        stopped, killed = (start(HOLDER, server.address, transport) for _ in range(2))
        assert stopped.stdout.readline() == killed.stdout.readline() == "holding\n"
        stopped.send_signal(signal.SIGSTOP)
        end(killed)
        wait_until(lambda: server.stats()["used"] < 2 << 20)
        time.sleep(0.5)
        stopped.send_signal(signal.SIGCONT)
        assert stopped.communicate("\n")[0] == "True\n"
        wait_until(lambda: server.stats()["used"] == server.stats()["retired"] == 0)


def test_a_client_goes_on_after_a_restart(transport):
    with ServerProcess() as server, ferry.connect(server.address, transport=transport) as client:
        old = client.put(make_random_bytes(1 << 20), name="w", version=9)
        view, queue = client.get(old), client.queue("q", maxsize=3)
        server.restart()
        new = client.put(make_random_bytes(1 << 20, seed=1))
        with pytest.raises(ferry.Lost, match="restarted"):
            client.get(old)
        assert np.array_equal(client.get(new), make_random_bytes(1 << 20, seed=1))
        assert np.array_equal(view, make_random_bytes(1 << 20))
        client.put("new", name="w")
        assert client.lookup("w", newer_than=old, timeout=0).version == 1
        with pytest.raises(ferry.Lost, match="without the items of queue"):
            queue.put(1)
        queue.put(1)
        assert client.stats()["queues"]["q"]["maxsize"] == 3
        assert client.transport == transport


def test_a_dropped_client_ends_its_context(server, transport):
    ferry.connect(server.address, transport=transport).put(1)
    gc.collect()
    wait_until(lambda: not server.stats()["clients"])


def test_a_slice_pins_its_block_and_the_last_view_frees_it(server):
    with ferry.connect(server.address) as client:
        tail = client.get(client.put(make_random_bytes(1 << 20)))[1000:][-10:]
        for seed in range(1, 10):
            client.get(client.put(make_random_bytes(1 << 20, seed)))
        assert np.array_equal(tail, make_random_bytes(1 << 20)[-10:])
        assert client.stats()["used"] > 1 << 20
        del tail
        assert client.stats()["used"] == 0


@pytest.mark.parametrize("to", ["numpy", "torch"])
def test_views_outlive_the_client_and_the_server(to):
    with ferry.Server() as server:
        with ferry.connect(server.address) as client:
            view = client.get(client.put(make_random_bytes(4 << 20)), to=to)
        with ferry.connect(server.address) as client:
            for seed in range(1, 5):
                client.put(make_random_bytes(4 << 20, seed)).wait()
            assert client.stats()["orphaned"] > 4 << 20
    assert np.array_equal(view, make_random_bytes(4 << 20))


def test_a_closed_clients_blocks_return_with_its_last_view(server):
    with ferry.connect(server.address) as client:
        view = client.get(client.put(make_random_bytes(1 << 20)))
    assert server.stats()["used"] > 1 << 20
    del view
    assert server.stats()["used"] == 0


def test_a_shared_view_cannot_be_made_writable(server):
    with ferry.connect(server.address) as client, pytest.raises(ValueError, match="WRITEABLE"):
        client.get(client.put(make_random_bytes(1 << 20))).setflags(write=True)


def test_an_idle_server_returns_memory_to_the_system():
    prelude = "import tensorferry.store.server.state as state; state.IDLE_SECONDS = 0.1"
    with ServerProcess(prelude=prelude) as server, ferry.connect(server.address, transport="tcp") as client:
        kept = client.put(make_random_bytes(1 << 20))
        client.put(np.ones(1 << 26, np.uint8)).wait()
        assert read_memory_status("RssShmem", server.pid) > 1 << 26
        wait_until(lambda: read_memory_status("RssShmem", server.pid) < 2 << 20)
        assert np.array_equal(client.get(kept), make_random_bytes(1 << 20))


READER = """
import sys, tensorferry as ferry
from tests.support import read_memory_status
client = ferry.connect(sys.argv[1])
before = read_memory_status("RssAnon")
view = client.get("big")
print(view[::4096].sum(), read_memory_status("RssAnon") - before, flush=True)
sys.stdin.read()
"""


def test_eight_readers_hold_one_copy():
    with ferry.Server(memory_limit=(1 << 30) + (1 << 20)) as server, ferry.connect(server.address) as client:
        value = client.empty(1 << 30, "uint8")
        value[::4096] = 1
        client.put(value, name="big", move=True)
        readers = [start(READER, server.address) for _ in range(8)]
        reports = [[int(word) for word in reader.stdout.readline().split()] for reader in readers]
        for reader in readers:
            end(reader)
    assert [total for total, _ in reports] == [1 << 18] * 8
    assert sum(private for _, private in reports) < 1 << 25


FEW_DESCRIPTORS = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
MANY_VIEWS = f"""{FEW_DESCRIPTORS}
import sys, numpy as np, tensorferry as ferry
with ferry.connect(sys.argv[1]) as client:
    handles = [client.put(np.full(8192, number)) for number in range(20_000)]
    views = [client.get(handle) for handle in handles]
    print(client.stats()["clients"][0]["views"], all(view[-1] == number for number, view in enumerate(views)))
"""


def test_twenty_thousand_views_need_few_descriptors_and_no_dev_shm():
    before = set(os.listdir("/dev/shm"))
    with ServerProcess(prelude=FEW_DESCRIPTORS, memory_limit=3 << 29) as server:
        assert run_python(MANY_VIEWS, server.address).split() == ["20000", "True"]
        assert not [name for name in set(os.listdir("/dev/shm")) - before if "ferry" in name]
        with open(f"/proc/{server.pid}/maps") as maps:
            assert "/dev/shm" not in maps.read()


CHURNER = """
import os, random, sys, time, numpy as np, tensorferry as ferry
rng, views = random.Random(int(sys.argv[2])), []
client = ferry.connect(sys.argv[1], reconnect=30)

def check():
    for view, fill in views:
        if not (view == fill).all():
            print("CHANGED", flush=True)

while True:
    try:
        name = f"v{rng.randrange(3)}"
        client.put(np.full(rng.randrange(9_000, 400_000), rng.getrandbits(60)), name=name)
        view = client.get(f"v{rng.randrange(3)}", writable=rng.random() < 0.3)
        views.append((view, view[0]))
    except (ferry.NotFound, ferry.Lost, ferry.Full):
        pass
    if len(views) > 5:
        views.pop(rng.randrange(5))
    if rng.random() < 0.01 and not os.fork():
        time.sleep(0.6)
        check()
        os._exit(0)
    check()
    print("checked", flush=True)
"""


def test_views_never_change_under_churn_and_kills():
    rng, output = random.Random(0), ""
    with ServerProcess(lease=0.1, memory_limit=1 << 28) as server:
        workers = [start(CHURNER, server.address, seed) for seed in range(3)]
        killed = []
        for turn in range(8):
            assert all(worker.stdout.readline() == "checked\n" for worker in workers)
            time.sleep(rng.uniform(0.1, 0.3))
            if turn == 4:
                server.restart()
            killed.append(workers.pop(rng.randrange(3)))
            killed[-1].kill()
            workers.append(start(CHURNER, server.address, turn + 3))
        for worker in workers:
            worker.kill()
        for worker in killed + workers:
            # This also waits for the forked children, which share the pipe.
            output += worker.stdout.read()
            worker.communicate()
    assert "CHANGED" not in output
    assert output.count("checked") > 100


def test_a_server_frees_closed_connections_without_the_garbage_collector():
    program = """
import gc, subprocess, sys, tensorferry as ferry
from tensorferry.grpc.connection import Http2Connection
from tensorferry.store.server.session import Session
from tests.support import wait_until
CLIENTS = '''
import sys, grpc, tensorferry
for _ in range(20):
    with tensorferry.connect(sys.argv[1]), grpc.insecure_channel(sys.argv[1]) as channel:
        channel.unary_unary("/tensorferry.v1.Store/Call")(b"", metadata=[("authorization", "Bearer " + sys.argv[2])])
'''
gc.disable()
with ferry.Server() as server:
    subprocess.run([sys.executable, "-c", CLIENTS, server.address, server.token], check=True)
    types = (Http2Connection, Session)
    wait_until(lambda: sum(issubclass(type(value), types) for value in gc.get_objects()) < 3, 5)
print("freed")
"""
    assert run_python(program) == "freed\n"
