"""Dense PyTorch tensors."""

import ctypes
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorferry.errors import CopyRequired, Error, InvalidArgument, Unsupported
from tensorferry.frameworks.metadata import check_subclass
from tensorferry.frameworks.targets import (
    BroadcastTarget,
    Span,
    StagedTarget,
    TensorTarget,
    check_no_overlap,
    find_broadcast_index,
)
from tensorferry.frameworks.torch import private
from tensorferry.memory.buffers import get_address
from tensorferry.memory.tiles import assign
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, Shape, copy_array
from tensorferry.values.dtypes import DType

_DTYPE_INFOS: dict[Any, DType] = {
    getattr(torch, name): dtype for name, dtype in dtypes.BY_NAME.items() if dtype.in_torch and hasattr(torch, name)
}
_TORCH_DTYPES = {dtype_info: dtype for dtype, dtype_info in _DTYPE_INFOS.items()}
# The dtypes that PyTorch itself exchanges with NumPy. The others cross as integers of the same width.
_NATIVE_ARRAYS = {dtype_info.numpy for dtype_info in _DTYPE_INFOS.values() if dtype_info.in_numpy}
_NATIVE_TENSORS = {dtype for dtype, dtype_info in _DTYPE_INFOS.items() if dtype_info.in_numpy}
_TORCH_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_NUMPY_INTEGERS = {width: np.dtype(f"i{width}") for width in _TORCH_INTEGERS}

_NUMPY_DTYPES = {dtype: info.numpy for dtype, info in _DTYPE_INFOS.items() if not info.quantized}
_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}
# The storages that PyTorch allocated, and that `to_host` has made non-resizable.
_shared_storages: weakref.WeakSet[Any] = weakref.WeakSet()

_BARE_REMEDY = "as_subclass(torch.Tensor)"
_ndarray = np.ndarray
_STRIDED = torch.strided
_from_numpy = torch.from_numpy
_increment_version = torch.autograd.graph.increment_version


class _AddressSpace(ctypes.Array):  # type: ignore[type-arg]
    """A buffer that starts at a tensor's first element, and keeps its storage alive. Only an array reads through it."""

    _type_ = ctypes.c_char
    _length_ = 1 << 46
    __slots__ = ("storage",)
    storage: Any


_at_address = _AddressSpace.from_address


def is_composite(tensor: Any) -> bool:
    """Whether the tensor is sparse, nested, or quantized with a scale or zero point."""
    return tensor.layout is not _STRIDED or tensor.is_nested or (tensor.is_quantized and _is_scaled(tensor))


def to_host(tensor: Any, may_copy: bool = True) -> Array:
    """The tensor's values: over its own memory, unless that is on a device or lazily conjugated or negated.

    As after `Tensor.numpy()`, the storage can no longer be resized, which would leave the array dangling.
    """
    try:
        storage = _get_checked_storage(tensor)
        if not may_copy and not _is_addressable(tensor):
            _check_dense(tensor)
            raise CopyRequired(f"a tensor on {tensor.device}, or a lazy conjugate or negation, cannot be shared")
        if not tensor.is_cpu:
            return _download(tensor)
        if storage.resizable():
            _shared_storages.add(storage)
        if tensor.dtype in _NATIVE_TENSORS:
            return tensor.numpy(force=True)  # type: ignore[no-any-return]
        dtype = _get_dtype_info(tensor)
        return _view_as_integers(tensor, dtype).numpy().view(dtype.numpy)  # type: ignore[no-any-return]
    except Error:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        _check_dense(tensor)
        raise Unsupported(f"cannot read this {type(tensor).__name__}: {error}") from error


def borrow(tensor: Any, is_target: bool = False) -> Array:
    """`to_host` that leaves the storage resizable. The array must not be used after a resize."""
    try:
        storage = _get_checked_storage(tensor, is_target)
        dtype = _NUMPY_DTYPES.get(tensor.dtype)
        if dtype is None:
            _check_unscaled(tensor)
            dtype = _get_dtype_info(tensor).numpy
        is_plain = type(tensor) in _PLAIN_TYPES or type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if is_plain and tensor.is_cpu and not (tensor.is_neg() or tensor.is_conj()) and (address := tensor.data_ptr()):
            memory = _at_address(address)
            memory.storage = storage
            if tensor.is_contiguous():
                return _ndarray(tensor.shape, dtype, memory)
            return _ndarray(tensor.shape, dtype, memory, 0, [stride * dtype.itemsize for stride in tensor.stride()])
    except Error:
        raise
    except RuntimeError, TypeError, ValueError:
        pass  # `to_host` names the cause.
    # An empty tensor is often a buffer that its module resizes later, so read a copy of it.
    return to_host(tensor.detach().clone() if type(tensor) in _PLAIN_TYPES and not tensor.numel() else tensor)


