"""`Literal`: an XLA array or tuple, over borrowed memory or its own."""

import builtins
import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from tensorferry import frameworks
from tensorferry.codec import wire
from tensorferry.errors import CopyRequired, Error, InvalidArgument, LimitExceeded, Mismatch, Unsupported
from tensorferry.frameworks.targets import StagedTarget
from tensorferry.memory.buffers import Buffer
from tensorferry.values import dtypes, nests, pairing
from tensorferry.values.arrays import Array, Shape, allocate_aligned, validate_shape, view_read_only
from tensorferry.values.casts import CastOption
from tensorferry.values.dtypes import DType
from tensorferry.xla import proto
from tensorferry.xla.shapes import ArrayShape, LiteralLeaf, Tree, format_shape, get_tree_shape, is_layout, map_tree

# protobuf, and so XLA, reads messages nested 100 deep. An array takes two levels, and one is unused.
MAX_TUPLE_DEPTH = 97
# XLA keeps a dynamic size in an int32.
MAX_BOUND = 2**31 - 1


class Literal:
    """An XLA literal: an array with a layout and perhaps dynamic dimensions, or a tuple of literals.

    Make one with `borrow`, `copy_of`, `tuple` or `decode`.
    """

    __slots__ = ("_tree",)

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    @classmethod
    def borrow(
        cls,
        tensor: Any,
        shape: Iterable[int] | None = None,
        writable: bool = False,
        *,
        minor_to_major: Iterable[int] | None = None,
    ) -> Self:
        """A literal over the memory of a tensor of any framework. What cannot be borrowed raises `CopyRequired`.

        It has the tensor's shape and order in memory. `shape` or `minor_to_major` reads the memory of a C-contiguous
        tensor in another way. With `writable`, a write to `array` changes the tensor.
        """
        array = _borrow_writable(tensor) if writable else view_read_only(frameworks.to_host(tensor, may_copy=False))
        dtype = _get_element_type(array)
        sizes = array.shape if shape is None else _validate_reshape(array, shape)
        layout = _resolve_layout(minor_to_major, len(sizes))
        if not array.flags.c_contiguous and minor_to_major is None and sizes == array.shape:
            layout = tuple(sorted(layout, key=array.strides.__getitem__))
            array = array.transpose(layout[::-1])
        if not array.flags.c_contiguous:
            raise CopyRequired("the tensor's elements are not contiguous in that order; use Literal.copy_of")
        array_shape = ArrayShape(dtype, sizes, layout, (False,) * len(sizes))
        return cls(LiteralLeaf(array_shape, array.ravel().view(dtype.numpy), sizes))

    @classmethod
    def copy_of(
        cls, tensor: Any, *, minor_to_major: Iterable[int] | None = None, bounds: Iterable[int] | None = None
    ) -> Self:
        """A literal with the tensor's values in memory of its own: row-major, or as `minor_to_major` says.

        With `bounds`, every dimension is dynamic: it has the tensor's size, and is padded with zeros to its bound.
        """
        array = frameworks.borrow_host(tensor)
        dtype = _get_element_type(array)
        dimensions = array.shape if bounds is None else _validate_bounds(array, bounds)
        data = allocate_aligned((math.prod(dimensions),), dtype.numpy)
        if dimensions != array.shape:
            data.view(np.uint8).fill(0)
        layout, dynamic = _resolve_layout(minor_to_major, array.ndim), (bounds is not None,) * array.ndim
        leaf = LiteralLeaf(ArrayShape(dtype, dimensions, layout, dynamic), data, array.shape)
        leaf.view()[...] = array.view(dtype.numpy)
        return cls(leaf)

    @classmethod
    def tuple(cls, elements: Iterable[Any], writable: bool = False) -> Self:
        """A tuple of literals, of tensors, which it borrows, and of lists or tuples of these, which nest."""

        def build_tree(element: Any, depth: int) -> Tree:
            element = element._tree if isinstance(element, Literal) else element
            if not isinstance(element, (list, tuple)):
                return element if isinstance(element, LiteralLeaf) else cls.borrow(element, writable=writable)._tree
            if depth > MAX_TUPLE_DEPTH:
                raise LimitExceeded(f"tuples nest at most {MAX_TUPLE_DEPTH} deep")
            children: list[Tree] = []
            path.append(children)
            children.extend(build_tree(child, depth + 1) for child in element)
            return path.pop()

        if frameworks.is_tensor(elements) or isinstance(elements, dict) or not isinstance(elements, Iterable):
            raise Unsupported(f"a tuple is made from a list of tensors and literals, not {type(elements).__name__}")
        path: list[list[Tree]] = []
        try:
            return cls(build_tree([*elements], 1))
        except Error as error:
            raise nests.add_error_path(error, "".join(f"[{len(siblings)}]" for siblings in path)) from None

    @classmethod
    def decode(cls, data: Any) -> Self:
        """The literal in a LiteralProto: a message, or its bytes in any buffer, of which it may be a read-only view."""
        return cls(proto.decode(wire.as_byte_view(data.SerializeToString() if hasattr(data, "DESCRIPTOR") else data)))

    def encode(self) -> bytes:
        """The LiteralProto, byte for byte as XLA writes it."""
        return b"".join(self.encode_frames())

    def encode_frames(self) -> list[Buffer]:
        """The bytes of `encode` as a list of buffers, in which large data is borrowed."""
        frames = proto.encode(self._tree)
        if (size := wire.count_bytes(frames)) > wire.MAX_MESSAGE:
            raise LimitExceeded(f"a LiteralProto of {size} bytes exceeds protobuf's 2 GiB limit")
        return frames

    def to_tensor(
        self, dtype: Any = None, *, to: frameworks.Framework = "numpy", device: Any = None, cast: CastOption = None
    ) -> Any:
        """A copy of the values as a new tensor; for a tuple, a tuple of them.

        `dtype` must map to the literal's element type: s32 becomes int32 or qint32, and nothing else.
        """
        dtype_info = None if dtype is None else dtypes.resolve(dtype)
        arrays = map_tree(lambda leaf: _view_as_dtype(leaf.view(), dtype_info), self._tree)
        return frameworks.convert(arrays, to, copy=True, device=device, cast=cast)

    def copy_into(self, out: Any) -> Any:
        """Copy the values, in row-major order, into a tensor of the same element type and count, and return it.

        For a tuple, `out` is a list or tuple of such tensors, and all are checked before the first is written.
        """
        arrays, structure = nests.flatten(map_tree(LiteralLeaf.view, self._tree))
        reshaped = nests.map_leaves(_reshape_for_target, structure, arrays, pairing.align(structure, out))
        return frameworks.copy_into(out, nests.rebuild(structure, reshaped))

    @property
    def is_tuple(self) -> bool:
        """Whether this is a tuple, and not an array."""
        return isinstance(self._tree, list)

    @property
    def elements(self) -> builtins.tuple[Literal, ...]:
        """A tuple's literals, over the same memory."""
        if isinstance(self._tree, LiteralLeaf):
            raise Unsupported(f"{self.xla_shape} is not a tuple")
        return tuple(map(Literal, self._tree))

    @property
    def shape(self) -> builtins.tuple[Any, ...]:
        """The size in use of each dimension; for a tuple, the `shape` of each element."""
        return map_tree(lambda leaf: leaf.sizes, self._tree)  # type: ignore[no-any-return]

    @property
    def xla_shape(self) -> str:
        """The whole shape as XLA prints it, such as `(f32[2,3]{0,1}, s32[<=8]{0})`."""
        return format_shape(get_tree_shape(self._tree))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type, as a NumPy dtype."""
        return self._leaf.data.dtype

    @property
    def minor_to_major(self) -> Shape:
        """The dimensions, from the one that varies fastest in memory to the slowest."""
        return self._leaf.shape.minor_to_major

    @property
    def bounds(self) -> Shape:
        """The largest size of each dimension. It differs from `shape` only where a dimension is dynamic."""
        return self._leaf.shape.dimensions

    @property
    def array(self) -> Array:
        """The values as a NumPy view, with no copy. It is writable after `copy_of` or `borrow(writable=True)`."""
        return self._leaf.view()

    @property
    def _leaf(self) -> LiteralLeaf:
        if isinstance(self._tree, list):
            raise Unsupported(f"{self.xla_shape:.200} is a tuple; use one of its `elements`")
        return self._tree

    def __repr__(self) -> str:
        return f"<Literal {self.xla_shape:.200}>"


def _get_element_type(array: Array) -> DType:
    dtype = dtypes.BY_NUMPY[array.dtype]
    if not dtype.xla_enum:
        raise Unsupported(f"XLA has no {dtype} type")
    return dtypes.BY_XLA_ENUM[dtype.xla_enum]


def _borrow_writable(tensor: Any) -> Array:
    target = frameworks.make_target(tensor)
    if isinstance(target, StagedTarget):
        raise CopyRequired(f"this {type(tensor).__name__} cannot be written in place from the host")
    frameworks.to_host(tensor)  # This stops a resize of PyTorch's storage, which would free the borrowed memory.
    # Later writes cannot be observed, so increment PyTorch's version counter now.
    target.commit()
    return target.array


def _validate_reshape(array: Array, shape: Iterable[int]) -> Shape:
    sizes = validate_shape(shape, array.itemsize)
    if math.prod(sizes) != array.size:
        raise Mismatch(f"shape {sizes} has {math.prod(sizes)} elements, but {array.shape} has {array.size}")
    return sizes


def _validate_bounds(array: Array, bounds: Iterable[int]) -> Shape:
    limits = validate_shape(bounds, array.itemsize)
    if len(limits) != array.ndim or any(size > limit for size, limit in zip(array.shape, limits, strict=True)):
        raise Mismatch(f"shape {array.shape} does not fit the bounds {limits}")
    if max(limits, default=0) > MAX_BOUND or math.prod(limits) * array.itemsize > wire.MAX_MESSAGE:
        raise LimitExceeded(f"the bounds {limits} exceed the 2 GiB limit of a LiteralProto")
    return limits


def _resolve_layout(minor_to_major: Iterable[int] | None, rank: int) -> Shape:
    if minor_to_major is None:
        return tuple(reversed(range(rank)))
    layout = validate_shape(minor_to_major, 0)
    if not is_layout(layout, rank):
        raise InvalidArgument(f"minor_to_major {layout} is not an order of {rank} dimensions")
    return layout


def _view_as_dtype(array: Array, dtype: DType | None) -> Array:
    literal_dtype = dtypes.BY_NUMPY[array.dtype]
    if dtype is not None and dtype.xla_enum != literal_dtype.xla_enum:
        raise Mismatch(f"a literal of type {literal_dtype.xla_name} cannot become {dtype}")
    return array if dtype is None else array.view(dtype.numpy)


def _reshape_for_target(array: Array, out: Any) -> Array:
    dtype, shape = frameworks.get_dtype_and_shape(out)
    return _view_as_dtype(array, dtype).reshape(_validate_reshape(array, shape))
