"""Requests that store, read and pass on values by handle."""

import functools
from time import monotonic

from tensorferry.errors import InvalidArgument, Lost, Unsupported
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.errors import build_error, describe_error
from tensorferry.store.protocol.shard_messages import ShardedFailure
from tensorferry.store.server.contexts import CachedReply
from tensorferry.store.server.session import Handler, Session
from tensorferry.store.server.storage.memory import StoredValue
from tensorferry.store.server.storage.shards import ShardedValue

# A forked child may ask for its parent's handle while the parent's `Put` is still in a buffer.
_ADOPT_RETRY_SECONDS = 1.0
_VALUE_GONE_MESSAGE = "the handle's value is gone: it was released, its ticket expired, or it is on another server"


def receive_one_value(session: Session, request: messages.ValueRequest) -> StoredValue:
    values = session.transfer.receive_values(request.values, session.context)
    if len(values) != 1:
        raise InvalidArgument(f"a put takes one value, not {len(values)}")
    return values[0]


def confirm_request(session: Session, request: messages.Put | messages.Call) -> None:
    if request.needs_reply:
        session.send_cached_reply(request.id, CachedReply(messages.Ack()))
    else:
        session.confirm_one_way()


def wait_for_result(session: Session, request: messages.Request, value: StoredValue) -> None:
    waiting = session.wait(request, None, "the other ranks" if type(value) is ShardedValue else "a function's result")

    def schedule_retry() -> None:
        session.state.loop.call_soon_threadsafe(lambda: waiting.retry())

    if not session.state.runner.add_callback(value, schedule_retry):
        schedule_retry()


def get_completed_value(session: Session, request: messages.Request, handle: int) -> StoredValue | None:
    """The value of `handle`, or None if `request` now waits for it."""
    value = session.context.get_value(handle)
    if value.callbacks is not None:
        wait_for_result(session, request, value)
        return None
    if value.error:
        value.error.reported = True
        raise build_error(value.error.info)
    return value


def handle_put(session: Session, request: messages.Put) -> None:
    value = session.context.handles[request.id] = receive_one_value(session, request)
    if value.error:
        session.context.record_error(value.error)
    confirm_request(session, request)


def handle_get(session: Session, request: messages.Get) -> None:
    if isinstance(request.source, str):
        entry = session.state.names.get_entry(request.source)
        value: StoredValue | None = entry.value
        reply = messages.Values([], [], entry.version, entry.generation)
    else:
        value, reply = get_completed_value(session, request, request.source), messages.Values([])
    if type(value) is ShardedValue:
        error = Unsupported("the value is sharded, and only tensorferry's own client can assemble it")
        session.send_reply(request.id, ShardedFailure(describe_error(error)))
    elif value:
        session.send_reply(request.id, reply, (value,), request.split_header)


def handle_wait(session: Session, request: messages.Wait) -> None:
    if get_completed_value(session, request, request.handle):
        session.send_reply(request.id, messages.Ack())


def handle_inspect(session: Session, request: messages.Inspect) -> None:
    if value := get_completed_value(session, request, request.handle):
        object_id = session.state.tickets.get_object_id(value)
        info = messages.ValueInfo(object_id, len(value.data), value.header_size, type(value) is ShardedValue)
        session.send_reply(request.id, info)


def handle_reserve(session: Session, request: messages.Reserve) -> None:
    session.send_reply(request.id, session.transfer.reserve(request, session.context))


def handle_issue_ticket(session: Session, request: messages.IssueTicket) -> None:
    tickets, terms = session.state.tickets, request.terms
    value = tickets.find_value(request.ticket) if request.ticket else session.context.get_value(request.handle)
    if value is None:
        raise Lost(_VALUE_GONE_MESSAGE)
    if value.error:
        value.error.reported = True
    owner = session.state.contexts.get(terms.owner_id)
    ticket = tickets.issue(value, terms, owner.end_callbacks if owner else None)
    session.send_cached_reply(request.id, CachedReply(messages.Ticket(ticket)))


def handle_update_tickets(session: Session, request: messages.UpdateTickets) -> None:
    for ticket in request.taken:
        session.state.tickets.set_owner(ticket, session.context.end_callbacks)
    for ticket in request.dropped:
        session.state.tickets.remove(ticket)
    session.confirm_one_way()


def handle_adopt(session: Session, request: messages.Adopt, retry_deadline: float | None = None) -> None:
    state = session.state
    owner = state.contexts.get(request.context_id)
    if value := state.tickets.claim(request.ticket) or (owner and owner.handles.get(request.handle)):
        session.context.handles[request.id] = value
        return session.send_cached_reply(request.id, CachedReply(messages.Ack()))
    if request.ticket or owner is None or (retry_deadline and monotonic() > retry_deadline):
        raise Lost(_VALUE_GONE_MESSAGE)
    handler = functools.partial(handle_adopt, retry_deadline=monotonic() + _ADOPT_RETRY_SECONDS)
    waiting = session.wait(request, None, "another client's put", handler)
    state.loop.call_later(0.005, lambda: waiting.retry())


HANDLERS: dict[type, Handler] = {
    messages.Put: handle_put,
    messages.Get: handle_get,
    messages.Wait: handle_wait,
    messages.Inspect: handle_inspect,
    messages.Reserve: handle_reserve,
    messages.IssueTicket: handle_issue_ticket,
    messages.UpdateTickets: handle_update_tickets,
    messages.Adopt: handle_adopt,
}
