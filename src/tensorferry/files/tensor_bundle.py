"""The tensors of a TensorFlow checkpoint, given its index table and its data shards."""

import functools
import math
import struct
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from tensorferry import codec, protos
from tensorferry.codec import wire
from tensorferry.codec.tensor_proto import dense, strings
from tensorferry.errors import DecodeError, Error, Unsupported
from tensorferry.files.checksums import compute_crc, extend_crc, mask_crc
from tensorferry.memory.copy_pool import run_tasks
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, empty
from tensorferry.values.text import format_abridged

_messages = protos.load("checkpoint")
_BUNDLE_VERSION = 1
_SLICE_KEY_PREFIX = b"\0"
_CHECKSUM_BYTES = 4
_POINTER_BYTES = 8
# From this size on, a checksum is computed on the thread pool.
_PARALLEL_THRESHOLD_BYTES = 1 << 18


class _Shard(NamedTuple):
    name: str
    data: memoryview


def read_tensors(table: dict[bytes, bytes], prefix: str, map_shard: Callable[[str], memoryview]) -> dict[str, Any]:
    """Every tensor by name, with its checksum verified. `map_shard` returns the content of the file of a given name."""
    shard_count = _read_shard_count(table)
    entries = {key: wire.parse_message(_messages.BundleEntry, value) for key, value in table.items() if key}
    shards: dict[int, _Shard] = {}
    stored = {key: entry for key, entry in entries.items() if not entry.slices}
    for entry in stored.values():
        if entry.shard_id not in shards:
            if not 0 <= entry.shard_id < shard_count:
                raise DecodeError(f"the index names shard {entry.shard_id} of {shard_count}")
            name = f"{prefix}.data-{entry.shard_id:05}-of-{shard_count:05}"
            shards[entry.shard_id] = _Shard(name, map_shard(name))
    for key, entry in stored.items():
        shard = shards[entry.shard_id]
        if min(entry.offset, entry.size) < 0 or entry.offset + entry.size > len(shard.data):
            message = f"the file is truncated: it has {len(shard.data):,} bytes, and the tensor needs {entry.size:,}"
            raise DecodeError(message).add_context(_format_location(key, entry, shard))
    # Entries that overlap could make time and memory quadratic in the size of the files.
    if sum(entry.size for entry in stored.values()) > sum(len(shard.data) for shard in shards.values()):
        raise DecodeError("the index assigns the same bytes to several tensors")

    values: dict[bytes, Any] = {}
    large_keys = {key for key, entry in stored.items() if entry.size >= _PARALLEL_THRESHOLD_BYTES}

    def read_entry(key: bytes) -> None:
        entry = stored[key]
        shard = shards[entry.shard_id]
        try:
            values[key] = _read_entry(entry, shard.data[entry.offset : entry.offset + entry.size])
        except Error as error:
            raise error.add_context(_format_location(key, entry, shard)) from None

    for key in stored:
        if key not in large_keys:
            read_entry(key)
    run_tasks(functools.partial(read_entry, key) for key in stored if key in large_keys)

    tensors = {}
    for key, entry in entries.items():
        if entry.slices:
            try:
                values[key] = _assemble_slices(key, entry, values)
            except Error as error:
                raise error.add_context(f"partitioned tensor {_format_key(key)}") from None
        if not key.startswith(_SLICE_KEY_PREFIX):
            tensors[key.decode(errors="backslashreplace")] = values[key]
    return tensors


def _format_key(key: bytes) -> str:
    name = key[1:].partition(b"\0\1")[0] if key.startswith(_SLICE_KEY_PREFIX) else key
    return format_abridged(name.decode(errors="backslashreplace"))


def _format_location(key: bytes, entry: Any, shard: _Shard) -> str:
    return f"tensor {_format_key(key)} at offset {entry.offset} of {shard.name}"


def _read_shard_count(table: dict[bytes, bytes]) -> int:
    if b"" not in table:
        raise DecodeError("the index has no header entry")
    header = wire.parse_message(_messages.BundleHeader, table[b""])
    if header.version.min_consumer > _BUNDLE_VERSION:
        raise Unsupported(f"it needs a reader of bundle version {header.version.min_consumer}, and this is version 1")
    if header.endianness:
        raise Unsupported("it was written on a big-endian machine")
    return int(header.num_shards)


def _read_entry(entry: Any, data: memoryview) -> Any:
    if entry.dtype == dtypes.DT_VARIANT:
        return _read_variants(entry, data)
    dtype_info = dtypes.BY_TF_ENUM.get(entry.dtype)
    if dtype_info is None:
        raise Unsupported(f"TensorFlow's dtype {entry.dtype} is not a tensor dtype")
    shape = dense.read_shape(entry.shape, dtype_info.numpy.itemsize)
    if dtype_info is dtypes.STRING:
        return _read_strings(entry, data, math.prod(shape)).reshape(shape)
    if len(data) != (expected_size := math.prod(shape) * dtype_info.itemsize):
        raise DecodeError(f"{dtype_info}{list(shape)} needs {expected_size:,} bytes, but the index gives {len(data):,}")
    _verify_checksum(compute_crc(data), entry.crc32c)
    return np.ndarray(shape, dtype_info.numpy, data)


