"""TensorFlow tensors and variables."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tensorferry.errors import CopyRequired, InvalidArgument, Unsupported
from tensorferry.frameworks.targets import StagedTarget, TensorTarget
from tensorferry.frameworks.tensorflow import private
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, Shape, is_shareable, to_byte_strings
from tensorferry.values.dtypes import DType


def is_composite(value: Any) -> bool:
    """Whether the value is ragged, sparse, an ExtensionType or the like."""
    return type(value) is not private.EagerTensor and not isinstance(value, (tf.Tensor, tf.Variable))


def to_host(tensor: Any, may_copy: bool = True) -> Array:
    """A read-only array: over the tensor's own memory, if that holds numbers on the host."""
    if type(tensor) is not private.EagerTensor:
        tensor = _to_eager(tensor)
    dtype = _get_dtype_info(tensor)
    if not may_copy and (dtype is dtypes.STRING or ":CPU:" not in tensor.backing_device):
        raise CopyRequired(f"a {dtype} tensor on {tensor.backing_device} cannot be shared")
    try:
        array: Array = tensor.__array__()  # `numpy()` would copy
    except tf.errors.OpError as error:
        raise Unsupported(f"cannot read this TensorFlow tensor: {error.message}") from error
    if type(array) is not np.ndarray:
        # At rank 0 TensorFlow gives a copy, as a scalar.
        array = np.array(array, dtype.plain) if may_copy else tf.reshape(tensor, [1]).__array__().reshape(())
    # TensorFlow shares one buffer among tensors, even among equal constants.
    array.setflags(write=False)
    return array if dtype.plain is dtype.numpy else array.view(dtype.numpy)


borrow = to_host


def has_fixed_alignment(value: Any) -> bool:
    return True


def get_dtype_and_shape(tensor: Any) -> tuple[DType, Shape]:
    if not tensor.shape.is_fully_defined():
        tensor = _to_eager(tensor)
    return _get_dtype_info(tensor), tuple(tensor.shape)


def make_target(variable: Any) -> TensorTarget:
    if not isinstance(variable, tf.Variable):
        raise Unsupported(f"TensorFlow's {type(variable).__name__} is immutable; only a tf.Variable can be a target")
    dtype, shape = get_dtype_and_shape(variable)
    return _VariableTarget(variable, dtype.numpy, shape)


class _VariableTarget(StagedTarget):
    def upload(self, staged: Array) -> None:
        self.tensor.assign(_export(staged))


def resolve_device(device: Any) -> str:
    """The full name of a local device, from TensorFlow's name for it or one such as "cpu" or "cuda:1"."""
    name = str(getattr(device, "name", device)).upper().replace("CUDA", "GPU").lstrip("/")
    name = name if ":" in name else f"{name}:0"
    device_names: list[str] = [local_device.name for local_device in tf.config.list_logical_devices()]
    # TensorFlow itself would silently fall back to the CPU.
    for local_device in device_names:
        if name.endswith(local_device.upper().removeprefix("/DEVICE:")):
            return local_device
    raise InvalidArgument(f"TensorFlow has no device {device!r:.80}; it has {', '.join(device_names)}")


def get_device(value: Any) -> str | None:
    """The value's device, in the format of `resolve_device`."""
    device = getattr(value, "device", None)
    return f"/{device.rpartition('/')[2]}" if device else None


def make_exporter(device: Any, may_copy: bool) -> Callable[[Array], Any]:
    """A function from an array to an eager tensor on `device`, or where the current `tf.device` says."""
    export = _export if may_copy else _share_array
    if device is None:
        return export
    name = resolve_device(device)

    def export_to_device(array: Array) -> Any:
        with tf.device(name):
            return export(array)

    return export_to_device


def _export(array: Array, may_copy: bool = True) -> Any:
    dtype = dtypes.BY_NUMPY[array.dtype]
    if not dtype.tf_enum:
        raise Unsupported(f"TensorFlow has no {dtype} dtype")
    if dtype is dtypes.STRING:
        array = to_byte_strings(array)
    try:
        return private.share_array(array)
    except (TypeError, AttributeError) as error:
        if not may_copy:
            raise CopyRequired(f"cannot share memory with this TensorFlow release: {error}") from error
    with tf.init_scope():
        return tf.constant(array)


def _share_array(array: Array) -> Any:
    if array.dtype.kind in dtypes.STRING_KINDS or not is_shareable(array):
        raise CopyRequired("TensorFlow shares only C-contiguous numbers at a multiple of 64 bytes; see ferry.empty")
    tensor = _export(array, may_copy=False)
    if ":CPU:" not in tensor.backing_device:
        raise CopyRequired(f"host memory cannot be shared with {tensor.backing_device}")
    return tensor


def _to_eager(value: Any) -> Any:
    if is_composite(value):
        raise Unsupported(f"expected a dense tensor, found TensorFlow's {type(value).__name__}")
    tensor = tf.convert_to_tensor(value)
    if tf.is_symbolic_tensor(tensor):
        raise Unsupported("a symbolic TensorFlow tensor has no data; inside tf.function, use tf.py_function")
    return tensor


def _get_dtype_info(tensor: Any) -> DType:
    dtype_info = dtypes.BY_TF_ENUM.get(tensor.dtype.as_datatype_enum)
    if dtype_info is None:
        raise Unsupported(
            f"a TensorFlow {tensor.dtype.name} tensor is not an array; decode the bytes of tf.io.serialize_tensor"
        )
    return dtype_info
