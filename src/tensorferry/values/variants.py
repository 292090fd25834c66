"""The contents of TensorFlow's variant and resource tensors, other than composites."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorferry.errors import InvalidArgument
from tensorferry.values.arrays import check_rank
from tensorferry.values.composites import validate_sizes


@dataclass(frozen=True)
class Opaque:
    """A resource tensor, or a variant of a type that we do not know. It encodes to the bytes that it came from."""

    dtype: str
    shape: tuple[int, ...]
    type_name: str
    proto: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if self.dtype not in ("resource", "variant") or type(self.proto) is not bytes:
            raise InvalidArgument("an Opaque holds the bytes of a 'resource' or 'variant' tensor")


@dataclass(eq=False)
class Variants:
    """A variant tensor of any shape. `items` are its elements in row-major order; an empty variant is None."""

    shape: tuple[int, ...]
    items: Sequence[Any]

    def __post_init__(self) -> None:
        self.shape = validate_sizes(self.shape, "the shape of Variants")
        if len(self.items) != math.prod(self.shape):
            raise InvalidArgument(f"{len(self.items)} items do not fill the shape {self.shape}")


@dataclass(eq=False)
class TensorList:
    """TensorFlow's TensorList. An unset element is None, and so is what is unknown of `element_shape`."""

    elements: Sequence[Any]
    dtype: str
    element_shape: tuple[int | None, ...] | None = None
    max_size: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str):
            raise InvalidArgument(f"a TensorList's dtype is a name, not {type(self.dtype).__name__}")
        self.max_size = _validate_size(self.max_size, "a TensorList's max_size")
        if self.element_shape is not None:
            if not isinstance(self.element_shape, Iterable):
                raise InvalidArgument("a TensorList's element_shape is a sequence or None")
            self.element_shape = tuple(_validate_size(size, "an element_shape") for size in self.element_shape)
            check_rank(len(self.element_shape))


def _validate_size(size: Any, subject: str) -> int | None:
    return None if size is None else validate_sizes([size], subject)[0]


@dataclass(eq=False)
class OptionalValue:
    """The content of a `tf.experimental.Optional`: its flat tensors, or None if it has no value."""

    components: Sequence[Any] | None


@dataclass(eq=False)
class Wrapped:
    """One dense tensor inside a variant: a part of a serialized sparse tensor, or a row of a batched ragged one."""

    tensor: Any
    type_name: str = "tensorflow::Tensor"

    def __post_init__(self) -> None:
        if self.type_name not in ("tensorflow::Tensor", "RaggedTensorVariant"):
            raise InvalidArgument("a Wrapped type_name is 'tensorflow::Tensor' or 'RaggedTensorVariant'")
