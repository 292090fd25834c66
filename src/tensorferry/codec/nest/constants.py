"""Scalars, keys and other small Python values, in the columns of a `Constants` message."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice
from typing import Any

import numpy as np

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.errors import DecodeError, LimitExceeded, Unsupported
from tensorferry.values import packed_lists
from tensorferry.values.arrays import clear_padding
from tensorferry.values.composites import DEAD, Dead
from tensorferry.values.descriptions import format_dtype, parse_dtype
from tensorferry.values.frozen import freeze, thaw
from tensorferry.values.kinds import INLINE_TYPES, is_plain_tuple
from tensorferry.values.limits import MAX_DEPTH, MAX_NODES
from tensorferry.values.packed_lists import PackedList
from tensorferry.values.recipes import ClassName
from tensorferry.values.text import format_abridged

_Constants = protos.load("nest").Constants

_NONE, _FALSE, _TRUE, _DEAD, _INT, _FLOAT, _STR, _BYTES, _BIG_INT, _ILL_FORMED_STR, _TUPLE, _STR_TUPLE = b"NFTDifsbIS(k"
_STR_RUN, _NUMPY_SCALAR, _NUMPY_STR, _NUMPY_BYTES, _OBJECT = b"rnuyo"
_TEXT_TYPES = frozenset({str, ClassName})
_SINGLETONS = {_NONE: None, _FALSE: False, _TRUE: True, _DEAD: DEAD}
_SINGLETON_TAGS = {value: tag for tag, value in _SINGLETONS.items()}

# The fields of a `Constants` message (tags, ints, floats, texts and blobs), and iterators over the last four.
type _Columns = tuple[bytearray, list[int], list[float], list[str], list[bytes]]
type _Iterators = tuple[Iterator[int], Iterator[float], Iterator[str], Iterator[bytes]]

# A leaf may take a tag and an entry for its key, and a container as many again.
_MAX_ENTRIES = 4 * MAX_NODES
# Runs of one type, such as token IDs, are processed in bulk from this length on.
_MIN_RUN_LENGTH = 32
# The writer checks types per chunk, so that mixed types slow only their own chunk.
_CHUNK_LENGTH = 256
_find_packed_list = re.compile(b"[%b]" % packed_lists.TAGS).search
_find_tuple = re.compile(b"[%c%c%c]" % (_TUPLE, _STR_TUPLE, _OBJECT)).search
_split_at_runs = re.compile(b"(%c{%d,}|%c{%d,})" % (_INT, _MIN_RUN_LENGTH, _FLOAT, _MIN_RUN_LENGTH)).split


def write(constants: Sequence[Any], field: int) -> bytes:
    """The message that holds `constants`, as that field of another."""
    columns: _Columns = bytearray(), [], [], [], []
    (_write_items if len(constants) < _MIN_RUN_LENGTH else _write_runs)(constants, MAX_DEPTH, columns)
    tags, ints, floats, texts, blobs = columns
    # protobuf skips None faster than an empty list.
    fields = {"ints": ints or None, "floats": floats or None, "texts": texts or None, "blobs": blobs or None}
    data: bytes = _Constants(tags=bytes(tags), **fields).SerializeToString()
    return wire.encode_prefix(field, len(data)) + data


def _write_runs(constants: Sequence[Any], depth: int, columns: _Columns) -> None:
    tags, ints, floats, texts, _ = columns
    for start in range(0, len(constants), _CHUNK_LENGTH):
        chunk = constants[start : start + _CHUNK_LENGTH]
        types = {*map(type, chunk)}
        if types == {int} and min(chunk) >= -(2**63) and max(chunk) < 2**63:
            tags += b"%c" % _INT * len(chunk)
            ints += chunk
        elif types == {float}:
            tags += b"%c" % _FLOAT * len(chunk)
            floats += chunk
        elif types == {str} and _is_unicode("".join(chunk)):
            tags.append(_STR_RUN)
            ints.append(len(chunk))
            texts += chunk
        else:
            _write_items(chunk, depth, columns)


def _write_items(constants: Iterable[Any], depth: int, columns: _Columns) -> None:
    tags, ints, floats, texts, blobs = columns
    for item in constants:
        cls = type(item)
        if cls is int:
            if -(2**63) <= item < 2**63:
                tags.append(_INT)
                ints.append(item)
            else:
                tags.append(_BIG_INT)
                blobs.append(item.to_bytes(item.bit_length() // 8 + 1, "little", signed=True))
        elif cls is float:
            tags.append(_FLOAT)
            floats.append(item)
        elif cls is str or cls is ClassName:
            if _is_unicode(item):
                tags.append(_STR)
                texts.append(item)
            else:
                tags.append(_ILL_FORMED_STR)
                blobs.append(write_text(item))
        elif item is None or cls is bool or cls is Dead:
            tags.append(_SINGLETON_TAGS[item])
        elif cls is bytes:
            tags.append(_BYTES)
            blobs.append(item)
        elif cls is PackedList:
            tags.append(item.tag)
            blobs.append(item.data)
        elif cls is np.str_ or cls is np.bytes_:
            tags.append(_NUMPY_STR if cls is np.str_ else _NUMPY_BYTES)
            blobs.append(write_text(item) if cls is np.str_ else bytes(memoryview(item)))
        elif cls in INLINE_TYPES:
            tags.append(_NUMPY_SCALAR)
            texts.append(format_dtype(item.dtype))
            blobs.append(clear_padding(np.asarray(item)).tobytes())
        elif not is_plain_tuple(item):
            if type(frozen := freeze(item)) is not tuple:
                raise Unsupported(
                    f"a key or a static attribute must be a value, and hold no framework's tensor; found "
                    f"{format_abridged(item)}; leave it out, or register its class"
                )
            tags.append(_OBJECT)
            _write_items([frozen], max(depth - 1, 0), columns)
        elif item and _TEXT_TYPES.issuperset(map(type, item)) and _is_unicode("".join(item)):
            tags.append(_STR_TUPLE)
            ints.append(len(item))
            texts += item
        elif depth:
            tags.append(_TUPLE)
            ints.append(len(item))
            _write_items(item, depth - 1, columns)
        else:
            raise LimitExceeded(f"a key is nested more than {MAX_DEPTH} deep")


def _is_unicode(text: str) -> bool:
    """Whether protobuf takes `text`. A file name that is not UTF-8 reaches Python with lone surrogates."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def write_text(text: str) -> bytes:
    """UTF-8, extended to lone surrogates."""
    return text.encode("utf-8", "surrogatepass")


