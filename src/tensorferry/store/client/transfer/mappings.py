"""A client's mappings of a server's shared memory."""

import mmap
import os
import weakref
from typing import Any

from tensorferry.errors import Full, ProtocolError
from tensorferry.memory.buffers import Bytes, get_address
from tensorferry.memory.pages import FileMapping


def map_file(descriptor: int, size: int, **options: Any) -> FileMapping:
    try:
        return FileMapping(descriptor, size, **options)
    except OSError as error:
        raise Full(f"this process cannot map {size:,} bytes of shared memory: {error.strerror}") from None


class MappedBlock:
    """The owner of one block's array. NumPy keeps it alive for as long as any view of the array exists."""

    __slots__ = ("__array_interface__", "__weakref__", "guard", "mapping")

    def __init__(self, mapping: FileMapping, offset: int, size: int, writable: bool, guard: object) -> None:
        self.mapping = mapping
        # What keeps the server from reusing the block.
        self.guard = guard
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (mapping.address + offset, not writable),
        }


class MovableBlock(MappedBlock):
    """A block with a shared, writable mapping of its own, which becomes private when it is moved or inherited."""

    __slots__ = ("is_shared", "slab", "slab_address")

    def __init__(self, slab: SlabFile, offset: int, reserved: Bytes) -> None:
        """`reserved` is the block in the slab's writable mapping, whose page tables this mapping borrows."""
        skew = offset % mmap.PAGESIZE
        mapping = map_file(slab.descriptor, skew + len(reserved), writable=True, offset=offset - skew)
        super().__init__(mapping, skew, len(reserved), True, reserved)
        self.slab = slab
        self.slab_address = get_address(reserved) - skew
        self.is_shared = True
        mapping.move_page_tables(self.slab_address, mapping.address, slab.descriptor)
        _movable_blocks.add(self)

    def make_private(self) -> None:
        """Afterwards no write through any view of this mapping reaches the server's memory."""
        self.is_shared = False
        self.mapping.move_page_tables(self.mapping.address, self.slab_address, self.slab.descriptor)
        self.mapping.remap(self.slab.descriptor, private=True)


_movable_blocks: weakref.WeakSet[MovableBlock] = weakref.WeakSet()


def _make_private_after_fork() -> None:
    for block in _movable_blocks:
        if block.is_shared:
            block.make_private()


os.register_at_fork(after_in_child=_make_private_after_fork)


class SlabFile:
    """One of a server's slabs. Each kind of shared mapping is made once, so its page tables stay populated."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.descriptor = descriptor
        self._size = os.fstat(descriptor).st_size
        self._mappings: dict[bool, FileMapping] = {}

    def map_block(
        self, offset: int, size: int, guard: FileMapping | None, writable: bool, private: bool
    ) -> MappedBlock:
        """A `private` block is copied on write, so writing it changes nothing for others."""
        if offset + size > self._size:
            raise ProtocolError("the server sent a block that lies outside its slab")
        if private:
            skew = offset % mmap.PAGESIZE
            mapping = map_file(self.descriptor, skew + size, writable=True, private=True, offset=offset - skew)
            return MappedBlock(mapping, skew, size, True, guard)
        if writable not in self._mappings:
            self._mappings[writable] = map_file(self.descriptor, self._size, writable=writable)
        return MappedBlock(self._mappings[writable], offset, size, writable, guard)


_slab_files: weakref.WeakValueDictionary[tuple[int, int], SlabFile] = weakref.WeakValueDictionary()


def open_slab_file(server_id: int, slab_id: int, descriptor: int) -> SlabFile:
    """Take ownership of `descriptor`. All clients of a process share one file for each slab."""
    return _slab_files.setdefault((server_id, slab_id), SlabFile(descriptor))
