"""Values that are a header followed by payloads to be viewed in place: dense tensors and nests."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorferry.codec import wire
from tensorferry.codec.caches import Cache
from tensorferry.codec.nest import constants, payloads, structures
from tensorferry.codec.nest.payloads import PayloadRun, Table
from tensorferry.codec.nest.structures import Tree, messages
from tensorferry.codec.tensor_proto import dense, tensors
from tensorferry.errors import DecodeError, LimitExceeded
from tensorferry.memory.buffers import ALIGNMENT
from tensorferry.values import dtypes, nests
from tensorferry.values.limits import MAX_EXPANSION
from tensorferry.values.packed_lists import PackedList

TYPE_NAME = "tensorferry.Nest"
VERSION = 1

# Fields of Nest, and of VariantTensorDataProto.
SCALARS, _PADDING = 4, 5
NAME, METADATA, TENSORS = 1, 2, 3

_SCALAR_VARIANT = dense.encode_dtype_and_shape(dtypes.DT_VARIANT, ())
_NAME_FIELD = b"".join(wire.embed_field(NAME, [TYPE_NAME.encode()]))
_BEFORE_METADATA = _NAME_FIELD + bytes([METADATA << 3 | wire.LENGTH])
_NOT_FOUND = (0, -1)
_UINT8 = np.dtype(np.uint8)
_BARE_LEAF = Tree(None, 1, False)

# Many ragged features may share one row_splits, but each has values of its own, which count towards the nest's size.
_MAX_INDEX_REUSE = 256
INDEX_CODES = {dtypes.BY_NAME[name].code for name in ("int32", "int64")}

# Cached headers per value size. A request and its reply may have the same size.
_HEADERS_PER_SIZE = 4
# By value size: the header up to the scalars, their end offset, and the layout. Only scalars vary.
_layout_cache: Cache[int, tuple[tuple[bytes, int, Layout], ...]] = Cache()
_framing_cache: Cache[tuple[int, int], tuple[bytes, bytes]] = Cache()


@dataclass(slots=True)
class Layout:
    """A parsed header."""

    header: bytes
    tree: Tree
    table: Table
    scalars: list[Any]
    dense: PayloadRun | None = None
    """The one payload of a plain TensorProto; None for a nest."""

    def order_leaves(self, loaded: list[Any]) -> list[Any]:
        """The leaves in order, given each payload's value."""
        if self.table.order is None:
            return loaded
        scalars = self.scalars
        if scalars and PackedList in map(type, scalars):
            scalars = [item.unpack() if type(item) is PackedList else item for item in scalars]
        if not loaded:
            return scalars
        pool = loaded + scalars
        return [pool[index] for index in self.table.order]

    def map_payloads(self, function: Callable[[Any], Any], items: Any) -> list[Any]:
        """`function` of each item, of which there is one per payload. A `ferry.Error` gains the leaf's path."""
        structure, find_leaf = self.tree.structure, self.table.find_first_leaf
        return nests.map_with_paths(function, lambda index: nests.format_leaf_path(structure, find_leaf(index)), items)


def encode_framing(metadata_size: int, payload_size: int) -> tuple[bytes, bytes]:
    """The bytes before a nest's metadata, and those between the metadata and the payloads."""
    if (cached := _framing_cache.get((metadata_size, payload_size))) is not None:
        return cached
    after = _encode_payload_prefix(payload_size)
    padding, tried_paddings = 0, set()
    while True:  # Padding may lengthen a varint before it, and then a little less of it is needed.
        padded = wire.encode_prefix(_PADDING, padding) + bytes(padding)
        before = _BEFORE_METADATA + wire.encode_varint(metadata_size + len(padded))
        entry_size = len(before) + metadata_size + len(padded) + len(after) + payload_size
        length = wire.encode_varint(entry_size)
        before = _SCALAR_VARIANT + wire.encode_prefix(dense.CONTENT, len(length) + entry_size) + length + before
        missing = -(len(before) + metadata_size + len(padded) + len(after)) % ALIGNMENT
        if not missing:
            return _framing_cache.insert((metadata_size, payload_size), (before, padded + after))
        tried_paddings.add(padding)
        padding = (padding + missing) % ALIGNMENT
        while padding in tried_paddings:
            padding += ALIGNMENT


