"""Values made of several tensors, which may belong to any framework. Each is checked when it is made."""

import enum
import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from tensorferry.errors import InvalidArgument, LimitExceeded
from tensorferry.values.arrays import MAX_RANK, convert_lists
from tensorferry.values.limits import MAX_DEPTH


class Dead(enum.Enum):
    """The type of `DEAD`."""

    DEAD = enum.auto()

    def __repr__(self) -> str:
        return "DEAD"

    __str__ = __repr__


DEAD: Final = Dead.DEAD
"""The output of a branch that was not taken."""

_INDEX_DTYPES = ("int32", "int64")
# NumPy makes floats of integers that fit no one dtype. Above this, float64 cannot hold every integer.
_MAX_EXACT_INTEGER = 2**53


@dataclass(eq=False)
class Ragged:
    """Rows of different lengths: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    `values` may itself be `Ragged`. `uniform_row_length` states that every row has that length. With `as_variant`
    it encodes as TensorFlow's RaggedTensorVariant, which `tf.data` and `map_fn` use, and not as a composite.
    """

    values: Any
    row_splits: Any
    _: KW_ONLY
    uniform_row_length: int | None = None
    as_variant: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.values, Ragged):
            self.values = to_component(self.values, "Ragged values", min_rank=1)
        elif self.values.ragged_rank >= MAX_DEPTH:
            raise LimitExceeded(f"a ragged rank is at most {MAX_DEPTH}")
        self.row_splits = _to_indices(self.row_splits, "row_splits", rank=1)
        if self.uniform_row_length is not None:
            (self.uniform_row_length,) = validate_sizes([self.uniform_row_length], "uniform_row_length")
        self._check_splits(_read_indices(self.row_splits, "row_splits"))

    def _check_splits(self, splits: NDArray[Any]) -> None:
        count = self.values.shape[0]
        if not len(splits) or splits[0] != 0:
            raise InvalidArgument("row_splits must start with 0")
        decreases = splits[1:] < splits[:-1]
        if np.count_nonzero(decreases):
            index = int(decreases.argmax())
            raise InvalidArgument(
                f"row_splits are not sorted: {splits[index + 1]} follows {splits[index]} at index {index + 1}"
            )
        if int(splits[-1]) != count:
            raise InvalidArgument(f"row_splits must end with the number of values, {count}, not {splits[-1]}")
        if self.uniform_row_length is not None and (np.diff(splits) != self.uniform_row_length).any():
            raise InvalidArgument(f"row_splits do not give every row the uniform length {self.uniform_row_length}")

    @property
    def ragged_rank(self) -> int:
        """How many dimensions have row splits."""
        return len(self.nested_row_splits)

    @property
    def flat_values(self) -> Any:
        """The dense tensor that holds every element."""
        return self.values.flat_values if isinstance(self.values, Ragged) else self.values

    @property
    def nested_row_splits(self) -> tuple[Any, ...]:
        """The row splits of each ragged dimension, outermost first."""
        return self.row_splits, *(self.values.nested_row_splits if isinstance(self.values, Ragged) else ())

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each dimension, or None where it is ragged."""
        return (self.row_splits.shape[0] - 1, self.uniform_row_length, *self.values.shape[1:])


@dataclass(eq=False)
class Sparse:
    """A tensor of `shape` that holds `values[i]` at `indices[i]`, and zero elsewhere. `indices` is `[n, rank]`."""

    indices: Any
    values: Any
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        self.shape = validate_sizes(self.shape, "a Sparse shape")
        if isinstance(self.indices, (list, tuple)) and not self.indices:
            self.indices = np.empty((0, len(self.shape)), np.int64)
        self.indices = _to_indices(self.indices, "indices", rank=2)
        self.values = to_component(self.values, "Sparse values", min_rank=1)
        count, rank = self.indices.shape
        if rank != len(self.shape):
            raise InvalidArgument(f"indices have {rank} columns, but the shape {self.shape} has rank {len(self.shape)}")
        if tuple(self.values.shape) != (count,):
            raise InvalidArgument(f"{count} indices need values of shape ({count},), not {tuple(self.values.shape)}")
        indices = _read_indices(self.indices, "indices")
        for axis, size in enumerate(self.shape):
            _check_range(indices[:, axis], size, axis)


@dataclass(eq=False)
class IndexedSlices:
    """Some rows of a tensor of `shape`: `values[i]` is row `indices[i]`. The shape may be unknown.

    `shape_dtype` is the dtype that TensorFlow sees the shape in: that of `shape` if it is a tensor, else int64.
    """

    values: Any
    indices: Any
    shape: tuple[int, ...] | None = None
    _: KW_ONLY
    shape_dtype: str = ""

    def __post_init__(self) -> None:
        self.values = to_component(self.values, "IndexedSlices values", min_rank=1)
        self.indices = _to_indices(self.indices, "indices", rank=1)
        if self.indices.shape[0] != self.values.shape[0]:
            raise InvalidArgument(f"there are {self.indices.shape[0]} indices for {self.values.shape[0]} rows")
        if not self.shape_dtype:
            self.shape_dtype = "int32" if "int32" in str(getattr(self.shape, "dtype", "")) else "int64"
        if self.shape_dtype not in _INDEX_DTYPES:
            raise InvalidArgument("shape_dtype must be 'int32' or 'int64'")
        if self.shape is not None:
            self.shape = validate_sizes(self.shape, "an IndexedSlices shape")
            if not self.shape or self.shape[1:] != tuple(self.values.shape[1:]):
                raise InvalidArgument(f"values of shape {tuple(self.values.shape)} are not rows of {self.shape}")
            if max(self.shape) > np.iinfo(self.shape_dtype).max:
                raise InvalidArgument(f"the shape {self.shape} does not fit in {self.shape_dtype}")
        _check_range(_read_indices(self.indices, "indices"), self.shape[0] if self.shape else 2**63, 0)


@dataclass(eq=False)
class Composite:
    """Any other TensorFlow composite, kept whole: its TypeSpecProto (a message or its bytes) and its flat tensors."""

    spec: bytes
    components: Sequence[Any]

    def __post_init__(self) -> None:
        if hasattr(self.spec, "SerializeToString"):
            self.spec = self.spec.SerializeToString(deterministic=True)
        if not isinstance(self.spec, bytes):
            raise InvalidArgument(f"a Composite's spec is a TypeSpecProto or its bytes, not {type(self.spec).__name__}")
        if not isinstance(self.components, (list, tuple)):
            raise InvalidArgument(f"a Composite's components are a list, not {type(self.components).__name__}")
        self.components = tuple(self.components)


def validate_sizes(sizes: Iterable[Any], subject: str) -> tuple[int, ...]:
    """`sizes` (a sequence or a tensor) as a tuple of ints that a shape can hold."""
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise InvalidArgument(f"{subject} must be made of integers") from None
    if len(shape) > MAX_RANK:
        raise LimitExceeded(f"{subject} has rank {len(shape)}, and the limit is {MAX_RANK}")
    if not all(0 <= size < 2**63 for size in shape):
        raise InvalidArgument(f"{subject} has a size that is negative or exceeds int64")
    return shape


def to_component(tensor: Any, subject: str, min_rank: int = 0) -> Any:
    """A dense tensor as it is, or a list as a NumPy array."""
    if isinstance(tensor, (list, tuple)):
        array = convert_lists(tensor, subject)
        if array.dtype.kind == "f" and (abs(array) >= np.float64(_MAX_EXACT_INTEGER)).any():
            for item in np.array(tensor, object).flat:
                if isinstance(item, (int, np.integer)) and int(float(item)) != int(item):
                    raise InvalidArgument(f"{subject} have no dtype that holds {item} and the others exactly")
        # NumPy's own string dtypes drop trailing NULs.
        tensor = np.array(tensor, object) if array.dtype.kind in "SU" else array
    if not hasattr(tensor, "shape") or isinstance(getattr(tensor, "dtype", ""), str):
        raise InvalidArgument(f"{subject} must be a tensor, not {type(tensor).__name__}")
    if len(tensor.shape) < min_rank:
        raise InvalidArgument(f"{subject} must have at least {min_rank} dimension")
    return tensor


def _to_indices(tensor: Any, subject: str, rank: int) -> Any:
    if isinstance(tensor, (list, tuple)) and not tensor:
        tensor = np.empty(0, np.int64)
    tensor = to_component(tensor, subject)
    if len(tensor.shape) != rank:
        raise InvalidArgument(f"{subject} must have rank {rank}, not shape {tuple(tensor.shape)}")
    return tensor


def _read_indices(tensor: Any, subject: str) -> NDArray[Any]:
    try:
        # `np.asarray` of a PyTorch tensor makes its storage non-resizable. A subclass may have no memory to export.
        if not hasattr(tensor, "is_cuda"):
            indices = np.asarray(tensor)
        elif type(tensor).__module__ == "torch":
            indices = np.from_dlpack(tensor.resolve_neg().cpu())
        else:
            indices = np.asarray(tensor.to("cpu", copy=True))
    except (TypeError, RuntimeError, BufferError) as error:
        raise InvalidArgument(f"{subject} cannot be read as integers: {error}") from None
    if indices.dtype.kind != "i" or indices.itemsize < 4:
        raise InvalidArgument(f"{subject} must be int32 or int64, not {indices.dtype}")
    return indices


def _check_range(indices: NDArray[Any], size: int, axis: int) -> None:
    if len(indices):
        for index in (int(indices.min()), int(indices.max())):
            if not 0 <= index < size:
                raise InvalidArgument(f"index {index} is out of range for dimension {axis} of size {size}")
