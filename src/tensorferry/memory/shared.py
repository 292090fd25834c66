"""Shared memory that has no name, so nothing is left behind and the size of /dev/shm does not matter."""

import fcntl
import mmap
import os

from tensorferry.memory.arena import PAGE, Slab
from tensorferry.memory.pages import FileMapping, get_libc_error, load_libc

# Linux's own numbers. The Pythons of conda and uv are built against headers that lack these, and `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK, _F_SEAL_GROW, _F_SEAL_WRITE = 2, 4, 8


class Memfd:
    """Closed when the last reference goes."""

    _descriptor = -1

    def __init__(self, size: int) -> None:
        self._descriptor = load_libc().memfd_create(b"tensorferry", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if self._descriptor < 0:
            raise get_libc_error()
        os.ftruncate(self._descriptor, size)
        # A peer that truncated it would kill every reader with SIGBUS.
        fcntl.fcntl(self._descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)

    def fileno(self) -> int:
        return self._descriptor

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)


class SharedSlab(Slab):
    def _map(self, size: int) -> mmap.mmap:
        self.file = Memfd(size)
        mapping = FileMapping(self.file.fileno(), size, writable=True)
        self.start = mapping.start
        return mapping.map

    def release_pages(self, offset: int, size: int) -> None:
        self.map.madvise(mmap.MADV_REMOVE, self.start + offset, size)


class MappingGuard(Memfd):
    """A page that a client keeps mapped for as long as it has any view. Its forked children inherit the mapping."""

    def __init__(self) -> None:
        super().__init__(PAGE)

    def is_mapped(self) -> bool:
        """The kernel refuses this seal while any process has a writable mapping."""
        try:
            fcntl.fcntl(self.fileno(), _F_ADD_SEALS, _F_SEAL_WRITE)
        except OSError:
            return True
        return False
