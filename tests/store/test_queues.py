import itertools
import math
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.store.client import batches
from tests.support import make_random_bytes, wait_until


def test_items_come_in_order_and_outlive_their_producer(client, connect):
    sizes = [5, 1 << 20, 0, 70_000, 4096] * 3
    with connect() as producer:
        queue = producer.queue("q")
        queue.put(make_random_bytes(sizes[0]))
        queue.put_many(make_random_bytes(size) for size in sizes[1:])
        queue.close()
    queue = client.queue("q")
    assert queue.size() == len(sizes)
    items = [*queue.get_many(4), *queue]
    assert [item.tobytes() for item in items] == [make_random_bytes(size).tobytes() for size in sizes]
    for operation in (queue.get, lambda: queue.put(1)):
        with pytest.raises(ferry.Closed, match="'q' is closed"):
            operation()


def test_each_item_reaches_one_consumer(connect):
    def produce(producer):
        queue = connect().queue("q", maxsize=5)
        for start in range(0, 120, 12):
            queue.put((producer, start))
            queue.put_many((producer, number) for number in range(start + 1, start + 12))

    with ThreadPoolExecutor(8) as threads:
        consumers = [threads.submit(list, connect().queue("q", maxsize=5)) for _ in range(3)]
        list(threads.map(produce, range(4)))
        connect().queue("q").close()
        seen = [consumer.result() for consumer in consumers]
    assert sorted(item for items in seen for item in items) == [(p, n) for p in range(4) for n in range(120)]
    for items in seen:
        assert sorted(items, key=lambda item: item[0]) == sorted(items)


def test_timeouts_take_and_add_nothing(client):
    queue = client.queue("q", maxsize=2)
    for timeout in (0, 0.02):
        with pytest.raises(TimeoutError, match="an item"):
            queue.get(timeout=timeout)
    with pytest.raises(ferry.Timeout, match="capacity") as caught:
        queue.put_many("abc", timeout=0.02)
    assert caught.value.accepted == 2
    assert queue.get_many(10, timeout=0) == ["a", "b"]
    assert queue.size() == 0


def test_a_batch_may_be_larger_than_a_message(client):
    queue = client.queue("q")
    queue.put_many(np.full(512, number) for number in range(5000))
    queue.close()
    taken = []
    while len(taken) < 5000:
        taken += [int(item[0]) for item in queue.get_many(10_000)]
    assert taken == list(range(5000))


def test_max_bytes_blocks_a_producer(client):
    queue = client.queue("q", max_bytes=250_000)
    with pytest.raises(ferry.LimitExceeded, match="can never fit"):
        queue.put(make_random_bytes(300_000))
    with ThreadPoolExecutor() as threads:
        producing = threads.submit(queue.put_many, [make_random_bytes(100_000, seed) for seed in range(3)])
        wait_until(lambda: client.stats()["queues"]["q"]["producers_waiting"])
        assert queue.size() == 2
        assert all(np.array_equal(queue.get(), make_random_bytes(100_000, seed)) for seed in range(3))
        producing.result()


def test_other_bounds_are_refused(client):
    client.queue("q", maxsize=4).put("kept")
    with pytest.raises(ferry.InvalidArgument, match="maxsize=4, not 8"):
        client.queue("q", maxsize=8)
    assert client.queue("q").get() == "kept"


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_get_that_cannot_deliver_leaves_the_item(client, size):
    queue = client.queue("q")
    queue.put_many([np.full(size, 2**40), "next"])
    with pytest.raises(ferry.CastError):
        queue.get(cast={"int64": "int32"})
    assert queue.get()[0] == 2**40
    assert queue.get() == "next"


def test_acknowledged_items_free_their_memory(client):
    queue = client.queue("q")
    queue.put_many([make_random_bytes(1 << 20), make_random_bytes(1000)])
    assert len(queue.get_many(2)) == 2
    assert client.stats()["used"] > 1 << 20
    queue.close()
    assert client.stats()["used"] == 0


