"""Copying a received nest's small arrays out of its buffer, so that keeping one does not keep the buffer."""

from collections.abc import Iterator
from typing import Any

from tensorferry.codec.nest import layouts
from tensorferry.codec.nest.payloads import PayloadRun, Table
from tensorferry.codec.tensor_proto.tensors import DecodeBudget
from tensorferry.memory.pool import allocate_pooled

SMALL_LEAF_BYTES = 1 << 16
# Adjacent small arrays share one copy of up to this size, because an allocation costs as much as copying 40 KiB.
_MAX_SEGMENT_BYTES = 1 << 18


def load_detached(table: Table, region: memoryview, budget: DecodeBudget | None) -> list[Any]:
    """As `layouts.load`, but no array under `SMALL_LEAF_BYTES` references `region`."""
    table.segments = table.segments or plan_segments(table)
    budget = budget or DecodeBudget(len(region))
    loaded = []
    for segment, copied_range in table.segments:
        source = region
        if copied_range:
            source = allocate_pooled(segment.size, 0).data
            source[:] = region[copied_range]
        loaded += layouts.load(segment, source.toreadonly() if region.readonly else source, budget)
    return loaded


def plan_segments(table: Table) -> list[tuple[Table, slice | None]]:
    """The payloads in consecutive groups. A group of small arrays has a range to copy, and offsets within that."""
    segments: list[tuple[Table, slice | None]] = []
    for run in table.runs:
        if run.dtype is None or run.size >= SMALL_LEAF_BYTES:
            segments.append((Table([run], run.count, table.size), None))
            continue
        for start, stop, count in _split_run(run):
            if segments and (previous := segments[-1][1]) and stop - previous.start <= _MAX_SEGMENT_BYTES:
                segment, base = segments.pop()[0], previous.start
            else:
                segment, base = Table([], 0, 0), start
            segment.runs.append(PayloadRun(run.code, run.dtype, run.shape, count, start - base, run.size, run.stride))
            segment.count, segment.size = segment.count + count, stop - base
            segments.append((segment, slice(base, stop)))
    return segments


def _split_run(run: PayloadRun) -> Iterator[tuple[int, int, int]]:
    """The start, stop and payload count of each part of `run` that fits in a segment."""
    max_count = _MAX_SEGMENT_BYTES // run.stride
    for index in range(0, run.count, max_count):
        start, count = run.offset + index * run.stride, min(max_count, run.count - index)
        yield start, start + (count - 1) * run.stride + run.size, count
