import threading
from queue import SimpleQueue

from tensorferry.concurrency.thread_pool import ThreadPool
from tests.support import wait_until


def count_threads(name):
    return sum(thread.name == name for thread in threading.enumerate())


def test_tasks_run_concurrently_up_to_max_threads_and_idle_threads_exit():
    pool, barrier, results = ThreadPool("barrier", 3, 0.05), threading.Barrier(3), SimpleQueue()
    for _ in range(9):
        assert pool.submit(lambda: results.put(barrier.wait(20)))
    assert sorted(results.get(timeout=20) for _ in range(9)) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    wait_until(lambda: not count_threads("barrier"))


def test_no_task_is_lost_while_the_only_thread_times_out():
    pool, results = ThreadPool("racing", 1, 1e-5), SimpleQueue()
    for index in range(2000):
        pool.submit(lambda index=index: results.put(index))
        assert results.get(timeout=20) == index