def test_delete_wakes_waiters(client):
    queue = client.queue("q")
    with ThreadPoolExecutor() as threads:
        consuming = threads.submit(list, queue)
        wait_until(lambda: client.stats()["queues"]["q"]["consumers_waiting"])
        queue.delete()
        assert consuming.result() == []
    assert client.stats()["queues"] == {}


@pytest.mark.parametrize("seed", range(4))
def test_batches_of_any_sizes_act_as_their_items_one_by_one(client, connect, seed):
    rng = random.Random(seed)
    maxsize, max_bytes = rng.choice([50, 90]), rng.choice([0, 900_000])
    producer = client.queue("q", maxsize=maxsize, max_bytes=max_bytes)
    consumers, held = [connect(transport=each).queue("q") for each in ("tcp", "shm")], []
    for _ in range(40):
        sizes = rng.choices([0, 7, 4096, 30_000, 65_000, 70_000], [2, 2, 8, 4, 1, 1], k=rng.randint(1, 60))
        items = [{"x": make_random_bytes(size, rng.getrandbits(32))} for size in sizes]
        totals = itertools.accumulate(len(ferry.encode(item)) for item in held + items)
        fitting = min(sum(not max_bytes or total <= max_bytes for total in totals), maxsize) - len(held)
        if fitting < len(items):
            with pytest.raises(ferry.Timeout) as caught:
                producer.put_many(items, timeout=0)
            assert caught.value.accepted == fitting
        else:
            producer.put_many(items)
        held += items[:fitting]
        assert client.stats()["queues"]["q"]["bytes"] == sum(len(ferry.encode(item)) for item in held)
        for count in rng.choices([1, 3, 20, 45], k=2):
            taken = rng.choice(consumers).get_many(count) if held else []
            np.testing.assert_equal(taken, held[: len(taken)])
            assert all(item["x"].ctypes.data % 64 == 0 or not item["x"].size for item in taken)
            del held[: len(taken)]
        assert producer.size() == len(held)


@pytest.mark.parametrize("seed", range(4))
def test_arrays_of_one_shape_come_out_as_they_would_alone(client, seed):
    rng, queue = random.Random(seed), client.queue("q")
    for name in ("float32", "float16", "complex128", "uint8", ">i4", "bool", "bfloat16", "float8_e3m4"):
        dtype = np.dtype(getattr(ml_dtypes, name, name))
        shape = rng.choice([(), (0, 3), (5,), (3, 7), (40, 200), (1,) * 64])
        raw = (make_random_bytes(math.prod(shape) * dtype.itemsize, number) for number in range(rng.choice([2, 70])))
        items = [each.view(dtype).reshape(shape) for each in raw]
        # The same size under another header, and the same header over other strides.
        items += rng.choice([[], [items[0].T], [items[0].view(f"u{min(dtype.itemsize, 8)}")] if shape else []])
        items[0] = np.asarray(items[0], order="F")
        writable = rng.random() < 0.5
        queue.put_many(items)
        taken = []
        while len(taken) < len(items):
            taken += queue.get_many(100, writable=writable)
        assert [*map(ferry.encode, taken)] == [*map(ferry.encode, items)]
        assert all(item.flags.writeable == writable and not (item.size and item.ctypes.data % 64) for item in taken)


def test_arrays_of_one_shape_take_the_options_of_get(client):
    queue = client.queue("q")
    queue.put_many(np.full(3, number) for number in range(8))
    tensors = queue.get_many(4, to="torch", cast={"int64": "int8"})
    assert [(str(each.dtype), each.add_(1).tolist()) for each in tensors] == [
        ("torch.int8", [number + 1] * 3) for number in range(4)
    ]
    assert not any(each.flags.writeable for each in queue.get_many(4, cast={"int64": "int8"}))


