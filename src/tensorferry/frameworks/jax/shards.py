"""The geometry of a sharded JAX array."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from tensorferry.errors import InvalidArgument
from tensorferry.frameworks.jax.adapter import make_exporter
from tensorferry.values.arrays import Array, Shape
from tensorferry.values.shards import Box, LocalPart, compute_box, make_single_chunk_part


def is_distributed(array: Any) -> bool:
    return not getattr(array, "is_fully_addressable", True)


def list_local_parts(array: Any) -> list[LocalPart]:
    shards = {compute_box(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    parts = [make_single_chunk_part(data, array.shape, box) for box, data in shards.items()]
    return parts or [LocalPart(array, array.shape, [])]


def get_processes(array: Any) -> tuple[int, frozenset[int]]:
    return jax.process_index(), _list_processes(array.sharding)


@functools.lru_cache(4096)
def compute_device_boxes(sharding: Any, shape: Shape) -> dict[Any, Box]:
    """The box that each of this process's devices holds."""
    try:
        indices = sharding.addressable_devices_indices_map(shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise InvalidArgument(f"JAX cannot shard an array of shape {shape} as {sharding}: {error}") from error
    return {device: compute_box(index, shape) for device, index in indices.items()}


def assemble_array(sharding: Any, shape: Shape, dtype: Any, arrays: Mapping[Box, Array]) -> Any:
    """The global array, given the contents of each box of `compute_device_boxes`."""
    shards = [make_exporter(device, True)(arrays[box]) for device, box in compute_device_boxes(sharding, shape).items()]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)


@functools.lru_cache(64)
def _list_processes(sharding: Any) -> frozenset[int]:
    return frozenset(device.process_index for device in sharding.device_set)
