"""Readers and writers for each variant type name."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorferry.codec import wire
from tensorferry.codec.nest import layouts
from tensorferry.codec.tensor_proto import composites, dense, strings, tensors
from tensorferry.errors import DecodeError, InvalidArgument, Unsupported
from tensorferry.values import dtypes, nests
from tensorferry.values.arrays import check_rank, view_bytes
from tensorferry.values.composites import Ragged
from tensorferry.values.kinds import COMPOSITES
from tensorferry.values.limits import MAX_VARIANTS
from tensorferry.values.variants import OptionalValue, TensorList, Wrapped

# A variant's type name, its metadata and its tensors.
type Parts = tuple[str, bytes, Sequence[Any]]

_RAGGED = "RaggedTensorVariant"
_LIST = "tensorflow::TensorList"
_OPTIONAL = "tensorflow::data::Optional"
_TENSOR = "tensorflow::Tensor"

# A TensorList's max_num_elements is an int32, and -1 stands for none.
_NO_MAX_SIZE = 2**64 - 1
_LIST_DTYPES = {0: "", **tensors.OPAQUE_DTYPES} | {number: info.name for number, info in dtypes.BY_TF_ENUM.items()}
_LIST_DTYPE_NUMBERS = {name: number for number, name in _LIST_DTYPES.items()}


def _write_composite(value: Any) -> Parts:
    if type(value) is Ragged and value.as_variant:
        return _RAGGED, b"", [*composites.get_row_splits(value), value.flat_values]
    return composites.TYPE_NAME, *composites.write(value)


def _read_ragged(metadata: memoryview, parts: list[Any]) -> Ragged | Wrapped:
    if not parts:
        raise DecodeError("a RaggedTensorVariant has no tensors")
    *splits, values = parts
    return composites.stack_ragged(values, splits, as_variant=True) if splits else Wrapped(values, _RAGGED)


def _read_wrapped(metadata: memoryview, parts: list[Any]) -> Wrapped:
    if len(parts) != 1:
        raise DecodeError(f"a {_TENSOR} variant holds one tensor, not {len(parts)}")
    return Wrapped(parts[0], _TENSOR)


def _write_optional(optional: OptionalValue) -> Parts:
    return _OPTIONAL, bytes([optional.components is not None]), optional.components or ()


def _read_optional(metadata: memoryview, parts: list[Any]) -> OptionalValue:
    if len(metadata) != 1 or metadata[0] > 1:
        raise DecodeError("an Optional's metadata is one byte, 0 or 1")
    return OptionalValue(tuple(parts) if metadata[0] else None)


def _write_list(value: TensorList) -> Parts:
    if value.dtype not in _LIST_DTYPE_NUMBERS:
        raise Unsupported(f"TensorFlow has no dtype {value.dtype!r:.80}")
    if (value.max_size or 0) >= 2**31:
        raise Unsupported(f"TensorFlow holds a TensorList's max_size in an int32; pass None, not {value.max_size}")
    actual = {dtypes.from_numpy(element.dtype).name for element in value.elements if type(element) is np.ndarray}
    if value.dtype and (others := actual - {value.dtype}):
        raise Unsupported(f"a TensorList of {value.dtype} holds {min(others)}; set its dtype to that of its elements")
    unset = [index for index, element in enumerate(value.elements) if element is None]
    max_size = _NO_MAX_SIZE if value.max_size is None else value.max_size
    numbers = strings.write_varints([len(unset), *unset, _LIST_DTYPE_NUMBERS[value.dtype], max_size])
    if value.element_shape is None:
        shape = dense.messages.TensorShapeProto(unknown_rank=True).SerializeToString()
    else:
        shape = dense.encode_shape(value.element_shape)
    return _LIST, numbers + shape, [element for element in value.elements if element is not None]


def _read_list(metadata: memoryview, parts: list[Any]) -> TensorList:
    unset_count, start = wire.read_varint(metadata, 0)
    if unset_count > MAX_VARIANTS:
        raise DecodeError(f"a TensorList has {unset_count} unset elements, and the limit is {MAX_VARIANTS}")
    (*indices, dtype, max_size), size = strings.read_varints(metadata[start:], unset_count + 2)
    length, unset = len(parts) + unset_count, set(indices)
    if len(unset) != unset_count or max(unset, default=-1) >= length:
        raise DecodeError("a TensorList's unset indices repeat or are out of range")
    if dtype not in _LIST_DTYPES:
        raise DecodeError(f"a TensorList has the unknown dtype {dtype}")
    shape = wire.parse_message(dense.messages.TensorShapeProto, metadata[start + size :])
    check_rank(len(shape.dim))
    element_shape = None if shape.unknown_rank else tuple(None if dim.size == -1 else dim.size for dim in shape.dim)
    remaining = iter(parts)
    elements = [None if index in unset else next(remaining) for index in range(length)]
    return TensorList(elements, _LIST_DTYPES[dtype], element_shape, None if max_size >= 2**31 else max_size)


def _read_nest(metadata: memoryview, parts: list[Any]) -> Any:
    """A nest that another protobuf writer has framed in its own way."""
    layout = layouts.read_metadata(metadata)
    blob = parts[0] if len(parts) == 1 else None
    if not (isinstance(blob, np.ndarray) and blob.dtype == np.uint8 and blob.shape == (layout.table.size,)):
        raise DecodeError(f"a nest's payloads must be one uint8 tensor of {layout.table.size} bytes, as its table says")
    return nests.rebuild(layout.tree.structure, layout.order_leaves(layouts.load(layout.table, view_bytes(blob))))


READERS: dict[str, Callable[[memoryview, list[Any]], Any]] = {
    "": lambda metadata, parts: None,
    composites.TYPE_NAME: composites.read,
    layouts.TYPE_NAME: _read_nest,
    _RAGGED: _read_ragged,
    _LIST: _read_list,
    _OPTIONAL: _read_optional,
    _TENSOR: _read_wrapped,
}

WRITERS: dict[type, Callable[[Any], Parts]] = {
    **dict.fromkeys(COMPOSITES, _write_composite),
    TensorList: _write_list,
    OptionalValue: _write_optional,
    Wrapped: lambda wrapped: (wrapped.type_name, b"", [wrapped.tensor]),
}


def read(variant: tensors.OpenVariant, parts: list[Any]) -> Any:
    """The value of a variant of a known type, given its decoded tensors."""
    try:
        return READERS[variant.type_name](variant.metadata, parts)
    except InvalidArgument as error:
        if type(error) is not InvalidArgument:
            raise
        raise DecodeError(f"a {variant.type_name} is not valid: {error}") from None