def locate(data: memoryview, size: int) -> Layout | None:
    """The layout of the `size` bytes that start with `data`, or None if they are not laid out as we write them."""
    for prefix, scalars_end, layout in _layout_cache.get(size, ()):
        if data[: len(prefix)].tobytes() != prefix:
            continue
        if not scalars_end:
            return layout
        header = data[: len(layout.header)].tobytes()
        if header[scalars_end:] == layout.header[scalars_end:]:
            message = wire.parse_message(messages.Constants, data[len(prefix) : scalars_end])
            return Layout(header, layout.tree, layout.table, _read_scalars(message, layout.table))
    if data[: len(_SCALAR_VARIANT)] != _SCALAR_VARIANT:
        return (dense_layout := _locate_dense(data, size)) and _insert_layout(size, dense_layout)
    return _locate_nest(data, size)


def _insert_layout(size: int, layout: Layout, scalars_start: int | None = None, scalars_end: int = 0) -> Layout:
    entries = (layout.header[:scalars_start], scalars_end, layout), *_layout_cache.get(size, ())
    _layout_cache.insert(size, entries[:_HEADERS_PER_SIZE], len(layout.header))
    return layout


def _locate_dense(data: memoryview, size: int) -> Layout | None:
    if len(data) < 4 or data[0] != dense.DTYPE << 3 or data[2] != dense.SHAPE << 3 | wire.LENGTH:
        return None
    dtype_info = dtypes.BY_TF_ENUM.get(data[1])
    shape_size, start = wire.read_varint(data, 3)
    end = start + shape_size
    if dtype_info is None or not dtype_info.itemsize or end > len(data):
        return None
    field = data[end] >> 3 if end < len(data) else dense.CONTENT
    # TensorFlow Serving replies in typed fields such as `float_val`, which hold the same bytes as `tensor_content`.
    if field not in (dense.CONTENT, tensors.PACKED_FIELDS.get(dtype_info)):
        return None
    shape = dense.read_shape(wire.parse_message(dense.messages.TensorShapeProto, data[start:end]), dtype_info.itemsize)
    payload_size = math.prod(shape) * dtype_info.itemsize
    prefix = dense.encode_content_prefix(payload_size, field)
    header = data[: end + len(prefix)].tobytes()
    if header[end:] != prefix or len(header) + payload_size != size:
        return None
    stride = payloads.compute_stride(payload_size)
    run = PayloadRun(dtype_info.code, dtype_info.numpy, shape, 1, 0, payload_size, stride)
    return Layout(header, _BARE_LEAF, Table([run], 1, payload_size), [], run)


def _locate_nest(data: memoryview, size: int) -> Layout | None:
    start, end = _find_metadata(data, size)
    if not start <= end <= len(data):
        return None
    layout = read_metadata(data[start:end])
    after = _encode_payload_prefix(min(layout.table.size, size))
    layout.header = data[: end + len(after)].tobytes()
    if layout.header[end:] != after or len(layout.header) + layout.table.size != size:
        return None
    # Where the shapes change on every call, an entry would cost time and never be used.
    if not (layout.table.is_repeated and layout.tree.is_cacheable):
        return layout
    fields = wire.iterate_fields(data, start, end) if layout.scalars else ()
    spans = [field[2:] for field in fields if field[:2] == (SCALARS, wire.LENGTH)]
    return _insert_layout(size, layout, *(spans[0] if len(spans) == 1 else ()))


