"""Splitting one rank's value into the pieces that it can store and their description."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from tensorferry import codec, frameworks
from tensorferry.codec.nest import layouts, structures
from tensorferry.errors import CastError, InvalidArgument, Unsupported
from tensorferry.frameworks import shards
from tensorferry.frameworks.leaves import get_leaf_adapter, to_root
from tensorferry.sharding.index import list_stored_leaves
from tensorferry.sharding.manifests import INDEX_DTYPE, MAX_WORLD_SIZE, ShardDescription, TensorLayout, encode_record
from tensorferry.validation import validate_integer
from tensorferry.values import casts, dtypes, nests
from tensorferry.values.casts import CastOption
from tensorferry.values.kinds import CONSTANTS
from tensorferry.values.shards import Box
from tensorferry.values.trees import Node, build_tree, format_path, iterate_nodes


class LocalShard(NamedTuple):
    rank: int
    world_size: int
    # An encoded `ShardDescription`.
    description: bytes
    # A tensor for each box of the description's layout.
    pieces: list[Any]
    piece_paths: list[str]
    piece_boxes: list[Box]


def split_value(value: Any, cast: CastOption, rank: int | None, world_size: int | None) -> LocalShard:
    leaves, structure = frameworks.flatten(to_root(value))
    rank, world_size = _resolve_rank(leaves, rank, world_size)
    cast_map = casts.parse_casts(cast)
    tensor_layouts: list[TensorLayout] = []
    pieces: list[Any] = []
    signature: dict[str, str] = {}
    placeholders: dict[Any, Any] = {}

    def split_leaf(leaf: Any, path: str) -> Any:
        """Returns what stands for `leaf` in the skeleton."""
        is_distributed = shards.is_distributed(leaf)
        if type(leaf) in CONSTANTS or not (
            is_distributed or get_leaf_adapter(leaf).get_dtype_and_shape(leaf)[0].itemsize
        ):
            signature[path] = _describe_constant(leaf)
            return leaf
        parts, boxes = shards.list_local_parts(leaf), []
        dtype_info = frameworks.get_dtype_and_shape(parts[0].tensor)[0]
        if dtype_info is dtypes.STRING:
            raise Unsupported("a string tensor cannot be sharded")
        dtype_info = cast_map.get(dtype_info.numpy, dtype_info)
        for tensor, _, chunks in parts:
            for box, local_offsets in chunks:
                if all(box.sizes):
                    boxes.append(box)
                    is_whole = box.sizes == tuple(tensor.shape)
                    pieces.append(tensor if is_whole else tensor[Box(local_offsets, box.sizes).slices])
        is_weak = bool(getattr(leaf, "weak_type", False))
        tensor_layouts.append(TensorLayout(path, dtype_info.name, parts[0].global_shape, is_weak, boxes))
        signature[path] = "a tensor"
        return placeholders.setdefault(dtype_info.numpy, np.empty(0, dtype_info.numpy))

    leaf_paths = []
    for path, node in iterate_nodes(build_tree(structure, leaves)):
        if type(node) is Node:
            signature[format_path(path)] = _describe_container(node)
        else:
            leaf_paths.append(format_path(path))
    skeleton_leaves = nests.map_with_paths(
        split_leaf, lambda index: f"{leaf_paths[index] or 'the value'} on rank {rank}", leaves, leaf_paths
    )
    skeleton = codec.encode((structures.write(structure), *skeleton_leaves))
    description = ShardDescription(encode_record(tensor_layouts), encode_record(signature), skeleton)
    piece_paths = [layout.path for layout in tensor_layouts for _ in layout.boxes]
    piece_boxes = [box for layout in tensor_layouts for box in layout.boxes]
    return LocalShard(rank, world_size, encode_record(description), [*map(to_root, pieces)], piece_paths, piece_boxes)


def encode_pieces(local: LocalShard, indices: list[int], cast: CastOption) -> tuple[codec.EncodedValue, bytes]:
    """The shard that holds the pieces at `indices`, and the offset of each in it. Tied pieces have one offset."""
    pieces = [local.pieces[index] for index in indices]
    try:
        encoded = codec.encode_value(tuple(pieces), cast)
    except CastError, Unsupported:
        # Raise it again with the path of the tensor, in place of the index of the piece.
        nests.map_with_paths(
            lambda piece: codec.encode_value(piece, cast).size,
            lambda position: f"{local.piece_paths[indices[position]] or 'the value'} on rank {local.rank}",
            pieces,
        )
        raise
    layout = layouts.locate(memoryview(encoded.frames[0]), encoded.size)
    assert layout is not None
    return encoded, np.array([leaf.get_placement(0)[1] for leaf in list_stored_leaves(layout)], INDEX_DTYPE).tobytes()


def _resolve_rank(leaves: list[Any], rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        rank, world_size = shards.infer_rank(leaves) or (None, None)
    if rank is None or world_size is None:
        raise InvalidArgument(
            "pass both rank= and world_size=; only DTensors and multi-process JAX arrays need neither"
        )
    world_size = validate_integer(world_size, "world_size", 1, MAX_WORLD_SIZE)
    return validate_integer(rank, "rank", 0, world_size - 1), world_size


def _describe_container(node: Node) -> str:
    if node.is_mapping:
        return "a dict"
    digest = "" if node.static is None else f" ({_compute_digest(structures.write((node.kind, node.static, 0)))})"
    return f"a {node.kind.name} of {len(node.children)}{digest}"


def _describe_constant(leaf: Any) -> str:
    if leaf is None or type(leaf) in (bool, float) or (type(leaf) is int and leaf.bit_length() <= 64):
        return repr(leaf)
    return f"{codec.describe(leaf)} ({_compute_digest(codec.encode((leaf,)))})"


def _compute_digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
