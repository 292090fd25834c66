"""A pool of daemon threads that start on demand and exit when idle.

`ThreadPoolExecutor` keeps its threads for ever, joins them at exit, and holds a lock that Ctrl-C can leave held.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

type Task = Callable[[], object]


class ThreadPool:
    """Uses only atomic operations, so it needs no lock. A task must not raise."""

    def __init__(self, name: str, max_threads: int, idle_timeout: float) -> None:
        self._name = name
        self._max_threads = max_threads
        self._idle_timeout = idle_timeout
        self._reset()

    def _reset(self) -> None:
        self._process_id = os.getpid()
        self._tasks: deque[Task] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle_wakeups: list[SimpleQueue[None]] = []

    def submit(self, task: Task) -> bool:
        """Queue `task`. Returns False, and drops it, if the pool has no thread and the system refuses one."""
        if self._process_id != os.getpid():
            self._reset()
        self._tasks.append(task)
        try:
            self._idle_wakeups.pop().put(None)
        except IndexError:
            if len(self._threads) < self._max_threads and not self._start_worker() and not self._threads:
                with contextlib.suppress(ValueError):
                    self._tasks.remove(task)
                    return False
        return True

    def _start_worker(self) -> bool:
        thread = threading.Thread(target=self._run_worker, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return False
        return True

    def _run_worker(self) -> None:
        thread, wakeup = threading.current_thread(), SimpleQueue[None]()
        while True:
            self._threads.add(thread)
            while self._run_next_task() or self._wait_for_task(wakeup):
                pass
            self._threads.discard(thread)
            # A task that was submitted just now may have found neither an idle thread nor capacity for a new one.
            if not self._tasks:
                return

    def _run_next_task(self) -> bool:
        try:
            task = self._tasks.popleft()
        except IndexError:
            return False
        task()
        return True

    def _wait_for_task(self, wakeup: SimpleQueue[None]) -> bool:
        """False if `idle_timeout` passed and nothing was submitted."""
        self._idle_wakeups.append(wakeup)
        has_work = bool(self._tasks)
        if not has_work:
            with contextlib.suppress(Empty):
                has_work = wakeup.get(timeout=self._idle_timeout) is None
        with contextlib.suppress(ValueError):
            self._idle_wakeups.remove(wakeup)
        return has_work
