"""Credits and read-ahead change no result: the order, the bounds and `size` stay exact."""

import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.store.client.references import ReferenceTracker
from tensorferry.store.server.storage import grants
from tests.support import count_descriptors, wait_until


@pytest.fixture
def transport():
    return "shm"


@pytest.fixture
def unexpiring_grants(monkeypatch):
    monkeypatch.setattr(grants, "_GRANT_SECONDS", 3600.0)
    # The keepalive thread would drop the read-ahead at each tick.
    monkeypatch.setattr(ReferenceTracker, "release_unused", lambda self: None)


@pytest.mark.usefixtures("unexpiring_grants")
def test_streak_of_puts_and_gets_needs_few_requests(client):
    queue = client.queue("q")
    for number in range(1000):
        queue.put(number)
    assert [queue.get() for _ in range(1000)] == list(range(1000))
    assert client.stats()["requests"] < 200


@pytest.mark.usefixtures("unexpiring_grants")
@pytest.mark.parametrize("seed", range(4))
def test_clients_that_take_turns_see_one_exact_queue(connect, seed):
    rng = random.Random(seed)
    maxsize, max_bytes = [(0, 0), (40, 0), (0, 30_000), (24, 40_000)][seed]
    queues = [connect().queue("q", maxsize=maxsize, max_bytes=max_bytes) for _ in range(3)]
    expected, next_number = deque(), 0
    for _ in range(200):
        queue, is_producer = rng.choice(queues), rng.random() < 0.5
        for _ in range(rng.choice([1, 7, 12, 30])):
            if is_producer:
                item = np.full(rng.choice([60] * 9 + [400]), next_number := next_number + 1)
                size = len(ferry.encode(item))
                if 0 < maxsize <= len(expected) or 0 < max_bytes < size + sum(each for _, each in expected):
                    with pytest.raises(ferry.Timeout):
                        queue.put(item, timeout=0)
                    break
                queue.put(item, timeout=0)
                expected.append((next_number, size))
            elif expected:
                assert queue.get(timeout=0)[0] == expected.popleft()[0]
        if rng.random() < 0.3:
            assert rng.choice(queues).size() == len(expected)


@pytest.mark.usefixtures("unexpiring_grants")
def test_close_keeps_credited_items_and_refuses_later_ones(client, connect):
    queue = client.queue("q")
    for number in range(20):
        queue.put(number)
    assert queue._core._credits
    connect().queue("q").close()
    with pytest.raises(ferry.Closed):
        queue.put(20)
    assert list(queue) == list(range(20))


@pytest.mark.usefixtures("unexpiring_grants")
def test_failed_get_and_failed_client_return_only_the_last_claimed_item(client, connect):
    client.queue("q").put_many([np.full(2, number << 26) for number in range(60)])
    with pytest.raises(ZeroDivisionError), connect() as consumer:
        queue = consumer.queue("q")
        assert [queue.get(cast={"int64": "int32"})[0] >> 26 for _ in range(32)] == list(range(32))
        assert consumer._core._manager.references.read_ahead
        with pytest.raises(ferry.CastError):
            queue.get(cast={"int64": "int32"})
        assert [queue.get()[0] >> 26 for _ in range(8)] == list(range(32, 40))
        assert consumer._core._manager.references.read_ahead
        raise ZeroDivisionError
    assert [item[0] >> 26 for item in client.queue("q").get_many(60)] == list(range(39, 60))


def test_claim_by_a_consumer_that_then_idles_unblocks_a_producer(client, connect):
    queue = client.queue("q", maxsize=16)
    with ThreadPoolExecutor(1) as threads:
        for get_count in range(5, 12):
            queue.put_many(range(16 - queue.size()))
            producer = threads.submit(connect().queue("q").put_many, range(get_count), timeout=10)
            for _ in range(get_count):
                queue.get()
            producer.result()


def test_idle_client_holds_no_read_ahead_descriptor(server, connect):
    queue = connect().queue("q")
    queue.put_many(list(range(100)))
    descriptor_count = count_descriptors()
    for _ in range(50):
        queue.get()
    wait_until(lambda: count_descriptors() <= descriptor_count)
