"""Acknowledgement, reservations and redelivery."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import ROOT, run_python, wait_until


def get_queue_stats(client, name="q"):
    return client.stats()["queues"][name]


def test_next_get_acknowledges_previous_items(client):
    queue = client.queue("q")
    queue.put_many(range(4))
    assert queue.get_many(3) == [0, 1, 2]
    assert (queue.size(), get_queue_stats(client)["unacknowledged"]) == (1, 3)
    assert client.queue("q").get() == 3
    assert get_queue_stats(client)["unacknowledged"] == 1
    with pytest.raises(ferry.Timeout):
        queue.get(timeout=0)
    assert get_queue_stats(client)["unacknowledged"] == client.stats()["used"] == 0


def test_get_of_another_thread_acknowledges_nothing(client):
    queue = client.queue("q")
    queue.put_many(range(2))
    with ThreadPoolExecutor(1) as threads:
        assert (queue.get(), threads.submit(queue.get).result()) == (0, 1)
    assert get_queue_stats(client)["unacknowledged"] == 2


@pytest.mark.parametrize(
    ("error", "expected"), [(None, [2]), (SystemExit(0), [2]), (SystemExit(1), [1, 2]), (ValueError(), [1, 2])]
)
def test_client_that_closes_on_an_exception_returns_its_item(client, connect, error, expected):
    client.queue("q").put_many(range(3))
    try:
        with connect() as consumer:
            assert [consumer.queue("q").get() for _ in range(2)] == [0, 1]
            if error:
                raise error
    except SystemExit, ValueError:
        pass
    assert client.queue("q").get_many(3) == expected


def test_client_inside_an_except_block_closes_cleanly(client, connect):
    client.queue("q").put(1)
    try:
        raise ValueError
    except ValueError:
        with connect() as consumer:
            consumer.queue("q").get()
    assert client.queue("q").size() == 0


@pytest.mark.parametrize(("ending", "expected"), [("pass", [1]), ("1 / 0", [0, 1]), ("sys.exit(1)", [0, 1])])
def test_only_a_clean_exit_acknowledges(server, client, transport, ending, expected):
    client.queue("q").put_many(range(2))
    program = f"import sys, tensorferry as f; f.connect(sys.argv[1], transport=sys.argv[2]).queue('q').get(); {ending}"
    subprocess.run([sys.executable, "-c", program, server.address, transport], capture_output=True, cwd=ROOT)
    assert not client.stats()["clients"][1:]
    assert client.queue("q").get_many(2) == expected


CONSUMER = """
import argparse, atexit, contextlib, sys, threading, click, tensorferry
client = tensorferry.connect(sys.argv[1])
(thread := threading.Thread(target=client.queue("q").get)).start()
thread.join()
"""


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(2)",
        "sys.exit('')",
        "argparse.ArgumentParser().parse_args(['--unknown'])",
        "click.Command('main').main(['--unknown'])",
        "atexit.register(client.close); sys.exit(1)",
        "click.Command('main').main([])",
        "with contextlib.suppress(SystemExit): (lambda: sys.exit(1))()",
        "threading.Thread(target=lambda: sys.exit(1)).start()",
    ],
)
def test_exit_status_decides_whether_the_item_is_redelivered(server, tmp_path, ending):
    (tmp_path / "consumer.py").write_text(CONSUMER + ending)
    with ferry.connect(server.address) as client:
        client.queue("q").put(0)
        status = subprocess.run([sys.executable, "-m", "consumer", server.address], cwd=tmp_path).returncode
        stats = get_queue_stats(client)
        assert (stats["items"], stats["redelivered"], stats["unacknowledged"]) == (bool(status), bool(status), 0)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(("ending", "expected"), [("pass", [1]), ("1 / 0", [0, 1]), ("raise SystemExit(1)", [0, 1])])
def test_only_a_clean_exit_of_a_multiprocessing_child_acknowledges(server, method, ending, expected):
    program = f"import tensorferry; tensorferry.connect({server.address!r}).queue('q').get(); {ending}"
    with ferry.connect(server.address) as client:
        client.queue("q").put_many(range(2))
        child = multiprocessing.get_context(method).Process(target=exec, args=(program, {}))
        child.start()
        child.join()
        assert not client.stats()["clients"][1:]
        assert client.queue("q").get_many(2) == expected


def test_consumer_killed_inside_get_many_loses_no_item_before_its_lease_ends(server):
    program = "import sys, tensorferry; tensorferry.connect(sys.argv[1]).queue('q').get_many(64)"
    with ferry.connect(server.address) as client:
        queue = client.queue("q")
        with subprocess.Popen([sys.executable, "-c", program, server.address], cwd=ROOT) as consumer:
            try:
                wait_until(lambda: get_queue_stats(client)["consumers_waiting"])
                os.kill(consumer.pid, signal.SIGSTOP)
                os.waitpid(consumer.pid, os.WUNTRACED)
                queue.put_many(range(100))
                assert queue.size() == 36
            finally:
                consumer.kill()
            assert queue.get_many(100, min_count=100, timeout=10) == list(range(100))
        assert get_queue_stats(client)["redelivered"] == 64


def test_live_consumer_keeps_its_item_across_a_broken_connection(server, client, connect):
    client.queue("q").put(1)
    consumer = connect()
    assert consumer.queue("q").get() == 1
    consumer._core._manager.session.driver.close(ferry.Unavailable("cut by the test"))
    with pytest.raises(ferry.Timeout):
        client.queue("q").get(timeout=0.05)
    consumer.close()
    assert client.queue("q").size() == get_queue_stats(client)["unacknowledged"] == 0


@pytest.mark.parametrize("size", [1, 100_000])
def test_reserve_acknowledges_on_success_and_requeues_in_order_on_an_exception(client, connect, size):
    queue, observer = client.queue("q"), connect()
    queue.put_many([np.full(size, number) for number in range(5)])
    with pytest.raises(ZeroDivisionError), queue.reserve(3) as failed_items:
        assert queue.size() == 2
        raise ZeroDivisionError
    assert observer.queue("q").size() == 5
    with queue.reserve(4) as items:
        assert [item[0] for item in items] == [0, 1, 2, 3]
        assert queue.get()[0] == 4
        assert get_queue_stats(observer)["unacknowledged"] == 5
    assert get_queue_stats(observer)["unacknowledged"] == 1
    del items
    client.stats()
    queue.put_many([np.full(size, -1)] * 5)
    assert [set(item.tolist()) for item in failed_items] == [{0}, {1}, {2}]


def test_item_moves_to_the_failed_queue_after_five_deliveries(client, caplog):
    queue = client.queue("q")
    queue.put_many([np.full(2, 2**40), np.zeros(2)])
    for _ in range(10):
        with pytest.raises(ferry.CastError):
            queue.get(cast={"int64": "int32"})
    for _ in range(5):
        with pytest.raises(ZeroDivisionError), queue.reserve() as (item,):
            assert item[0] == 2**40
            raise ZeroDivisionError
    assert queue.get()[0] == 0
    assert (get_queue_stats(client)["failed"], get_queue_stats(client)["redelivered"]) == (1, 4)
    assert client.queue("q.failed").get()[0] == 2**40
    assert "moved 1 items of queue 'q' to 'q.failed' after 5 deliveries" in caplog.text


def test_deleted_queue_takes_no_item_back(client):
    queue = client.queue("q")
    queue.put(1)
    with pytest.raises(ZeroDivisionError), queue.reserve():
        queue.delete()
        raise ZeroDivisionError
    assert queue.size() == client.stats()["used"] == 0


def test_min_count_waits_for_a_full_batch_until_the_queue_closes(client, connect):
    queue = client.queue("q", maxsize=40)
    queue.put(np.zeros(7000))
    with pytest.raises(ferry.Timeout, match="2 items"):
        queue.get_many(2, min_count=2, timeout=0.01)
    with ThreadPoolExecutor(1) as threads:
        batch = threads.submit(connect().queue("q").get_many, 40, min_count=40)
        wait_until(lambda: get_queue_stats(client)["consumers_waiting"])
        assert queue.get(timeout=5)[0] == 0
        for number in range(42):
            queue.put(np.full(7000, number))
        assert [item[0] for item in batch.result()] == list(range(40))
    queue.close()
    assert [item[0] for item in queue.get_many(40, min_count=40)] == [40, 41]


def test_unreachable_min_count_raises(client):
    with pytest.raises(ferry.InvalidArgument, match="min_count"):
        client.queue("q", maxsize=4).get_many(2, min_count=3)
    with pytest.raises(ferry.InvalidArgument, match="min_count=5 is over maxsize=4"):
        client.queue("q").get_many(5, min_count=5)
    queue = client.queue("bytes", max_bytes=2500)
    with ThreadPoolExecutor(1) as threads:
        producer = threads.submit(queue.put_many, [bytes(1000)] * 3)
        with pytest.raises(ferry.LimitExceeded, match="min_count=3 items do not fit"):
            queue.get_many(3, min_count=3, timeout=10)
        assert len(queue.get_many(2)) == 2
        producer.result()


def test_asyncio_reserve_requeues_when_its_task_is_cancelled(server, transport):
    async def main():
        async with ferry.aio.connect(server.address, transport=transport) as client:
            queue, reserved = await client.queue("q"), asyncio.Event()
            await queue.put_many(iter(range(3)))

            async def hold_items():
                async with queue.reserve(2):
                    reserved.set()
                    await asyncio.Event().wait()

            task = asyncio.create_task(hold_items())
            await reserved.wait()
            task.cancel()
            await asyncio.wait([task])
            async with queue.reserve(3, min_count=3, timeout=5) as items:
                assert items == [0, 1, 2]
            assert server.stats()["used"] == 0

    asyncio.run(main())


def test_dropped_client_acknowledges(server, client, transport):
    client.queue("q").put(1)
    assert ferry.connect(server.address, transport=transport).queue("q").get() == 1
    wait_until(lambda: len(client.stats()["clients"]) == 1)
    assert client.queue("q").size() == 0


def test_asyncio_client_that_closes_on_an_exception_returns_its_item(server, client, transport):
    async def main():
        async with ferry.aio.connect(server.address, transport=transport) as consumer:
            await (await consumer.queue("q")).get()
            raise ZeroDivisionError

    client.queue("q").put(1)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(main())
    assert client.queue("q").size() == 1


def test_first_item_of_a_process_is_freed_without_garbage_collection(server):
    program = """
import gc, sys, numpy as np, tensorferry as ferry
from tests.support import wait_until
gc.disable()
client = ferry.connect(sys.argv[1])
queue = client.queue("q")
queue.put(np.zeros(1 << 17))
queue.close()
assert sum(1 for _ in queue) == 1
wait_until(lambda: client.stats()["used"] < 1 << 20, 5)
"""
    run_python(program, server.address)
