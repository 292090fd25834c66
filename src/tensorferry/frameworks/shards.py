"""Tensors that are distributed over processes, of any framework."""

import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any

from tensorferry.errors import InvalidArgument
from tensorferry.frameworks.leaves import get_dtype_and_shape
from tensorferry.values import nests
from tensorferry.values.imported import list_bases
from tensorferry.values.registry import find_kind
from tensorferry.values.shards import Box, LocalPart, Shard, make_single_chunk_part, make_whole_box

_DISTRIBUTED_BASES = {("torch", "DTensor"): "torch", ("jax", "Array"): "jax"}


def load_geometry(framework: str) -> Any:
    """The module with `is_distributed`, `list_local_parts` and `get_processes` for a framework."""
    return importlib.import_module(f"tensorferry.frameworks.{framework}.shards")


@functools.lru_cache(1024)
def _find_geometry(cls: type) -> Any:
    framework = next(filter(None, map(_DISTRIBUTED_BASES.get, list_bases(cls))), None)
    return framework and load_geometry(framework)


def is_distributed(leaf: Any) -> bool:
    """Whether other processes may hold parts of `leaf`."""
    cls: type = type(leaf)
    return cls is Shard or bool((geometry := _find_geometry(cls)) and geometry.is_distributed(leaf))


def has_distributed_leaves(value: Any) -> bool:
    leaves = nests.flatten(value)[0]
    has_distributed_types = any(cls is Shard or _find_geometry(cls) for cls in {*map(type, leaves)})
    return has_distributed_types and any(map(is_distributed, leaves))


def is_sharding(device: Any) -> bool:
    """Whether a `device=` argument is a JAX sharding."""
    return "jax" in sys.modules and isinstance(device, sys.modules["jax"].sharding.Sharding)


def needs_device_per_leaf(device: Any) -> bool:
    """Whether a `device=` argument is a nest of devices, or a sharding that includes other processes."""
    return find_kind(type(device)) is not None or (is_sharding(device) and not device.is_fully_addressable)


def list_local_parts(leaf: Any) -> list[LocalPart]:
    """What this process holds of a tensor. There is at least one part, and a plain tensor is one whole part."""
    if type(leaf) is Shard:
        box = Box(leaf.offsets, tuple(get_dtype_and_shape(leaf.local)[1]))
        if not box.is_within(leaf.global_shape):
            raise InvalidArgument(
                f"a shard of shape {list(box.sizes)} at offsets {list(box.offsets)} is out of range for "
                f"global_shape {list(leaf.global_shape)}"
            )
        return [make_single_chunk_part(leaf.local, leaf.global_shape, box)]
    if is_distributed(leaf):
        return _find_geometry(type(leaf)).list_local_parts(leaf)  # type: ignore[no-any-return, arg-type]
    shape = tuple(get_dtype_and_shape(leaf)[1])
    return [make_single_chunk_part(leaf, shape, make_whole_box(shape))]


def infer_rank(leaves: Iterable[Any]) -> tuple[int, int] | None:
    """This process's rank among those that hold `leaves`, and their count. None if no leaf records them."""
    groups = {
        _find_geometry(type(leaf)).get_processes(leaf)  # type: ignore[arg-type]
        for leaf in leaves
        if type(leaf) is not Shard and is_distributed(leaf)
    }
    if not groups:
        return None
    own_process = next(iter(groups))[0]
    processes = sorted(frozenset().union(*(members for _, members in groups)))
    if own_process not in processes:
        raise InvalidArgument(f"process {own_process} is outside the mesh of every tensor: pass rank= and world_size=")
    return processes.index(own_process), len(processes)
