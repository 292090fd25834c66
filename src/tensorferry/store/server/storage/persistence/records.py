"""The contents of the data directory's files. Any change needs a new `FORMAT_VERSION`, and a reader for the old one."""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import google_crc32c
import msgspec
import numpy as np
from msgspec import Struct

from tensorferry.errors import DecodeError
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES
from tensorferry.store.server.storage.memory import MemoryManager, StoredValue

FORMAT_VERSION = 1

_MAGIC = b"TFERRY" + FORMAT_VERSION.to_bytes(2, "little")
# The magic, and the size and CRC-32C of the MessagePack record that follows.
_PREFIX = struct.Struct("<8sQI")
_CHECKSUM = struct.Struct("<I")
# A chunk is still in the processor's cache when it is read a second time, for its checksum or its write.
_CHUNK_BYTES = 1 << 19
_CACHE_RELEASE_BYTES = 1 << 24


class NameHead(Struct, array_like=True, frozen=True, gc=False):
    """The last version of a name that the server acknowledged."""

    name: str
    generation: int
    version: int


class QueueHead(Struct, array_like=True, frozen=True, gc=False):
    name: str
    maxsize: int
    max_bytes: int
    closed: bool
    first_epoch: int
    has_unreported_loss: bool
    # 0 if the queue is empty. Otherwise random, and replaced before saved items become stale.
    contents_id: int


type Head = NameHead | QueueHead


class ValueRecord(Struct, array_like=True, gc=False):
    size: int
    header_size: int


class NameContents(Struct, array_like=True, gc=False):
    head: NameHead
    # The value. If it is sharded: its manifest, and then each rank's shard.
    values: list[ValueRecord]


class RunRecord(Struct, array_like=True, gc=False):
    item_sizes: list[int]
    delivery_count: int
    # The client that holds the items, and the request that delivered them. Both are 0 for waiting items.
    context_id: int
    request_id: int


class QueueContents(Struct, array_like=True, gc=False):
    head: QueueHead
    # One for each run.
    values: list[ValueRecord]
    runs: list[RunRecord]


class _CacheReleaser:
    """Keeps a file that is read or written sequentially from filling the page cache.

    When reading, the kernel can then reuse the same few pages. When writing, the disk works while more is copied.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pending_bytes = 0

    def advance(self, size: int) -> None:
        self._pending_bytes += size
        if self._pending_bytes >= _CACHE_RELEASE_BYTES and hasattr(os, "posix_fadvise"):
            self._pending_bytes = 0
            # From offset 0, because Linux keeps a folio that is partly outside the range or still being written.
            os.posix_fadvise(self._file.fileno(), 0, self._file.tell(), os.POSIX_FADV_DONTNEED)


def encode_record(record: Struct) -> bytes:
    data = msgspec.msgpack.encode(record)
    return _PREFIX.pack(_MAGIC, len(data), google_crc32c.value(data)) + data


def read_record[R: Struct](file: BinaryIO, record_type: type[R]) -> R:
    magic, size, checksum = _PREFIX.unpack(_read_exactly(file, _PREFIX.size))
    if magic != _MAGIC or size > os.fstat(file.fileno()).st_size:
        raise DecodeError("its prefix is damaged")
    if google_crc32c.value(data := _read_exactly(file, size)) != checksum:
        raise DecodeError("its record does not match its checksum")
    try:
        return msgspec.msgpack.decode(data, type=record_type)
    except msgspec.DecodeError as error:
        raise DecodeError(f"its record is invalid: {error}") from None


def describe_values(values: Sequence[StoredValue]) -> list[ValueRecord]:
    return [ValueRecord(len(value.data), value.header_size) for value in values]


def iterate_chunks(value: StoredValue) -> Iterator[Any]:
    """The bytes of `value`, in host memory. Saving reads a value in no other way."""
    for start in range(0, len(value.data), _CHUNK_BYTES):
        yield value.data[start : start + _CHUNK_BYTES]


def write_values(file: BinaryIO, values: Sequence[StoredValue], on_progress: Callable[[int], None]) -> None:
    """Write the bytes of `values`, and their checksum. `on_progress` gets the size of each chunk."""
    checksum, releaser = 0, _CacheReleaser(file)
    for value in values:
        for chunk in iterate_chunks(value):
            checksum = google_crc32c.extend(checksum, chunk)
            releaser.advance(file.write(chunk))
            on_progress(len(chunk))
    file.write(_CHECKSUM.pack(checksum))


def read_values(file: BinaryIO, records: Sequence[ValueRecord], memory: MemoryManager) -> list[StoredValue]:
    values, checksum, releaser = [], 0, _CacheReleaser(file)
    for record in records:
        if record.size < INLINE_THRESHOLD_BYTES:
            values.append(memory.store_inline(data := _read_exactly(file, record.size)))
            checksum = google_crc32c.extend(checksum, data)
            releaser.advance(record.size)
            continue
        values.append(value := memory.allocate(record.size, record.header_size))
        array = np.frombuffer(value.view, np.uint8)
        for start in range(0, record.size, _CHUNK_BYTES):
            chunk = array[start : start + _CHUNK_BYTES]
            value.prepare_write(start, start + len(chunk))
            if file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                raise DecodeError("it is truncated")
            checksum = google_crc32c.extend(checksum, chunk)
            releaser.advance(len(chunk))
    if _read_exactly(file, _CHECKSUM.size) != _CHECKSUM.pack(checksum):
        raise DecodeError("its values do not match their checksum")
    return values


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) != size:
        raise DecodeError("it is truncated")
    return data
