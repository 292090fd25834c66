"""Running the tasks of a large copy on several threads."""

import functools
import os
from collections import deque
from collections.abc import Iterable

from tensorferry.concurrency.locks import Lock
from tensorferry.concurrency.thread_pool import Task, ThreadPool

# More threads than this gain no memory bandwidth. The calling thread is one of them.
_MAX_THREADS = min(os.process_cpu_count() or 1, 4)

# Workers are kept for a while, because Linux starts a new thread on the core of its creator.
_pool = ThreadPool("tensorferry-copy", max(_MAX_THREADS - 1, 1), idle_timeout=5.0)


def run_tasks(tasks: Iterable[Task]) -> None:
    """Run each task, in any order. A task must release the GIL, and be safe to repeat if it raises."""
    pending, failed = deque(tasks), deque[Task]()
    worker_locks = [Lock() for _ in range(min(_MAX_THREADS, len(pending)) - 1)]
    try:
        for lock in worker_locks:
            _pool.submit(functools.partial(_run_locked, lock, pending, failed))
        _run_pending(pending, failed)
    except BaseException:
        pending.clear()
        raise
    finally:
        # A worker holds its lock while it copies. One that starts later finds `pending` empty.
        for lock in worker_locks:
            with lock:
                pass
    while failed:
        failed.popleft()()


def _run_locked(lock: Lock, pending: deque[Task], failed: deque[Task]) -> None:
    with lock:
        _run_pending(pending, failed)


def _run_pending(pending: deque[Task], failed: deque[Task]) -> None:
    while True:
        try:
            task = pending.popleft()
        except IndexError:
            return
        try:
            task()
        except Exception:
            failed.append(task)
