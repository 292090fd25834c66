"""A batch of tf.train.Example records as one dense or ragged tensor for each feature.

Python touches each feature of each record only to fetch its serialized bytes. Those of one name are joined, with a
separator after each, and protobuf parses them in one call: it merges repeated occurrences of a list into one. The
separator appends a sentinel value to that list, and the sentinel's positions are the row boundaries.
"""

import functools
import itertools
import math
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError as ProtobufError

from tensorferry import frameworks, protos
from tensorferry.errors import DecodeError, Error, InvalidArgument, Mismatch, Unsupported
from tensorferry.files.tfrecord import iterate_serialized
from tensorferry.tf.examples import CORRUPT_MESSAGE, FIRST_TAGS, read_list, validate_feature_name, validate_first_tag
from tensorferry.tf.tensors import add_context, convert_to_dtype
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, validate_shape
from tensorferry.values.casts import CastOption
from tensorferry.values.composites import Ragged

_messages = protos.load("example")
_KIND_BY_DTYPE = {"int64": "int64_list", "float32": "float_list", "string": "bytes_list"}
# A feature is parsed in chunks of about this size, so that protobuf's copies stay in the CPU cache.
_CHUNK_BYTES = 1 << 19
_get_first_byte = operator.itemgetter(slice(1))
_get_feature_map = operator.attrgetter("features.feature")


@dataclass(frozen=True, eq=False)
class Feature:
    """How `decode_examples` reads one feature. `dtype` is "int64", "float32" or "string".

    With a `shape` such as `()` or `(28, 28)` the result is dense, and `default` replaces a missing feature. With
    `None`, or a shape that starts with None, the result is `Ragged`, and a missing feature is an empty row.
    """

    dtype: Any
    shape: tuple[int | None, ...] | None = ()
    default: Any = None

    def __post_init__(self) -> None:
        dtype_info = dtypes.resolve(self.dtype)
        if dtype_info.name not in _KIND_BY_DTYPE:
            raise Unsupported(f"an Example holds int64, float32 and string, not {dtype_info}: convert one with cast=")
        shape: Any = (None,) if self.shape is None else self.shape
        is_ragged = isinstance(shape, (tuple, list)) and len(shape) > 0 and shape[0] is None
        sizes = validate_shape(shape[1:] if is_ragged else shape, dtype_info.numpy.itemsize)
        if is_ragged and (self.default is not None or 0 in sizes):
            raise InvalidArgument("a ragged feature takes no default and no dimension of size 0")
        object.__setattr__(self, "dtype", dtype_info.name)
        object.__setattr__(self, "shape", (None, *sizes) if is_ragged else sizes)
        if self.default is not None:
            with add_context("default"):
                default = convert_to_dtype(self.default, dtype_info, {})
            if default.ndim and default.size != math.prod(sizes):
                raise Mismatch(f"default has {default.size} values, and shape {sizes} needs {math.prod(sizes)} or one")
            object.__setattr__(self, "default", default.reshape(sizes) if default.ndim else default)


class _Column(NamedTuple):
    """One feature of consecutive records: all their values, and the count of each record."""

    values: Array
    counts: Array


def decode_examples(
    records: Iterable[Any],
    features: Mapping[str, Feature],
    *,
    to: frameworks.Framework = "numpy",
    device: Any = None,
    cast: CastOption = None,
) -> dict[str, Any]:
    """Parse a batch of serialized tf.train.Example records, as `tf.io.parse_example` does.

    The result has a tensor for each item of `features`, whose first dimension is the batch. `to`, `device` and `cast`
    are as in `convert`.
    """
    if not (isinstance(features, Mapping) and all(isinstance(feature, Feature) for feature in features.values())):
        raise InvalidArgument("features must be a dict from names to ferry.tf.Feature")
    names = [*map(validate_feature_name, features)]
    tensors = {}
    for name, serialized in zip(names, _extract_features([*iterate_serialized(records)], names), strict=True):
        tensors[name] = _decode_feature(name, features[name], serialized)
    if to == "numpy" and device is None and cast is None:
        return tensors
    return frameworks.convert(tensors, to, device=device, cast=cast)  # type: ignore[no-any-return]


def _extract_features(records: list[bytes], names: list[str]) -> list[list[bytes]]:
    """For each name, that feature of each record, still serialized. A missing feature is empty bytes."""
    if not {*map(_get_first_byte, records)} <= FIRST_TAGS:
        for index, record in enumerate(records):
            with add_context(f"record {index}"):
                validate_first_tag(record)
    if not names:
        return []
    # A protobuf map returns the default value for a missing key. Each message is freed before the next is parsed.
    rows = map(operator.itemgetter(*names), map(_get_feature_map, map(_messages.ShallowExample.FromString, records)))
    extracted: list[bytes] = []
    try:
        # With one key, `itemgetter` returns the item and not a tuple.
        extracted.extend(itertools.chain.from_iterable(rows) if len(names) > 1 else rows)
    except ProtobufError, UnicodeDecodeError:
        raise DecodeError(f"record {len(extracted) // len(names)}: {CORRUPT_MESSAGE}") from None
    return [extracted[index :: len(names)] for index in range(len(names))]


