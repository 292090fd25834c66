"""JAX arrays."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import Sharding

from tensorferry.errors import CopyRequired, InvalidArgument, Unsupported
from tensorferry.frameworks.jax import private
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, Shape, copy_array, is_shareable
from tensorferry.values.dtypes import DType


def is_composite(value: Any) -> bool:
    return False


def to_host(value: Any, may_copy: bool = True) -> Array:
    """A read-only array: over the value's own memory, if that is one block on the host with a byte an element."""
    dtype = _get_dtype_info(value)
    try:
        if not may_copy:
            _check_shareable(value, dtype)
        array = np.asarray(value)
    except (RuntimeError, TypeError, AttributeError) as error:
        # A traced or deleted array, or one with shards in other processes.
        raise Unsupported(f"cannot read this JAX array: {str(error).splitlines()[0]}") from error
    # JAX gives some of its 1-bit integers as bools.
    return array.view(dtype.numpy) if dtype.bits == 1 else array


borrow = to_host


def has_fixed_alignment(value: Any) -> bool:
    return True


def get_dtype_and_shape(value: Any) -> tuple[DType, Shape]:
    return _get_dtype_info(value), value.shape


def make_target(value: Any) -> NoReturn:
    raise Unsupported("a JAX array is immutable, so it cannot be a target")


def resolve_device(device: Any) -> Any:
    """The JAX device or sharding for one of these, or for a name such as "cpu" or "cuda:1"."""
    if isinstance(device, (jax.Device, Sharding)):
        return device
    platform, _, index = str(device).partition(":")
    try:
        return dict(enumerate(jax.local_devices(backend=platform)))[int(index or 0)]
    except RuntimeError, ValueError, KeyError:
        raise InvalidArgument(f"JAX has no device {device!r:.80}; it has {jax.local_devices()}") from None


def get_device(value: Any) -> Any:
    """The value's device, or its sharding if it has several."""
    return getattr(value, "device", None)


def make_exporter(device: Any, may_copy: bool) -> Callable[[Array], Any]:
    """A function from an array to a JAX array on `device`, or on the default device."""
    destination = None if device is None else resolve_device(device)

    def export(array: Array) -> Any:
        dtype = dtypes.BY_NUMPY[array.dtype]
        if not dtype.in_jax or dtype.bits >= 64:
            _check_dtype(dtype)
        if not is_shareable(array):
            if not may_copy:
                raise CopyRequired("JAX shares only C-contiguous memory at a multiple of 64 bytes; see ferry.empty")
            array = copy_array(array)
        result = _put_array(array, destination)
        if not may_copy:
            _check_shareable(result, dtype)
        # Where JAX copies, it does so in the background, and the caller may go on to change the source.
        return result.block_until_ready()

    return export


def _put_array(array: Array, destination: Any) -> Any:
    if not isinstance(destination, Sharding):
        try:
            return private.put_on_device(array, destination)
        except TypeError, AttributeError:
            pass
    try:
        with jax.ensure_compile_time_eval():
            return jax.device_put(array, destination)
    except ValueError as error:
        raise InvalidArgument(f"JAX cannot shard an array of shape {array.shape}: {error}") from error


def _get_dtype_info(value: Any) -> DType:
    if not isinstance(value.dtype, np.dtype):
        raise Unsupported(f"{value.dtype} is JAX's own dtype; for a random key, pass `jax.random.key_data` of it")
    return dtypes.from_numpy(value.dtype)


def _check_shareable(value: Any, dtype: DType) -> None:
    if dtype.bits < 8:
        raise CopyRequired(f"JAX packs {dtype}, so it cannot be shared")
    # A tracer has no device.
    if getattr(get_device(value), "platform", None) != "cpu":
        raise CopyRequired(f"a JAX array on {get_device(value)} is not one block of host memory")


def _check_dtype(dtype: DType) -> None:
    if not dtype.in_jax:
        hint = f"; pass cast={{'{dtype}': '{dtype.plain}'}}" if dtype.quantized else ""
        raise Unsupported(f"JAX has no {dtype} dtype{hint}")
    if (narrow := jax.dtypes.canonicalize_dtype(dtype.numpy)) != dtype.numpy:
        raise Unsupported(
            f"JAX would narrow {dtype} to {narrow} because x64 is off; "
            f"call jax.config.update('jax_enable_x64', True), or pass cast={{'{dtype}': '{narrow}'}}"
        )