def has_fixed_alignment(tensor: Any) -> bool:
    """Whether PyTorch allocated the memory. The storage of a tensor from `from_numpy` is not resizable."""
    storage = tensor.untyped_storage()
    return storage in _shared_storages or storage.is_shared() or storage.resizable()


def _get_checked_storage(tensor: Any, is_target: bool = False) -> Any:
    if type(tensor) not in _PLAIN_TYPES and not is_target:
        _check_dense(tensor)
        check_subclass(tensor, _BARE_REMEDY)
    storage = tensor.untyped_storage()
    if storage.nbytes() < tensor.nbytes or tensor.storage_offset() or not tensor.is_contiguous():
        _check_storage(tensor)
    return storage


def get_dtype_and_shape(tensor: Any) -> tuple[DType, Shape]:
    if type(tensor) not in _PLAIN_TYPES and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        check_subclass(tensor, _BARE_REMEDY)
    return _get_dtype_info(tensor), tuple(tensor.shape)


def resolve_device(device: Any) -> Any:
    """The `torch.device` for anything that PyTorch takes as one, if it is there and holds data."""
    try:
        found = torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise InvalidArgument(f"PyTorch cannot use device {device!r:.80}: {str(error).splitlines()[0]}") from None
    if found.type == "meta":
        raise InvalidArgument("the meta device holds no data")
    return found


def get_device(tensor: Any) -> Any:
    return tensor.device


def make_exporter(device: Any, may_copy: bool) -> Callable[[Array], Any]:
    """A function from an array to a tensor on `device`, or on the host."""
    if device is None or (destination := resolve_device(device)).type == "cpu":
        return _share_or_copy if may_copy else _share_array
    if not may_copy:
        raise CopyRequired(f"host memory cannot be shared with {destination}")

    def upload(array: Array) -> Any:
        staging = _allocate_pinned(array.shape, array.dtype, destination)
        assign(staging, array)
        return _share_array(staging).to(destination)

    return upload


def make_target(tensor: Any) -> TensorTarget:
    if not _is_addressable(tensor):
        _check_dense(tensor)
        if index := find_broadcast_index(tensor.shape, tensor.stride()):
            return BroadcastTarget(make_target(tensor.detach()[index]), tuple(tensor.shape), index)
        _check_storage(tensor)
        _check_unscaled(tensor)
        check_no_overlap(tuple(tensor.shape), tensor.stride(), 1)
        return _StagedTarget(tensor, _get_dtype_info(tensor).numpy, tuple(tensor.shape))
    array = borrow(tensor, is_target=True)
    if not array.flags.c_contiguous:
        if index := find_broadcast_index(array.shape, array.strides):
            return BroadcastTarget(make_target(tensor.detach()[index]), array.shape, index)
        check_no_overlap(array.shape, array.strides, array.itemsize)
    in_place = _HostTarget(array)
    in_place.tensor = tensor
    return in_place


class _HostTarget(TensorTarget):
    __slots__ = ("tensor",)
    tensor: Any

    def commit(self) -> None:
        # Autograd then rejects a backward pass that saved the old values. Inference tensors are skipped.
        _increment_version(self.tensor)


class _StagedTarget(StagedTarget):
    def get_span(self) -> Span:
        start = self.tensor.data_ptr()
        return start, start + _compute_extent(self.tensor) * self.dtype.itemsize

    def get_layout_key(self) -> object:
        return self.tensor.stride(), self.tensor.is_conj(), self.tensor.is_neg()

    def allocate_buffer(self) -> Array:
        return _allocate_pinned(self.shape, self.dtype, self.tensor.device)

    def upload(self, staged: Array) -> None:
        tensor, values = self.tensor, _share_array(staged)
        with torch.inference_mode(tensor.is_inference()):
            if tensor.is_conj() or tensor.is_neg():
                tensor.detach().copy_(values.to(tensor.device))
            else:
                _to_transferable(tensor).copy_(_to_transferable(values))
        _increment_version(tensor)


def _get_dtype_info(tensor: Any) -> DType:
    dtype_info = _DTYPE_INFOS.get(tensor.dtype)
    if dtype_info is None:
        raise Unsupported(f"{tensor.dtype} is packed, and has no counterpart outside PyTorch; pass `dequantize()`")
    return dtype_info


def _get_torch_dtype(array: Array) -> Any:
    dtype = _TORCH_DTYPES.get(dtype_info := dtypes.BY_NUMPY[array.dtype])
    if dtype is None:
        raise Unsupported(f"PyTorch has no {dtype_info} dtype")
    return dtype


