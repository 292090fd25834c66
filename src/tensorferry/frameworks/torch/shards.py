"""The geometry of a DTensor."""

import functools
from typing import Any

import torch

from tensorferry.errors import Unsupported
from tensorferry.frameworks.torch import private
from tensorferry.values.shards import Box, Chunk, LocalPart


def is_distributed(tensor: Any) -> bool:
    return True


def list_local_parts(tensor: Any) -> list[LocalPart]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise Unsupported(
            f"rank {tensor.device_mesh.get_rank()} has a DTensor with the placements {tensor.placements}, and a "
            "Partial one holds unreduced values: call its `redistribute` first"
        )
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    with torch.no_grad():
        local = tensor.to_local()
    # The result of a collective may still be pending.
    local = local.wait() if hasattr(local, "wait") else local
    if (coordinate := mesh.get_coordinate()) is None:
        return [LocalPart(local, shape, [])]
    local_shape, chunks = _compute_chunks(shape, mesh, tuple(tensor.placements), tuple(coordinate))
    if chunks and tuple(local.shape) != local_shape:
        raise Unsupported(
            f"rank {mesh.get_rank()} has a local tensor of shape {list(local.shape)}, but the placements "
            f"{tensor.placements} give it {list(local_shape)}: describe it with ferry.Shard"
        )
    return [LocalPart(local, shape, chunks)]


def get_processes(tensor: Any) -> tuple[int, frozenset[int]]:
    """This process's rank, and the ranks of the root mesh, which includes the other pipeline stages."""
    return tensor.device_mesh.get_rank(), _list_ranks(private.get_root_mesh(tensor.device_mesh))


@functools.lru_cache(4096)
def _compute_chunks(shape: Any, mesh: Any, placements: Any, coordinate: Any) -> tuple[tuple[int, ...], list[Chunk]]:
    """`coordinate` is only a part of the cache's key."""
    local_shape, *columns = private.compute_local_shape_and_chunks(shape, mesh, placements)
    return tuple(local_shape), [
        Chunk(Box(tuple(offsets), tuple(sizes)), tuple(local_offsets))
        for offsets, local_offsets, sizes in zip(*columns, strict=True)
        if all(sizes)
    ]


@functools.lru_cache(64)
def _list_ranks(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())
