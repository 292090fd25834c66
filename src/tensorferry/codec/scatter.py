"""Decoding into existing tensors: from whole bytes, or straight from a socket."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

from tensorferry.codec import decoding
from tensorferry.codec.nest import layouts
from tensorferry.codec.nest.layouts import Layout
from tensorferry.codec.tensor_proto import dense, reader
from tensorferry.codec.tensor_proto.tensors import DecodeBudget
from tensorferry.errors import DecodeError, LimitExceeded
from tensorferry.frameworks import TensorTarget, copy_into
from tensorferry.frameworks.destinations import Destination, LeafType
from tensorferry.frameworks.targets import StagedTarget
from tensorferry.memory.buffers import ALIGNMENT, Bytes, allocate
from tensorferry.values import casts, dtypes
from tensorferry.values.arrays import MAX_NBYTES, allocate_aligned, view_bytes
from tensorferry.values.casts import CastOption, Casts


def decode_into(out: Any, data: Any, cast: CastOption = None) -> Any:
    """Decode `data` into the tensors of `out`, of which none is written unless all fit.

    Returns what `copy_into` does.
    """
    view, cast_map = decoding.to_message_view(data).toreadonly(), casts.parse_casts(cast)
    layout = layouts.locate(view, len(view))
    if layout is None:
        return copy_into(out, reader.read(view, DecodeBudget(len(view))), cast=cast)
    destination = _make_destination(layout, out, cast_map)
    values = _get_leaf_values(layout, layouts.load(layout.table, view[len(layout.header) :]), cast_map)
    destination.write(values)
    return destination.write_scalars(values)


class Scatter:
    """Receive buffers that place a value's bytes from `len(header)` to `size` in the tensors of `out`.

    The constructor checks `out` against `header`. Fill `buffers` in order, once or more, then call `finish`.

    If the data could still be refused (a cast may overflow, or targets are aliased), all of it goes to
    a scratch buffer first, so that an error leaves `out` unchanged.
    """

    def __init__(self, header: bytes, size: int, out: Any, cast: CastOption = None) -> None:
        if not len(header) <= size <= MAX_NBYTES:
            raise DecodeError(f"a value of {size} bytes cannot have a header of {len(header)}")
        self.buffers: list[memoryview] = []
        self.in_place = False
        """Whether filling `buffers` writes into the caller's tensors."""
        self._out, self._cast = out, cast
        self._scratch: Bytes | None = None
        self._cast_map = cast_map = casts.parse_casts(cast)
        layout = layouts.locate(memoryview(header), size)
        if layout is not None:
            self._layout, self._destination = layout, _make_destination(layout, out, cast_map)
            cast_from = cast_map.keys() & {run.dtype for run in layout.table.runs} if cast_map else ()
            may_overflow = any(casts.may_overflow_cast(dtype, cast_map[dtype]) for dtype in cast_from)
            if len(layout.header) == len(header) and not (may_overflow or self._destination.may_refuse):
                self._plan_buffers()
                return
        self._scratch = _allocate_scratch(size, len(header))
        self._scratch.data[: len(header)] = header
        if size > len(header):
            self.buffers.append(self._scratch.data[len(header) :])

    def _plan_buffers(self) -> None:
        """Receive each payload into its first target if that is contiguous and uncast, else into scratch."""
        table, targets, buffers = self._layout.table, self._destination.targets, self.buffers
        first_targets: Sequence[TensorTarget | None] = targets
        if table.order is not None:
            by_source = dict(zip(reversed(table.order), reversed(targets), strict=True))
            first_targets = [by_source[source] for source in range(table.count)]
        # Composite indices are validated before the write, so that `out` never holds invalid ones.
        checked = layouts.INDEX_CODES if self._layout.tree.has_composites else ()
        self._receive_buffers: list[Any] = []
        gaps = memoryview(bytearray(ALIGNMENT))
        remaining = iter(first_targets)
        for run in table.runs:
            is_direct = not (run.dtype is None or run.dtype in self._cast_map or run.code in checked)
            gap = gaps[: run.stride - run.size]
            for target in islice(remaining, run.count):
                if is_direct and target and (receive_buffer := target.array).flags.c_contiguous:
                    if run.size and not isinstance(target, StagedTarget):
                        self.in_place = True
                        target.commit()  # Autograd must notice the write even if the transfer breaks.
                elif run.dtype is None:
                    receive_buffer = _allocate_scratch(run.size)
                else:
                    receive_buffer = allocate_aligned(run.shape, run.dtype)
                self._receive_buffers.append(receive_buffer)
                if run.size:
                    buffers.append(view_bytes(receive_buffer))
                if gap:
                    buffers.append(gap)
        if table.runs and gap:
            buffers.pop()

    def finish(self) -> Any:
        """Complete what could not be written directly, and return what `decode_into` does."""
        if self._scratch is not None:
            return decode_into(self._out, self._scratch, self._cast)
        budget = DecodeBudget(self._layout.table.size)
        loaded = [
            layouts.load_unsized(run, receive_buffer.data, budget) if run.dtype is None else receive_buffer
            for run, receive_buffer in zip(self._layout.table.expand_runs(), self._receive_buffers, strict=True)
        ]
        values = _get_leaf_values(self._layout, loaded, self._cast_map)
        for target, value in zip(self._destination.targets, values, strict=True):
            if target is not None:
                if target.array is value:
                    target.commit()
                else:
                    target.write(value)
        return self._destination.write_scalars(values)


def _make_destination(layout: Layout, out: Any, cast_map: Casts) -> Destination:
    table = layout.table
    leaf_types: list[LeafType] = []
    for run in table.runs:
        dtype = dtypes.STRING.numpy if run.code == dtypes.STRING.code else run.dtype
        leaf_type = None if dtype is None else (cast_map[dtype].numpy if dtype in cast_map else dtype, run.shape)
        leaf_types += [leaf_type] * run.count
    if table.order is None:
        return Destination(out, layout.tree.structure, leaf_types, range(table.count))
    leaf_types += [None] * table.scalar_count
    return Destination(out, layout.tree.structure, [leaf_types[source] for source in table.order], table.order)


def _get_leaf_values(layout: Layout, loaded: list[Any], cast_map: Casts) -> list[Any]:
    """Each leaf's value, cast. Invalid bools and indices raise as in `decode`."""
    if layout.dense and layout.dense.dtype == dense.BOOL:
        dense.check_bools(view_bytes(loaded[0]))
    elif layout.tree.has_composites:
        decoding.rebuild_nest(layout, loaded)
    return layout.order_leaves(
        layout.map_payloads(partial(casts.apply_casts, casts=cast_map), loaded) if cast_map else loaded
    )


def _allocate_scratch(size: int, header: int = 0) -> Bytes:
    try:
        return allocate(size, header)
    except MemoryError:
        raise LimitExceeded(f"cannot allocate memory for a value of {size} bytes") from None
