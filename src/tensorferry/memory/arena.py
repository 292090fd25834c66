"""Blocks allocated from large mappings and reused while warm, because fresh pages cost several times a copy."""

import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry.errors import Full
from tensorferry.memory.buffers import ALIGNMENT, Bytes
from tensorferry.memory.extents import Extents

PAGE = mmap.PAGESIZE
# Slabs lie this far apart in the arena's numbering, so their ranges never merge.
_SLAB_SPACING = 1 << 48

_UINT8 = np.dtype(np.uint8)


class Slab:
    """Private memory, which begins `start` bytes into `map`. Its pages cost nothing until they are written."""

    start = 0

    def __init__(self, size: int) -> None:
        self.map = self._map(size)
        self.live = 0
        self.retired = 0

    def _map(self, size: int) -> mmap.mmap:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def release_pages(self, offset: int, size: int) -> None:
        self.map.madvise(mmap.MADV_DONTNEED, self.start + offset, size)


class Block(weakref.ref[Bytes]):
    """The record of an allocated array. The block is free once the array, and so every view of it, is gone."""

    __slots__ = ("offset", "retired", "size", "slab", "start", "unpopulated")

    slab: int
    offset: int
    start: int
    size: int
    # Its pages have not been faulted in yet.
    unpopulated: bool
    # Another process may still map it, so it must never be written again.
    retired: bool


def compute_block_size(size: int, header_size: int) -> int:
    """The bytes that a block takes, in whole pages."""
    return max(-(-(size + -header_size % ALIGNMENT) // PAGE), 1) * PAGE


class Arena:
    """Not thread-safe, except that allocated arrays may be dropped anywhere."""

    def __init__(self, slab_size: int, create_slab: Callable[[int], Slab] = Slab) -> None:
        self.slabs: dict[int, Slab] = {}
        self.live = 0
        self.retired = 0
        self.on_slab_closed: Callable[[int], None] = lambda slab_id: None
        self._slab_size = -(-slab_size // PAGE) * PAGE
        self._create_slab = create_slab
        self._last_slab_id = 0
        self._warm = Extents()
        self._cold = Extents()
        self._allocated: dict[int, Block] = {}
        self._freed: deque[Any] = deque()
        self._min_pooled = 0

    @property
    def pooled(self) -> int:
        return self._warm.total

    def allocate(self, size: int, header_size: int) -> tuple[Bytes, Block]:
        """`size` bytes whose byte at index `header_size` is aligned."""
        length = compute_block_size(size, header_size)
        warm = self._warm.take(length)
        start = warm or self._cold.take(length) or self._add_slab(length)
        slab_id, offset = divmod(start, _SLAB_SPACING)
        slab = self.slabs[slab_id]
        offset += -header_size % ALIGNMENT
        # NumPy collapses chains of `.base` only down to the first array over foreign memory: this one.
        array: Bytes = np.ndarray(size, _UINT8, slab.map, slab.start + offset)
        block = Block(array, self._freed.append)
        block.slab, block.offset, block.start, block.size, block.retired = slab_id, offset, start, length, False
        block.unpopulated = not warm
        self._allocated[start] = block
        slab.live += length
        self.live += length
        self._min_pooled = min(self._min_pooled, self._warm.total)
        return array, block

    def reclaim(self) -> None:
        """Free the blocks whose arrays are gone."""
        while self._freed:
            block = self._freed.popleft()
            del self._allocated[block.start]
            slab = self.slabs[block.slab]
            slab.live -= block.size
            self.live -= block.size
            if block.retired:
                slab.retired += block.size
                self.retired += block.size
            else:
                self._warm.add(block.start, block.size)
            if slab.retired and not slab.live:
                self._close_slab(block.slab)

    def measure_unused(self) -> int:
        """The number of pooled bytes that no allocation has needed since the last call."""
        unused, self._min_pooled = self._min_pooled, self._warm.total
        return min(unused, self._warm.total)

    def trim(self, size: int) -> None:
        """Return up to `size` pooled bytes to the system."""
        while size > 0 and self._warm.total:
            start, length = self._warm.take_tail(-(-size // PAGE) * PAGE)
            slab_id, offset = divmod(start, _SLAB_SPACING)
            slab = self.slabs[slab_id]
            slab.release_pages(offset, length)
            self._cold.add(start, length)
            size -= length
            if not slab.live and not self._warm.list_starts(slab_id * _SLAB_SPACING, (slab_id + 1) * _SLAB_SPACING):
                self._close_slab(slab_id)

    def _add_slab(self, length: int) -> int:
        size = max(length, self._slab_size)
        try:
            slab = self._create_slab(size)
        except (OSError, OverflowError) as error:
            raise Full(f"the system refused {size:,} bytes of memory: {error}") from error
        self._last_slab_id += 1
        self.slabs[self._last_slab_id] = slab
        start = self._last_slab_id * _SLAB_SPACING
        if size > length:
            self._cold.add(start + length, size - length)
        return start

    def _close_slab(self, slab_id: int) -> None:
        """Forget a slab with no live block. The kernel frees it when its last mapping goes."""
        slab = self.slabs.pop(slab_id)
        self.retired -= slab.retired
        for start in self._warm.list_starts(slab_id * _SLAB_SPACING, (slab_id + 1) * _SLAB_SPACING):
            slab.release_pages(start % _SLAB_SPACING, self._warm.remove(start))
        for start in self._cold.list_starts(slab_id * _SLAB_SPACING, (slab_id + 1) * _SLAB_SPACING):
            self._cold.remove(start)
        self.on_slab_closed(slab_id)
