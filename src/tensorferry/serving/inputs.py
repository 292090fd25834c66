"""Matching the inputs of a Predict call to a signature."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorferry.codec import encode_tensor, encode_value
from tensorferry.codec.tensor_proto.composites import split_composite
from tensorferry.errors import Error, InvalidArgument, Mismatch
from tensorferry.frameworks import borrow_value, is_composite
from tensorferry.memory.buffers import Buffer
from tensorferry.serving.messages import Signature, TensorInfo
from tensorferry.tf.tensors import as_tensor, convert_to_dtype
from tensorferry.values import casts, dtypes
from tensorferry.values.casts import CastOption
from tensorferry.values.composites import Composite, IndexedSlices, Ragged, Sparse


def encode_inputs(inputs: Any, signature: Signature | None, cast: CastOption) -> dict[str, list[Buffer]]:
    """Each input's TensorProto. Without a signature, tensors keep their dtypes and lists take TensorFlow's defaults."""
    expected = signature.inputs if signature else {}
    if not isinstance(inputs, Mapping):
        names = [name for name, info in expected.items() if not info.has_default] or list(expected)
        # A composite's first component has the name that sorts first.
        if not names or (len(names) > 1 and not _is_any_composite(inputs)):
            raise InvalidArgument(
                f"inputs must be a dict by name, not {type(inputs).__name__}; the model has {expected}"
            )
        inputs = {names[0]: inputs}
    allowed_casts, encoded = casts.parse_casts(cast), {}
    for name, value in inputs.items():
        if signature and name not in expected:
            raise InvalidArgument(f"signature {signature.name!r} has no input {name!r:.80}; it has {expected}")
        try:
            if not signature or expected[name].dtype not in dtypes.BY_NAME:
                encoded[name] = encode_tensor(as_tensor(value), cast=cast)
                continue
            components = _split_input(name, value, expected, inputs) if _is_any_composite(value) else {name: value}
            for key, component in components.items():
                encoded[key] = encode_value(
                    convert_to_dtype(component, dtypes.resolve(expected[key].dtype), allowed_casts)
                ).frames
        except Error as error:
            raise error.add_context(f"input {name!r}") from None
    return encoded


def _is_any_composite(value: Any) -> bool:
    return type(value) is not np.ndarray and (
        isinstance(value, Ragged | Sparse | IndexedSlices | Composite) or is_composite(value)
    )


def _split_input(name: str, value: Any, expected: dict[str, TensorInfo], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`tf.saved_model.save` exports a composite argument `x` as the dense inputs `x`, `x_1`, `x_2` and so on."""
    _, parts = split_composite(borrow_value(value))
    components = {f"{name}_{index}" if index else name: part for index, part in enumerate(parts)}
    for key, component in components.items():
        if key != name and key in inputs:
            raise InvalidArgument(f"its component {key!r} is also given as an input")
        # A server does not check an input's rank, so the wrong kind of composite could give a wrong result.
        if key not in expected or len(expected[key].shape or component.shape) != len(component.shape):
            shapes = {key: tuple(part.shape) for key, part in components.items()}
            raise Mismatch(f"this {type(value).__name__} has the components {shapes}, and the model has {expected}")
    return components
