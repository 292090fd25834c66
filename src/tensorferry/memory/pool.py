"""This process's pool of memory to receive into."""

import contextlib
import os
import threading
import time

from tensorferry.concurrency.locks import Lock
from tensorferry.memory.arena import Arena
from tensorferry.memory.buffers import Bytes, allocate

# Below its default `M_MMAP_THRESHOLD`, glibc reuses memory that is already populated.
_POOL_THRESHOLD_BYTES = 1 << 17
_SLAB_BYTES = 1 << 27
MAX_POOLED = 1 << 30
# Pooled memory that goes unused for this long is returned to the system.
IDLE_SECONDS = 5.0


class _Pool:
    def __init__(self) -> None:
        self._arena = Arena(_SLAB_BYTES)
        self._lock = Lock()
        self._has_trim_thread = False

    def allocate(self, size: int, header_size: int) -> Bytes:
        with self._lock:
            try:
                self._arena.reclaim()
                array, _ = self._arena.allocate(size, header_size)
                self._arena.trim(self._arena.pooled - MAX_POOLED)
            except BaseException:
                # `KeyboardInterrupt` can leave the free lists inconsistent. Replace the arena to prevent a double
                # allocation. Arrays keep their own slabs alive.
                self._arena = Arena(_SLAB_BYTES)
                raise
            if not self._has_trim_thread:
                with contextlib.suppress(RuntimeError):  # The system refused a thread. The next call tries again.
                    threading.Thread(target=self._trim_periodically, name="tensorferry-pool", daemon=True).start()
                    self._has_trim_thread = True
        return array

    def _trim_periodically(self) -> None:
        while True:
            time.sleep(IDLE_SECONDS)
            with self._lock:
                self._arena.reclaim()
                self._arena.trim(max(self._arena.measure_unused(), self._arena.pooled - MAX_POOLED))
                if not self._arena.slabs:
                    self._has_trim_thread = False
                    return


_pool = _Pool()


def allocate_pooled(size: int, header_size: int) -> Bytes:
    """`size` private bytes, not cleared, whose byte at index `header_size` is aligned."""
    return allocate(size, header_size) if size < _POOL_THRESHOLD_BYTES else _pool.allocate(size, header_size)


def _reset_after_fork() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_reset_after_fork)
