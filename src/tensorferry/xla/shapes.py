"""XLA's shapes, and arrays with such a shape and layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorferry.values.arrays import Array, Shape
from tensorferry.values.dtypes import DType


class ArrayShape(NamedTuple):
    """An element type, dimensions and their order in memory. A dynamic dimension's entry is its upper bound."""

    dtype: DType
    dimensions: Shape
    minor_to_major: Shape
    dynamic: tuple[bool, ...]

    def __str__(self) -> str:
        sizes = ",".join(f"<={n}" if bound else str(n) for n, bound in zip(self.dimensions, self.dynamic, strict=True))
        layout = ",".join(map(str, self.minor_to_major))
        return f"{self.dtype.xla_name}[{sizes}]" + (layout and f"{{{layout}}}")


@dataclass(frozen=True, slots=True)
class LiteralLeaf:
    """One array of a literal. `data` is flat and in memory order; `sizes` are the dimensions in use."""

    shape: ArrayShape
    data: Array
    sizes: Shape

    def view(self) -> Array:
        """The elements in use, indexed as usual, over the same memory."""
        major_to_minor = self.shape.minor_to_major[::-1]
        physical = self.data.reshape([self.shape.dimensions[axis] for axis in major_to_minor])
        logical = physical.transpose([*map(major_to_minor.index, range(physical.ndim))])
        return logical if self.sizes == self.shape.dimensions else logical[tuple(map(slice, self.sizes))]


# A literal's content, and its shape: an array's, or a list of them for a tuple.
type Tree = LiteralLeaf | list[Tree]
type TreeShape = ArrayShape | list[TreeShape]


def map_tree(function: Callable[[LiteralLeaf], Any], tree: Tree) -> Any:
    """`function` of each array, in nested tuples."""
    return function(tree) if isinstance(tree, LiteralLeaf) else tuple([map_tree(function, child) for child in tree])


def get_tree_shape(tree: Tree) -> TreeShape:
    return tree.shape if isinstance(tree, LiteralLeaf) else [*map(get_tree_shape, tree)]


def format_shape(shape: TreeShape) -> str:
    """A shape as XLA prints it: `(f32[2,3]{1,0}, s32[])`."""
    return f"({', '.join(map(format_shape, shape))})" if isinstance(shape, list) else str(shape)


def is_layout(minor_to_major: Shape, rank: int) -> bool:
    """Whether `minor_to_major` is a permutation of `range(rank)`."""
    return len(minor_to_major) == rank and sorted(minor_to_major) == [*range(rank)]