def read_text(data: bytes | memoryview) -> str:
    try:
        return str(data, "utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise DecodeError(f"a nest holds a str that is not UTF-8: {error.reason}") from None


def read(message: Any, *, tuples: bool) -> list[Any]:
    """The values in a `Constants` message. Keys may be `tuples`, and a nest's scalars may not."""
    tags, ints, texts, blobs = message.tags, message.ints, message.texts, message.blobs
    if len(tags) + len(ints) + len(texts) + len(blobs) > _MAX_ENTRIES:
        raise LimitExceeded(f"the nest has more keys and scalars than {MAX_NODES} leaves need")
    if (_find_packed_list if tuples else _find_tuple)(tags):
        raise DecodeError("a nest has a tuple among its scalars, or a list among its keys")
    columns = iter(ints[:]), iter(message.floats[:]), iter(texts[:]), iter(blobs[:])
    try:
        if tuples or len(tags) < _MIN_RUN_LENGTH:
            return _read_items(iter(tags), None, MAX_DEPTH, columns)
        items: list[Any] = []
        for mixed, run in batched([*_split_at_runs(tags), b""], 2, strict=True):
            items += _read_items(iter(mixed), None, MAX_DEPTH, columns)
            _extend_from(items, columns[0] if _INT in run else columns[1], len(run))
        return items
    except StopIteration:
        raise DecodeError("a nest's constants are truncated") from None


def has_objects(message: Any) -> bool:
    """Whether a `Constants` message holds an object, whose decoding depends on which classes are imported."""
    return _OBJECT in message.tags


def _read_numpy_scalar(description: str, data: bytes) -> Any:
    dtype = parse_dtype(description)
    if len(data) != dtype.itemsize or dtype.kind in "SU":
        raise DecodeError(f"a NumPy scalar of dtype {format_abridged(description)} cannot have {len(data)} bytes")
    return np.frombuffer(data, dtype)[0]


def _extend_from(items: list[Any], column: Iterator[Any], count: int) -> None:
    end = len(items) + count
    items += islice(column, max(count, 0))
    if len(items) != end:
        raise StopIteration


def _read_items(tags: Iterator[int], count: int | None, depth: int, columns: _Iterators) -> list[Any]:
    ints, floats, texts, blobs = columns
    items: list[Any] = []
    for tag in islice(tags, count):
        if tag == _INT:
            items.append(next(ints))
        elif tag == _FLOAT:
            items.append(next(floats))
        elif tag == _STR:
            items.append(next(texts))
        elif tag in _SINGLETONS:
            items.append(_SINGLETONS[tag])
        elif tag == _BYTES:
            items.append(next(blobs))
        elif tag == _BIG_INT:
            items.append(int.from_bytes(next(blobs), "little", signed=True))
        elif tag == _ILL_FORMED_STR:
            items.append(read_text(next(blobs)))
        elif tag == _STR_RUN and count is None:
            _extend_from(items, texts, next(ints))
        elif tag in packed_lists.TAGS:
            items.append(PackedList(tag, next(blobs)))
        elif tag == _NUMPY_SCALAR:
            items.append(_read_numpy_scalar(next(texts), next(blobs)))
        elif tag in (_NUMPY_STR, _NUMPY_BYTES):
            items.append(np.str_(read_text(next(blobs))) if tag == _NUMPY_STR else np.bytes_(next(blobs)))
        elif tag not in (_TUPLE, _STR_TUPLE, _OBJECT):
            raise DecodeError(f"a nest's constants have the unknown tag {tag}")
        elif not depth:
            raise LimitExceeded(f"a key is nested more than {MAX_DEPTH} deep")
        elif tag == _OBJECT:
            items.append(thaw(next(iter(_read_items(tags, 1, depth - 1, columns)))))
        else:
            length = next(ints)
            if length < 0:
                raise DecodeError("a nest holds a tuple of negative length")
            members = [*islice(texts, length)] if tag == _STR_TUPLE else _read_items(tags, length, depth - 1, columns)
            if len(members) != length:
                raise StopIteration
            items.append(tuple(members))
    return items
