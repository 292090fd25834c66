"""Bytes to values."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tensorferry import frameworks
from tensorferry.codec import wire
from tensorferry.codec.encoding import is_tensor_proto
from tensorferry.codec.nest import detaching, layouts, payloads
from tensorferry.codec.nest.detaching import SMALL_LEAF_BYTES
from tensorferry.codec.nest.layouts import Layout
from tensorferry.codec.nest.payloads import CONSTANT_CODES
from tensorferry.codec.tensor_proto import dense, reader, tensors
from tensorferry.codec.tensor_proto.tensors import DecodeBudget
from tensorferry.errors import DecodeError, InvalidArgument
from tensorferry.frameworks import Framework
from tensorferry.frameworks.bridge import export_decoded
from tensorferry.frameworks.leaves import make_weak, stays_in_numpy
from tensorferry.memory.buffers import ALIGNMENT, Bytes, allocate, get_address
from tensorferry.values import casts, nests
from tensorferry.values.arrays import Array, copy_array, copy_rows, view_read_only
from tensorferry.values.casts import CastOption
from tensorferry.values.dtypes import BY_NAME, FIXED_WIDTH

_BOOL_CODE = BY_NAME["bool"].code
_UINT8 = np.dtype(np.uint8)

# Result placement: a view of the input, a view only if aligned, or an aligned copy.
_VIEW, _VIEW_IF_ALIGNED, _COPY = range(3)


def decode(
    data: Any,
    *,
    to: Framework = "numpy",
    device: Any = None,
    cast: CastOption = None,
    writable: bool = False,
    max_bytes: int | None = None,
) -> Any:
    """The value in `data`, which is any buffer or a TensorProto message, with tensors of the framework `to`.

    NumPy arrays are read-only views of `data` where it holds them as they are; `writable=True` gives private copies.
    A PyTorch tensor is always safe to write. The tensors may take `max_bytes` in all: by default, 256 MiB more than
    a message of this size could hold without TensorFlow's fill rule.
    """
    view = memoryview(data) if type(data) is bytes else to_message_view(data)
    if not view.readonly:
        # JAX and TensorFlow assume immutable tensors, and the caller may reuse this buffer.
        writable = writable or to != "numpy"
        view = view.toreadonly()
    return _decode(view, to, device, cast, writable, _VIEW, max_bytes)


def decode_received(
    data: bytes | Bytes, to: Framework = "numpy", device: Any = None, cast: CastOption = None, writable: bool = False
) -> Any:
    """`decode` with aligned results. The caller transfers writable `data`, so writable results share it.

    A result that shares `data` keeps that very object alive. If `data` has `SMALL_LEAF_BYTES` or more, no smaller
    array shares it.
    """
    # A payload in `bytes` is rarely aligned, and the check costs half of a small copy.
    placement = _COPY if type(data) is bytes else _VIEW_IF_ALIGNED
    return _decode(memoryview(data), to, device, cast, writable, placement, None)


def decode_each(
    data: bytes | Bytes, bounds: Sequence[int], to: Framework, device: Any, cast: CastOption, writable: bool
) -> list[Any]:
    """The value between each pair of `bounds`. No result references `data` or another result."""
    view = memoryview(data)
    if (stack := _view_as_rows(view, bounds)) is None:
        return [_decode(view[a:b], to, device, cast, writable, _COPY, None) for a, b in pairwise(bounds)]
    writable = writable or (to == "torch" and device is None)
    arrays = copy_rows(stack, writable)
    is_plain = to == "numpy" and device is None and cast is None
    return arrays if is_plain else [*map(_make_exporter(to, device, cast, writable), arrays)]


def _view_as_rows(view: memoryview, bounds: Sequence[int]) -> Array | None:
    """A view with one value per row, if `dense.encode_joined` could have written them."""
    count, size = len(bounds) - 1, bounds[1]
    layout = layouts.locate(view[:size], size) if size and bounds == [*range(0, len(view) + 1, size)] else None
    if layout is None or layout.dense is None or layout.dense.dtype not in dense.JOINABLE:
        return None
    header, run = layout.header, layout.dense
    headers = np.ndarray((count, len(header)), _UINT8, view, 0, (size, 1))
    have_same_header = headers.tobytes() == header * count and payloads.has_rows(run)
    return payloads.view_rows(run, view, count, len(header), size) if have_same_header else None


def to_message_view(data: Any) -> memoryview:
    """The bytes of a buffer or of a TensorProto message."""
    return memoryview(data.SerializeToString()) if is_tensor_proto(data) else wire.as_byte_view(data)


def find_header_size(data: Any) -> int:
    """Validate the framing of a TensorProto, and return its `EncodedValue.header_size`."""
    view = wire.as_byte_view(data)
    if (layout := layouts.locate(view, len(view))) is not None:
        return len(layout.header)
    tensors.open_tensor(view)
    return len(view)


def _decode(
    view: memoryview,
    to: Framework,
    device: Any,
    cast: CastOption,
    writable: bool,
    placement: int,
    max_bytes: int | None,
) -> Any:
    layout = layouts.locate(view, len(view))
    if to == "torch" and device is None:
        writable = True
    budget = None if max_bytes is None else DecodeBudget(len(view), max_bytes)
    if layout is None:
        if placement == _COPY:
            view = memoryview(view.tobytes())
        finalize_array = _make_finalizer(casts.parse_casts(cast), writable, placement != _VIEW)
        value = reader.read(view if writable else view.toreadonly(), budget or DecodeBudget(len(view)), finalize_array)
        return value if to == "numpy" and device is None else export_decoded(value, to, device)
    if budget:
        runs = [run for run in layout.table.runs if run.dtype is not None or run.code in CONSTANT_CODES]
        budget.consume(sum(run.count * run.size for run in runs))
    region = _get_payload_region(view, len(layout.header), writable, placement)
    if run := layout.dense:
        if run.code == _BOOL_CODE:
            dense.check_bools(region)
        array = np.ndarray(run.shape, run.dtype, region)
        if to == "numpy" and device is None and cast is None:
            return array
        return _make_exporter(to, device, cast, writable)(array)
    load = layouts.load if placement == _VIEW or len(view) < SMALL_LEAF_BYTES else detaching.load_detached
    loaded = load(layout.table, region, budget)
    if to == "numpy" and device is None and cast is None:
        return rebuild_nest(layout, loaded)
    export = _make_exporter(to, device, cast, writable)
    export_other = export if layout.tree.structure is None else np.asarray

    def export_payload(item: Any) -> Any:
        if type(item) is not np.ndarray:
            return item
        return export(item) if item.dtype in FIXED_WIDTH or not stays_in_numpy(item, to) else export_other(item)

    exported = layout.map_payloads(export_payload, loaded)
    for index in layout.table.weak if to == "jax" else ():
        if exported[index] is not loaded[index] and exported[index].dtype == loaded[index].dtype:
            exported[index] = make_weak(exported[index])
    return rebuild_nest(layout, exported, frameworks.get_native_joins(to) if layout.tree.has_composites else None)


def rebuild_nest(layout: Layout, loaded: list[Any], joins: Any = None) -> Any:
    """The nest whose payloads have these values."""
    try:
        return nests.rebuild(layout.tree.structure, layout.order_leaves(loaded), joins)
    except InvalidArgument as error:
        if type(error) is not InvalidArgument:
            raise
        raise DecodeError(str(error)) from error.__cause__


def _get_payload_region(view: memoryview, header: int, writable: bool, placement: int) -> memoryview:
    """The payloads: in place if they may be, else an aligned copy."""
    if placement != _COPY and not (writable and view.readonly):
        # Views of an array keep the buffer's owner alive. Views of a memoryview would not.
        block = np.frombuffer(view, _UINT8, -1, header)
        if placement == _VIEW or not (get_address(block) % ALIGNMENT or len(block) < SMALL_LEAF_BYTES <= len(view)):
            return block.data if writable else block.data.toreadonly()
    region = allocate(len(view) - header).data
    region[:] = view[header:]
    return region if writable else region.toreadonly()


def _make_exporter(to: Framework, device: Any, cast: CastOption, writable: bool) -> Callable[[Array], Any]:
    export = frameworks.get_exporter(to, device)
    if not (cast_map := casts.parse_casts(cast)):
        return export
    finalize_array = _make_finalizer(cast_map, writable, False)
    return lambda array: export(finalize_array(array))


def _make_finalizer(cast_map: casts.Casts, writable: bool, aligned: bool) -> Callable[[Array], Array]:
    """A function that applies casts, alignment and writability, and copies only if needed."""

    def finalize_array(array: Array) -> Array:
        array = casts.apply_casts(array, cast_map)
        is_misplaced = (aligned or writable) and not array.dtype.hasobject and get_address(array) % ALIGNMENT
        if is_misplaced or (writable and not array.flags.writeable):
            array = copy_array(array)
        return array if writable else view_read_only(array)

    return finalize_array