def _is_addressable(tensor: Any) -> bool:
    """Whether the values are in host memory, with no lazy conjugation or negation."""
    return tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def _check_dense(tensor: Any) -> None:
    """Refuse a tensor that is not one dense block of data in this process."""
    if type(tensor).__module__.startswith("torch.distributed"):
        raise Unsupported(
            f"a {type(tensor).__name__} is distributed over processes; pass its `full_tensor()` or its local shard"
        )
    if tensor.layout is not _STRIDED or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise Unsupported(f"expected a dense tensor, found a {kind} one")
    if tensor.is_meta:
        raise Unsupported("a meta tensor has no data")


def _compute_extent(tensor: Any) -> int:
    """The number of storage elements that the tensor spans."""
    if tensor.is_contiguous():
        return int(tensor.numel())
    return int(1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)))


def _check_storage(tensor: Any) -> None:
    """Refuse a tensor that reaches past its storage, which PyTorch would let NumPy read."""
    extent = _compute_extent(tensor)
    if extent and (tensor.storage_offset() + extent) * tensor.itemsize > tensor.untyped_storage().nbytes():
        _check_dense(tensor)
        raise Unsupported("the tensor's storage has been freed or truncated, as FSDP does to a sharded parameter")


def _is_scaled(tensor: Any) -> bool:
    return bool(tensor.qscheme() != torch.per_tensor_affine or (tensor.q_scale(), tensor.q_zero_point()) != (1, 0))


def _check_unscaled(tensor: Any) -> None:
    if tensor.is_quantized and _is_scaled(tensor):
        raise Unsupported(f"expected a dense tensor, found a {tensor.dtype} one with a scale and zero point")


def _view_as_integers(tensor: Any, dtype: DType) -> Any:
    integer = _TORCH_INTEGERS[dtype.itemsize]
    if not dtype.quantized:
        return (tensor if _is_addressable(tensor) else tensor.resolve_conj().resolve_neg()).view(integer)
    _check_unscaled(tensor)
    return _view_storage(torch.empty(0, dtype=integer, device=tensor.device), tensor)


def _view_storage(empty: Any, tensor: Any) -> Any:
    return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _to_transferable(tensor: Any) -> Any:
    """A tensor safe for device transfer, where PyTorch drops lazy negation and lacks some dtypes."""
    values = tensor.detach().resolve_conj().resolve_neg()
    return values if values.dtype in _NATIVE_TENSORS else _view_as_integers(values, _get_dtype_info(values))


def _download(tensor: Any) -> Array:
    _check_dense(tensor)
    values = _to_transferable(tensor)
    if values.is_cuda:
        values = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True).copy_(values)
    return values.cpu().numpy().view(_get_dtype_info(tensor).numpy)  # type: ignore[no-any-return]


def _allocate_pinned(shape: Shape, dtype: np.dtype[Any], device: Any) -> Array:
    """Host memory for traffic to `device`. PyTorch keeps pinned blocks for reuse."""
    block = torch.empty(
        math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
    )
    return np.ndarray(shape, dtype, block.numpy())


def _share_or_copy(array: Array) -> Any:
    # PyTorch has no read-only tensors.
    if array.flags.writeable:
        try:
            return _share_array(array)
        except CopyRequired:
            pass
    return _share_array(copy_array(array))


def _share_array(array: Array) -> Any:
    if array.dtype not in _NATIVE_ARRAYS:
        dtype = _get_torch_dtype(array)
        integers = _share_array(array.view(_NUMPY_INTEGERS[array.itemsize]))
        if not _DTYPE_INFOS[dtype].quantized:
            return integers.view(dtype)
        empty = private.make_empty_quantized([0], scale=1.0, zero_point=0, dtype=dtype, device="cpu")
        return _view_storage(empty, integers)
    flags = array.flags
    # PyTorch would take it, but its kernels assume aligned elements: to 16 bytes for complex128, which NumPy does not.
    if not flags.aligned or (array.itemsize == 16 and get_address(array) % 16):
        raise CopyRequired("PyTorch cannot share memory whose elements are misaligned")
    try:
        if flags.writeable:
            return _from_numpy(array)
        # The caller has promised not to write, so `from_numpy` must not warn. DLPack aborts on a negative stride.
        if min(array.strides, default=0) >= 0:
            return torch.from_dlpack(array)
    except TypeError:  # C's `unsigned long long` equals uint64, but is another type to PyTorch.
        return _from_numpy(array.view(array.dtype.str))
    except ValueError, BufferError:
        pass
    raise CopyRequired(f"PyTorch cannot share memory with the strides {array.strides}")
