"""Where each leaf of a stored value is, from its header or its manifest."""

import functools
import struct
from typing import Any, NamedTuple

import numpy as np

from tensorferry import codec
from tensorferry.codec.nest import layouts, structures
from tensorferry.codec.nest.payloads import CONSTANT_CODES, PayloadRun
from tensorferry.sharding.geometry import Tiling
from tensorferry.sharding.manifests import Geometry, Manifest, decode_record
from tensorferry.values.arrays import Shape
from tensorferry.values.shards import make_whole_box
from tensorferry.values.trees import build_tree, format_path, get_structure, list_leaves, merge_trees

# In place of a rank, for the bytes of the value itself.
UNSHARDED = -1
# A rank or `UNSHARDED`, and an offset there.
PLACEMENT = struct.Struct("<qq")


class StoredTensor(NamedTuple):
    """Tied tensors are equal."""

    dtype: np.dtype[Any]
    tiling: Tiling
    # A `PLACEMENT` for each box of `tiling`.
    placements: bytes
    is_weak: bool

    def get_placement(self, box_index: int) -> tuple[int, int]:
        return PLACEMENT.unpack_from(self.placements, box_index * PLACEMENT.size)


class StoredBlob(NamedTuple):
    """A payload that is not an array of fixed width, and so can only be read whole."""

    run: PayloadRun
    offset: int


def is_stored_constant(leaf: Any) -> bool:
    """Whether a leaf is a long `str`, `bytes` or list of scalars, which is a payload but not a tensor."""
    return type(leaf) is StoredBlob and leaf.run.code in CONSTANT_CODES


def list_stored_leaves(layout: layouts.Layout) -> list[Any]:
    """For each leaf of a value with this header: a `StoredTensor`, a `StoredBlob`, or the scalar itself."""
    payloads: list[Any] = []
    weak = {*layout.table.weak}
    for run in layout.table.runs:
        start = len(layout.header) + run.offset
        for offset in range(start, start + run.count * run.stride, run.stride):
            if run.dtype is None:
                payloads.append(StoredBlob(run, offset))
            else:
                tiling = get_whole_tiling(run.shape)
                payloads.append(
                    StoredTensor(run.dtype, tiling, PLACEMENT.pack(UNSHARDED, offset), len(payloads) in weak)
                )
    return layout.order_leaves(payloads)


def index_header(header: bytes, size: int) -> tuple[Any] | None:
    """The tree of a value of `size` bytes that starts with `header`, in a tuple. None for another encoding."""
    layout = layouts.locate(memoryview(header), size)
    return None if layout is None else (build_tree(layout.tree.structure, list_stored_leaves(layout)),)


def index_manifest(manifest: Manifest) -> Any:
    """The tree of a sharded value: the union of its ranks' keys, with a `StoredTensor` for each tensor."""
    tensors = _parse_geometry(manifest.geometry)
    tree = functools.reduce(merge_trees, map(_parse_skeleton, manifest.skeletons))
    leaves = []
    for path, leaf in list_leaves(tree):
        if found := tensors.get(format_path(path)):
            tiling, span, is_weak = found
            leaf = StoredTensor(leaf.dtype, tiling, manifest.placements[span], is_weak)
        leaves.append(leaf)
    return build_tree(get_structure(tree), leaves)


@functools.lru_cache(4096)
def get_whole_tiling(shape: Shape) -> Tiling:
    return Tiling(shape, [make_whole_box(shape)])


@functools.lru_cache(8)
def _parse_geometry(data: bytes) -> dict[str, tuple[Tiling, slice, bool]]:
    """For each path: the tiling, its slice of the placements, and whether its type is weak."""
    geometry = decode_record(data, Geometry)
    tilings = [Tiling(shape, boxes) for shape, boxes in geometry.tilings]
    tensors, start = {}, 0
    for tensor in geometry.tensors:
        tiling = tilings[tensor.tiling_index]
        tensors[tensor.path] = tiling, slice(start, start := start + len(tiling.boxes) * PLACEMENT.size), tensor.is_weak
    return tensors


def _parse_skeleton(data: bytes) -> Any:
    structure, *leaves = codec.decode(data, writable=True)
    return build_tree(structures.read(structure).structure, leaves)
