"""The messages that move only what differs from a base."""

from typing import Annotated

from msgspec import Meta

from tensorferry.memory.ranges import StridedRange
from tensorferry.store.protocol.messages import Request, Size, ValueRequest, WaitTimeout
from tensorferry.store.protocol.shard_messages import RANGES_PER_REQUEST

# The blocks of one `ReadPatch` in all. This bounds how long one patch keeps the others waiting.
PATCH_REQUEST_BYTES = 1 << 26


class ReadPatch(Request, tag=44):
    """Replies with one value: the patch from the blocks of `base` to those of `handle`. Ranks are as in `ReadRanges`.

    Each block is a range, and the offset at which the base has a range of the same shape and strides.
    """

    handle: int
    rank: int
    base: int
    base_rank: int
    blocks: Annotated[list[tuple[StridedRange, Size]], Meta(max_length=RANGES_PER_REQUEST)]
    min_bytes_per_change: Size
    timeout: WaitTimeout = None


class ReadChecksums(Request, tag=45):
    """Replies with one value: the checksums of the sorted, disjoint `(offset, size)` spans of `handle`, joined."""

    handle: int
    rank: int
    spans: Annotated[list[tuple[Size, Size]], Meta(max_length=RANGES_PER_REQUEST)]
    timeout: WaitTimeout = None


class Assemble(ValueRequest, tag=46):
    """Builds a value of `size` bytes as the reservation `id`, which a `Put` or a `Publish` can then name.

    Its first value has `(offset, size, base_offset)` as int64 for each span that is copied from `base`, sorted. Its
    second has all the other bytes, in order.
    """

    base: int
    base_rank: int
    size: Size
    header_size: Size
    timeout: WaitTimeout = None
