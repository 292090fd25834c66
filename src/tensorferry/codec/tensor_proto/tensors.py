"""Reading any TensorProto by the rules of TensorFlow's C++: typed fields, the fill rule, fields in any order."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from tensorferry.codec import wire
from tensorferry.codec.tensor_proto import dense, strings
from tensorferry.errors import DecodeError, InvalidArgument, LimitExceeded
from tensorferry.values import arrays, dtypes
from tensorferry.values.arrays import Array, Shape
from tensorferry.values.dtypes import DT_RESOURCE, DT_VARIANT, DType
from tensorferry.values.limits import MAX_EXPANSION, MAX_VARIANTS
from tensorferry.values.variants import Opaque

# A writer's message has few fields unless it repeats one, and then protobuf reads them faster than we can.
_MAX_SCANNED_FIELDS = 16

# The most that a byte of input becomes without the fill rule: a varint becomes an int64, an empty string a pointer.
_MAX_GROWTH = 8
_POINTER_BYTES = 8
_UINT8 = np.dtype(np.uint8)

_FIELD_NUMBERS = {field.name: field.number for field in dense.messages.TensorProto.DESCRIPTOR.fields}
# What each typed field holds. Those of fixed width can be viewed where they are stored.
_FIXED_FIELDS = {"float_val": "<f4", "double_val": "<f8", "scomplex_val": "<f4", "dcomplex_val": "<f8"}
_VARINT_FIELDS = {
    "int_val": "i4",
    "half_val": "i4",
    "int64_val": "i8",
    "uint32_val": "u4",
    "uint64_val": "u8",
    "bool_val": "?",
}
_VIEWED_WIDTHS = {_FIELD_NUMBERS[name]: np.dtype(dtype).itemsize for name, dtype in _FIXED_FIELDS.items()}
_VIEWED_WIDTHS |= {_FIELD_NUMBERS[name]: 1 for name in ("tensor_content", "float8_val", "variant_val")}

# The typed field of each dtype whose elements are stored there as they are in memory.
PACKED_FIELDS = {
    dtype_info: _FIELD_NUMBERS[dtype_info.tf_field] for dtype_info in dtypes.ALL if dtype_info.tf_field in _FIXED_FIELDS
}

# protobuf reads a long run of varints twice as fast in chunks of this size, which cause no page faults.
_CHUNK_BYTES = 1 << 15
_CHUNKED_FIELDS = {_FIELD_NUMBERS[name]: name for name in _VARINT_FIELDS}

OPAQUE_DTYPES = {DT_RESOURCE: "resource", DT_VARIANT: "variant"}


class DecodeBudget:
    """The bytes and variants that one `decode` call may still allocate."""

    __slots__ = ("bytes", "limit", "variants")

    def __init__(self, input_size: int, max_bytes: int | None = None) -> None:
        if max_bytes is not None and not (isinstance(max_bytes, (int, np.integer)) and max_bytes >= 0):
            raise InvalidArgument(f"max_bytes is a number of bytes, not {max_bytes!r:.80}")
        self.limit = self.bytes = input_size * _MAX_GROWTH + MAX_EXPANSION if max_bytes is None else int(max_bytes)
        self.variants = MAX_VARIANTS

    def consume(self, size: int) -> None:
        """Account for a tensor of `size` bytes, before it is made."""
        self.bytes -= size
        if self.bytes < 0:
            raise LimitExceeded(
                f"the value takes at least {self.limit - self.bytes} bytes, and max_bytes allows {self.limit}"
            )

    def consume_variants(self, count: int) -> None:
        """Account for `count` variants, or tensors inside them."""
        self.variants -= count
        if self.variants < 0:
            raise LimitExceeded(f"the value has more than {MAX_VARIANTS} variants and tensors inside them")


@dataclass(slots=True)
class OpenTensor:
    """A TensorProto with validated dtype and shape, and unread data."""

    data: memoryview
    tf_enum: int
    shape: Shape
    message: Any
    viewed: dict[int, memoryview]
    """The fields, by number, that were kept from protobuf so that it would not copy them."""

    def get_field(self, name: str) -> Any:
        """The field's view from `viewed`, else its value in `message`."""
        view = self.viewed.get(_FIELD_NUMBERS[name])
        return getattr(self.message, name) if view is None else view


