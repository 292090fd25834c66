"""TensorFlow's composite tensors, to and from ours."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensorferry.errors import Unsupported
from tensorferry.frameworks.tensorflow import private
from tensorferry.frameworks.tensorflow.adapter import to_host
from tensorferry.values.composites import Composite, IndexedSlices, Ragged, Sparse
from tensorferry.values.variants import OptionalValue

_PLAIN_STATES = {
    f"{kind}_value"
    for kind in ("none", "float64", "int64", "string", "bool", "tensor_shape", "tensor_dtype", "tensor_spec")
}


def to_composite(value: Any, may_copy: bool) -> Ragged | Sparse | IndexedSlices | Composite:
    """Our composite for one of TensorFlow's. Its components are always borrowed."""
    if isinstance(value, tf.RaggedTensor):
        inner = to_composite(value.values, may_copy) if value.ragged_rank > 1 else value.values
        length = None if value.uniform_row_length is None else int(to_host(value.uniform_row_length))
        return Ragged(inner, to_host(value.row_splits), uniform_row_length=length)
    if isinstance(value, tf.SparseTensor):
        return Sparse(to_host(value.indices), value.values, tuple(to_host(value.dense_shape)))
    if isinstance(value, tf.IndexedSlices):
        shape: Any = None if value.dense_shape is None else to_host(tf.convert_to_tensor(value.dense_shape))
        return IndexedSlices(value.values, to_host(tf.convert_to_tensor(value.indices)), shape)
    try:
        spec = private.encode_structure(tf.type_spec_from_value(value)).type_spec_value
    except Unsupported:
        raise
    except Exception as error:  # NotEncodableError is private
        raise Unsupported(
            f"TensorFlow cannot serialize the spec of this {type(value).__name__}; an ExtensionType needs a `__name__`"
        ) from error
    if isinstance(value, tf.experimental.Optional):
        return Composite(spec, [OptionalValue(_flatten_components(value.get_value()) if value.has_value() else None)])
    return Composite(spec, _flatten_components(value))


def _flatten_components(value: Any) -> Any:
    return tf.nest.flatten(value, expand_composites=True)


def _make_ragged(ragged: Ragged) -> Any:
    values, splits = ragged.values, ragged.row_splits
    if isinstance(values, tf.RaggedTensor) and values.row_splits.dtype != splits.dtype:
        values, splits = values.with_row_splits_dtype(tf.int64), tf.cast(splits, tf.int64)
    # Our composites have checked their splits.
    if ragged.uniform_row_length is None:
        return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    length, rows = (tf.constant(size, splits.dtype) for size in (ragged.uniform_row_length, len(splits) - 1))
    return tf.RaggedTensor.from_uniform_row_length(values, length, rows, validate=False)


def _make_sparse(sparse: Sparse) -> Any:
    return tf.SparseTensor(tf.cast(sparse.indices, tf.int64), sparse.values, tf.constant(sparse.shape, tf.int64))


def _make_slices(slices: IndexedSlices) -> Any:
    shape = None if slices.shape is None else tf.constant(slices.shape, slices.shape_dtype)
    return tf.IndexedSlices(slices.values, slices.indices, shape)


def _make_composite(composite: Composite) -> Any:
    """TensorFlow's value if this process has defined its type and the components fit; else ours, unchanged."""
    # The spec may be received bytes, and building the value runs the type's own checks: any error keeps ours.
    with contextlib.suppress(Exception):
        state = private.StructuredValue()
        state.type_spec_value.ParseFromString(composite.spec)
        if _is_safe_to_decode(state):
            spec = private.decode_structure(state)
            parts = [_make_optional(part) if isinstance(part, OptionalValue) else part for part in composite.components]
            pairs = zip(_flatten_components(spec), parts, strict=True)
            if all(expected.is_compatible_with(part) for expected, part in pairs):
                return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)
    return composite


def _is_safe_to_decode(state: Any) -> bool:
    """Whether TensorFlow can read a StructuredValue with no new class, no tensor and no placeholder type."""
    kind = state.WhichOneof("kind")
    if kind in ("list_value", "tuple_value"):
        return all(map(_is_safe_to_decode, getattr(state, kind).values))
    if kind == "dict_value":
        return all(map(_is_safe_to_decode, state.dict_value.fields.values()))
    if kind == "type_spec_value":
        spec = state.type_spec_value
        if spec.type_spec_class == spec.EXTENSION_TYPE_SPEC:
            private.lookup_type_spec(spec.type_spec_class_name)  # raises unless the class is defined already
        return _is_safe_to_decode(spec.type_state)
    return kind in _PLAIN_STATES


def _make_optional(optional: OptionalValue) -> Any:
    if optional.components is None:
        return tf.raw_ops.OptionalNone()
    return tf.raw_ops.OptionalFromValue(components=list(optional.components))


# For each of our composites, once its components are TensorFlow's: TensorFlow's own kind.
NATIVE: dict[type, Callable[[Any], Any]] = {
    Ragged: _make_ragged,
    Sparse: _make_sparse,
    IndexedSlices: _make_slices,
    Composite: _make_composite,
}
