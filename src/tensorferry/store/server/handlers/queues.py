"""Requests on queues."""

import functools
from collections import deque

from tensorferry.errors import Closed, Full, InvalidArgument, LimitExceeded, Lost
from tensorferry.store.protocol import messages, queue_messages
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES, MAX_BATCH
from tensorferry.store.protocol.errors import build_error, describe_error
from tensorferry.store.protocol.restart_messages import QueueEpoch
from tensorferry.store.server.contexts import CachedReply
from tensorferry.store.server.session import Handler, Session
from tensorferry.store.server.storage.grants import CreditGrant, ReadAheadGrant, copy_first_items
from tensorferry.store.server.storage.queues import Delivery, StoredQueue
from tensorferry.store.server.storage.runs import ItemRun, build_runs


def _report_loss(
    session: Session,
    request: queue_messages.QueueOpen | queue_messages.QueuePut | queue_messages.QueueGet,
    queue: StoredQueue,
) -> bool:
    """Fail `request` if a restart dropped items since its client opened the queue. Returns whether it did.

    If no such client has been told of a loss, the first consumer is.
    """
    table, epoch = session.state.queues, request.queue.epoch
    if epoch not in (0, table.epoch) and session.is_resumable:
        session.write_reply(QueueEpoch(request.id, table.epoch))
    is_stale = epoch and not queue.first_epoch <= epoch <= table.epoch
    if not (is_stale or (queue.has_unreported_loss and type(request) is queue_messages.QueueGet)):
        return False
    if queue.has_unreported_loss:
        queue.has_unreported_loss = False
        table.on_changed(queue.name)
    error = Lost(f"the server restarted without the items of queue {queue.name!r}; this call had no effect")
    session.state.error_counts["Lost"] += 1
    # Cached, because a repeated request has the new epoch.
    session.send_cached_reply(request.id, CachedReply(messages.Failure(describe_error(error))))
    return True


def handle_queue_open(session: Session, request: queue_messages.QueueOpen) -> None:
    queue = session.state.queues.get_or_create(request.queue)
    if _report_loss(session, request, queue):
        return
    queue.check_bounds(request.queue)
    queue.synchronize_grants()
    spec = queue_messages.QueueSpec(queue.name, queue.maxsize, queue.max_bytes, session.state.queues.epoch)
    session.send_reply(request.id, queue_messages.QueueInfo(spec, queue.item_count))


def handle_queue_put(session: Session, request: queue_messages.QueuePut) -> None:
    session.context.release(request.released)
    values = session.transfer.receive_values(request.values, session.context)
    table = session.state.queues
    queue = table.get_or_create(request.queue)
    if request.queue.epoch != table.epoch and _report_loss(session, request, queue):
        return
    for value in values:
        if value.error:
            raise build_error(value.error.info)
    offered = deque(build_runs(values, request.item_sizes))
    queue.check_item_sizes(offered)
    if not (queue.is_modified or queue.closed):
        queue.mark_modified()
    if queue.credits:
        queue.credits.revoke()
    if queue.read_ahead and not queue.has_capacity(offered):
        queue.read_ahead.synchronize()
        # The freed slots may have gone to a producer that was waiting.
        if queue.credits:
            queue.credits.revoke()
    credit_count = queue.put_streak.add_request(session.context.id if request.credit_bytes and session.is_local else 0)
    if queue.producers or queue.closed or session.state.stopping or not queue.has_capacity(offered):
        # A waiting request is not counted against the memory limit.
        request.values, request.item_sizes, request.released = [], [], []
        return _offer_items(queue, offered, credit_count, session, request)
    _accept_items(queue, queue.add_items(offered), credit_count, session, request)
    queue.dispatch_waiters()


def _offer_items(
    queue: StoredQueue, offered: deque[ItemRun], credit_count: int, session: Session, request: queue_messages.QueuePut
) -> None:
    if queue.closed:
        raise Closed(f"queue {queue.name!r} is closed")
    waiting = session.waiting.get(request.id) or session.wait(
        request,
        queue.producers,
        f"capacity in queue {queue.name!r}",
        functools.partial(_offer_items, queue, offered, credit_count),
    )
    # A stopping server adds nothing, because the client sends the whole request again to the next one.
    if next(iter(queue.producers)) is waiting and not session.state.stopping:
        waiting.accepted_count += queue.add_items(offered)
    if not offered:
        _accept_items(queue, waiting.accepted_count, credit_count if len(queue.producers) == 1 else 0, session, request)
    elif queue.max_bytes:
        # If this request ends, a smaller item behind it may fit.
        waiting.on_removed = queue.schedule_dispatch
    queue.dispatch_waiters()


def _accept_items(
    queue: StoredQueue, accepted_count: int, credit_count: int, session: Session, request: queue_messages.QueuePut
) -> None:
    if credit_count:
        _grant_credits(queue, credit_count, session, request)
    session.send_cached_reply(request.id, CachedReply(queue_messages.Accepted(accepted_count)))


