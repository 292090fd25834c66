"""Allocation, byte views and normalization of NumPy arrays."""

import math
import operator
import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry.errors import CopyRequired, DecodeError, InvalidArgument, LimitExceeded, Unsupported
from tensorferry.memory.buffers import ALIGNMENT, allocate, get_address
from tensorferry.memory.tiles import assign
from tensorferry.values import dtypes

type Array = NDArray[Any]
type Shape = tuple[int, ...]

# NumPy holds no array of a higher rank. (TensorFlow allows 254.)
MAX_RANK = 64
# NumPy and TensorFlow both count an array's bytes in an int64, leaving out axes of length 0.
MAX_NBYTES = 2**63 - 1 - ALIGNMENT

MASK_MESSAGE = "a masked array would lose its mask; pass its `filled()` values, or `data` and `mask`"

_UINT8 = np.dtype(np.uint8)
_frombuffer = np.frombuffer


def empty(shape: int | Iterable[int], dtype: Any = "float32") -> Array:
    """A new array, not cleared, that starts at a multiple of 64 bytes, so that every framework can share it."""
    dtype_info = dtypes.resolve(dtype)
    sizes = validate_shape(shape, dtype_info.numpy.itemsize)
    if dtype_info is not dtypes.STRING:
        return allocate_aligned(sizes, dtype_info.numpy, _allocate_marked)
    try:
        return np.full(sizes, b"", object)
    except MemoryError:
        raise LimitExceeded(f"cannot allocate memory for {math.prod(sizes)} strings") from None


def validate_shape(shape: int | Iterable[int], itemsize: int) -> Shape:
    """A user's shape as a tuple of ints, if an array of `itemsize`-byte elements can have it."""
    try:
        sizes = tuple(map(operator.index, shape)) if isinstance(shape, Iterable) else (operator.index(shape),)
    except TypeError:
        raise InvalidArgument(f"a shape is a sequence of integers, not {shape!r:.80}") from None
    check_rank(len(sizes))
    return check_sizes(sizes, itemsize, InvalidArgument)


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise LimitExceeded(f"rank {rank} is above the limit of {MAX_RANK}")


def check_sizes(shape: Shape, itemsize: int, error: type[InvalidArgument] = DecodeError) -> Shape:
    """`shape`, if an array of `itemsize`-byte elements can have it. A negative size raises `error`."""
    if shape and min(shape) < 0:
        raise error(f"shape {shape} has a negative size")
    if math.prod(filter(None, shape)) * itemsize > MAX_NBYTES:
        raise LimitExceeded(f"shape {shape} is too large for any array")
    return shape


class _MarkedBlock(np.ndarray):
    """The memory of an array from `empty`."""


def _allocate_marked(size: int) -> Array:
    block = _MarkedBlock(size + ALIGNMENT, _UINT8)
    return block[-get_address(block) % ALIGNMENT :]


def is_from_empty(array: Any) -> bool:
    """Whether `array` is one that `empty` returned, or a view of one."""
    while isinstance(array, np.ndarray) and type(array) is not _MarkedBlock:
        array = array.base
    return type(array) is _MarkedBlock


def allocate_aligned(shape: Shape, dtype: np.dtype[Any], allocate: Callable[[int], Array] = allocate) -> Array:
    """`empty` for a validated shape and a fixed-width dtype."""
    size = math.prod(shape) * dtype.itemsize
    try:
        return np.ndarray(shape, dtype, allocate(size))
    except MemoryError:
        raise LimitExceeded(f"cannot allocate memory for a tensor of {size} bytes") from None


def convert_lists(value: Any, subject: str, dtype: type | None = None) -> Array:
    """`np.asarray` of scalars or nested lists, with our errors, and without dropping a mask."""
    try:
        array = np.asarray(value, dtype)
    except (ValueError, TypeError, RuntimeError) as error:  # The last two come from tensors in the lists.
        raise InvalidArgument(f"{subject} do not form a tensor: {error}") from None
    level = [value] if "numpy.ma" in sys.modules else []
    for _ in range(array.ndim + 1):
        types = set(map(type, level))
        if any(issubclass(cls, np.ndarray) and issubclass(cls, np.ma.MaskedArray) for cls in types):
            raise Unsupported(MASK_MESSAGE)
        if not any(issubclass(cls, (list, tuple)) for cls in types):
            break
        level = [*chain.from_iterable(item for item in level if isinstance(item, (list, tuple)))]
    return array


