"""The payload table of a nest, to and from a `Payloads` message."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count, repeat
from typing import Any, NamedTuple

import numpy as np

from tensorferry.codec import wire
from tensorferry.codec.caches import Cache
from tensorferry.codec.nest.structures import messages
from tensorferry.errors import DecodeError, LimitExceeded
from tensorferry.memory.buffers import ALIGNMENT
from tensorferry.values import dtypes, packed_lists
from tensorferry.values.arrays import MAX_RANK, Array, Shape, check_rank, check_sizes
from tensorferry.values.descriptions import format_dtype, parse_dtype
from tensorferry.values.limits import MAX_NODES

# Codes for a long `bytes` or `str`, above those of the dtypes.
BYTES, TEXT = 300, 301
# The code of a long packed list is this plus its tag.
PACKED_LIST = 400
# The payloads that are not tensors.
CONSTANT_CODES = {BYTES, TEXT, *(PACKED_LIST + tag for tag in packed_lists.TAGS)}
_UNSIZED_CODES = {dtypes.STRING.code, dtypes.DT_RESOURCE, dtypes.DT_VARIANT, *CONSTANT_CODES}

# A `sources` entry for a leaf that is a scalar.
SCALAR = 0

_table_cache: Cache[bytes, Table] = Cache()
# By the message without its dimensions, which are all that differs between batches of changing shapes.
_schema_cache: Cache[bytes, _Schema] = Cache()


@dataclass(frozen=True, slots=True)
class Unsized:
    """In place of a dtype, for a payload whose size does not follow from its shape."""

    code: int
    size: int


@dataclass(slots=True)
class PayloadRun:
    """`count` payloads of one dtype and shape, `size` bytes each and `stride` apart, from `offset` past the header."""

    code: int
    dtype: np.dtype[Any] | None
    """None unless the payloads are arrays."""
    shape: Shape
    count: int
    offset: int
    size: int
    stride: int


@dataclass(slots=True)
class Table:
    """A parsed `Payloads` message."""

    runs: list[PayloadRun]
    count: int
    size: int
    order: list[int] | None = None
    """For each leaf, its index among the payloads followed by the scalars. None if leaf `i` is payload `i`."""
    scalar_count: int = 0
    weak: Sequence[int] = ()
    """The indices of the payloads that are weakly typed in JAX."""
    segments: list[tuple[Table, slice | None]] | None = None
    """The cached result of `detaching.plan_segments`."""
    is_repeated: bool = False
    """Whether `read` has returned it from the cache."""

    def expand_runs(self) -> list[PayloadRun]:
        return [run for run in self.runs for _ in range(run.count)]

    def find_first_leaf(self, payload: int) -> int:
        """The index of the first leaf that is this payload."""
        return payload if self.order is None else self.order.index(payload)


class _Schema(NamedTuple):
    """The validated part of a `Table` that does not depend on the shapes."""

    runs: list[tuple[int, np.dtype[Any] | None, int, slice, int]]
    """Each run's code, dtype and count, its slice of the dimensions, and the bytes of an element or unsized payload."""
    dim_count: int
    payload_count: int
    order: list[int] | None
    scalar_count: int
    weak: Sequence[int]


def compute_stride(size: int) -> int:
    """A payload's padded size. It is never 0, so that a short message cannot declare many arrays."""
    return size + -size % ALIGNMENT or ALIGNMENT


def write(
    sources: Sequence[int], kinds: Iterable[Any], shapes: Iterable[Shape], weak: Sequence[int]
) -> tuple[bytes, list[int]]:
    """The serialized message for payloads of these dtypes (or `Unsized`) and shapes, and the size of each."""
    counts, codes, ranks, dims, explicit_sizes, sizes = [], [], [], [], [], []  # type: ignore[var-annotated]
    descriptions = []
    previous = None
    for kind, shape in zip(kinds, shapes, strict=True):
        dtype_info: Any = kind if type(kind) is Unsized else dtypes.BY_NUMPY[kind]
        if (dtype_info, shape) == previous:
            counts[-1] += 1
            sizes.append(sizes[-1])
            continue
        previous = dtype_info, shape
        if type(dtype_info) is Unsized:
            explicit_sizes.append(dtype_info.size)
            sizes.append(dtype_info.size)
        else:
            sizes.append(math.prod(shape) * dtype_info.itemsize)
        if dtype_info.code == dtypes.DESCRIBED_CODE:
            descriptions.append(format_dtype(kind))
        codes.append(dtype_info.code)
        counts.append(1)
        ranks.append(len(shape))
        dims += shape
    message = messages.Payloads(
        sources=sources or None, counts=counts, dtypes=codes, ranks=ranks, dims=dims, sizes=explicit_sizes or None
    )
    if descriptions or weak:
        message.descriptions.extend(descriptions)
        message.weak.extend(weak)
    return message.SerializeToString(), sizes