def open_tensor(data: memoryview) -> OpenTensor:
    """Parse a TensorProto except for its large fields."""
    message, viewed = _parse_without_payloads(data)
    dtype_info = dtypes.BY_TF_ENUM.get(message.dtype)
    if dtype_info is None and message.dtype not in OPAQUE_DTYPES:
        cause = f"the unknown dtype {message.dtype}" if message.dtype else "no dtype"
        raise DecodeError(f"the TensorProto has {cause}")
    shape = dense.read_shape(message.tensor_shape, dtype_info.numpy.itemsize if dtype_info else _POINTER_BYTES)
    return OpenTensor(data, message.dtype, shape, message, viewed)


def _parse_without_payloads(data: memoryview) -> tuple[Any, dict[int, memoryview]]:
    fields = [*islice(wire.iterate_fields(data), _MAX_SCANNED_FIELDS + 1)]
    numbers = [field[0] for field in fields]
    viewed: dict[int, memoryview] = {}
    remainder: list[memoryview] = []
    remainder_start = previous_end = 0
    for number, wire_type, start, end in fields if len(fields) <= _MAX_SCANNED_FIELDS else ():
        width = _VIEWED_WIDTHS.get(number) or (number in _CHUNKED_FIELDS and end - start > _CHUNK_BYTES)
        if width and wire_type == wire.LENGTH and numbers.count(number) == 1 and (end - start) % width == 0:
            viewed[number] = data[start:end]
            remainder.append(data[remainder_start:previous_end])
            remainder_start = end
        previous_end = end
    stripped = b"".join([*remainder, data[remainder_start:]]) if remainder else data
    return wire.parse_message(dense.messages.TensorProto, stripped), viewed


def read_array(tensor: OpenTensor, budget: DecodeBudget) -> Array:
    """A dense or string tensor: a view of the message where it holds the array as it is."""
    array = _read_elements(tensor, budget)
    if tensor.tf_enum != dtypes.STRING.tf_enum or (dtype := strings.read_numpy_dtype(tensor.message)) is None:
        return array
    if dtype.kind in "SU":
        arrays.check_sizes(array.shape, dtype.itemsize)
        budget.consume(array.size * dtype.itemsize)
    return strings.restore_dtype(array, dtype)


def _read_elements(tensor: OpenTensor, budget: DecodeBudget) -> Array:
    dtype_info, count = dtypes.BY_TF_ENUM[tensor.tf_enum], math.prod(tensor.shape)
    budget.consume(count * dtype_info.numpy.itemsize)
    content = tensor.get_field("tensor_content")
    for number, run in tensor.viewed.items():
        if number in _CHUNKED_FIELDS and (content or not count or _CHUNKED_FIELDS[number] != dtype_info.tf_field):
            _read_packed_varints(run, _UINT8, 0)  # Unused, but it must parse.
    if not count:
        return arrays.empty(tensor.shape, dtype_info)
    if dtype_info is dtypes.STRING:
        values = _read_strings(tensor, content, count, budget)
    elif content:
        if len(content) != (size := count * dtype_info.itemsize):
            raise DecodeError(f"{dtype_info}{list(tensor.shape)} takes {size} bytes; tensor_content has {len(content)}")
        if dtype_info.kind == "bool":
            dense.check_bools(memoryview(content))
        values = np.frombuffer(content, dtype_info.numpy)
    else:
        values = _read_typed_field(tensor.get_field(dtype_info.tf_field), dtype_info, count)
    values = values[:count] if len(values) >= count else _apply_fill_rule(values, count, dtype_info)
    return values.reshape(tensor.shape)


def _read_strings(tensor: OpenTensor, content: Any, count: int, budget: DecodeBudget) -> Array:
    items = strings.split_content(bytes(content), count) if content else tensor.message.string_val[:count]
    # A repeated string is stored once here, but another framework would hold every copy.
    budget.consume(len(tensor.data) + (count - len(items)) * len(items[-1]) if items else 0)
    return np.fromiter(items, object, len(items))


