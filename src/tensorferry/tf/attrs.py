"""Python values as an op's attrs."""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry import protos
from tensorferry.codec import encode_tensor
from tensorferry.errors import Error, InvalidArgument
from tensorferry.tf.tensors import as_tensor, resolve_dtype_number

_messages = protos.load("op")
_Shape = protos.load("tensor").TensorShapeProto


def _convert_string(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(memoryview(value))


def _convert_bool(value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError
    return bool(value)


def _convert_float(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError
    return float(value)


def _convert_shape(sizes: Any) -> Any:
    if sizes is None:
        return _Shape(unknown_rank=True)
    dims = [-1 if size is None else operator.index(size) for size in sizes]
    if min(dims, default=0) < -1:
        raise ValueError
    return _Shape(dim=[{"size": size} for size in dims])


# For each attr type that an OpDef names: the field of AttrValue, and what makes its value.
_ATTR_TYPES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "string": ("s", _convert_string),
    "int": ("i", operator.index),
    "float": ("f", _convert_float),
    "bool": ("b", _convert_bool),
    "type": ("type", resolve_dtype_number),
    "shape": ("shape", _convert_shape),
    "tensor": ("tensor", lambda value: b"".join(encode_tensor(as_tensor(value)))),
    "func": ("func", lambda name: _messages.NameAttrList(name=name)),
}
_ATTR_TYPE_BY_CLASS = (
    (bool | np.bool_, "bool"),
    (numbers.Integral, "int"),
    (numbers.Real, "float"),
    (str | bytes, "string"),
)


def make_attr(attr_type: str, value: Any) -> Any:
    """An AttrValue of `attr_type`, as an OpDef writes it: `int`, `list(type)`."""
    element = attr_type.removeprefix("list(").removesuffix(")")
    field, convert = _ATTR_TYPES[element]
    try:
        if element == attr_type:
            return _messages.AttrValue(**{field: convert(value)})
        if isinstance(value, (str, bytes)):
            raise TypeError
        return _messages.AttrValue(list={field: [convert(item) for item in value]})
    except Error:
        raise
    except TypeError, ValueError, OverflowError:
        raise InvalidArgument(f"it must be {attr_type}, not {value!r:.80}") from None


def infer_attr_type(value: Any) -> str:
    """The type of an attr that the op table lacks, from its Python type."""
    if isinstance(value, (list, tuple)):
        if any(isinstance(item, (list, tuple)) for item in value):
            return "list(shape)"
        return f"list({infer_attr_type(value[0]) if value else 'int'})"
    if isinstance(value, np.ndarray):
        return "tensor"
    return next((attr_type for classes, attr_type in _ATTR_TYPE_BY_CLASS if isinstance(value, classes)), "type")
