"""Changing dtype on request. Floats are rounded; any other change of a value is an error."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tensorferry.errors import CastError, InvalidArgument, Unsupported
from tensorferry.memory.tiles import assign
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, allocate_aligned, convert_lists, normalize, to_byte_strings
from tensorferry.values.dtypes import DType

# What a user passes as `cast=`, and the same once parsed.
type CastOption = Mapping[Any, Any] | None
type Casts = dict[np.dtype[Any], DType]


# float4 has no infinity or NaN to overflow to. Its largest value is 6, and the next would be 8.
_FLOAT4_OVERFLOW = 7
_MAX_SCAN_COUNT = 1 << 13


def parse_casts(cast: CastOption) -> Casts:
    """`cast={"int64": "int32"}` keyed by NumPy dtype. It is empty if there is nothing to cast."""
    if cast is None:
        return {}
    if not isinstance(cast, Mapping):
        raise InvalidArgument(f"cast= maps dtypes to dtypes, as in {{'int64': 'int32'}}; found {cast!r:.80}")
    pairs = [(dtypes.resolve(source), dtypes.resolve(target)) for source, target in cast.items()]
    for source, target in pairs:
        _check_castable(source, target)
    return {source.numpy: target for source, target in pairs if source is not target}


def apply_casts[Leaf](leaf: Leaf, casts: Casts) -> Leaf | Array:
    """A normalized array, cast if `casts` names its dtype. What is not an array stays as it is."""
    if not isinstance(leaf, np.ndarray) or (target := casts.get(leaf.dtype)) is None:
        return leaf
    return cast(leaf, target)


def may_overflow_cast(source: np.dtype[Any], target: DType) -> bool:
    """Whether some value of `source` might not fit `target`."""
    # ml_dtypes calls casts among narrow floats safe that are not.
    is_can_cast_reliable = target.bits >= 32 or (target.in_numpy and dtypes.BY_NUMPY[source].in_numpy)
    return not (is_can_cast_reliable and np.can_cast(dtypes.BY_NUMPY[source].plain, target.plain))


def cast(array: Array, target: DType) -> Array:
    """A normalized array as a new, aligned array of `target`; or itself, if it has that dtype."""
    source = dtypes.BY_NUMPY[array.dtype]
    if source is target:
        return array
    _check_castable(source, target)
    result = allocate_aligned(array.shape, target.numpy)
    if array.size:
        assign(result.view(target.plain), array, partial(_fill, source, target))
    return result


def _fill(source: DType, target: DType, result: Array, array: Array) -> None:
    with np.errstate(all="ignore"):
        values = _widen_to_numpy(array, source)
        if not may_overflow_cast(array.dtype, target):
            return np.copyto(result, values, "unsafe")
        if source.kind == "complex" and target.kind != "complex":
            if values.imag.any():
                _raise_cast_error(values, values.imag != 0, target)
            values = values.real
        (_fill_floats if target.kind in ("float", "complex") else _fill_integers)(result, values, target)


def from_python(value: Any, dtype: Any) -> Array:
    """Scalars, or nested lists of them, as a dense tensor of `dtype`. Only whole numbers become integers."""
    target = dtypes.resolve(dtype)
    if target is dtypes.STRING:
        return to_byte_strings(convert_lists(value, "the lists", object))
    array = convert_lists(value, "the lists")
    integral = target.kind in ("bool", "int", "uint")
    if array.dtype.kind in "fO" and array.size:
        # NumPy makes floats or objects of integers that fit no one dtype, and of integers among floats.
        if array.dtype.kind == "O" and not all(isinstance(item, (int, float)) for item in array.flat):
            raise Unsupported(f"cannot make a {target} tensor of anything but numbers")
        if integral:
            array = _convert_to_integers(np.array(value, object), target)
    try:
        return cast(normalize(array.astype(np.float64) if array.dtype.kind == "O" and not integral else array), target)
    except OverflowError as error:
        raise CastError(str(error)) from None


def _convert_to_integers(items: Array, target: DType) -> Array:
    for item in items.flat:
        if item % 1:
            raise CastError(f"{item} does not fit {target}")
    try:
        return items.astype(np.uint64 if items.min() >= 0 else np.int64)
    except OverflowError:
        raise CastError(f"integers that need more than 64 bits do not fit {target}") from None


def _check_castable(source: DType, target: DType) -> None:
    if source is not target and not {source.kind, target.kind}.isdisjoint(("string", "opaque")):
        raise Unsupported(f"there is no cast from {source} to {target}")


def _widen_to_numpy(array: Array, dtype: DType) -> Array:
    """The same values in a dtype of NumPy's own, which casts to every other."""
    if dtype.kind == "float" and dtype.bits < 32:
        return array.astype(np.float32)
    return array.astype(np.int8) if dtype.bits < 8 else array.view(dtype.plain)


def _fill_integers(result: Array, values: Array, target: DType) -> None:
    low = -(1 << target.bits - 1) if target.kind == "int" else 0
    high = 1 if target.kind == "bool" else low + (1 << target.bits) - 1
    if target.kind == "bool" and (is_not_bool := (values != 0) & (values != 1)).any():
        _raise_cast_error(values, is_not_bool, target)
    if values.dtype.kind == "f":
        values = np.asarray(np.rint(values))
    # As Python numbers they compare exactly, and NaN fails.
    for extreme in (values.min().item(), values.max().item()):
        if not low <= extreme <= high:
            raise CastError(f"{extreme} does not fit {target}")
    np.copyto(result, values.astype(np.int8) if target.bits < 8 else values, "unsafe")


def _fill_floats(result: Array, values: Array, target: DType) -> None:
    np.copyto(result, values, "unsafe")
    if target.bits == 4:
        changed = ~(np.abs(values.astype(np.float64)) < _FLOAT4_OVERFLOW)
    elif _is_finite(result, values):
        return
    else:
        changed = (np.isnan(result) != np.isnan(values)) | (np.isinf(result) != np.isinf(values))
    if changed.any():
        _raise_cast_error(values, changed, target)


def _is_finite(result: Array, values: Array) -> bool:
    if result.itemsize < 4 and result.size > _MAX_SCAN_COUNT:
        # NumPy scans narrow floats slowly. Rounding keeps the order, so the minimum and maximum suffice.
        result = np.array([values.min(), values.max()]).astype(result.dtype)
    return bool(np.isfinite(result).all())


def _raise_cast_error(values: Array, changed: Array, target: DType) -> NoReturn:
    raise CastError(f"{values[changed].flat[0]} does not fit {target}")
