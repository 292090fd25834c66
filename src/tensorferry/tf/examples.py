"""One tf.train.Example or tf.train.SequenceExample, to and from bytes."""

import struct
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError

from tensorferry import codec, frameworks, protos
from tensorferry.codec import wire
from tensorferry.errors import DecodeError, Error, LimitExceeded, Unsupported
from tensorferry.files.tfrecord import serialize_record
from tensorferry.tf.tensors import add_context, as_tensor, convert_to_dtype, is_untyped
from tensorferry.values import casts, dtypes
from tensorferry.values.arrays import Array
from tensorferry.values.casts import CastOption, Casts
from tensorferry.values.composites import Ragged
from tensorferry.values.text import format_abridged

_SequenceExample = protos.load("example").SequenceExample
# What an Example or a SequenceExample starts with: nothing, or the tag of field 1 or 2.
FIRST_TAGS = frozenset({b"", b"\x0a", b"\x12"})
_TENSOR_PROTO_TAG = 0x08
CORRUPT_MESSAGE = "the bytes are not a valid Example: truncated or corrupt"
_FLOAT32, _INT64 = dtypes.BY_NAME["float32"], dtypes.BY_NAME["int64"]


def encode_example(features: Mapping[str, Any], *, cast: CastOption = None) -> bytes:
    """The bytes of a tf.train.Example. Each feature is a scalar, a list or a tensor, which is flattened.

    Integers and booleans become int64, floats float32 and text UTF-8. An array must keep its values in that dtype,
    unless `cast` allows rounding.
    """
    message = _SequenceExample()
    _fill_features(message, features, casts.parse_casts(cast))
    return _serialize_example(message)


def encode_sequence_example(
    context: Mapping[str, Any], feature_lists: Mapping[str, Any], *, cast: CastOption = None
) -> bytes:
    """The bytes of a tf.train.SequenceExample. `context` is as in `encode_example`.

    Each feature list is a list with one feature for each step, or a dense or ragged tensor with one row for each.
    """
    allowed_casts, message = casts.parse_casts(cast), _SequenceExample()
    _fill_features(message, context, allowed_casts)
    if not isinstance(feature_lists, Mapping):
        raise Unsupported(f"feature_lists must be a dict, not {type(feature_lists).__name__}")
    for name, value in feature_lists.items():
        with add_context(f"feature list {name!r}"):
            steps = message.feature_lists.feature_list[validate_feature_name(name)].feature
            for step in _split_steps(value):
                _fill_feature(steps.add(), step, allowed_casts)
            kinds = sorted({step.WhichOneof("kind") for step in steps} - {None})
            if len(kinds) > 1:
                raise Unsupported(f"its steps mix {' and '.join(kinds)}, which TensorFlow cannot parse")
            # TensorFlow's parser needs a kind on an empty step too.
            for step in steps if kinds else ():
                getattr(step, kinds[0]).SetInParent()
    return _serialize_example(message)


def _split_steps(value: Any) -> Iterable[Any]:
    if isinstance(value, (list, tuple)):
        return value
    if frameworks.is_tensor(value) or frameworks.is_composite(value) or type(value) is Ragged:
        value = frameworks.borrow_value(value)
        if type(value) is Ragged and value.ragged_rank == 1:
            return [value.values[start:end] for start, end in pairwise(value.row_splits)]
        if isinstance(value, np.ndarray) and value.ndim:
            return [value[index, ...] for index in range(len(value))]
    raise Unsupported(f"expected a list of steps or a tensor with a row for each, not {codec.describe(value)}")


def _fill_features(message: Any, features: Any, allowed_casts: Casts) -> None:
    if not isinstance(features, Mapping):
        raise Unsupported(f"an Example is made from a dict of features, not {type(features).__name__}")
    by_name = message.context.feature
    for name, value in features.items():
        try:
            _fill_feature(by_name[validate_feature_name(name)], value, allowed_casts)
        except Error as error:
            raise error.add_context(f"feature {name!r}") from None


def _fill_feature(feature: Any, value: Any, allowed_casts: Casts) -> None:
    if allowed_casts or not _try_fill_from_scalars(feature, value if type(value) is list else [value]):
        _fill_from_tensor(feature, value, allowed_casts)


def _serialize_example(message: Any) -> bytes:
    try:
        return message.SerializeToString(deterministic=True)  # type: ignore[no-any-return]
    except EncodeError:
        raise LimitExceeded("an Example holds at most 2 GiB") from None


