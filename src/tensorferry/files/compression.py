"""Streaming gzip and zlib decompression that delivers every byte before a corruption."""

import io
import zlib
from collections.abc import Iterator
from typing import Any

from tensorferry.errors import DecodeError

BUFFER_BYTES = 1 << 18

_INPUT_CHUNK_BYTES = 1 << 15
# With this `wbits`, zlib accepts both a gzip and a zlib header.
_AUTOMATIC_HEADER = 32 + zlib.MAX_WBITS
_GZIP_MAGIC = b"\x1f\x8b"


def is_compressed(prefix: bytes) -> bool:
    """Whether `prefix` starts with a gzip header (RFC 1952) or a zlib header (RFC 1950)."""
    is_zlib = len(prefix) >= 2 and prefix[0] & 0x8F == zlib.DEFLATED and int.from_bytes(prefix[:2]) % 31 == 0
    return is_zlib or prefix.startswith(_GZIP_MAGIC)


class DecompressingReader(io.RawIOBase):
    """The decompressed bytes of `prefix` and the rest of `stream`. Concatenated members are read in turn."""

    def __init__(self, stream: io.BufferedIOBase, prefix: bytes) -> None:
        self._chunks = filter(None, _decompress(stream, prefix))
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        pending = self._pending or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(pending))
        buffer[:count], self._pending = pending[:count], pending[count:]
        return count


def _decompress(stream: io.BufferedIOBase, data: bytes) -> Iterator[bytes]:
    while data:
        decompressor = zlib.decompressobj(_AUTOMATIC_HEADER)
        while not decompressor.eof:
            snapshot = decompressor.copy()
            try:
                output = decompressor.decompress(data, BUFFER_BYTES)
            except zlib.error as error:
                yield from _decompress_until_error(snapshot, data)
                raise DecodeError(f"the compressed data is corrupt ({error})") from None
            if not (data or output or decompressor.eof):
                raise DecodeError("the file is truncated: it ends inside the compressed data")
            yield output
            data = decompressor.unused_data or decompressor.unconsumed_tail or stream.read(_INPUT_CHUNK_BYTES)


def _decompress_until_error(decompressor: Any, data: bytes) -> Iterator[bytes]:
    """zlib discards the output of a call that fails, so that call is repeated one byte at a time."""
    try:
        for index in range(len(data)):
            yield decompressor.decompress(data[index : index + 1])
    except zlib.error:
        return
