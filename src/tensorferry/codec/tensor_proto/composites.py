"""Composites as TensorFlow's CompositeTensorVariant: a type spec, and flat components."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.codec.caches import Cache
from tensorferry.errors import DecodeError, InvalidArgument, Unsupported
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, Shape, check_rank
from tensorferry.values.composites import Composite, IndexedSlices, Ragged, Sparse
from tensorferry.values.limits import MAX_DEPTH

messages = protos.load("composite")

TYPE_NAME = "CompositeTensorVariant"

# The field of CompositeTensorVariantMetadata.
_TYPE_SPEC_FIELD = 1

_SPARSE, _INDEXED_SLICES, _RAGGED = 1, 2, 3
SPEC_CLASSES = {
    0: "UNKNOWN",
    _SPARSE: "SPARSE_TENSOR_SPEC",
    _INDEXED_SLICES: "INDEXED_SLICES_SPEC",
    _RAGGED: "RAGGED_TENSOR_SPEC",
    4: "TENSOR_ARRAY_SPEC",
    5: "DATA_DATASET_SPEC",
    6: "DATA_ITERATOR_SPEC",
    7: "OPTIONAL_SPEC",
    8: "PER_REPLICA_SPEC",
    9: "VARIABLE_SPEC",
    10: "ROW_PARTITION_SPEC",
    12: "REGISTERED_TYPE_SPEC",
    13: "EXTENSION_TYPE_SPEC",
}
_SPEC_NAMES = {_SPARSE: "SparseTensorSpec", _INDEXED_SLICES: "IndexedSlicesSpec", _RAGGED: "RaggedTensorSpec"}

# An item of a type spec's state: a shape, a dtype, a number or None.
type _Item = tuple[int | None, ...] | np.dtype[Any] | int | None


class TypeSpec(NamedTuple):
    """The fields of a TypeSpecProto that the codec uses."""

    spec_class: int
    component_count: int
    sizes: list[int]
    tf_enum: int
    ragged_rank: int | None


_write_cache: Cache[tuple[int, int, tuple[_Item, ...]], bytes] = Cache()
_read_cache: Cache[bytes, TypeSpec] = Cache()


def split_composite(value: Ragged | Sparse | IndexedSlices | Composite) -> tuple[bytes, Sequence[Any]]:
    """The type spec and components that TensorFlow has for a composite of NumPy arrays."""
    if isinstance(value, Composite):
        read_spec(value.spec, len(value.components))
        return value.spec, value.components
    if isinstance(value, Ragged):
        splits, values = get_row_splits(value), value.flat_values
        return _attach_spec(_RAGGED, [values, *splits], value.shape, values.dtype, len(splits), splits[0].dtype)
    if isinstance(value, Sparse):
        components = [value.indices.astype(np.int64, copy=False), value.values, np.array(value.shape, np.int64)]
        return _attach_spec(_SPARSE, components, value.shape, value.values.dtype)
    values, indices = value.values, value.indices
    shape = [] if value.shape is None else [np.array(value.shape, value.shape_dtype)]
    sizes: _Item = value.shape or (None, *values.shape[1:])
    state = sizes, values.dtype, indices.dtype, shape[0].dtype if shape else None, indices.shape
    return _attach_spec(_INDEXED_SLICES, [values, indices, *shape], *state)


def get_row_splits(ragged: Ragged) -> list[Array]:
    """Each level's row splits, outermost first, in one dtype as TensorFlow needs."""
    levels = ragged.nested_row_splits
    is_mixed = len({splits.dtype for splits in levels}) > 1
    return [splits.astype(np.int64, copy=False) for splits in levels] if is_mixed else [*levels]


def _attach_spec(spec_class: int, components: list[Array], *state: _Item) -> tuple[bytes, list[Array]]:
    key = spec_class, len(components), state
    if (spec := _write_cache.get(key)) is None:
        message = messages.TypeSpecProto(
            type_spec_class=spec_class,
            type_state={"tuple_value": {"values": map(_to_structured_value, state)}},
            type_spec_class_name=_SPEC_NAMES[spec_class],
            num_flat_components=len(components),
        )
        spec = _write_cache.insert(key, message.SerializeToString(deterministic=True))
    return spec, components


def _to_structured_value(item: _Item) -> dict[str, Any]:
    if item is None:
        return {"none_value": {}}
    if isinstance(item, int):
        return {"int64_value": item}
    if isinstance(item, tuple):
        return {"tensor_shape_value": {"dim": [{"size": -1 if size is None else size} for size in item]}}
    dtype_info = dtypes.from_numpy(item)
    if not dtype_info.tf_enum:
        raise Unsupported(
            f"TensorFlow has no {dtype_info} dtype, so a composite of it travels only inside a list or dict"
        )
    return {"tensor_dtype_value": dtype_info.tf_enum}


