import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tensorferry.memory import copy_pool, copying
from tests.support import make_random_bytes, run_python


def check_round_trip(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 3, 5000, 200_000, 1_400_000, 9_000_001]) for _ in range(rng.randint(1, 9))]
    buffers = [make_random_bytes(size, seed + index) for index, size in enumerate(sizes)]
    block, copies = np.zeros(sum(sizes), np.uint8), [np.zeros_like(buffer) for buffer in buffers]
    copying.gather(block.data, [buffer.data for buffer in buffers])
    copying.scatter(block.data, [buffer.data for buffer in copies])
    return block.tobytes() == b"".join(buffers) == b"".join(copies)


def test_gather_and_scatter_copy_buffers_of_any_size_from_many_threads():
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(check_round_trip, range(24)))


def test_workers_keep_no_reference_to_copied_buffers():
    source = make_random_bytes(1 << 24)
    alive = weakref.ref(source)
    copying.gather(np.empty_like(source).data, [source.data])
    del source
    assert alive() is None


def test_task_that_fails_on_a_worker_is_repeated_by_the_caller(monkeypatch):
    def copy_only_in_the_caller(*arguments):
        if threading.current_thread() is not caller:
            failed.set()
            raise MemoryError
        assert failed.wait(20)
        copy(*arguments)

    caller, failed, copy = threading.current_thread(), threading.Event(), copying._copy
    monkeypatch.setattr(copying, "_copy", copy_only_in_the_caller)
    monkeypatch.setattr(copy_pool, "_MAX_THREADS", 2)
    source, block = make_random_bytes(1 << 23), np.zeros(1 << 23, np.uint8)
    copying.gather(block.data, [source.data])
    assert np.array_equal(block, source)


def test_forked_child_starts_its_own_workers():
    program = """
import os
from tests.memory.test_copying import check_round_trip
assert all(map(check_round_trip, range(4)))
if not os.fork():
    os._exit(not all(map(check_round_trip, range(4))))
print(os.wait()[1])
"""
    assert run_python(program) == "0\n"
