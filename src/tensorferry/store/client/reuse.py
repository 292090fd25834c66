"""Storing a value without sending the blocks that equal those of a base."""

import itertools
from collections.abc import Sequence

import numpy as np

from tensorferry.codec import EncodedValue
from tensorferry.concurrency.deadlines import NO_DEADLINE
from tensorferry.delta import patches
from tensorferry.delta.matching import BoxMatch, list_gaps, match_boxes, select_pieces
from tensorferry.memory.buffers import Buffer
from tensorferry.memory.cursor import Cursor
from tensorferry.net.backends import IOBackend
from tensorferry.sharding.index import UNSHARDED, index_header
from tensorferry.store.client.context import generate_request_id
from tensorferry.store.client.handles import BaseHandle
from tensorferry.store.client.manager import ConnectionManager
from tensorferry.store.client.parts import PartReader
from tensorferry.store.client.patches import FALLBACK_ERRORS, fetch_bytes
from tensorferry.store.client.pending import PendingRequest
from tensorferry.store.client.shards import ShardRouter
from tensorferry.store.client.transfer.base import attach_values
from tensorferry.store.protocol import delta_messages, messages
from tensorferry.store.protocol.shard_messages import RANGES_PER_REQUEST
from tensorferry.values.shards import Box

# An offset in the new value, a size, and an offset in the base.
type Copy = tuple[int, int, int]


async def assemble_value(
    manager: ConnectionManager,
    backend: IOBackend,
    encoded: EncodedValue,
    base: BaseHandle,
    rank: int = UNSHARDED,
    pieces: Sequence[tuple[str, Box]] = (),
) -> BaseHandle | None:
    """Have the server build `encoded` from `base`. None if it must be sent whole.

    The result is not a handle to a value. It holds the reservation with its `id`, which a `put` can name.
    If `encoded` is the shard of `rank`, `pieces` has the path and the box of each of its tensors.
    """
    header = b"".join(Cursor(encoded.frames).take(encoded.header_size))
    if not (indexed := await backend.offload(index_header, header, encoded.size)):
        return None
    base_tree = await PartReader(manager, backend, ShardRouter(manager), base, NO_DEADLINE).fetch_base_tree()
    if rank != UNSHARDED:
        base_tree = await backend.offload(select_pieces, indexed[0], base_tree, pieces)
    matches = await backend.offload(match_boxes, indexed[0], base_tree)
    try:
        copies = await _find_copies(manager, backend, encoded, base, rank, matches)
        if not copies:
            return None
        gaps = list_gaps([copy[:2] for copy in copies], encoded.size)
        frames = [buffer for buffers in _slice_frames(encoded, gaps) for buffer in buffers]
        table = np.array(copies, "<i8").tobytes()
        values = EncodedValue([table], len(table), 0), EncodedValue(frames, sum(size for _, size in gaps), 0)
        reservation, base_id = BaseHandle(manager, generate_request_id()), await base.resolve_id(manager, backend)
        request = delta_messages.Assemble(reservation.id, [], base_id, rank, encoded.size, encoded.header_size)
        pending = PendingRequest(request)
        reservation.bind(await manager.send_request(backend, pending, NO_DEADLINE, attach_values(request, values)))
        pending.get_reply(messages.Ack)
    except FALLBACK_ERRORS:
        return None
    return reservation


async def _find_copies(
    manager: ConnectionManager,
    backend: IOBackend,
    encoded: EncodedValue,
    base: BaseHandle,
    rank: int,
    matches: list[BoxMatch],
) -> list[Copy]:
    candidates = [
        (match.offset + start, min(match.size - start, patches.BLOCK_BYTES), match.base_offset + start)
        for match in matches
        if match.base_rank == rank
        for start in range(0, match.size, patches.BLOCK_BYTES)
    ]
    base_checksums: dict[tuple[int, int], tuple[int, ...]] = {}
    for spans in itertools.batched(
        sorted({(base_offset, size) for _, size, base_offset in candidates}), RANGES_PER_REQUEST, strict=False
    ):
        request = delta_messages.ReadChecksums(
            generate_request_id(), await base.resolve_id(manager, backend), rank, [*spans]
        )
        data = bytes(await fetch_bytes(manager, backend, request, NO_DEADLINE))
        base_checksums.update(zip(spans, itertools.batched(data, patches.CHECKSUM_BYTES, strict=False), strict=False))
    blocks = _slice_frames(encoded, [candidate[:2] for candidate in candidates])
    checksums = await backend.offload(patches.compute_checksums, blocks)
    return [
        (offset, size, base_offset)
        for (offset, size, base_offset), checksum in zip(candidates, checksums, strict=True)
        if base_checksums.get((base_offset, size)) == tuple(checksum)
    ]


def _slice_frames(encoded: EncodedValue, spans: list[tuple[int, int]]) -> list[list[Buffer]]:
    cursor, blocks = Cursor(encoded.frames), []
    for offset, size in spans:
        cursor.position = offset
        blocks.append(cursor.take(size))
    return blocks