def validate_feature_name(name: Any) -> str:
    try:
        return str.encode(name).decode()
    except TypeError, UnicodeError:
        raise Unsupported("a feature's name is text that has a UTF-8 form") from None


def _try_fill_from_scalars(feature: Any, items: list[Any]) -> bool:
    """Fill `feature` from Python scalars of one type, which is 30x faster than through an array."""
    item_types = {*map(type, items)}
    kind = item_types.pop() if len(item_types) == 1 else None
    try:
        if kind is int:
            feature.int64_list.value.extend(items)
        elif kind is float:
            feature.float_list.value.extend(memoryview(struct.pack(f"={len(items)}f", *items)).cast("I").tolist())
        elif kind is bytes or kind is str:
            feature.bytes_list.value.extend(items if kind is bytes else [*map(str.encode, items)])
        else:
            return False
    except ValueError, OverflowError:
        return False
    return True


def _fill_from_tensor(feature: Any, value: Any, allowed_casts: Casts) -> None:
    array = as_tensor(value)
    if not isinstance(array, np.ndarray):
        raise Unsupported(f"a feature is dense, not {type(value).__name__}")
    if not array.size and is_untyped(value):
        # A feature of no kind is an empty list of whichever dtype its reader expects.
        return
    kind = dtypes.BY_NUMPY[casts.apply_casts(array, allowed_casts).dtype].kind
    if kind == "string":
        feature.bytes_list.value.extend(array.ravel().tolist())
    elif kind in ("float", "complex"):
        feature.float_list.value.extend(
            convert_to_dtype(array, _FLOAT32, allowed_casts).ravel().view(np.uint32).tolist()
        )
    else:
        feature.int64_list.value.extend(convert_to_dtype(array, _INT64, allowed_casts).ravel().tolist())


def decode_example(data: Any) -> dict[str, Array]:
    """The features of a tf.train.Example, given as bytes, a message or a string tensor, in order of name.

    Each is a flat array of int64, float32 or `bytes`. One that has no kind is an empty float32 array.
    """
    message = _parse_sequence_example(data)
    if names := sorted(message.feature_lists.feature_list):
        raise DecodeError(
            f"the bytes are a SequenceExample, with the feature list {format_abridged(names[0])}: use"
            " decode_sequence_example"
        )
    return _decode_features(message.context.feature)


def decode_sequence_example(data: Any) -> tuple[dict[str, Array], dict[str, list[Array]]]:
    """The context and the feature lists of a tf.train.SequenceExample, each in order of name.

    The context is as in `decode_example`. A feature list has one flat array for each step.
    """
    message = _parse_sequence_example(data)
    feature_lists = message.feature_lists.feature_list
    decoded = {}
    for name in sorted(feature_lists):
        steps = feature_lists[name].feature
        default_kind = next(filter(None, (step.WhichOneof("kind") for step in steps)), None)
        decoded[name] = [_decode_feature(step, default_kind) for step in steps]
    return _decode_features(message.context.feature), decoded


def _parse_sequence_example(data: Any) -> Any:
    record = serialize_record(data)
    validate_first_tag(record)
    try:
        return wire.parse_message(_SequenceExample, record)
    except DecodeError:
        raise DecodeError(CORRUPT_MESSAGE) from None


def validate_first_tag(record: bytes) -> None:
    """protobuf skips unknown fields, so a message of another type would parse as an Example with no features."""
    if record[:1] not in FIRST_TAGS:
        hint = ": a TensorProto starts so, and `ferry.decode` reads one" if record[0] == _TENSOR_PROTO_TAG else ""
        raise DecodeError(f"the bytes are not an Example, because they start with {record[0]:#04x}{hint}")


def _decode_features(features: Any) -> dict[str, Array]:
    return {name: _decode_feature(features[name]) for name in sorted(features)}


def _decode_feature(feature: Any, default_kind: str | None = None) -> Array:
    kind = feature.WhichOneof("kind") or default_kind or "float_list"
    array = read_list(feature, kind)
    return array.view(np.float32) if kind == "float_list" else array


def read_list(message: Any, kind: str) -> Array:
    """The list in the field `kind` of `message`. Floats are their bits, as uint32."""
    values = getattr(message, kind).value
    if kind == "bytes_list":
        return np.fromiter(values[:], object, len(values))
    return np.array(values, np.int64 if kind == "int64_list" else np.uint32)
