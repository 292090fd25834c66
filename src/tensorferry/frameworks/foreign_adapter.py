"""Tensors of any other library, through DLPack, the buffer protocol or NumPy's array protocols, in that order."""

import ctypes
from typing import Any

import numpy as np

from tensorferry.errors import CopyRequired, Error, Unsupported
from tensorferry.frameworks import metadata, numpy_adapter
from tensorferry.frameworks.capsules import get_capsule_name, get_capsule_pointer
from tensorferry.frameworks.targets import TensorTarget
from tensorferry.memory.buffers import get_address
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, Shape
from tensorferry.values.dtypes import DType

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")

# From dlpack.h: kDLCPU, kDLCUDAHost and kDLROCMHost; and kDLUInt.
_HOST_DEVICES = (1, 3, 11)
_UINT = 1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


# Where the DLTensor is in each kind of capsule: first, or after a version, a context, a deleter and flags.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * ctypes.sizeof(ctypes.c_void_p)}


class _UnsignedProducer:
    """A DLPack producer whose elements are labelled as unsigned integers, since NumPy refuses bfloat16 and float8."""

    dtype: DType

    def __init__(self, producer: Any) -> None:
        self.producer = producer

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        name = get_capsule_name(capsule)
        if name not in _TENSOR_OFFSETS:
            raise BufferError("its DLPack capsule has been used")
        tensor = _DLTensor.from_address(get_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])
        if (tensor.code, tensor.bits) not in dtypes.BY_DLPACK:
            raise BufferError(f"DLPack type {tensor.code} of {tensor.bits} bits is not a tensor dtype")
        self.dtype = dtypes.BY_DLPACK[tensor.code, tensor.bits]
        if self.dtype.kind == "float":
            tensor.code = _UINT
        return capsule


def has_protocol(cls: type) -> bool:
    """Whether the class itself defines one of the protocols."""
    return any(name in vars(base) for base in cls.__mro__ for name in ("__dlpack__", "__buffer__", *_ARRAY_PROTOCOLS))


def is_supported(value: Any) -> bool:
    """Whether the object offers one of the protocols. `bytes` is a scalar, not a buffer of numbers."""
    return not isinstance(value, (bytes, type)) and (
        hasattr(value, "__dlpack__") or _has_array_protocol(value) or _get_buffer(value) is not None
    )


def is_composite(value: Any) -> bool:
    return False


def to_host(value: Any, may_copy: bool = True) -> Array:
    """The object's values, as a view if it exports its memory."""
    return numpy_adapter.to_host(_read_array(value, may_copy), may_copy)


borrow = to_host


def has_fixed_alignment(value: Any) -> bool:
    return False


def get_dtype_and_shape(value: Any) -> tuple[DType, Shape]:
    """The protocols expose metadata only through the array."""
    return numpy_adapter.get_dtype_and_shape(_read_array(value, may_copy=True))


def make_target(value: Any) -> TensorTarget:
    """A target over the object's memory, if it exports that as writable."""
    return numpy_adapter.make_target(_read_array(value, may_copy=False))


def _read_array(value: Any, may_copy: bool) -> Array:
    try:
        metadata.check_wrapper(value)
        array = _read_by_protocol(value, may_copy)
        metadata.check_dtype(value, array)
        # A producer may copy whatever it is asked. Two copies that are both alive have different addresses.
        if not may_copy and array.size and get_address(array) != get_address(_read_by_protocol(value, may_copy)):
            raise CopyRequired(f"this {type(value).__name__} exports a copy of its memory")
        return array
    except Error:
        raise
    except Exception as error:  # another library's code, so any error at all
        kind = Unsupported if may_copy else CopyRequired
        raise kind(f"cannot {'read' if may_copy else 'share'} this {type(value).__name__}: {error}") from error


def _read_by_protocol(value: Any, may_copy: bool) -> Array:
    if hasattr(value, "__dlpack__"):
        try:
            return _read_dlpack(value, may_copy)
        except (BufferError, TypeError) as error:
            # Arrow, for one, offers DLPack on every array but refuses it for bools and strings.
            if isinstance(error, Error) or not _has_array_protocol(value):
                raise
    if (view := _get_buffer(value)) is not None:
        return np.asarray(view)
    array: Array = np.asanyarray(value, copy=None if may_copy else False)
    return array


def _read_dlpack(value: Any, may_copy: bool) -> Array:
    on_host = value.__dlpack_device__()[0] in _HOST_DEVICES
    if not (on_host or may_copy):
        raise CopyRequired(f"this {type(value).__name__} is not in host memory")
    producer = _UnsignedProducer(value)
    array: Array = np.from_dlpack(producer, device=None if on_host else "cpu")
    return array.view(producer.dtype.numpy)


def _has_array_protocol(value: Any) -> bool:
    return any(hasattr(value, protocol) for protocol in _ARRAY_PROTOCOLS)


def _get_buffer(value: Any) -> memoryview | None:
    try:
        return memoryview(value)
    except TypeError, ValueError, BufferError:
        return None
