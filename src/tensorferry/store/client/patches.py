"""Reading ranges as patches to arrays that hold a base."""

from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from tensorferry.delta import patches
from tensorferry.delta.matching import MIN_BLOCK_BYTES, BoxMatch, find_match, split_blocks
from tensorferry.errors import Full, InvalidArgument, Lost
from tensorferry.memory.buffers import Bytes
from tensorferry.memory.ranges import StridedRange
from tensorferry.net.backends import IOBackend
from tensorferry.sharding.plans import iterate_batches
from tensorferry.store.client import link_speed
from tensorferry.store.client.context import generate_request_id
from tensorferry.store.client.manager import ConnectionManager
from tensorferry.store.client.pending import PendingRequest
from tensorferry.store.client.ranges import RangeSource, read_ranges
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.delta_messages import PATCH_REQUEST_BYTES, ReadPatch
from tensorferry.store.protocol.shard_messages import RANGES_PER_REQUEST
from tensorferry.values.arrays import Array

# After any of these the bytes travel whole: the base is gone, the server is full, or the patch is malformed.
FALLBACK_ERRORS = (Lost, Full, InvalidArgument)
# A read takes at least this many requests, so that one patch is a small fraction of the targets' memory.
_MIN_REQUEST_COUNT = 8
_MIN_REQUEST_BYTES = 1 << 22
# From this size on, one block that travels whole to probe the link is under 1% of the bytes.
_PROBE_THRESHOLD_BYTES = 1 << 27
_PROBE_BLOCK_COUNT = 32

type Read = tuple[StridedRange, Array]


class Block(NamedTuple):
    elements: StridedRange
    array: Array
    base_offset: int


def plan_blocks(matches: list[BoxMatch], rank: int, reads: Sequence[Read]) -> tuple[dict[int, list[Block]], list[Read]]:
    """The blocks of `reads` by the rank that has their base, and the reads that cannot be patched."""
    blocks: dict[int, list[Block]] = {}
    unmatched = []
    for elements, array in reads:
        match = find_match(matches, rank, elements.offset)
        if match is None or elements.size < MIN_BLOCK_BYTES or elements.itemsize > patches.BLOCK_BYTES:
            unmatched.append((elements, array))
            continue
        blocks.setdefault(match.base_rank, []).extend(
            Block(part, view, part.offset - match.offset + match.base_offset)
            for part, view in split_blocks(elements, array)
        )
    return blocks, unmatched


async def patch_blocks(
    backend: IOBackend, source: RangeSource, base: RangeSource, blocks: list[Block], deadline: float
) -> list[Read]:
    """Patch the array of each block. Returns the reads of those that must still travel whole."""
    manager, blocks = source.manager, await _probe_link(backend, source, blocks, deadline)
    sizes = [block.elements.size for block in blocks]
    change_limit = link_speed.find_change_limit(manager.session) if base.manager is manager else None
    request_bytes = min(max(sum(sizes) // _MIN_REQUEST_COUNT, _MIN_REQUEST_BYTES), PATCH_REQUEST_BYTES)
    remaining: list[Read] = []
    for batch in iterate_batches(blocks, sizes, request_bytes, RANGES_PER_REQUEST):
        results = [False] * len(batch)
        if change_limit is not None:
            try:
                request = ReadPatch(
                    generate_request_id(),
                    await source.handle.resolve_id(manager, backend, deadline),
                    source.rank,
                    await base.handle.resolve_id(manager, backend, deadline),
                    base.rank,
                    [(block.elements, block.base_offset) for block in batch],
                    change_limit,
                )
                data = await fetch_bytes(manager, backend, request, deadline)
                results = await backend.offload(patches.apply_patch, data, [block.array for block in batch])
            except FALLBACK_ERRORS:
                change_limit = None
        remaining += [block[:2] for block, is_patched in zip(batch, results, strict=True) if not is_patched]
    return remaining


async def _probe_link(backend: IOBackend, source: RangeSource, blocks: list[Block], deadline: float) -> list[Block]:
    """Read one block whole, and if that is quick, enough others to measure the link. Returns the blocks left."""
    session, size = source.manager.session, sum(block.elements.size for block in blocks)
    if size < _PROBE_THRESHOLD_BYTES or session is None or not link_speed.claim_probe(session.transfer):
        return blocks
    largest, *others = sorted(blocks, key=lambda block: -block.elements.size)
    start_time = monotonic()
    await read_ranges(backend, source, [largest[:2]], deadline)
    if monotonic() - start_time > largest.elements.size / link_speed.AMBIGUOUS_BYTES_PER_SECOND:
        return [block for block in blocks if block is not largest]
    await read_ranges(backend, source, [block[:2] for block in others[:_PROBE_BLOCK_COUNT]], deadline)
    return others[_PROBE_BLOCK_COUNT:]


async def fetch_bytes(
    manager: ConnectionManager, backend: IOBackend, request: messages.Request, deadline: float
) -> bytes | Bytes:
    """The one value of the reply to `request`."""
    pending = PendingRequest(request)
    await manager.send_request(backend, pending, deadline)
    return pending.transfer.read_value(pending, pending.get_value(), False)
