"""What a client with the read-only token may request."""

from collections.abc import Mapping
from typing import Any

from tensorferry.errors import Unauthenticated
from tensorferry.store.protocol import delta_messages, messages, shard_messages
from tensorferry.store.server.session import Handler, Session
from tensorferry.store.server.storage.memory import StoredError

# Every other type is refused.
ALLOWED_REQUESTS = frozenset(
    {
        messages.Goodbye,
        messages.Ping,
        messages.Release,
        messages.Flush,
        messages.Get,
        messages.Wait,
        messages.Inspect,
        messages.Lookup,
        messages.ListNames,
        messages.GetStats,
        messages.IssueTicket,
        messages.UpdateTickets,
        messages.Adopt,
        shard_messages.ReadRanges,
        delta_messages.ReadPatch,
        delta_messages.ReadChecksums,
    }
)


def restrict_handlers(handlers: Mapping[type, Handler]) -> dict[type, Handler]:
    return {key: handler if key in ALLOWED_REQUESTS else _refuse_request for key, handler in handlers.items()}


def _refuse_request(session: Session, request: Any) -> None:
    error = Unauthenticated(f"the token is read-only, and so cannot send a {type(request).__name__} request")
    if getattr(request, "needs_reply", True) or not session.is_resumable:
        raise error
    # A one-way request reports its failure through its handle, or else through `flush`.
    stored_error = StoredError(error)
    session.context.handles[request.id] = session.state.memory.store_error(stored_error)
    session.context.record_error(stored_error)
    session.state.error_counts[stored_error.info.kind] += 1
    session.confirm_one_way()