def copy_array(array: Array) -> Array:
    """A writable, aligned, C-contiguous copy."""
    if array.dtype.hasobject:
        return array.copy()
    copy = allocate_aligned(array.shape, array.dtype)
    assign(copy, array)
    return copy


def copy_rows(stack: Array, writable: bool) -> list[Array]:
    """An aligned copy of each row of a fixed-width array, in memory of its own."""
    shape, dtype, block_size = stack.shape[1:], stack.dtype, stack.nbytes // len(stack) + ALIGNMENT
    copies = []
    for row in stack:
        block = np.empty(block_size, _UINT8)
        copy: Array = np.ndarray(shape, dtype, block, -get_address(block) % ALIGNMENT)
        copy[...] = row
        copy.setflags(write=writable)
        copies.append(copy)
    return copies


def is_shareable(array: Array) -> bool:
    """Whether JAX and TensorFlow can use the array's memory as it is."""
    return (array.flags.c_contiguous and not get_address(array) % ALIGNMENT) or not array.size


def view_bytes(array: Array) -> memoryview:
    """The bytes of a C-contiguous, fixed-width array, as a flat view that is writable if the array is."""
    # `memoryview(array)` would refuse ml_dtypes' types, and its `cast` an empty array.
    return _frombuffer(array, _UINT8).data


def view_read_only(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def normalize(array: Array, may_copy: bool = True) -> Array:
    """`array` with numbers in native byte order, and strings as `bytes`. It keeps its strides."""
    if array.dtype in dtypes.FIXED_WIDTH:
        return array
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is dtypes.STRING:
        normalized = to_byte_strings(array)
        if normalized is not array and not may_copy:
            raise CopyRequired("only an object array of bytes can be shared as a string tensor")
        return normalized
    if array.dtype == dtype.numpy:
        return array
    if not may_copy:
        raise CopyRequired(f"a {dtype} array in foreign byte order cannot be shared")
    normalized = allocate_aligned(array.shape, dtype.numpy)
    assign(normalized, array)
    return normalized


def validate_strings(array: Array) -> Array:
    """`array`, unless it has missing strings, or objects other than all `str` or all `bytes`."""
    if array.dtype.kind == "T" and hasattr(array.dtype, "na_object"):
        raise Unsupported(f"{array.dtype} can hold missing values; fill them, and pass `astype('T')` of the array")
    if array.dtype.kind == "O":
        types = {*map(type, array.ravel().tolist())}
        for item_type in types:
            if not issubclass(item_type, (str, bytes, bytearray)):
                raise Unsupported(f"an object array must hold bytes or str, not {item_type.__name__}; pass `tolist()`")
        if len({issubclass(item_type, str) for item_type in types}) > 1:
            raise Unsupported("an object array must hold only bytes or only str; pass `tolist()` to keep both")
    return array


def clear_padding(array: Array) -> Array:
    """`array`, or a copy with zeros between its fields. In a view of some fields, those bytes hold the others."""
    if not _has_padding(array.dtype):
        return array
    cleared = np.zeros(array.shape, array.dtype)
    for name in array.dtype.names or ():
        cleared[name] = clear_padding(array[name])
    return cleared


def _has_padding(dtype: np.dtype[Any]) -> bool:
    fields = [dtype[name].base for name in dtype.names or ()]
    if not fields:
        return False
    return sum(dtype[name].itemsize for name in dtype.names or ()) != dtype.itemsize or any(map(_has_padding, fields))


def to_byte_strings(array: Array) -> Array:
    """An object array of `bytes` from an array of any string dtype, or of `str` and `bytes`. Text becomes UTF-8."""
    if array.dtype.kind == "S":
        return array.astype(object)
    items = array.ravel().tolist()
    types = set(map(type, items))
    if types <= {bytes}:
        return array.astype(object, copy=False)
    try:
        encoded = map(str.encode if types == {str} else _to_bytes, items)
        return np.fromiter(encoded, object, len(items)).reshape(array.shape)
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"a string has no UTF-8 form: {error}") from None


def _to_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, (bytes, bytearray)):
        return bytes(memoryview(item))
    raise Unsupported(f"an object array must hold bytes or str, not {type(item).__name__}")