def _decode_feature(name: str, feature: Feature, serialized: list[bytes]) -> Any:
    """The tensor of one feature. `serialized` is emptied during parsing, so that the result can reuse its memory."""
    # A feature of no kind is empty bytes too, and TensorFlow also treats it as missing.
    missing_rows = [] if all(serialized) else [index for index, item in enumerate(serialized) if not item]
    step = max(len(serialized) * _CHUNK_BYTES // (sum(map(len, serialized)) + 1), 1)
    columns = []
    for start in range(0, len(serialized) or 1, step):
        chunk = serialized[:step]
        del serialized[:step]
        try:
            columns.append(_parse_column(chunk, feature.dtype))
        except Error:
            for index, item in enumerate(chunk, start):
                with add_context(f"record {index}, feature {name!r}"):
                    _parse_column([item], feature.dtype)
            raise
    values, counts = columns[0] if len(columns) == 1 else map(np.concatenate, zip(*columns, strict=True))
    return _build_tensor(name, feature, _Column(values, counts), missing_rows)


@functools.cache
def _make_separator(kind: str, attempt: int) -> tuple[Any, bytes]:
    """A random sentinel, and the serialized separator that appends it to the list `kind`."""
    sentinel: Any = os.urandom(8).hex().encode()
    if kind != "bytes_list":
        sentinel = int.from_bytes(os.urandom(7 if kind == "int64_list" else 4))
    boundary = _messages.MergedFeatures(boundaries=[True]).SerializeToString()
    return sentinel, boundary + _messages.MergedFeatures(**{kind: {"value": [sentinel]}}).SerializeToString()


def _parse_column(serialized: list[bytes], dtype: str) -> _Column:
    kind = _KIND_BY_DTYPE[dtype]
    # The loop repeats only if the data contains the sentinel.
    for attempt in itertools.count():
        sentinel, separator = _make_separator(kind, attempt)
        try:
            merged = _messages.MergedFeatures.FromString(separator.join([*serialized, b""]))
        except ProtobufError:
            break
        # A truncated feature would take the start of its separator for its own content.
        if len(merged.boundaries) != len(serialized):
            break
        for other_dtype, other_kind in _KIND_BY_DTYPE.items():
            if other_kind != kind and merged.HasField(other_kind):
                raise Mismatch(f"it holds {other_dtype} values, and the Feature has dtype {dtype}")
        values = read_list(merged, kind)
        is_sentinel = values == sentinel
        (ends,) = is_sentinel.nonzero()
        if len(ends) < len(serialized):
            break
        if len(ends) == len(serialized):
            counts = ends.copy()
            counts[1:] -= ends[:-1] + 1
            return _Column(values[~is_sentinel], counts)
    raise DecodeError("it is truncated or corrupt")


def _build_tensor(name: str, feature: Feature, column: _Column, missing_rows: list[int]) -> Any:
    values, counts = column
    if feature.dtype == "float32":
        values = values.view(np.float32)
    shape: Any = feature.shape
    if is_ragged := shape[:1] == (None,):
        item_size = math.prod(shape[1:])
        is_invalid = counts % item_size != 0
    else:
        item_size = math.prod(shape)
        is_invalid = counts != item_size
        if missing_rows:
            is_invalid[missing_rows] = feature.default is None
    if is_invalid.any():
        index = int(is_invalid.argmax())
        cause = f"it has {counts[index]} values, and shape {shape} needs {'a multiple of ' * is_ragged}{item_size}"
        if index in missing_rows:
            cause = "it is missing, and the Feature has no default"
        raise Mismatch(f"record {index}, feature {name!r}: {cause}")
    if is_ragged:
        row_splits = np.zeros(len(counts) + 1, np.int64)
        np.cumsum(counts // item_size, out=row_splits[1:])
        return Ragged(values.reshape(-1, *shape[1:]), row_splits)
    present = values.reshape(len(counts) - len(missing_rows), *shape)
    if not missing_rows:
        return present
    is_present = np.ones(len(counts), bool)
    is_present[missing_rows] = False
    tensor = np.empty((len(counts), *shape), values.dtype)
    tensor[is_present], tensor[~is_present] = present, feature.default
    return tensor
