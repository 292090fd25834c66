"""NumPy arrays and scalars."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry.errors import InvalidArgument, Mismatch, Unsupported
from tensorferry.frameworks import targets
from tensorferry.frameworks.metadata import check_subclass
from tensorferry.frameworks.targets import BroadcastTarget, StagedTarget, TensorTarget
from tensorferry.values import dtypes
from tensorferry.values.arrays import MASK_MESSAGE, Array, Shape, is_from_empty, normalize
from tensorferry.values.dtypes import FIXED_WIDTH, DType


def is_composite(value: Any) -> bool:
    return False


def to_host(value: Any, may_copy: bool = True) -> Array:
    """A plain array, with numbers in native byte order."""
    if type(value) is np.ndarray and value.dtype in FIXED_WIDTH and not value.dtype.metadata:
        return value
    array = _to_ndarray(value)
    _check_attributes(value)
    dtypes.check_metadata(array.dtype)
    return array if array.dtype.kind in dtypes.STRING_KINDS else normalize(array, may_copy)


borrow = to_host
has_fixed_alignment = is_from_empty


def get_dtype_and_shape(value: Any) -> tuple[DType, Shape]:
    _check_attributes(value)
    return dtypes.from_numpy(value.dtype), value.shape


def make_exporter(device: Any, may_copy: bool) -> Callable[[Array], Any]:
    if device is not None and str(device) != "cpu":
        raise InvalidArgument(f"NumPy has no device {device!r:.80}; pass to='torch', 'jax' or 'tensorflow' with it")
    return np.asarray


def make_target(value: Any) -> TensorTarget:
    array = value if type(value) is np.ndarray else _to_ndarray(value)
    flags = array.flags
    if not flags.writeable:
        raise InvalidArgument("the target is read-only")
    if not flags.c_contiguous:
        if index := targets.find_broadcast_index(array.shape, array.strides):
            return BroadcastTarget(make_target(array[index]), array.shape, index)
        targets.check_no_overlap(array.shape, array.strides, array.itemsize)
    if array.dtype in FIXED_WIDTH or (dtype := dtypes.from_numpy(array.dtype)).numpy == array.dtype:
        return TensorTarget(array)
    if dtype is dtypes.STRING:
        return _TextTarget(array, dtype.numpy, array.shape)
    return StagedTarget(array, dtype.numpy, array.shape)


class _TextTarget(StagedTarget):
    may_refuse = True

    def check_value(self, value: Array) -> None:
        with contextlib.suppress(UnicodeError):
            if value.astype(self.tensor.dtype).tolist() == value.tolist():
                return
        raise Mismatch(f"the target's dtype {self.tensor.dtype} cannot hold these strings; pass an object array")


def _check_attributes(value: Any) -> None:
    # The attributes of NumPy's own subclasses, such as a memmap's file name, do not affect the meaning.
    if type(value) is not np.ndarray and not type(value).__module__.startswith("numpy"):
        check_subclass(value, "np.asarray")


def _to_ndarray(value: Any) -> Array:
    if isinstance(value, np.generic):
        # As an object, because a string dtype would lose trailing NULs.
        array = np.array(value, object if isinstance(value, (bytes, str)) else None)
        array.setflags(write=False)
        return array
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise Unsupported(MASK_MESSAGE)
    return np.asarray(value)
