"""Writing one rank's shard of a version."""

import os
import secrets
import time
import zlib
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorferry import codec
from tensorferry.concurrency.deadlines import NO_DEADLINE
from tensorferry.errors import InvalidArgument, ProtocolError
from tensorferry.net.backends import IOBackend
from tensorferry.store.client import link_speed
from tensorferry.store.client.context import ClientContext, generate_request_id
from tensorferry.store.client.handles import BaseHandle
from tensorferry.store.client.manager import ConnectionManager
from tensorferry.store.client.pending import PendingRequest
from tensorferry.store.client.transfer.base import attach_values
from tensorferry.store.protocol import messages, shard_messages
from tensorferry.validation import validate_name
from tensorferry.values.casts import CastOption

if TYPE_CHECKING:
    from tensorferry.store.client.ranges import RangeSource

_PROCESS_NONCE = secrets.randbits(63)
_IMPORT_TIME = monotonic()


class ShardRouter:
    """Where shards are stored. Here they are on the server that has the name; a cluster keeps each on its own node."""

    def __init__(self, manager: ConnectionManager) -> None:
        self._manager = manager

    def get_coordinator(self) -> ConnectionManager:
        """The connection to the server that has the names."""
        return self._manager

    async def store_shard(self, backend: IOBackend, encoded: codec.EncodedValue) -> tuple[BaseHandle, bytes]:
        """A handle on the coordinator that keeps the shard alive, and the shard's location if it is elsewhere."""
        handle = BaseHandle(self._manager, generate_request_id())
        request, start_time = messages.Put(handle.id, []), monotonic()
        handle.bind(await self._manager.send_one_way(backend, request, attach_values(request, [encoded])))
        if self._manager.session:
            link_speed.record_transfer(self._manager.session.transfer, encoded.size, start_time)
        return handle, b""

    async def open_shard(self, location: bytes, deadline: float) -> RangeSource:
        """The shard at a location that `store_shard` returned."""
        raise InvalidArgument("this value's shards are on the nodes of a cluster: use tensorferry.ray.connect")


async def put_shard[H: BaseHandle](
    router: ShardRouter,
    backend: IOBackend,
    handle_type: type[H],
    value: Any,
    name: str | None,
    version: int | None,
    cast: CastOption,
    rank: int | None,
    world_size: int | None,
    base: BaseHandle | None,
) -> H:
    """Claim this rank's pieces, store those that no other rank has claimed, and commit them."""
    from tensorferry.sharding import manifests, splitting  # They are loaded on first use.

    if name is None or version is None:
        raise InvalidArgument("a sharded value needs name= and version=, with the same values on every rank")
    coordinator = router.get_coordinator()
    local = await backend.offload(splitting.split_value, value, cast, rank, world_size)
    claim = shard_messages.ClaimShard(
        generate_request_id(),
        [],
        validate_name(name),
        version,
        local.rank,
        local.world_size,
        _get_process_id(),
        _measure_process_age(),
    )
    claimed, _ = await _send_with_bytes(coordinator, backend, claim, local.description, shard_messages.ShardClaimed)
    indices = manifests.decode_indices(claimed.piece_indices)
    if np.any((indices < 0) | (indices >= len(local.pieces))):
        raise ProtocolError("the server assigned a piece that this rank does not have")
    encoded, offsets = await backend.offload(splitting.encode_pieces, local, indices.tolist(), cast)
    shard, location = None, b""
    # A cluster's router stores each shard on the writer's own node, where a base saves nothing.
    if base is not None and type(router) is ShardRouter and link_speed.find_change_limit(coordinator.session):
        from tensorferry.store.client.reuse import assemble_value

        pieces = [(local.piece_paths[index], local.piece_boxes[index]) for index in indices]
        if reservation := await assemble_value(coordinator, backend, encoded, base, local.rank, pieces):
            shard = BaseHandle(coordinator, generate_request_id())
            shard.bind(await coordinator.send_one_way(backend, messages.Put(shard.id, [reservation.id])))
            reservation.release()
    if shard is None:
        shard, location = await router.store_shard(backend, encoded)
    handle = handle_type(coordinator, generate_request_id())
    commit = shard_messages.CommitShard(handle.id, [], name, version, local.rank, claim.id, shard.id, location)
    try:
        reply, context = await _send_with_bytes(coordinator, backend, commit, offsets, messages.NameVersion)
    finally:
        shard.release()
    handle.version, handle.generation = reply.version, reply.generation
    return handle.bind(context)


def _get_process_id() -> int:
    job_id = os.environb.get(b"TENSORFERRY_JOB_ID")
    return zlib.crc32(job_id) if job_id else _PROCESS_NONCE ^ os.getpid()


def _measure_process_age() -> float:
    """In seconds. Without `/proc`, they are counted from the import of this module."""
    try:
        # Field 22 is the start, in clock ticks since boot. It is rounded down.
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()[19]) + 1
    except OSError:
        return monotonic() - _IMPORT_TIME
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0.0)


async def _send_with_bytes[R: messages.Reply](
    manager: ConnectionManager, backend: IOBackend, request: messages.ValueRequest, data: bytes, reply_type: type[R]
) -> tuple[R, ClientContext]:
    pending, values = PendingRequest(request), attach_values(request, [codec.EncodedValue([data], len(data), 0)])
    context = await manager.send_request(backend, pending, NO_DEADLINE, values)
    return pending.get_reply(reply_type), context
