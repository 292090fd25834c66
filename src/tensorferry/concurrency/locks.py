"""Locks for callers' threads: a Ctrl-C never leaves one held."""

import sys
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info[:2] != (3, 14):
    from threading import Lock as Lock
else:

    class Lock:
        """Python 3.14 handles signals between a built-in `__enter__` and the block (CPython issue 148874)."""

        __slots__ = ("__exit__", "_acquisitions", "acquire", "locked", "release")

        def __init__(self) -> None:
            lock = threading.Lock()
            # `__exit__` stays built-in, since a signal may be handled as any Python function begins.
            self.__exit__ = lock.__exit__
            self.acquire, self.locked, self.release = lock.acquire, lock.locked, lock.release
            self._acquisitions = iter(lock.acquire, False)

        def __enter__(self) -> None:
            # No signal is handled after an iterator's step, as one is after a call.
            for _ in self._acquisitions:
                return


def wait_until_unlocked(lock: Lock, deadline: float) -> bool:
    """Wait for `lock` without taking it: a Ctrl-C just after `acquire(timeout=...)` would leave it held."""
    while lock.locked():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.001)
    return True
