"""A user's values as tensors that TensorFlow can read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorferry.errors import CastError, Error, Unsupported
from tensorferry.frameworks import borrow_host, is_composite, is_tensor
from tensorferry.values import casts, dtypes
from tensorferry.values.arrays import MAX_RANK, Array, convert_lists, normalize
from tensorferry.values.casts import Casts
from tensorferry.values.composites import Composite, IndexedSlices, Ragged, Sparse
from tensorferry.values.dtypes import DT_RESOURCE, DT_VARIANT, DType
from tensorferry.values.variants import Opaque, OptionalValue, TensorList, Variants, Wrapped

_VARIANTS = (Ragged, Sparse, IndexedSlices, Composite, Opaque, OptionalValue, TensorList, Variants, Wrapped)
_SCALARS = (bool, int, float, complex, str, bytes)
_OTHER_DTYPES = {DT_RESOURCE: "resource", DT_VARIANT: "variant"}
_OTHER_NUMBERS = {name: number for number, name in _OTHER_DTYPES.items()}


def get_dtype_name(number: int) -> str | None:
    """The name of TensorFlow's DataType `number`, if we know it."""
    dtype_info = dtypes.BY_TF_ENUM.get(number)
    return dtype_info.name if dtype_info else _OTHER_DTYPES.get(number)


def resolve_dtype_number(dtype: Any) -> int:
    """TensorFlow's DataType for a dtype of any framework, or its name."""
    name = getattr(dtype, "name", dtype)
    if isinstance(name, str) and name in _OTHER_NUMBERS:
        return _OTHER_NUMBERS[name]
    dtype_info = dtypes.resolve(dtype)
    if not dtype_info.tf_enum:
        raise Unsupported(f"TensorFlow has no {dtype_info}: convert it with cast={{{dtype_info.name!r}: 'float32'}}")
    return dtype_info.tf_enum


def get_dtype_number(tensor: Any) -> int:
    """The DataType of a result of `as_tensor`."""
    if isinstance(tensor, np.ndarray):
        return resolve_dtype_number(dtypes.BY_NUMPY[tensor.dtype])
    return resolve_dtype_number(tensor.dtype) if isinstance(tensor, Opaque) else DT_VARIANT


def is_untyped(value: Any) -> bool:
    """Whether `value` is made of Python's scalars, which have no dtype of their own."""
    first = _get_first_leaf(value)
    return isinstance(first, (*_SCALARS, list, tuple)) and not isinstance(first, np.number)


def _get_first_leaf(value: Any) -> Any:
    for _ in range(MAX_RANK + 1):
        if not (isinstance(value, (list, tuple)) and value):
            break
        value = value[0]
    return value


def as_tensor(value: Any, dtype: DType | None = None) -> Any:
    """A dense value as an array, and a composite or another variant as it is.

    Python's scalars and lists take `dtype`, or else the dtype that TensorFlow gives them.
    """
    if is_tensor(value):
        return borrow_host(value)
    if is_untyped(value):
        return casts.from_python(value, dtype) if dtype else _convert_to_default_dtype(value)
    if isinstance(value, (list, tuple)):
        return normalize(convert_lists(value, "the lists"))
    if isinstance(value, _VARIANTS) or is_composite(value):
        return value
    raise Unsupported(f"TensorFlow takes a tensor or a composite, not {type(value).__name__}: send tensors one by one")


def _convert_to_default_dtype(value: Any) -> Array:
    first = _get_first_leaf(value)
    if isinstance(first, (str, bytes)):
        return casts.from_python(value, dtypes.STRING)
    array = convert_lists(value, "the lists")
    # NumPy also makes floats or objects of integers that no one dtype holds.
    may_be_integers = isinstance(first, int) and array.dtype.kind in "fO"
    if may_be_integers and all(isinstance(item, int) for item in np.array(value, object).flat):
        return casts.from_python(value, "int64")
    if array.dtype.kind in "iu":
        wide = casts.cast(normalize(array), dtypes.BY_NAME["int64"])
        narrow = wide.astype(np.int32)
        return narrow if (narrow == wide).all() else wide
    return casts.from_python(array, {"b": "bool", "c": "complex128"}.get(array.dtype.kind, "float32"))


def convert_to_dtype(value: Any, expected: DType, allowed_casts: Casts) -> Array:
    """A dense value as an array of dtype `expected`. Only Python's floats and the dtypes in `allowed` are rounded."""
    array = as_tensor(value, expected)
    if not isinstance(array, np.ndarray):
        raise Unsupported(f"a dense {expected} tensor is needed, not {type(value).__name__}")
    if array.dtype == expected.numpy:
        return array
    array = casts.apply_casts(array, allowed_casts)
    actual = dtypes.BY_NUMPY[array.dtype]
    if actual is expected:
        return array
    cause = f"it is {actual}, and {expected} is needed"
    if dtypes.STRING in (actual, expected):
        raise Unsupported(cause)
    try:
        result = casts.cast(array, expected)
        # A cast that never refuses may still round, as from 64-bit integers to floats.
        if actual.in_numpy and actual.bits <= 32 and not casts.may_overflow_cast(actual.numpy, expected):
            return result
        before, after = array.view(actual.plain), casts.cast(result, actual).view(actual.plain)
    except CastError as error:
        raise CastError(f"{cause}, but {error}, so not even cast= can convert it") from None
    # Only NaN differs from itself, and `cast` keeps it.
    with np.errstate(invalid="ignore"):
        if ((before != after) & (before == before)).any():
            raise CastError(f"{cause}, which would change values: allow that with cast={{'{actual}': '{expected}'}}")
    return result


@contextmanager
def add_context(subject: str) -> Iterator[None]:
    """Put `subject` in front of the message of any error of ours."""
    try:
        yield
    except Error as error:
        error.add_context(subject)
        raise