def read(data: bytes) -> Table:
    """The table in a serialized `Payloads` message."""
    if (cached := _table_cache.get(data)) is not None:
        cached.is_repeated = True
        return cached
    message = wire.parse_message(messages.Payloads, data)
    dims = tuple(message.dims[:])
    message.ClearField("dims")
    key = message.SerializeToString()
    schema = _schema_cache.get(key) or _schema_cache.insert(key, _read_schema(message), len(key))
    if len(dims) != schema.dim_count:
        raise DecodeError(f"a nest's payloads have {len(dims)} dimensions, but their ranks need {schema.dim_count}")
    runs, offset, padding = [], 0, 0
    for code, dtype, length, axes, unit_size in schema.runs:
        shape = dims[axes]
        size = unit_size if dtype is None else math.prod(shape) * unit_size
        if not size and dtype is not None:  # Any other array must fit in the message.
            check_sizes(shape, unit_size)
        stride = compute_stride(size)
        runs.append(PayloadRun(code, dtype, shape, length, offset, size, stride))
        offset, padding = offset + length * stride, stride - size
    table = Table(runs, schema.payload_count, offset - padding, schema.order, schema.scalar_count, schema.weak)
    return _table_cache.insert(data, table, len(data))


def _read_schema(message: Any) -> _Schema:
    if max(len(message.sources), len(message.counts)) > MAX_NODES:
        raise LimitExceeded(f"the nest has more than {MAX_NODES} leaves")
    sources, counts, codes, ranks = message.sources[:], message.counts[:], message.dtypes[:], message.ranks[:]
    if not len(counts) == len(codes) == len(ranks) >= len(message.sizes) or 0 in counts:
        raise DecodeError("a nest's payloads have columns of different lengths, or an empty run")
    check_rank(max(ranks, default=0))
    sizes, descriptions = iter(message.sizes[:]), iter(message.descriptions[:])
    runs, position = [], 0
    for length, code, rank in zip(counts, codes, ranks, strict=True):
        dtype_info = dtypes.BY_CODE.get(code)
        if code == dtypes.DESCRIBED_CODE:
            dtype_info = dtypes.from_numpy(parse_dtype(next(descriptions, "")))
        if dtype_info is not None and dtype_info.itemsize:
            dtype, unit_size = dtype_info.numpy, dtype_info.itemsize
        elif code not in _UNSIZED_CODES:
            raise DecodeError(f"a nest holds the unknown dtype {code}")
        elif (unit_size := next(sizes, -1)) < 0:
            raise DecodeError("a nest lacks the size of a payload")
        else:
            dtype = None
        runs.append((code, dtype, length, slice(position, position := position + rank), unit_size))
    payload_count, weak = sum(counts), sorted({*message.weak})
    if weak and weak[-1] >= payload_count:
        raise DecodeError("a nest marks a payload that it does not have as weakly typed")
    order = _read_order(sources, counts, codes) if sources else None
    return _Schema(runs, position, payload_count, order, sources.count(SCALAR), weak)


def _read_order(sources: list[int], counts: list[int], codes: list[int]) -> list[int]:
    payload_count, used = sum(counts), {*sources} - {SCALAR}
    if len(used) != payload_count or max(used, default=0) != payload_count:
        raise DecodeError("a nest's leaves do not refer to exactly the payloads that it has")
    if max(codes, default=0) > PACKED_LIST:
        # A container may copy its list, so a list that many leaves refer to could take any amount of memory.
        leaf_counts = Counter(sources)
        payload_codes = chain.from_iterable(map(repeat, codes, counts, strict=True))
        if any(code > PACKED_LIST and leaf_counts[source] > 1 for source, code in enumerate(payload_codes, 1)):
            raise DecodeError("several leaves of a nest refer to one packed list")
    scalars = count(payload_count)
    return [source - 1 if source else next(scalars) for source in sources]


def view_arrays(run: PayloadRun, region: memoryview) -> Iterable[Any]:
    """The arrays of a run of several, as views of the payload region."""
    assert run.dtype is not None
    if not has_rows(run):
        offsets = range(run.offset, run.offset + run.count * run.stride, run.stride)
        return [np.ndarray(run.shape, run.dtype, region, offset) for offset in offsets]
    # Iterating over one array of them all is three times as fast as making each.
    return view_rows(run, region, run.count, run.offset, run.stride)


def has_rows(run: PayloadRun) -> bool:
    """Whether the run's arrays can be the rows of one array. Those of a vector would be scalars."""
    return bool(run.size) and 0 < len(run.shape) < MAX_RANK


def view_rows(run: PayloadRun, region: memoryview, count: int, offset: int, stride: int) -> Array:
    """One view whose rows are `count` arrays of the run's dtype and shape, `stride` bytes apart."""
    strides = np.ndarray(run.shape, run.dtype, region, offset).strides
    return np.ndarray((count, *run.shape), run.dtype, region, offset, (stride, *strides))
