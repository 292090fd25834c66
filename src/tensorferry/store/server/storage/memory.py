"""Stored values, counted against one memory limit.

A value lives as long as Python holds its `StoredValue`: from a handle, a name, a queue, a ticket or a pinned block.
"""

import mmap
import sys
import threading
from collections.abc import Callable, Sequence

from tensorferry.errors import Error, Full
from tensorferry.memory import copying, pages
from tensorferry.memory.arena import Arena, Block, Slab, compute_block_size
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.memory.shared import SharedSlab
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES
from tensorferry.store.protocol.errors import describe_error

# Roughly what Python spends on a `StoredValue` and its entry in a table.
VALUE_OVERHEAD_BYTES = 256
# The limit is divided into this many slabs, so a full server needs only a few hundred descriptors.
_SLAB_COUNT = 64
_MIN_SLAB_BYTES = 1 << 22
_MAX_POOLED_FRACTION = 0.25
# Under `ulimit -v` or strict overcommit, values are refused while this much is still left to serve requests with.
_HEADROOM_BYTES = 1 << 24
# The headroom is checked whenever the heap has grown by this much.
_HEAP_STEP_BYTES = 1 << 20


def check_table_capacity(count: int, limit: int, description: str) -> None:
    """Refuse to add to a table that is kept outside the memory limit and has `count` entries."""
    if count >= limit:
        raise Full(f"the server has {limit:,} {description}, which is its limit")


class StoredError:
    """Why a value is missing. The values that depend on it share this object, so it is reported once."""

    __slots__ = ("info", "reported")

    def __init__(self, error: Error) -> None:
        self.info = describe_error(error)
        self.reported = False


class StoredValue:
    """A value's bytes or an error. While a function is computing it, `callbacks` is a list."""

    __slots__ = (
        "__weakref__",
        "block",
        "block_offset",
        "callbacks",
        "charged_bytes",
        "data",
        "error",
        "header_size",
        "memory",
    )

    def __init__(self, memory: MemoryManager, data: bytes | Bytes = b"", charged_bytes: int = 0) -> None:
        self.memory = memory
        self.data = data
        self.charged_bytes = charged_bytes
        self.header_size = 0
        # None if `data` is in Python's heap.
        self.block: Block | None = None
        self.block_offset = 0
        self.error: StoredError | None = None
        self.callbacks: list[Callable[[], None]] | None = None

    @property
    def view(self) -> memoryview:
        return memoryview(self.data) if isinstance(self.data, bytes) else self.data.data

    def prepare_write(self, start: int, stop: int) -> None:
        if self.block is not None and self.block.unpopulated and not isinstance(self.data, bytes):
            pages.request_huge_pages(self.data, start, stop)

    def get_range(self, start: int, stop: int) -> StoredValue:
        """Some of the bytes, to be sent. It is not charged, so the queues of a full server can still be drained."""
        if stop - start == len(self.data):
            return self
        if stop - start < INLINE_THRESHOLD_BYTES:
            return StoredValue(self.memory, self.view[start:stop].tobytes())
        part = StoredValue(self.memory, self.data[start:stop])
        part.block, part.block_offset = self.block, start
        return part

    def store_reserved(self, data: bytes) -> StoredValue:
        """A new value, whose memory is taken from what this one has been charged."""
        self.charged_bytes -= (size := len(data) + VALUE_OVERHEAD_BYTES)
        return StoredValue(self.memory, data, size)

    def charge(self, size: int) -> None:
        self.charged_bytes += size
        self.memory.heap_bytes += size

    def set_result(self, result: StoredValue) -> None:
        """Take over the contents of `result`."""
        self.data, self.header_size, self.block, self.error = (
            result.data,
            result.header_size,
            result.block,
            result.error,
        )
        self.charged_bytes, result.charged_bytes = result.charged_bytes, self.charged_bytes

    def __del__(self) -> None:
        self.memory.heap_bytes -= self.charged_bytes


