"""Requests that write sharded values and read ranges."""

import functools
from time import monotonic

from tensorferry.errors import Error, InvalidArgument, Lost
from tensorferry.sharding.manifests import MAX_WORLD_SIZE, ShardDescription, decode_indices, decode_record
from tensorferry.store.protocol import messages, shard_messages
from tensorferry.store.protocol.errors import build_error
from tensorferry.store.server.contexts import CachedReply, ServerContext
from tensorferry.store.server.handlers.values import get_completed_value, receive_one_value
from tensorferry.store.server.session import Handler, Session
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.storage.memory import StoredValue
from tensorferry.store.server.storage.shards import PendingVersion, RankWrite, ShardedValue
from tensorferry.validation import validate_name

# How often a version with all its shards checks whether a disconnected writer has resumed.
_RECONNECT_POLL_SECONDS = 0.05


class _ContextWriter:
    """A context that has written shards. It is called when that context ends."""

    def __init__(self, state: ServerState, context: ServerContext) -> None:
        self.closed_at: float | None = None
        self._state = state
        self._context = context

    @property
    def is_connected(self) -> bool:
        return self._context.fence is not None

    def __call__(self) -> None:
        self.closed_at = monotonic() if self.is_connected else None
        for name, versions in [*self._state.names.pending.items()]:
            for version, pending in [*versions.items()]:
                if any(write.writer is self for write in pending.writes.values()):
                    self._leave_version(name, version, pending)

    def _leave_version(self, name: str, version: int, pending: PendingVersion) -> None:
        """A rank may close before the others write. If all have closed, the others have one lease to do so."""
        state = self._state
        pending.drop_writes(lambda write: write.writer is self and not (self.closed_at and write.shard))
        error = Lost(f"the writers of version {version} of {name!r} ended before all ranks wrote it")
        if not pending.writes:
            state.names.close_pending(name, version, error)
        elif all(write.writer.closed_at for write in pending.writes.values()):
            pending.set_timer(
                state.loop.call_later(state.lease, lambda: state.names.close_pending(name, version, error))
            )


def get_range_source(session: Session, handle: int, rank: int) -> StoredValue:
    """The shard of `rank` in the value of `handle`, or the value itself if `rank` is negative."""
    value = session.context.get_value(handle)
    if value.error or value.callbacks is not None:
        raise InvalidArgument("ranges can be read only from a value that is stored")
    if rank < 0:
        return value
    if type(value) is not ShardedValue:
        raise InvalidArgument(f"the value is not sharded, and so has no rank {rank}")
    return value.get_shard(rank)


def handle_read_ranges(session: Session, request: shard_messages.ReadRanges) -> None:
    value = get_range_source(session, request.handle, request.rank)
    session.send_reply(request.id, messages.Values([]), (session.transfer.select_ranges(value, request.ranges),))


def handle_claim_shard(session: Session, request: shard_messages.ClaimShard) -> None:
    state, names, name, version = session.state, session.state.names, request.name, request.version
    stored = _receive_stored_value(session, request)
    if not request.rank < request.world_size <= MAX_WORLD_SIZE:
        raise InvalidArgument(f"rank={request.rank} must be below world_size, which is at most {MAX_WORLD_SIZE:,}")
    names.check_version(validate_name(name), version)
    writer = session.context.end_callbacks.setdefault(_ContextWriter, _ContextWriter(state, session.context))
    assert isinstance(writer, _ContextWriter)
    description = decode_record(stored.view, ShardDescription)
    write = RankWrite(request.id, writer, request.process_id, monotonic() - request.process_age, description, stored)
    pending = names.find_pending(name, version)
    if pending is None:
        previous = names.entries[name].writer_group if name in names.entries else None
        pending = PendingVersion(ShardedValue(state.memory), request.world_size, previous)
        names.pending.setdefault(name, {})[version] = pending
    try:
        pending.claim(request.rank, request.world_size, write)
    except Error as error:
        error.add_context(f"version {version} of {name!r}")
        if not pending.writes:
            names.close_pending(name, version, error)
        raise
    pending.set_timer(None)
    session.send_reply(request.id, shard_messages.ShardClaimed(write.piece_indices.tobytes()))


def handle_commit_shard(session: Session, request: shard_messages.CommitShard) -> None:
    names, name, version = session.state.names, request.name, request.version
    offsets = decode_indices(_receive_stored_value(session, request).view)
    shard = session.context.get_value(request.handle)
    if shard.callbacks is not None or type(shard) is ShardedValue:
        raise InvalidArgument("a shard must be a value from a put")
    get_completed_value(session, request, request.handle)  # Raises if the put failed.
    names.check_version(name, version)
    pending = names.find_pending(name, version)
    write = pending.writes.get(request.rank) if pending else None
    if pending is None or write is None or write.claim_id != request.claim_id:
        raise Lost(
            f"the write of rank {request.rank} to version {version} of {name!r} was dropped: another client wrote as "
            "that rank, the name was deleted, or the connection was lost"
        )
    pending.commit(write, shard, offsets, request.location)
    _publish_if_complete(session.state, name, version, pending)
    if pending.value.error:
        raise build_error(pending.value.error.info)
    session.context.handles[request.id] = pending.value
    generation = names.entries[name].generation if name in names.entries else 0
    session.send_cached_reply(request.id, CachedReply(messages.NameVersion(version, generation)))


def _receive_stored_value(session: Session, request: messages.ValueRequest) -> StoredValue:
    value = receive_one_value(session, request)
    if value.error:
        raise build_error(value.error.info)
    return value


def _publish_if_complete(state: ServerState, name: str, version: int, pending: PendingVersion) -> None:
    """A disconnected writer may have been killed, so its shard counts only once it has resumed."""
    if pending.committed_count < pending.world_size:
        return
    if not all(write.writer.is_connected or write.writer.closed_at for write in pending.writes.values()):
        retry = functools.partial(_publish_if_complete, state, name, version, pending)
        return pending.set_timer(state.loop.call_later(_RECONNECT_POLL_SECONDS, retry))
    try:
        state.names.publish(name, pending.value, version, pending.assemble())
    except Error as error:
        state.names.close_pending(name, version, error.add_context(f"version {version} of {name!r}"))
    state.schedule_cleanup()


HANDLERS: dict[type, Handler] = {
    shard_messages.ReadRanges: handle_read_ranges,
    shard_messages.ClaimShard: handle_claim_shard,
    shard_messages.CommitShard: handle_commit_shard,
}
