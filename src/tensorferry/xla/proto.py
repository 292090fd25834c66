"""LiteralProto, to and from buffers. Data that the message holds as raw bytes is borrowed in both directions."""

import functools
import math
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.errors import DecodeError, Unsupported
from tensorferry.memory.buffers import Buffer
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, validate_shape, view_bytes
from tensorferry.values.dtypes import DType
from tensorferry.xla.shapes import ArrayShape, LiteralLeaf, Tree, TreeShape, format_shape, get_tree_shape, is_layout

_TUPLE = 13
# The rest of XLA's PrimitiveType: they hold no data, or XLA itself cannot read them back.
_UNSUPPORTED_TYPES = {14: "opaque", 17: "token", 30: "s1", 31: "u1", 34: "buffer", 35: "f6e3m2fn", 36: "f6e2m3fn"}

_LiteralProto = protos.load("xla").LiteralProto
_FIELDS = _LiteralProto.DESCRIPTOR.fields_by_name
_TUPLE_LITERALS = _FIELDS["tuple_literals"].number
# The fields whose bytes are an array's bytes, each with the wire type of one value that is written on its own.
_WIRE_TYPES = {
    FieldDescriptor.TYPE_FLOAT: wire.FIXED32,
    FieldDescriptor.TYPE_DOUBLE: wire.FIXED64,
    FieldDescriptor.TYPE_BYTES: None,
}
_RAW_FIELDS = {field.number: _WIRE_TYPES[field.type] for field in _FIELDS.values() if field.type in _WIRE_TYPES}


def encode(tree: Tree) -> list[Buffer]:
    """The bytes that XLA writes for this literal."""
    if isinstance(tree, list):
        children = (frame for child in tree for frame in wire.embed_field(_TUPLE_LITERALS, encode(child)))
        return [_encode_shape(get_tree_shape(tree)), *children]
    frames = [_encode_shape_cached(tree.shape), *_encode_data(tree.data, tree.shape.dtype)]
    if any(tree.shape.dynamic):
        frames.append(_LiteralProto(dynamic_sizes=tree.sizes).SerializeToString())
    return frames


def _encode_data(data: Array, dtype: DType) -> list[Buffer]:
    number = _FIELDS[dtype.xla_field].number
    if dtype.kind == "bool":
        # As varints, false and true are the bytes 0 and 1, but a NumPy bool may hold any byte.
        data = data.view(np.uint8) != 0
    elif number not in _RAW_FIELDS:
        return [_LiteralProto(**{dtype.xla_field: data.tolist()}).SerializeToString()]
    return [wire.encode_prefix(number, data.nbytes), view_bytes(data)] if data.size else []


def _encode_shape(shape: TreeShape) -> bytes:
    message = _LiteralProto()
    _write_shape(message.shape, shape)
    return message.SerializeToString()  # type: ignore[no-any-return]


_encode_shape_cached = functools.lru_cache(maxsize=1024)(_encode_shape)


def _write_shape(message: Any, shape: TreeShape) -> None:
    if isinstance(shape, list):
        message.element_type = _TUPLE
        for child in shape:
            _write_shape(message.tuple_shapes.add(), child)
        return
    message.element_type = shape.dtype.xla_enum
    message.dimensions.extend(shape.dimensions)
    message.is_dynamic_dimension.extend(shape.dynamic)
    message.layout.minor_to_major.extend(shape.minor_to_major)
    message.layout.tail_padding_alignment_in_elements = 1


def decode(data: memoryview, expected: TreeShape | None = None) -> Tree:
    """The literal in `data`. An element of a tuple must have the shape that the tuple gave it."""
    message = wire.parse_message(_LiteralProto, _strip_payloads(data))
    if not message.HasField("shape"):
        raise DecodeError("the LiteralProto has no shape")
    # protobuf refuses a shape that is nested deeper than 100, and that bounds this recursion.
    shape = _read_shape(message.shape)
    if expected is not None and shape != expected:
        raise DecodeError(
            f"a tuple's element is {format_shape(shape):.200}, but the tuple declares {format_shape(expected):.200}"
        )
    if not isinstance(shape, list):
        return LiteralLeaf(shape, _read_data(data, message, shape), _read_sizes(message, shape))
    elements: list[Tree] = []
    for number, wire_type, start, end in wire.iterate_fields(data):
        if (number, wire_type) == (_TUPLE_LITERALS, wire.LENGTH):
            if len(elements) == len(shape):
                raise DecodeError(f"a tuple of {len(shape)} holds more literals than that")
            elements.append(decode(data[start:end], shape[len(elements)]))
    if len(elements) != len(shape):
        raise DecodeError(f"a tuple of {len(shape)} holds only {len(elements)} literals")
    return elements


