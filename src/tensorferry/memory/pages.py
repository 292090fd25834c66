"""Mappings of shared memory, in huge pages where Linux has them.

Python's `mmap` would keep a descriptor for each mapping and cannot choose its address, so these come from libc.
"""

import ctypes
import functools
import mmap
import os
import sys
from typing import Any

import numpy as np

from tensorferry.memory.buffers import Bytes, get_address

# What one page of page-table entries maps: 2 MiB on x86-64.
HUGE_PAGE = mmap.PAGESIZE**2 // 8

_MAP_FIXED = 0x10
_MREMAP_MAYMOVE, _MREMAP_FIXED, _MREMAP_DONTUNMAP = 1, 2, 4
_MADV_COLLAPSE = 25


@functools.cache
def load_libc() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    library.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    if sys.platform == "linux":
        library.mremap.restype = ctypes.c_void_p
        library.mremap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    return library


def get_libc_error() -> OSError:
    """Why this thread's last call of libc failed."""
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class FileMapping:
    """Part of a file, mapped at `address`, which is `start` bytes into `map`. It ends when `map` is gone."""

    def __init__(self, descriptor: int, size: int, *, writable: bool, private: bool = False, offset: int = 0) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        # Huge pages are mapped whole only where the address and the offset are aligned alike.
        unit = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
        self.map = mmap.mmap(-1, size + unit - mmap.PAGESIZE, mmap.MAP_PRIVATE, protection)
        base = get_address(np.frombuffer(self.map, np.uint8))
        self.start = (offset - base) % unit
        self.address = base + self.start
        self._size, self._protection, self._offset = size, protection, offset
        self.remap(descriptor, private)

    def remap(self, descriptor: int, private: bool) -> None:
        """Map the file again at the same address. A `private` mapping is copied on write."""
        self._map_at(self.address, descriptor, mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)

    def move_page_tables(self, source: int, target: int, descriptor: int) -> None:
        """Move page tables between this mapping and another shared, writable one of the same bytes of the file.

        No content changes, and it is several times as fast as dropping the entries and faulting them in again.
        """
        libc, size = load_libc(), self._size
        # Linux refuses this before 5.13, possibly after it has unmapped `target`.
        if libc.mremap(source, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED | _MREMAP_DONTUNMAP, target) != target:
            self._map_at(target, descriptor, mmap.MAP_SHARED)

    def _map_at(self, address: int, descriptor: int, flags: int) -> None:
        if (
            load_libc().mmap(address, self._size, self._protection, _MAP_FIXED | flags, descriptor, self._offset)
            != address
        ):
            raise get_libc_error()


def request_huge_pages(block: Bytes, start: int, stop: int) -> None:
    """Ask for huge pages for an unpopulated block: those that begin between two offsets and end within it.

    They are filled five times as fast as small ones, and mapped by each reader fifteen times as fast.
    """
    first = start + -(get_address(block) + start) % HUGE_PAGE
    starts = block[first : max(min(stop, len(block) - HUGE_PAGE + 1), 0) : HUGE_PAGE]
    if sys.platform == "linux" and len(starts):
        # Linux skips a range with no page in it. A refusal leaves the small pages, which also work.
        starts.tobytes()
        load_libc().madvise(get_address(starts), len(starts) * HUGE_PAGE, _MADV_COLLAPSE)
