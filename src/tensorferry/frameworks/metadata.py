"""Refusing an array-like object that carries more than its elements: nulls, a mask, units, labels or metadata."""

import ctypes
import functools
import inspect
from typing import Any, NoReturn

import numpy as np

from tensorferry.errors import Unsupported
from tensorferry.frameworks.capsules import get_capsule_pointer
from tensorferry.values.arrays import Array
from tensorferry.values.recipes import find_slots, read_state

# Attributes that only describe the elements, or mark a tensor as a module's parameter or buffer.
_DESCRIPTIVE_ATTRIBUTES = {"shape", "dtype", "strides", "ndim", "size", "nbytes", "itemsize", "device"}
_DESCRIPTIVE_ATTRIBUTES |= {"is_param", "is_buffer", "persistent"}

# The format strings of the Arrow C data interface whose types NumPy has: numbers, strings and naive times.
_PLAIN_ARROW_FORMATS = {*"bcCsSiIlLefgzZuU", "vz", "vu", "tdD", "tdm"}
_PLAIN_ARROW_FORMATS |= {name for unit in "smun" for name in (f"ts{unit}:", f"tD{unit}")}

_get_slots: Any = functools.lru_cache(maxsize=256)(find_slots)


class _ArrowSchema(ctypes.Structure):
    _fields_ = (
        ("format", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("metadata", ctypes.c_void_p),
        ("flags", ctypes.c_int64),
        ("n_children", ctypes.c_int64),
        ("children", ctypes.c_void_p),
        ("dictionary", ctypes.c_void_p),
        ("release", ctypes.PYFUNCTYPE(None, ctypes.c_void_p)),
        ("private_data", ctypes.c_void_p),
    )


# The first member of an ArrowArrayStream.
_GetSchema = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def check_subclass(tensor: Any, remedy: str) -> None:
    """Refuse an instance of a tensor subclass that has attributes of its own."""
    if names := _list_attributes(tensor):
        _raise_lossy(tensor, f"its attributes {', '.join(names[:8])}", remedy)


def check_wrapper(value: Any) -> None:
    """Refuse another library's object that has state besides one attribute for its elements, or Arrow metadata."""
    if len(names := _list_attributes(value)) > 1:
        _raise_lossy(value, f"its attributes besides the elements (it has {', '.join(names[:8])})")
    if hasattr(value, "__arrow_c_array__") or hasattr(value, "__arrow_c_stream__"):
        null_count = getattr(value, "null_count", 0)
        if loss := _find_arrow_loss(value):
            _raise_lossy(value, loss)
        if null_count := null_count() if callable(null_count) else null_count:
            _raise_lossy(value, f"its nulls (null_count={null_count})", "fill_null")


def check_dtype(value: Any, array: Array) -> None:
    """Refuse an object that declares another dtype than its array has, such as a category or a zoned time."""
    dtype = getattr(value, "dtype", None)
    if dtype is None or isinstance(dtype, np.dtype):
        return
    if array.dtype.name not in str(dtype).lower():
        _raise_lossy(value, f"its dtype {dtype!s:.80}")


def _list_attributes(value: Any) -> list[str]:
    state = read_state(value, _get_slots(type(value)))
    return [
        name
        for name, item in state.items()
        if item is not None and not inspect.isroutine(item) and name.lstrip("_") not in _DESCRIPTIVE_ATTRIBUTES
    ]


def _find_arrow_loss(value: Any) -> str:
    if hasattr(value, "__arrow_c_array__"):
        capsule, _ = value.__arrow_c_array__()
        return _describe_arrow_loss(_ArrowSchema.from_address(get_capsule_pointer(capsule, b"arrow_schema")))
    capsule, schema = value.__arrow_c_stream__(), _ArrowSchema()
    stream = get_capsule_pointer(capsule, b"arrow_array_stream")
    if _GetSchema.from_address(stream)(stream, ctypes.addressof(schema)):
        return "its Arrow schema, which cannot be read"
    try:
        return _describe_arrow_loss(schema)
    finally:
        schema.release(ctypes.addressof(schema))


def _describe_arrow_loss(schema: _ArrowSchema) -> str:
    if schema.n_children:
        return "its columns or nested lists"
    if schema.dictionary or schema.metadata:
        return "its categories or Arrow metadata"
    return "" if schema.format.decode() in _PLAIN_ARROW_FORMATS else f"its Arrow type {schema.format.decode()!r}"


def _raise_lossy(value: Any, loss: str, remedy: str = "np.asarray") -> NoReturn:
    raise Unsupported(
        f"as a tensor, this {type(value).__qualname__} would lose {loss}; convert it with `{remedy}`, "
        "or register its class with encode= and decode="
    )
