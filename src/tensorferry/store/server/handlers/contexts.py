"""Requests about a client's context as a whole, and about the server."""

from msgspec import structs

from tensorferry.store.protocol import messages
from tensorferry.store.server.contexts import CachedReply
from tensorferry.store.server.handlers.values import wait_for_result
from tensorferry.store.server.session import Handler, Session
from tensorferry.store.server.stats import collect_stats


def handle_ping(session: Session, request: messages.Ping) -> None:
    session.send_reply(request.id, messages.Ack())


def handle_release(session: Session, request: messages.Release) -> None:
    # Cancellations come before releases: once its reply is released, an item cannot go back to its queue.
    if request.cancelled:
        session.cancel_requests(request.cancelled)
    session.context.release(request.released)
    session.confirm_one_way()


def handle_flush(session: Session, request: messages.Flush) -> None:
    context = session.context
    running = list(context.running)
    unreported = [error.info for error in list(context.errors) if not error.reported]
    if running and not (unreported and request.timeout == 0):
        # The latest call, since a chain ends with it.
        return wait_for_result(session, request, running[-1])
    context.errors.clear()
    if len(unreported) > 1:
        message = f"{unreported[0].message} (and at least {len(unreported) - 1} more failed)"
        unreported[0] = structs.replace(unreported[0], message=message)
    session.send_cached_reply(
        request.id, CachedReply(messages.Failure(unreported[0]) if unreported else messages.Ack())
    )


def handle_get_stats(session: Session, request: messages.GetStats) -> None:
    session.defer_reply(request.id, lambda: messages.Stats(collect_stats(session.state)))


HANDLERS: dict[type, Handler] = {
    messages.Ping: handle_ping,
    messages.Release: handle_release,
    messages.Flush: handle_flush,
    messages.GetStats: handle_get_stats,
}
