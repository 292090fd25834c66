"""Existing tensors as write targets."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorferry.errors import InvalidArgument, Mismatch
from tensorferry.memory.buffers import get_address
from tensorferry.memory.tiles import assign
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, Shape, allocate_aligned, normalize, view_bytes

# A half-open address range. Devices and the host share one address space.
type Span = tuple[int, int]


def get_array_span(array: Array) -> Span:
    """The address range of `array`."""
    if not array.flags.c_contiguous:
        return byte_bounds(array)
    start = get_address(array)
    return start, start + array.nbytes


class TensorTarget:
    """A tensor that may be written: fill `array`, then call `commit`.

    `array` is a view of the tensor's own memory, with its strides, where that is possible. Otherwise it is a staging
    buffer, made on first use.
    """

    __slots__ = ("array", "dtype", "shape")

    may_refuse = False
    """Whether `check_value` can raise."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.dtype: np.dtype[Any] = array.dtype
        self.shape: Shape = array.shape

    def make_mismatch(self, dtype: np.dtype[Any], shape: Shape) -> Mismatch:
        """The error for a value whose dtype and shape are not the target's."""
        expected, actual = dtypes.BY_NUMPY[self.dtype], dtypes.BY_NUMPY[dtype]
        return Mismatch(f"the target is {expected}{list(self.shape)}, but the value is {actual}{list(shape)}")

    def get_span(self) -> Span:
        """The tensor's address range."""
        return get_array_span(self.array)

    def get_layout_key(self) -> object:
        """The memory layout. Targets with equal layout, span, dtype and shape are one tensor."""
        return self.array.strides

    def check_value(self, value: Array) -> None:
        """Raise `Mismatch` if the tensor cannot hold `value`, which has its dtype and shape."""

    def commit(self) -> None:
        """Make what was written into `array` the tensor's value."""

    def write(self, value: Array) -> None:
        """Fill the tensor from an array of its dtype and shape, and commit."""
        assign(self.array, value)
        self.commit()


class StagedTarget(TensorTarget):
    """A tensor whose memory NumPy cannot write in the table's dtype. Subclasses say how to `upload`."""

    def __init__(self, tensor: Any, dtype: np.dtype[Any], shape: Shape) -> None:
        self.tensor = tensor
        self.dtype = dtype
        self.shape = shape

    @functools.cached_property
    def array(self) -> Array:  # type: ignore[override]
        return self.allocate_buffer()

    def get_span(self) -> Span:
        """A tensor with no accessible address overlaps only itself."""
        tensor = self.tensor
        return get_array_span(tensor) if isinstance(tensor, np.ndarray) else (id(tensor), id(tensor) + 1)

    def get_layout_key(self) -> object:
        """Only the same object is known to be the same tensor."""
        return id(self.tensor)

    def allocate_buffer(self) -> Array:
        """Host memory for one value of the tensor."""
        return np.empty(self.shape, object) if self.dtype.hasobject else allocate_aligned(self.shape, self.dtype)

    def upload(self, staged: Array) -> None:
        """Move the staging buffer's values into the tensor."""
        self.tensor[...] = staged

    def commit(self) -> None:
        """Upload and release the staging buffer."""
        self.upload(self.array)
        del self.array


class BroadcastTarget(StagedTarget):
    """A tensor with a stride of 0. `tensor` is the target for its distinct elements, which `index` selects."""

    may_refuse = True

    def __init__(self, distinct: TensorTarget, shape: Shape, index: tuple[slice, ...]) -> None:
        super().__init__(distinct, distinct.dtype, shape)
        self._index = index

    def get_span(self) -> Span:
        return self.tensor.get_span()  # type: ignore[no-any-return]

    def check_value(self, value: Array) -> None:
        if not have_same_bits(np.broadcast_to(value[self._index], self.shape), value):
            raise Mismatch("the target's elements overlap in memory (a stride is 0), but their values differ")
        self.tensor.check_value(value[self._index])

    def upload(self, staged: Array) -> None:
        self.check_value(staged)
        self.tensor.write(staged[self._index])


def find_broadcast_index(shape: Shape, strides: Shape) -> tuple[slice, ...]:
    """The index that selects each element of a broadcast tensor once. It is empty for any other tensor."""
    is_repeated = [size > 1 and not stride for size, stride in zip(shape, strides, strict=True)]
    return tuple(slice(1 if flag else None) for flag in is_repeated) if any(is_repeated) and all(shape) else ()


def have_same_bits(first: Array, second: Array) -> bool:
    """Whether two arrays of one shape hold the same strings, or the same bits."""
    if first.dtype.kind in dtypes.STRING_KINDS:
        return np.array_equal(normalize(first), normalize(second))
    return np.array_equal(view_bytes(np.ascontiguousarray(first)), view_bytes(np.ascontiguousarray(second)))


def check_no_overlap(shape: Shape, strides: Shape, itemsize: int) -> None:
    """Refuse a target in which two elements may be at one address, as in a sliding window."""
    if not math.prod(shape):
        return
    extent = itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape, strict=True) if size > 1):
        if stride < extent:
            raise InvalidArgument(f"the target's elements overlap in memory (shape {shape}, strides {strides})")
        extent += stride * (size - 1)
