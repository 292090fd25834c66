"""TFRecord files: plain, gzip and zlib.

A record is its length (uint64), the length's masked CRC-32C (uint32), the data and the data's masked CRC-32C, all
little-endian. Compression applies to the whole file.
"""

import contextlib
import functools
import glob
import io
import itertools
import math
import os
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tensorferry import codec, frameworks
from tensorferry.codec import wire
from tensorferry.errors import DecodeError, Error, InvalidArgument, LimitExceeded, Unsupported
from tensorferry.files import filesystem, formats
from tensorferry.files.checksums import compute_crc, mask_crc
from tensorferry.files.compression import BUFFER_BYTES, DecompressingReader, is_compressed
from tensorferry.values.arrays import Array
from tensorferry.values.specs import Spec

type AnyPath = str | os.PathLike[str]

# protobuf's limit for a message. It bounds the memory that a small compressed file can claim.
MAX_RECORD_BYTES = 2**31 - 1

_HEADER = struct.Struct("<QI")
_HEADER_BYTES = _HEADER.size
_FOOTER_BYTES = 4
_FRAMING_BYTES = _HEADER_BYTES + _FOOTER_BYTES
# Small, so that most of a large record is read straight into its own memory.
_FILE_BUFFER_BYTES = 1 << 15
# zlib's `wbits` for each `compression`.
_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".zlib": "zlib"}


def read_records(paths: AnyPath | Iterable[AnyPath]) -> Iterator[bytes]:
    """Iterate over the records of TFRecord files, verifying each checksum. Memory use does not grow with the files.

    `paths` is a path or a glob pattern, or a list of them. A pattern's matches are read in sorted order. Each file's
    compression is detected from its content. A corrupt record raises `DecodeError`, after the records before it.
    """
    return itertools.chain.from_iterable(_iterate_files(_expand_paths(paths)))


def _expand_paths(paths: Any) -> list[Path]:
    expanded: list[str] = []
    for path in paths if isinstance(paths, Iterable) and not isinstance(paths, (str, bytes)) else [paths]:
        if not formats.is_path(path):
            raise InvalidArgument(f"paths must be a str, a Path or a list of them, not {type(path).__name__}")
        pattern = os.fsdecode(path)
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise InvalidArgument(f"cannot read {pattern}: no file has this path or matches it as a pattern")
        expanded += matches
    return [*map(Path, expanded)]


def _iterate_files(paths: list[Path]) -> Iterator[list[bytes]]:
    for path in paths:
        with filesystem.translate_errors(f"cannot read {path}"):
            yield from _iterate_file(path)


def _iterate_file(path: Path) -> Iterator[list[bytes]]:
    with io.BufferedReader(io.FileIO(path), _FILE_BUFFER_BYTES) as file:
        status = os.fstat(file.fileno())
        yield from iterate_batches(file, status.st_size if stat.S_ISREG(status.st_mode) else math.inf)


def iterate_batches(stream: io.BufferedIOBase, size: float) -> Iterator[list[bytes]]:
    """The records of a plain or compressed stream, in lists of about `BUFFER_BYTES` whose checksums match.

    `size` is the stream's byte count, or infinite if that is unknown.
    """
    header, offset, index, location = stream.read(_HEADER_BYTES), 0, 0, "offset"
    if _needs_decompression(header):
        stream, size = io.BufferedReader(DecompressingReader(stream, header)), math.inf
        header, location = b"", "decompressed offset"
    while True:
        records: list[bytes] = []
        footers: list[bytes] = []
        error = None
        try:
            _read_batch(stream, header, size - offset, records, footers)
        except Error as read_error:
            error = read_error
        if (valid_count := _count_valid(records, footers)) < len(records):
            error = DecodeError("the checksum of its data does not match")
            del records[valid_count:]
        yield records
        header, index, offset = b"", index + valid_count, offset + valid_count * _FRAMING_BYTES + sum(map(len, records))
        if error:
            raise error.add_context(f"record {index} at {location} {offset}")
        if not records:
            return


def _needs_decompression(header: bytes) -> bool:
    # A plain file's first length may look like a gzip or zlib header, so its checksum decides.
    return _parse_header(header) is None and is_compressed(header)


def _read_batch(
    stream: io.BufferedIOBase, header: bytes, remaining_bytes: float, records: list[bytes], footers: list[bytes]
) -> None:
    """Append records and their footers, unverified. `header` is the first record's, if it has been read already."""
    read, position = stream.read, 0
    while position < BUFFER_BYTES and (header := header or read(_HEADER_BYTES)):
        if (length := _parse_header(header)) is None:
            raise _diagnose_header(header, stream)
        position += length + _FRAMING_BYTES
        if position > remaining_bytes:
            raise _make_truncation_error(length)
        data = read(length) if length <= BUFFER_BYTES else _read_large_record(stream, length, remaining_bytes)
        if len(footer := read(_FOOTER_BYTES)) < _FOOTER_BYTES:
            raise _make_truncation_error(length)
        records.append(data)
        footers.append(footer)
        header = b""


def _count_valid(records: list[bytes], footers: list[bytes]) -> int:
    """How many records come before the first whose checksum does not match."""
    checksums = mask_crc(np.fromiter(map(compute_crc, records), np.uint32, len(records)))
    (invalid,) = (checksums != np.frombuffer(b"".join(footers), "<u4")).nonzero()
    return int(invalid[0]) if len(invalid) else len(records)