def _verify_checksum(crc: int, expected: int) -> None:
    if mask_crc(crc) != expected:
        raise DecodeError("the checksum does not match")


def _read_strings(entry: Any, data: memoryview, count: int) -> Array:
    """The layout is a varint length for each string, a checksum of the lengths, and then the strings."""
    if not data and not count:
        return np.empty(0, object)
    lengths, lengths_end = strings.read_varints(data, count)
    start = lengths_end + _CHECKSUM_BYTES
    if start + sum(lengths) != len(data):
        raise DecodeError(f"the strings' lengths do not add up to the {len(data):,} bytes that the index gives")
    # The checksum covers each length as a uint32, or as a uint64 if it does not fit, and not as its varint.
    length_format = "".join("Q" if length >> 32 else "I" for length in lengths) if len(data) >> 32 else f"{count}I"
    crc = compute_crc(struct.pack(f"<{length_format}", *lengths))
    _verify_checksum(extend_crc(crc, data[lengths_end:]), entry.crc32c)
    items = (data[begin:end].tobytes() for begin, end in pairwise(accumulate(lengths, initial=start)))
    return np.fromiter(items, object, count)


def _read_variants(entry: Any, data: memoryview) -> Any:
    """Each element is a varint length, a VariantTensorDataProto and a running checksum."""
    message = protos.load("tensor").TensorProto(dtype=entry.dtype, tensor_shape=entry.shape)
    crc = position = 0
    for _ in range(math.prod(dense.read_shape(entry.shape, _POINTER_BYTES))):
        length, start = wire.read_varint(data, position)
        position = start + length + _CHECKSUM_BYTES
        if position > len(data):
            raise DecodeError(f"a variant of {length:,} bytes ends past the {len(data):,} bytes that the index gives")
        # The checksum covers the length as a uint64.
        crc = extend_crc(extend_crc(crc, length.to_bytes(8, "little")), data[start:position])
        message.variant_val.append(bytes(data[start : start + length]))
    _verify_checksum(crc, entry.crc32c)
    return codec.decode(message.SerializeToString())


def _assemble_slices(key: bytes, entry: Any, values: dict[bytes, Any]) -> Array:
    """Join the slices of a partitioned tensor, and remove them from `values`."""
    dtype_info = dtypes.BY_TF_ENUM.get(entry.dtype)
    if dtype_info is None:
        raise Unsupported(f"TensorFlow's dtype {entry.dtype} cannot be partitioned")
    shape = dense.read_shape(entry.shape, dtype_info.numpy.itemsize)
    parts: list[tuple[tuple[slice, ...], Array]] = []
    for slice_message in entry.slices:
        extents = [
            (extent.start, extent.length if extent.HasField("length") else -1) for extent in slice_message.extent
        ]
        part = values.pop(_encode_slice_key(key, extents), None)
        if part is None or len(extents) != len(shape):
            raise DecodeError(f"the index has no slice of rank {len(shape)} with (start, length) = {extents!s:.200}")
        region = tuple(
            slice(start, size if length == -1 else start + length)
            for (start, length), size in zip(extents, shape, strict=True)
        )
        is_inside = all(0 <= axis.start <= axis.stop <= size for axis, size in zip(region, shape, strict=True))
        expected_shape = tuple(axis.stop - axis.start for axis in region)
        if not (
            is_inside and type(part) is np.ndarray and (part.dtype, part.shape) == (dtype_info.numpy, expected_shape)
        ):
            raise DecodeError(f"the slice with (start, length) = {extents} does not fit {dtype_info}{list(shape)}")
        parts.append((region, part))
    # This comes before the allocation, and bounds it by the size of the data.
    if (stored_count := sum(part.size for _, part in parts)) != math.prod(shape):
        raise DecodeError(f"its slices hold {stored_count:,} elements, and shape {shape} has {math.prod(shape):,}")
    if stored_count and _has_overlap([region for region, _ in parts]):
        raise DecodeError("its slices overlap")
    tensor = empty(shape, dtype_info)
    for region, part in parts:
        tensor[region] = part[()]
    return tensor


def _has_overlap(regions: list[tuple[slice, ...]]) -> bool:
    """Mark each region on the grid of all their boundaries, which has far fewer cells than the tensor has elements."""
    axes = [
        sorted({bound for axis in column for bound in (axis.start, axis.stop)}) for column in zip(*regions, strict=True)
    ]
    indexes = [{bound: index for index, bound in enumerate(bounds)} for bounds in axes]
    is_covered = np.zeros([len(bounds) - 1 for bounds in axes], bool)
    for region in regions:
        cells = tuple(slice(index[axis.start], index[axis.stop]) for axis, index in zip(region, indexes, strict=True))
        if is_covered[cells].any():
            return True
        is_covered[cells] = True
    return False


def _encode_slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """The key of one slice in TensorFlow's OrderedCode: 0, the name, the rank, and each start and length."""
    escaped_name = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = len(extents).to_bytes((len(extents).bit_length() + 7) // 8)
    numbers = b"".join(_encode_signed(number) for extent in extents for number in extent)
    return _SLICE_KEY_PREFIX + escaped_name + b"\0\1" + bytes([len(rank)]) + rank + numbers


def _encode_signed(number: int) -> bytes:
    """Big-endian two's complement in the fewest bytes n that leave n bits free, with those top bits inverted."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size)