def test_an_item_keeps_nothing_of_its_batch(client):
    queue = client.queue("q")
    queue.put_many([make_random_bytes(4096, seed) for seed in range(200)])
    tracemalloc.start()
    kept = queue.get_many(200)[100]
    queue.close()
    assert client.stats()["used"] == 0
    assert tracemalloc.get_traced_memory()[0] < 100_000
    tracemalloc.stop()
    assert np.array_equal(kept, make_random_bytes(4096, 100))


def test_part_of_a_batch_goes_back_in_order(client):
    queue = client.queue("q")
    queue.put_many([np.full(1000, number << 28) for number in range(40)])
    assert len(queue.get_many(3)) == 3
    with pytest.raises(ferry.CastError):
        queue.get_many(20, cast={"int64": "int32"})
    assert [item[0] >> 28 for item in queue.get_many(100)] == list(range(3, 40))


@pytest.mark.parametrize("size", [1, 5000, 100_000])
@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: {"x": array}], ids=["array", "dict"])
def test_put_many_stores_each_value_of_a_reused_buffer(client, size, wrap):
    def generate_items():
        buffer = np.empty(size, np.int64)
        for number in range(5):
            buffer[:] = number
            yield wrap(buffer)

    client.queue("q").put_many(generate_items())
    np.testing.assert_equal(
        client.queue("q").get_many(5, min_count=5), [wrap(np.full(size, number)) for number in range(5)]
    )


def test_put_many_reads_an_endless_iterator_only_a_batch_ahead(client):
    numbers = itertools.count()
    with pytest.raises(ferry.Timeout) as caught:
        client.queue("q", maxsize=300).put_many((np.full(512, number) for number in numbers), timeout=0)
    assert caught.value.accepted == 300 and next(numbers) < 600


def test_put_many_sends_each_item_of_a_slow_iterator_before_the_next(client):
    def generate_sizes():
        for _ in range(3):
            time.sleep(0.02)
            yield queue.size()

    queue = client.queue("q")
    queue.put_many(generate_sizes())
    assert queue.get_many(3) == [0, 1, 2]


def test_put_many_stores_what_a_failing_iterator_yielded(client):
    queue = client.queue("q")
    with pytest.raises(ZeroDivisionError):
        queue.put_many(6 // number for number in (1, 2, 0, 3))
    with pytest.raises(ferry.Unsupported) as caught:
        queue.put_many(iter([7, lambda: 0, 8]))
    assert caught.value.accepted == 1
    assert queue.get_many(10) == [6, 3, 7]


@pytest.mark.parametrize("size", [3, 100_000])
def test_get_fills_out_or_takes_nothing(client, size):
    queue, out = client.queue("q"), {"x": np.zeros(size, np.int64)}
    queue.put_many([{"x": np.full(size, number)} for number in range(1, 20)])
    for number in range(1, 20):
        if number % 9 == 0:
            with pytest.raises(ferry.Mismatch):
                queue.get(out={"x": np.zeros(size + 1, np.int64)})
        assert queue.get(out=out) is out and (out["x"] == number).all()


def test_items_takes_the_options_of_get(client):
    queue = client.queue("q")
    queue.put(np.arange(3))
    queue.close()
    (item,) = queue.items(to="torch", device="cpu", cast={"int64": "int8"})
    assert (str(item.dtype), item.tolist()) == ("torch.int8", [0, 1, 2])


@pytest.mark.parametrize("seed", range(10))
def test_batch_without_its_first_items_decodes_to_the_rest(seed):
    rng = random.Random(seed)
    items = [make_random_bytes(size, index) for index, size in enumerate(rng.choices([0, 9, 9, 20_000, 70_000], k=12))]
    (batch,) = batches.encode_batches(items, None)
    batch.remove_first_items(count := rng.randrange(12))
    values = [b"".join(value.frames) for value in batch.values]
    options = batches.DecodeOptions("numpy", None, None, False)
    np.testing.assert_equal(batches.decode_items(values, batch.item_sizes, options), items[count:])
