"""Every use of JAX's private API."""

import functools
from typing import Any

import jax

from tensorferry.frameworks.private_names import import_private
from tensorferry.values.arrays import Array

_explicit_scope = import_private("jax._src.config:explicit_device_put_scope")
_batched_device_put = import_private("jax._src.interpreters.pxla:batched_device_put")
_get_default_device = import_private("jax._src.interpreters.pxla:get_default_device")
_convert_element_type = import_private("jax._src.lax.lax:_convert_element_type")
_get_sharding = functools.cache(jax.sharding.make_single_device_sharding)


def put_on_device(array: Array, device: Any) -> Any:
    """A faster `jax.device_put` for one array and one device. Raises `TypeError` if the private API has changed."""
    chosen = device or _get_default_device()
    with _explicit_scope():
        abstract = jax.core.ShapedArray(array.shape, array.dtype)
        return _batched_device_put(abstract, _get_sharding(chosen), [array], [chosen], committed=device is not None)


def make_weak(array: Any) -> Any:
    """The same JAX array, weakly typed."""
    return _convert_element_type(array, array.dtype, weak_type=True)