def _grant_credits(queue: StoredQueue, max_count: int, session: Session, request: queue_messages.QueuePut) -> None:
    memory, item_bytes = session.state.memory, min(request.credit_bytes, INLINE_THRESHOLD_BYTES - 1)
    count = min(max_count, queue.count_free_slots(item_bytes))
    # Credits may go unused, so they must not be the reason why another request gets `Full`.
    if count < 2 or memory.committed_bytes + count * item_bytes > memory.limit // 2:
        return
    try:
        queue.credits = credits = CreditGrant(queue, memory, count, item_bytes)
    except OSError, Full:
        return
    if queue.consumers:
        credits.watch_socket()
    session.send_descriptor(queue_messages.Credits(request.id, count, item_bytes), credits.descriptor)


def handle_queue_get(session: Session, request: queue_messages.QueueGet) -> None:
    if request.acknowledged:
        session.context.release(request.acknowledged)
        request.acknowledged = []
    table = session.state.queues
    queue = table.get_or_create(request.queue)
    if (request.queue.epoch != table.epoch or queue.has_unreported_loss) and _report_loss(session, request, queue):
        return
    if 0 < queue.maxsize < request.min_count:
        raise InvalidArgument(f"min_count={request.min_count} is over maxsize={queue.maxsize} of queue {queue.name!r}")
    # In this order, because new items may go to a consumer that was waiting, with read-ahead.
    if queue.credits:
        queue.credits.synchronize()
    if queue.read_ahead:
        queue.read_ahead.revoke()
    client_id = session.context.id if request.allows_read_ahead and session.is_local else 0
    _take_items(queue, queue.get_streak.add_request(client_id), session, request)


def _take_items(queue: StoredQueue, read_ahead_count: int, session: Session, request: queue_messages.QueueGet) -> None:
    if queue.item_count >= request.min_count or (queue.closed and queue.item_count):
        return _deliver_items(queue, read_ahead_count, session, request)
    if queue.closed:
        raise Closed(f"queue {queue.name!r} is closed and empty")
    if queue.is_deadlocked:
        raise LimitExceeded(
            f"min_count={request.min_count} items do not fit in queue {queue.name!r}, "
            f"which is full with {queue.item_count} under max_bytes={queue.max_bytes:,}"
        )
    expected = "an item" if request.min_count == 1 else f"{request.min_count} items"
    handler = functools.partial(_take_items, queue, read_ahead_count)
    session.wait(request, queue.consumers, f"{expected} in queue {queue.name!r}", handler)
    if session.state.stopping and queue.is_drained:
        session.announce_shutdown()
    if queue.credits:
        queue.credits.watch_socket()
    if queue.producers:
        queue.dispatch_waiters()


def _deliver_items(
    queue: StoredQueue, read_ahead_count: int, session: Session, request: queue_messages.QueueGet
) -> None:
    max_count = min(max(request.max_count, request.min_count), MAX_BATCH)
    if not queue.is_modified:
        queue.mark_modified()
    runs = queue.take_items(max_count, request.min_count, session.transfer.supports_joined_items)
    delivery = Delivery(queue, runs)
    try:
        is_joined = len(runs) < max_count and any(run.item_count > 1 for run in runs)
        reply = messages.Values([], [size for run in runs for size in run.item_sizes] if is_joined else [])
        values = [run.get_contents() for run in runs]
        # Cancelling the request also unpins its values, so a later claim must not be cancelled under a pinned one.
        if read_ahead_count and max_count == 1 and values[0].block is None:
            _grant_read_ahead(delivery, read_ahead_count, session, request)
        session.send_cached_reply(request.id, CachedReply(reply, values, delivery))
    except Exception:
        session.context.cached_replies.pop(request.id, None)
        delivery.requeue(has_failed=False)
        raise
    if not session.is_resumable:
        # A stock gRPC client has no way to acknowledge.
        delivery.acknowledge()
    queue.dispatch_waiters()


def _grant_read_ahead(delivery: Delivery, max_count: int, session: Session, request: queue_messages.QueueGet) -> None:
    queue = delivery.queue
    has_other_consumers = len(queue.consumers) > (request.id in session.waiting)
    if has_other_consumers or queue.item_count < 2 or len(items := copy_first_items(queue, max_count)) < 2:
        return
    try:
        queue.read_ahead = grant = ReadAheadGrant(queue, delivery, len(items))
    except OSError:
        return
    session.send_descriptor(queue_messages.ReadAhead(request.id, items), grant.descriptor)


def handle_queue_reject(session: Session, request: queue_messages.QueueReject) -> None:
    session.context.requeue_deliveries(request.rejected, has_failed=True)
    session.confirm_one_way()


def handle_queue_close(session: Session, request: queue_messages.QueueClose) -> None:
    session.state.queues.get_or_create(request.queue).close()
    session.send_cached_reply(request.id, CachedReply(messages.Ack()))


def handle_queue_delete(session: Session, request: queue_messages.QueueDelete) -> None:
    session.state.queues.pop(session.state.queues.get_or_create(request.queue).name).discard_items()
    session.send_cached_reply(request.id, CachedReply(messages.Ack()))


HANDLERS: dict[type, Handler] = {
    queue_messages.QueueOpen: handle_queue_open,
    queue_messages.QueuePut: handle_queue_put,
    queue_messages.QueueGet: handle_queue_get,
    queue_messages.QueueReject: handle_queue_reject,
    queue_messages.QueueClose: handle_queue_close,
    queue_messages.QueueDelete: handle_queue_delete,
}
