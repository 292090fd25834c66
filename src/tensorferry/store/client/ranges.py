"""The one ranged read, on which selection and resharding are built."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorferry.memory.ranges import StridedRange
from tensorferry.net.backends import IOBackend
from tensorferry.sharding.plans import iterate_batches
from tensorferry.store.client.context import generate_request_id
from tensorferry.store.client.handles import BaseHandle
from tensorferry.store.client.manager import ConnectionManager
from tensorferry.store.client.offloading import select_backend_for_size
from tensorferry.store.client.pending import RangeRequest
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.shard_messages import RANGES_PER_REQUEST, ReadRanges
from tensorferry.values.arrays import Array


class RangeSource(NamedTuple):
    """The bytes of the shard of `rank` in a sharded value, or of the value itself if `rank` is `UNSHARDED`."""

    manager: ConnectionManager
    handle: BaseHandle
    rank: int


async def read_ranges(
    backend: IOBackend, source: RangeSource, reads: Sequence[tuple[StridedRange, Array]], deadline: float
) -> None:
    """Fill each array, which may have any strides, from its range, which has the same shape and item size."""
    manager = source.manager
    handle_id = await source.handle.resolve_id(manager, backend, deadline)
    # A socket fills an array that is not contiguous through a temporary one.
    temporary_sizes = [0 if array.flags.c_contiguous else array.nbytes for _, array in reads]
    for batch in iterate_batches(reads, temporary_sizes, max_count=RANGES_PER_REQUEST):
        request = ReadRanges(generate_request_id(), handle_id, source.rank, [elements for elements, _ in batch])
        pending = RangeRequest(request, [array for _, array in batch])
        await manager.send_request(backend, pending, deadline)
        try:
            copier = select_backend_for_size(backend, pending.size)
            await copier.offload(pending.transfer.read_ranges, pending, pending.get_value())
        except BaseException:
            # The reply may have pinned a block that no view will release.
            if type(pending.reply) is messages.Values:
                manager.cancel(request)
            raise