def write(value: Ragged | Sparse | IndexedSlices | Composite) -> tuple[bytes, Sequence[Any]]:
    spec, components = split_composite(value)
    return wire.encode_prefix(_TYPE_SPEC_FIELD, len(spec)) + spec, components


def read_spec(data: bytes, component_count: int) -> TypeSpec:
    """The TypeSpecProto in `data`, if a value of that many components can have it."""
    spec = _read_cache.get(data) or _read_cache.insert(data, _parse_spec(data), len(data))
    # A writer may leave the count out.
    if spec.component_count:
        _check_count(component_count, spec.component_count, "its type spec")
    return spec


def _parse_spec(data: bytes) -> TypeSpec:
    message = wire.parse_message(messages.TypeSpecProto, data)
    if not (message.type_spec_class or message.type_spec_class_name):
        raise DecodeError("a composite's metadata names no type spec")
    state = message.type_state.tuple_value.values[:3]
    return TypeSpec(
        message.type_spec_class,
        message.num_flat_components,
        [dim.size for dim in state[0].tensor_shape_value.dim[: MAX_DEPTH + 1]] if state else [],
        state[1].tensor_dtype_value if len(state) > 1 else 0,
        state[2].int64_value if len(state) > 2 and state[2].HasField("int64_value") else None,
    )


def read(metadata: memoryview, components: list[Any]) -> Ragged | Sparse | IndexedSlices | Composite:
    data = wire.parse_message(messages.CompositeTensorVariantMetadata, metadata).type_spec_proto
    spec = read_spec(data, len(components))
    reader = _READERS.get(spec.spec_class)
    # A dense "ragged" tensor, or one whose values are variants, is none of our three kinds.
    is_plain = {*map(type, components)} <= {np.ndarray}
    if reader is None or not is_plain or (reader is _read_ragged and spec.ragged_rank == 0):
        return Composite(data, components)
    value: Ragged | Sparse | IndexedSlices = reader(spec, components)
    dtype_info = dtypes.from_numpy((value.flat_values if isinstance(value, Ragged) else value.values).dtype)
    if spec.tf_enum not in (0, dtype_info.tf_enum):
        declared = dtypes.BY_TF_ENUM.get(spec.tf_enum, spec.tf_enum)
        raise DecodeError(f"a composite's type spec says {declared}, but its values are {dtype_info}")
    return value


def _check_count(found: int, expected: int, subject: str) -> None:
    if found != expected:
        raise DecodeError(f"a composite has {found} components, but {subject} needs {expected}")


def _read_ragged(spec: TypeSpec, components: list[Array]) -> Ragged:
    rank = spec.ragged_rank or max(len(components) - 1, 1)
    _check_count(len(components), max(rank, 1) + 1, f"a ragged tensor of ragged rank {rank}")
    return stack_ragged(components[0], components[1:], spec.sizes[1:])


def stack_ragged(
    values: Any, nested_splits: Sequence[Array], sizes: Sequence[int] = (), as_variant: bool = False
) -> Ragged:
    """A ragged tensor from its flat values, its splits from the outside in, and each level's row length or -1."""
    for level in reversed(range(len(nested_splits))):
        length = sizes[level] if level < len(sizes) and sizes[level] >= 0 else None
        values = Ragged(values, nested_splits[level], uniform_row_length=length, as_variant=as_variant and not level)
    return values  # type: ignore[no-any-return]


def _read_sparse(spec: TypeSpec, components: list[Array]) -> Sparse:
    _check_count(len(components), 3, "a sparse tensor")
    return Sparse(components[0], components[1], _read_dense_shape(components[2]))


def _read_indexed_slices(spec: TypeSpec, components: list[Array]) -> IndexedSlices:
    if len(components) == 2:
        return IndexedSlices(*components)  # type: ignore[arg-type]
    _check_count(len(components), 3, "IndexedSlices with a shape")
    values, indices, shape = components
    return IndexedSlices(values, indices, _read_dense_shape(shape), shape_dtype=shape.dtype.name)


def _read_dense_shape(sizes: Array) -> Shape:
    if sizes.ndim != 1 or sizes.dtype not in (np.int32, np.int64):
        raise InvalidArgument(f"a dense shape is a vector of integers, not {sizes.dtype}{list(sizes.shape)}")
    check_rank(len(sizes))
    return tuple(sizes.tolist())


_READERS: dict[int, Any] = {_RAGGED: _read_ragged, _SPARSE: _read_sparse, _INDEXED_SLICES: _read_indexed_slices}