def _read_packed_varints(run: memoryview, dtype: np.dtype[Any], max_count: int) -> Array:
    """The first `max_count` varints of a packed field, truncated to `dtype`."""
    numbers = arrays.allocate_aligned((min(max_count, len(run)),), dtype)
    start = filled = 0
    while start < len(run):
        _, end = wire.read_varint(run, min(start + _CHUNK_BYTES, len(run) - 1))
        chunk = wire.parse_message(dense.messages.VarintRun, wire.encode_prefix(1, end - start) + run[start:end]).values
        values = np.asarray(chunk, np.uint64)[: len(numbers) - filled]
        numbers[filled : filled + len(values)] = values
        start, filled = end, filled + len(values)
    return numbers[:filled]


def _read_typed_field(field: Any, dtype_info: DType, count: int) -> Array:
    if dtype_info.tf_field in _VARINT_FIELDS:
        # Integers are truncated as in C, and `half_val` holds bit patterns.
        stored_dtype = dtype_info.numpy if dtype_info.kind == "bool" else np.dtype(f"u{dtype_info.itemsize}")
        if isinstance(field, memoryview):
            bits = _read_packed_varints(field, stored_dtype, count)
        else:
            bits = np.asarray(field, _VARINT_FIELDS[dtype_info.tf_field]).astype(stored_dtype)
        if dtype_info.bits < 8:
            bits &= (1 << dtype_info.bits) - 1
        return bits.view(dtype_info.numpy)
    if not isinstance(field, (memoryview, bytes)):
        field = arrays.view_bytes(np.asarray(field, _FIXED_FIELDS[dtype_info.tf_field]))
    # Half of a complex number at the end is dropped.
    return np.frombuffer(field, dtype_info.numpy, len(field) // dtype_info.itemsize)


def _apply_fill_rule(values: Array, count: int, dtype_info: DType) -> Array:
    """The fill rule: the last value repeats, and with none every element is zero or empty."""
    filled = arrays.empty(count, dtype_info)
    if len(values):
        filled[: len(values)] = values
        filled[len(values) :] = values[-1:]
    elif dtype_info is not dtypes.STRING:
        filled.view(np.uint8).fill(0)
    return filled


def read_variant_entries(tensor: OpenTensor, budget: DecodeBudget) -> list[memoryview]:
    """The VariantTensorDataProto of each element that a variant tensor states. Any after those are empty."""
    count = math.prod(tensor.shape)
    budget.consume_variants(count)
    budget.consume(count * _POINTER_BYTES)
    if count and (content := tensor.get_field("tensor_content")):
        return strings.split_content(memoryview(content), count)
    entries = tensor.get_field("variant_val")
    return [entries][:count] if isinstance(entries, memoryview) else [memoryview(entry) for entry in entries[:count]]


@dataclass(slots=True)
class OpenVariant:
    """The parts of a VariantTensorDataProto."""

    type_name: str
    metadata: memoryview
    tensors: list[memoryview]


def open_variant(entry: memoryview, budget: DecodeBudget) -> OpenVariant:
    type_name = metadata = entry[:0]
    tensors = []
    for number, wire_type, start, end in wire.iterate_fields(entry):
        if wire_type != wire.LENGTH:
            continue
        if number == 1:
            type_name = entry[start:end]
        elif number == 2:
            metadata = entry[start:end]
        elif number == 3:
            budget.consume_variants(1)
            tensors.append(entry[start:end])
    return OpenVariant(str(type_name, "utf-8", "backslashreplace"), metadata, tensors)


def to_opaque(tensor: OpenTensor, type_name: str, budget: DecodeBudget) -> Opaque:
    """A resource or variant tensor, kept as its bytes."""
    budget.consume(len(tensor.data))
    return Opaque(OPAQUE_DTYPES[tensor.tf_enum], tensor.shape, type_name, tensor.data.tobytes())