def _strip_payloads(data: memoryview) -> bytearray:
    """The fields that protobuf should parse: all but those that are read in place."""
    stripped, field_start = bytearray(), 0
    for number, _, _, end in wire.iterate_fields(data):
        if number != _TUPLE_LITERALS and number not in _RAW_FIELDS:
            stripped += data[field_start:end]
        field_start = end
    return stripped


def _read_shape(message: Any) -> TreeShape:
    if message.element_type == _TUPLE:
        return [*map(_read_shape, message.tuple_shapes)]
    if message.element_type in _UNSUPPORTED_TYPES:
        raise Unsupported(f"a literal of XLA's type {_UNSUPPORTED_TYPES[message.element_type]} is not a tensor")
    dtype = dtypes.BY_XLA_ENUM.get(message.element_type)
    if dtype is None:
        raise DecodeError(f"{message.element_type} is not an XLA element type")
    if min(message.dimensions, default=0) < 0:
        raise DecodeError(f"a literal's dimension is {min(message.dimensions)}")
    dimensions = validate_shape(message.dimensions, dtype.itemsize)
    rank = len(dimensions)
    minor_to_major = tuple(message.layout.minor_to_major)
    if not message.HasField("layout"):
        raise DecodeError("a literal's shape has no layout")
    if not is_layout(minor_to_major, rank):
        raise DecodeError(f"minor_to_major {minor_to_major!s:.200} is not an order of {rank} dimensions")
    if message.layout.element_size_in_bits:
        raise DecodeError("a literal's elements are never packed, but its layout sets element_size_in_bits")
    dynamic = tuple(message.is_dynamic_dimension) or (False,) * rank
    if len(dynamic) != rank:
        raise DecodeError(f"is_dynamic_dimension has {len(dynamic)} entries for {rank} dimensions")
    return ArrayShape(dtype, dimensions, minor_to_major, dynamic)


def _read_data(data: memoryview, message: Any, shape: ArrayShape) -> Array:
    dtype, count = shape.dtype, math.prod(shape.dimensions)
    number = _FIELDS[dtype.xla_field].number
    if number in _RAW_FIELDS:
        payload = _read_payload(data, number)
        if len(payload) != count * dtype.itemsize:
            raise DecodeError(f"{shape} needs {count * dtype.itemsize} bytes in {dtype.xla_field}, not {len(payload)}")
        array = np.frombuffer(payload, dtype.numpy)
    else:
        values = getattr(message, dtype.xla_field)
        if len(values) != count:
            raise DecodeError(f"{shape} needs {count} values in {dtype.xla_field}, not {len(values)}")
        array = np.array(values, dtype.numpy)
    array.setflags(write=False)
    return array


def _read_payload(data: memoryview, field_number: int) -> Buffer:
    """A raw field's bytes by protobuf's rules: the last `bytes` value wins, and runs of floats are joined."""
    unpacked = _RAW_FIELDS[field_number]
    payload: Buffer = b""
    for number, wire_type, start, end in wire.iterate_fields(data):
        if number != field_number or wire_type not in (wire.LENGTH, unpacked):
            continue
        if unpacked is not None and (end - start) % (4 if unpacked == wire.FIXED32 else 8):
            raise DecodeError(f"a run of {end - start} bytes does not hold whole floats")
        if unpacked is None or not payload:
            payload = data[start:end]
        else:
            payload = payload if isinstance(payload, bytearray) else bytearray(payload)
            payload += data[start:end]
    return payload


def _read_sizes(message: Any, shape: ArrayShape) -> tuple[int, ...]:
    if not any(shape.dynamic):
        return shape.dimensions
    sizes = tuple(message.dynamic_sizes)
    if len(sizes) != len(shape.dimensions) or not all(
        0 <= size <= bound if dynamic else size == bound
        for size, bound, dynamic in zip(sizes, shape.dimensions, shape.dynamic, strict=True)
    ):
        raise DecodeError(f"dynamic_sizes {sizes!s:.200} do not fit {shape}")
    return sizes