@functools.lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> int | None:
    """The length in `header`, or None if it is truncated or its checksum does not match."""
    if len(header) < _HEADER_BYTES:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == mask_crc(compute_crc(header[:8])) else None


def _diagnose_header(header: bytes, stream: io.BufferedIOBase) -> DecodeError:
    if len(header) < _HEADER_BYTES:
        return DecodeError(f"the file is truncated: it ends after {len(header)} bytes of a {_HEADER_BYTES}-byte header")
    filesystem.reject_lfs_pointer(header + stream.read(_HEADER_BYTES))
    return DecodeError("the checksum of its length does not match: the file is corrupt or not a TFRecord file")


def _make_truncation_error(length: int) -> DecodeError:
    return DecodeError(f"the file is truncated: it ends inside this record of {length:,} bytes")


def _read_large_record(stream: io.BufferedIOBase, length: int, size: float) -> bytes:
    if length > MAX_RECORD_BYTES:
        raise LimitExceeded(f"its length of {length:,} bytes is over the limit of {MAX_RECORD_BYTES:,}")
    if size != math.inf:
        return stream.read(length)
    # `read(length)` would allocate `length` bytes before it is known that the stream has them.
    data = io.BytesIO()
    while chunk := stream.read(min(length - data.tell(), BUFFER_BYTES)):
        data.write(chunk)
    return data.getvalue()


def has_record_header(path: Path) -> bool:
    """Whether the file, decompressed if necessary, starts with a valid record header."""
    with path.open("rb") as file, contextlib.suppress(DecodeError):
        header = file.read(_HEADER_BYTES)
        if _needs_decompression(header):
            header = io.BufferedReader(DecompressingReader(file, header)).read(_HEADER_BYTES)
    return _parse_header(header) is not None


def write_records(path: AnyPath, records: Iterable[Any], compression: Literal["gzip", "zlib"] | None = None) -> int:
    """Write a TFRecord file, and return the number of records. On failure, an existing file stays as it was.

    Each record is bytes, another buffer or a protobuf message. `compression` defaults to "gzip" for a name that ends
    in .gz, "zlib" for .zlib, and otherwise none.
    """
    if not formats.is_path(path):
        raise InvalidArgument(f"path must be a str or a Path, not {type(path).__name__}")
    # TensorFlow spells these "GZIP", "ZLIB" and "".
    if compression and str(compression).lower() not in _WINDOW_BITS:
        raise InvalidArgument(f"compression must be 'gzip', 'zlib' or None, not {compression!r:.80}")
    with filesystem.translate_errors(f"cannot write {path}"), filesystem.replace_file(Path(path)) as temporary_path:
        return write_file(temporary_path, records, compression and compression.lower())


def write_file(path: Path, records: Any, compression: str | None = None) -> int:
    compression = compression or _COMPRESSION_BY_SUFFIX.get(path.suffix.lower())
    compressor = zlib.compressobj(wbits=_WINDOW_BITS[compression]) if compression else None
    count = 0
    with path.open("wb", BUFFER_BYTES) as file:
        for record in iterate_serialized(records):
            if len(record) > MAX_RECORD_BYTES:
                raise LimitExceeded(f"record {count} has {len(record):,} bytes, over the limit of {MAX_RECORD_BYTES:,}")
            checksum = mask_crc(compute_crc(record)).to_bytes(_FOOTER_BYTES, "little")
            frames = _encode_header(len(record)), record, checksum
            file.writelines(map(compressor.compress, frames) if compressor else frames)
            count += 1
        if compressor:
            file.write(compressor.flush())
    return count


@functools.lru_cache(maxsize=4096)
def _encode_header(length: int) -> bytes:
    return _HEADER.pack(length, mask_crc(compute_crc(length.to_bytes(8, "little"))))


def iterate_serialized(records: Any) -> Iterator[bytes]:
    """Each item of an iterable of records, or of a string tensor of rank 1, as bytes."""
    items = records
    if frameworks.is_tensor(records):
        array = frameworks.borrow_host(records)
        items = array.tolist() if array.dtype.hasobject and array.ndim == 1 else None
    if not isinstance(items, Iterable) or isinstance(items, (bytes, bytearray, memoryview, str, dict)):
        raise Unsupported(
            f"records must be a list of bytes or a string tensor of rank 1, not {codec.describe(records)}"
        )
    return (item if type(item) is bytes else _serialize_item(item, index) for index, item in enumerate(items))


def _serialize_item(record: Any, index: int) -> bytes:
    try:
        return serialize_record(record)
    except Error as error:
        raise error.add_context(f"record {index}") from None


def serialize_record(record: Any) -> bytes:
    """The bytes of a protobuf message, a buffer or a string tensor of one element."""
    if hasattr(record, "SerializeToString"):
        return bytes(record.SerializeToString())
    return bytes(wire.as_byte_view(record))


def read_file(path: Path) -> Array:
    return np.fromiter(itertools.chain.from_iterable(_iterate_file(path)), object)


def read_spec(path: Path) -> Spec:
    return Spec("string", (sum(map(len, _iterate_file(path))),))