def _find_metadata(data: memoryview, size: int) -> tuple[int, int]:
    """The start and end of a nest's metadata, or `_NOT_FOUND`."""
    position = len(_SCALAR_VARIANT) + 1
    if len(data) < ALIGNMENT or data[position - 1] != dense.CONTENT << 3 | wire.LENGTH:
        return _NOT_FOUND
    content_size, content = wire.read_varint(data, position)
    entry_size, entry = wire.read_varint(data, content)
    position = entry + len(_BEFORE_METADATA)
    if content + content_size != size or entry + entry_size != size or data[entry:position] != _BEFORE_METADATA:
        return _NOT_FOUND
    metadata_size, start = wire.read_varint(data, position)
    return start, start + metadata_size


def _encode_payload_prefix(payload_size: int) -> bytes:
    header = dense.encode_header(_UINT8, (payload_size,))
    return wire.encode_prefix(TENSORS, len(header) + payload_size) + header


def read_metadata(data: memoryview) -> Layout:
    """The layout that a `Nest` message gives, with no header."""
    message = wire.parse_message(messages.Nest, data)
    if message.version != VERSION:
        raise DecodeError(f"the nest has format version {message.version}, and this tensorferry reads only {VERSION}")
    tree, table = structures.read(message.structure), payloads.read(message.payloads)
    if tree.leaf_count != (table.count if table.order is None else len(table.order)):
        raise DecodeError(f"a nest's structure has {tree.leaf_count} leaves, but its table has another number")
    if (tree.has_composites or tree.reads_payloads) and table.order is not None:
        _check_reuse(table, table.order, tree.reads_payloads)
    return Layout(b"", tree, table, _read_scalars(message.scalars, table) if table.scalar_count else [])


def _check_reuse(table: Table, order: list[int], reads_payloads: bool) -> None:
    """Each composite scans its indices, so tying them all to one large payload would take quadratic time."""
    runs = table.expand_runs()
    leaf_runs = (runs[source] for source in order if source < table.count)
    scanned_bytes = sum(run.size for run in leaf_runs if reads_payloads or run.code in INDEX_CODES)
    if scanned_bytes > table.size * _MAX_INDEX_REUSE + MAX_EXPANSION:
        raise LimitExceeded(f"a nest of composites or classes repeats its payloads more than {_MAX_INDEX_REUSE} times")


def _read_scalars(message: Any, table: Table) -> list[Any]:
    scalars = constants.read(message, tuples=False)
    if len(scalars) != table.scalar_count:
        raise DecodeError(f"a nest's leaves refer to {table.scalar_count} scalars, which it does not have")
    return scalars


def load(table: Table, region: memoryview, budget: tensors.DecodeBudget | None = None) -> list[Any]:
    """Each payload's value. Arrays are views of `region`, and read-only if it is."""
    loaded: list[Any] = []
    for run in table.runs:
        if run.dtype is None:
            budget = budget or tensors.DecodeBudget(len(region))
            for start in range(run.offset, run.offset + run.count * run.stride, run.stride):
                loaded.append(load_unsized(run, region[start : start + run.size], budget))
        elif run.count == 1:
            loaded.append(np.ndarray(run.shape, run.dtype, region, run.offset))
        else:
            loaded.extend(payloads.view_arrays(run, region))
    return loaded


def load_unsized(run: PayloadRun, data: memoryview, budget: tensors.DecodeBudget) -> Any:
    """A payload that is not an array of fixed width. The result keeps nothing of `data`."""
    if run.code == payloads.BYTES:
        return data.tobytes()
    if run.code == payloads.TEXT:
        return constants.read_text(data)
    if run.code in payloads.CONSTANT_CODES:
        return PackedList(run.code - payloads.PACKED_LIST, data).unpack()
    tensor = tensors.open_tensor(data)
    if (tensor.tf_enum, tensor.shape) != (run.code, run.shape):
        raise DecodeError("a nest's payload has another dtype or shape than its table says")
    if run.code == dtypes.STRING.code:
        strings = tensors.read_array(tensor, budget)
        strings.setflags(write=not data.readonly)
        return strings
    entries = tensors.read_variant_entries(tensor, budget) if run.code == dtypes.DT_VARIANT else []
    return tensors.to_opaque(tensor, tensors.open_variant(entries[0], budget).type_name if entries else "", budget)
