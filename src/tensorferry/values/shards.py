"""Boxes within a tensor, and the part of a tensor that one process holds."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from tensorferry.errors import InvalidArgument
from tensorferry.values.arrays import Shape, validate_shape
from tensorferry.values.kinds import LEAF_TYPES


class Box(NamedTuple):
    """The elements from `offsets` up to `offsets + sizes` on each axis."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.sizes, strict=True))

    def is_within(self, shape: Shape) -> bool:
        offsets, sizes = self
        return (
            len(offsets) == len(sizes) == len(shape)
            and min(offsets + sizes, default=0) >= 0
            and all(map(operator.le, map(operator.add, offsets, sizes, strict=True), shape, strict=True))
        )


@functools.lru_cache(1024)
def make_whole_box(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def compute_box(slices: Iterable[slice], shape: Shape) -> Box:
    """The box that `slices`, each with a step of 1, select from a tensor of `shape`."""
    axes = [range(size)[item] for item, size in zip(slices, shape, strict=True)]
    return Box(tuple(axis.start for axis in axes), tuple(map(len, axes)))


class Chunk(NamedTuple):
    """A box of the global tensor, which starts at `local_offsets` in the local tensor."""

    box: Box
    local_offsets: tuple[int, ...]


class LocalPart(NamedTuple):
    """A dense local tensor, and which boxes of a tensor of `global_shape` it holds."""

    tensor: Any
    global_shape: Shape
    chunks: list[Chunk]


def make_single_chunk_part(tensor: Any, global_shape: Shape, box: Box) -> LocalPart:
    return LocalPart(tensor, global_shape, [Chunk(box, (0,) * len(global_shape))])


class Shard:
    """The tensor `local`, as the box at `offsets` of a tensor of `global_shape`.

    It is a leaf for a sharded `put`, and a target for `get(out=)`.
    """

    __slots__ = ("global_shape", "local", "offsets")

    def __init__(self, local: Any, offsets: Iterable[int], global_shape: Iterable[int]) -> None:
        self.local = local
        self.global_shape = validate_shape(global_shape, 1)
        try:
            self.offsets = tuple(map(operator.index, offsets))
        except TypeError:
            raise InvalidArgument(f"offsets must have one integer for each axis, not {offsets!r:.80}") from None

    def __repr__(self) -> str:
        return f"Shard({type(self.local).__name__}, offsets={self.offsets}, global_shape={self.global_shape})"


LEAF_TYPES.add(Shard)
