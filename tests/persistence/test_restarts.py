"""What a clean stop keeps, and how waiting clients get through it."""

import itertools
import stat
import subprocess
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry as ferry
from tests.cli.support import COMMAND, ServeProcess, make_environment, run_expecting_error
from tests.persistence.support import RestartableServer
from tests.support import make_random_bytes, wait_until

TRANSPORTS = pytest.mark.parametrize("transport", ["tcp", "shm"])


@TRANSPORTS
def test_names_keep_values_and_versions(server, transport):
    client, large = server.connect(transport=transport), make_random_bytes(3 << 20)
    handle = client.put({"large": large}, name="../../model", version=100)
    client.put("text", name="\N{SNOWMAN}" * 1300)
    client.put(1, name="deleted", durable=True)
    client.delete("deleted")
    for _ in range(2):
        server.restart()
        assert client.names() == ["../../model", "\N{SNOWMAN}" * 1300]
        assert np.array_equal(client.get("../../model")["large"], large)
    with pytest.raises(ferry.Timeout):
        client.lookup("../../model", newer_than=handle, timeout=0)
    assert client.put(0, name="../../model").version == 101
    paths = [server.directory, *server.directory.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    assert [*server.directory.parent.iterdir()] == [server.directory] and len(paths) == 8


def test_durable_sharded_put_waits_for_every_rank(server):
    whole, client = np.arange(1 << 16), server.connect()

    def put_rank(rank):
        shard = ferry.Shard(whole[rank << 15 :][: 1 << 15], offsets=(rank << 15,), global_shape=whole.shape)
        client.put({"w": shard}, name="model", version=3, rank=rank, world_size=2, durable=True)
        return client.stats()["data_directory"]["unsaved_names"], client.stats()["names"]["model"]["version"]

    with ThreadPoolExecutor() as pool:
        assert [*pool.map(put_rank, range(2))] == [(0, 3)] * 2
    server.restart()
    assert np.array_equal(client.get("model")["w"], whole)


@TRANSPORTS
def test_queue_delivers_each_item_once_across_restarts(server, transport):
    queue = server.connect(transport=transport).queue("q", maxsize=200)
    queue.put_many(range(50))
    for index in range(50, 100):
        queue.put(index)
    queue.put(large := make_random_bytes(1 << 17))
    queue.close()
    received = []
    for count in (1, 39, 60):
        received += [queue.get(timeout=5) for _ in range(count)]
        server.restart()
    assert received == [*range(100)]
    (last,) = queue
    assert np.array_equal(last, large)
    stats = server.server.stats()["queues"]["q"]
    assert (stats["maxsize"], stats["closed"], stats["unacknowledged"], stats["redelivered"]) == (200, True, 0, 0)


def test_item_of_consumer_that_never_returns_is_redelivered(tmp_path):
    with RestartableServer(tmp_path, lease=0.2) as server:
        queue = (consumer := server.connect()).queue("q")
        queue.put("item")
        assert queue.get() == "item"
        server.stop()
        consumer.close()
        server.start()
        assert server.connect().queue("q").get(timeout=5) == "item"


@pytest.mark.parametrize("has_directory", [True, False])
def test_waiters_continue_after_restart(tmp_path, has_directory):
    with ThreadPoolExecutor() as pool, RestartableServer(tmp_path if has_directory else None) as server:
        client = server.connect()
        queue = client.queue("q")
        waits = [pool.submit(client.lookup, "model", timeout=20), pool.submit(queue.get, timeout=20)]
        wait_until(lambda: client.stats()["queues"]["q"]["consumers_waiting"])
        server.restart()
        server.connect().put(1, name="model", version=7)
        server.connect().queue("q").put("item")
        assert (waits[0].result().version, waits[1].result(), queue.size()) == (7, "item", 0)


def test_partly_accepted_batch_is_not_repeated(server):
    queue = server.connect().queue("q", maxsize=4)
    with ThreadPoolExecutor() as pool:
        producer = pool.submit(queue.put_many, [*range(10)], timeout=20)
        wait_until(lambda: server.server.stats()["queues"]["q"]["producers_waiting"])
        server.restart()
        assert [queue.get(timeout=5) for _ in range(10)] == [*range(10)]
        producer.result()
    assert queue.size() == 0


@pytest.mark.parametrize("operation", [ferry.Queue.get, ferry.Queue.size, lambda queue: queue.put(0)])
def test_dropped_items_raise_lost_once_for_each_client(operation):
    with RestartableServer(None) as server:
        queues = [server.connect().queue("q") for _ in range(2)]
        queues[0].put(1)
        server.restart()
        for queue in queues:
            with pytest.raises(ferry.Lost, match="without the items of queue 'q'"):
                operation(queue)
            queue.put(2)
            assert (queue.get(), queue.size()) == (2, 0)


@TRANSPORTS
def test_clean_stop_without_directory_raises_lost_only_where_something_was_dropped(transport):
    def is_lost(queue):
        try:
            queue.size()
        except ferry.Lost:
            return True
        return False

    names = ["unused", "drained", "received", "reserved", "closed", "filled"]
    with RestartableServer(None) as server:
        consumer, observer = (server.connect(transport=transport) for _ in range(2))
        queues, observed = ({name: client.queue(name) for name in names} for client in (consumer, observer))
        for name in ("drained", "received", "reserved", "filled"):
            queues[name].put(1)
        with queues["drained"].reserve():
            queues["received"].get()
        queues["closed"].close()
        with queues["reserved"].reserve():
            server.restart()
        assert [name for name in names if is_lost(queues[name])] == names[3:]
        assert [name for name in names if is_lost(observed[name])] == names[2:]
        # `observer` uses no queue between these restarts, of which the second drops an item.
        server.restart()
        observer.names()
        queues["unused"].put(1)
        server.restart()
        assert [name for name in names if is_lost(observed[name])] == ["unused"]


def test_durable_needs_name_and_data_directory():
    with RestartableServer(None) as server:
        client = server.connect()
        with pytest.raises(ferry.InvalidArgument, match="needs a name"):
            client.put(1, durable=True)
        with pytest.raises(ferry.InvalidArgument, match="data directory"):
            client.put(1, name="x", durable=True)
        with pytest.raises(ferry.InvalidArgument, match="data directory"):
            client.flush(durable=True)


def test_serve_has_directory_only_on_fixed_port_and_get_waits_for_it(tmp_path):
    with ServeProcess(XDG_STATE_HOME=tmp_path) as server:
        listen = f"--listen={server.address}"
    with ServeProcess(listen, "--in-memory", XDG_STATE_HOME=tmp_path):
        assert not [*tmp_path.iterdir()]
    with ServeProcess(listen, XDG_STATE_HOME=tmp_path), ferry.connect(server.address) as client:
        client.put(np.arange(3), name="x")
        directory = tmp_path / "tensorferry" / str(server.port)
        assert "locked by another" in run_expecting_error(4, "serve", "--listen=:0", "--data-directory", directory)
    command = [*COMMAND, "get", "x", tmp_path / "x.npy", "--wait=30", "--address", server.address]
    with subprocess.Popen(command, env=make_environment(), stdout=subprocess.DEVNULL) as getter:
        time.sleep(1)
        with ServeProcess(listen, XDG_STATE_HOME=tmp_path):
            assert getter.wait() == 0
    assert np.load(tmp_path / "x.npy").tolist() == [0, 1, 2]


@TRANSPORTS
def test_busy_queue_loses_and_repeats_nothing_across_restarts(server, transport):
    producer, consumer = (server.connect(transport=transport).queue("q", maxsize=16) for _ in range(2))
    received, is_done = [], threading.Event()

    def produce():
        for index in itertools.count():
            if is_done.is_set():
                producer.close()
                return index
            producer.put(index, timeout=20)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(produce), pool.submit(lambda: received.extend(consumer.items(timeout=20)))]
        try:
            for _ in range(10):
                expected_count = len(received) + 50
                wait_until(lambda count=expected_count: len(received) > count or any(map(Future.done, futures)))
                server.restart()
        finally:
            is_done.set()
        item_count, _ = map(Future.result, futures)
    assert received == [*range(item_count)]