class MemoryManager:
    """Thread-safe."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Small values and bookkeeping, which are in Python's heap.
        self.heap_bytes = 0
        self.arena = Arena(max(limit // _SLAB_COUNT, _MIN_SLAB_BYTES), SharedSlab if sys.platform == "linux" else Slab)
        self._lock = threading.Lock()
        # The `heap_bytes` up to which the system is known to have memory.
        self._checked_heap_bytes = _HEAP_STEP_BYTES
        self._update_threshold()

    @property
    def committed_bytes(self) -> int:
        """The bytes that are not available to a new value."""
        return self.heap_bytes + self.arena.live + self.arena.retired

    def store_inline(self, data: bytes, overhead: int = VALUE_OVERHEAD_BYTES) -> StoredValue:
        size, arena = len(data) + overhead, self.arena
        if self.heap_bytes + size + arena.live + arena.retired + arena.pooled > self._threshold_bytes:
            with self._lock:
                self._check_capacity(size)
                if self.heap_bytes + size > self._checked_heap_bytes:
                    self._check_headroom(size)
                self._trim_pool_to_fit(size)
        value = StoredValue(self, data, size)
        self.heap_bytes += size
        return value

    def allocate(self, size: int, header_size: int) -> StoredValue:
        """A value whose bytes have yet to be written."""
        with self._lock:
            self._check_capacity(compute_block_size(size, header_size))
            slab_count = len(self.arena.slabs)
            data, block = self.arena.allocate(size, header_size)
            if len(self.arena.slabs) > slab_count:
                try:
                    self._check_headroom(0)
                except Full:
                    del data
                    self.arena.reclaim()
                    self.arena.trim(self.arena.pooled)
                    self._update_threshold()
                    raise
            self._trim_pool_to_fit(0)
        value = StoredValue(self, data)
        value.header_size, value.block = header_size, block
        return value

    def store_copy(self, buffers: Sequence[Buffer], size: int, header_size: int) -> StoredValue:
        if size < INLINE_THRESHOLD_BYTES:
            return self.store_inline(b"".join(buffers))
        value = self.allocate(size, header_size)
        value.prepare_write(0, size)
        copying.gather(value.view, buffers)
        return value

    def store_error(self, error: StoredError) -> StoredValue:
        value = StoredValue(self)
        value.error = error
        return value

    def reclaim(self) -> int:
        """Pool the freed blocks. Returns the bytes by which the pool exceeds its bound."""
        with self._lock:
            self.arena.reclaim()
            self._update_threshold()
            return self.arena.pooled - int(self.limit * _MAX_POOLED_FRACTION)

    def trim_pool(self, size: int) -> None:
        with self._lock:
            self.arena.trim(size)
            self._update_threshold()

    def _check_capacity(self, size: int) -> None:
        self.arena.reclaim()
        if (committed_bytes := self.committed_bytes) + size > self.limit:
            raise Full(
                f"the server is full: {size:,} more bytes do not fit beside the {committed_bytes:,} in use "
                f"under its memory limit of {self.limit:,}"
            )

    def _trim_pool_to_fit(self, size: int) -> None:
        self.arena.trim(size + self.committed_bytes + self.arena.pooled - self.limit)
        self._update_threshold()

    def _check_headroom(self, size: int) -> None:
        try:
            mmap.mmap(-1, size + _HEADROOM_BYTES, mmap.MAP_PRIVATE).close()
        except (OSError, MemoryError) as error:
            raise Full(
                f"the server is full: the system refused more memory, with {self.committed_bytes:,} bytes in use"
            ) from error
        self._checked_heap_bytes = self.heap_bytes + size + _HEAP_STEP_BYTES

    def _update_threshold(self) -> None:
        """`store_inline` makes one comparison for both the memory limit and the headroom."""
        arena = self.arena
        self._threshold_bytes = min(self.limit, self._checked_heap_bytes + arena.live + arena.retired + arena.pooled)
