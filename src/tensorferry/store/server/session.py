"""How a client's requests are dispatched, wait and are answered, whatever carries them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from time import perf_counter
from typing import Any

from tensorferry.errors import Error, Full, LimitExceeded, ProtocolError, Timeout, Unavailable
from tensorferry.memory.buffers import Buffer
from tensorferry.net.unix import HasDescriptor
from tensorferry.store.protocol import messages, queue_messages, restart_messages
from tensorferry.store.protocol.errors import describe_error
from tensorferry.store.protocol.messages import Reply, Request
from tensorferry.store.server.contexts import CachedReply, ServerContext
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.storage.memory import StoredValue
from tensorferry.store.server.storage.waits import WaitingRequest, Waitlist
from tensorferry.store.server.transfer.base import PartStream, ServerTransfer

# Requests of one client that wait at once: one for each of its threads or tasks.
MAX_WAITING_REQUESTS = 65536
# With this much output unread, a client's further replies are not built until it has caught up.
MAX_UNREAD_BYTES = 1 << 21
# After this many one-way requests with no reply between them, the client is told that it need not keep them.
_CONFIRMATION_INTERVAL = 16
# Only a sample of requests is timed, to keep the others fast. A prime does not fall into step with a client's loop.
_SAMPLE_INTERVAL = 61
_RECORD_CHECK_INTERVAL = 64 * _SAMPLE_INTERVAL

type Handler = Callable[[Session, Any], None]


class _TimedHandlers(dict[type, Handler]):
    """Stands in for a session's handlers until the next request, and records how long that one takes."""

    def __init__(self, handlers: Mapping[type, Handler]) -> None:
        self.handlers = handlers

    def __missing__(self, request_type: type) -> Handler:
        return self._run_timed

    def _run_timed(self, session: Session, request: Any) -> None:
        session.handlers, start_time = self.handlers, perf_counter()
        try:
            self.handlers[type(request)](session, request)
        finally:
            session.state.latencies.add_sample(perf_counter() - start_time)


class Session:
    """A subclass carries the messages. It implements `backlog_bytes`, the `write_` methods, `add_job` and `abort`."""

    # Whether the context outlives the session, so that the client may send a request again.
    is_resumable = False
    # Whether it runs on the Unix socket, and so implements `send_descriptor`.
    is_local = False

    def __init__(self, state: ServerState, handlers: Mapping[type, Handler], transfer: ServerTransfer) -> None:
        self.state = state
        self.transfer = transfer
        self.context = ServerContext(0, "")
        self.waiting: dict[int, WaitingRequest] = {}
        self.handlers = handlers
        # The IDs of requests whose reply is deferred or waits for its parts, and the number of jobs for them.
        self._unsent_ids: set[int] = set()
        self._job_count = 0
        self._unconfirmed_count = 0

    @property
    def backlog_bytes(self) -> int:
        raise NotImplementedError

    def write_reply(self, reply: Reply) -> None:
        raise NotImplementedError

    def write_parts(self, buffers: list[Buffer]) -> None:
        raise NotImplementedError

    def send_descriptor(self, notification: Reply, descriptor: HasDescriptor) -> None:
        raise NotImplementedError

    def add_job(self, job: Iterator[None]) -> None:
        """Step `job` whenever all earlier output has been written."""
        raise NotImplementedError

    def abort(self, error: Error) -> None:
        """End the session, and tell the client why if that needs no wait."""
        raise NotImplementedError

    @property
    def is_transferring(self) -> bool:
        return bool(self.transfer.upload_count or self._job_count)

    @property
    def is_idle(self) -> bool:
        """Whether every request has been answered."""
        return not self.waiting and not self._job_count

    @property
    def record_count(self) -> int:
        return self.context.record_count + len(self.waiting) + self.transfer.upload_count + self._job_count

    def handle_message(self, request: Request) -> None:
        if request.id in self.context.cached_replies or request.id in self.waiting:
            return self._handle_repeated(request.id)
        try:
            self.handlers[type(request)](self, request)
        except Error as error:
            self.send_error(request.id, error)
        except MemoryError:
            self.send_error(request.id, _make_memory_error())
        state = self.state
        state.request_count = count = state.request_count + 1
        if not count % _SAMPLE_INTERVAL:
            self.handlers = _TimedHandlers(self.handlers)
            if not count % _RECORD_CHECK_INTERVAL:
                state.enforce_record_limit()

    def handle_close(self) -> None:
        for request_id in list(self.waiting):
            if accepted_count := self._end_wait(request_id):
                self.context.cached_replies[request_id] = CachedReply(queue_messages.Accepted(accepted_count))
        self.transfer.close()
        # Queue items whose reply was never sent go back, so a consumer that dies during a transfer loses none.
        cached = self.context.cached_replies
        self.cancel_requests([key for key in self._unsent_ids if key in cached and cached[key].delivery])
        self.state.sessions.discard(self)
        if self.is_resumable:
            self.state.start_lease(self.context)
        else:
            self.state.end_context(self.context)

    def handle_slab_closed(self, slab_id: int) -> None:
        self.transfer.handle_slab_closed(slab_id)

    def confirm_one_way(self) -> None:
        """Count a request that gets no reply."""
        self.context.applied_count += 1
        self._unconfirmed_count += 1
        if self._unconfirmed_count >= _CONFIRMATION_INTERVAL and self.backlog_bytes < MAX_UNREAD_BYTES:
            self._unconfirmed_count = 0
            if self.is_resumable:
                self.write_reply(messages.Ack())

    def wait(
        self, request: Any, waitlist: Waitlist | None, description: str, handler: Handler | None = None
    ) -> WaitingRequest:
        """Leave `request` unanswered until it is retried with `handler`, or its `timeout` passes."""
        request_id = request.id
        if request_id in self.waiting:
            return self.waiting[request_id]
        if self.state.stopping and not self.is_resumable:
            raise _make_shutdown_error()
        if len(self.waiting) >= MAX_WAITING_REQUESTS:
            raise LimitExceeded(f"this client has {MAX_WAITING_REQUESTS:,} requests waiting, which is the limit")

        def retry() -> None:
            try:
                (handler or self.handlers[type(request)])(self, request)
            except Error as error:
                self.send_error(request_id, error)
            except MemoryError:
                self.send_error(request_id, _make_memory_error())

        waiting = self.waiting[request_id] = WaitingRequest(retry, OrderedDict() if waitlist is None else waitlist)
        if request.timeout is not None:
            error = Timeout(f"timed out waiting for {description}")
            waiting.timer = self.state.loop.call_later(request.timeout, lambda: self.send_error(request_id, error))
        return waiting

    def prepare_shutdown(self) -> None:
        """A resumable client's requests stay unanswered, so that it sends them again to the next server."""
        for request_id in list(self.waiting):
            if (waiting := self.waiting.get(request_id)) is None:
                continue
            if not self.is_resumable:
                self.send_error(request_id, _make_shutdown_error())
            elif waiting.accepted_count:
                self.send_cached_reply(request_id, CachedReply(queue_messages.Accepted(waiting.accepted_count)))
        self.announce_shutdown()

    def announce_shutdown(self) -> None:
        """Tell the client which queues have state that a restart could drop."""
        if self.is_resumable:
            queues, replies = self.state.queues, self.context.cached_replies
            held = {cached.delivery: request_id for request_id, cached in replies.items() if cached.delivery}
            self.write_reply(restart_messages.Stopping(queues.epoch, queues.list_occupied(held)))

    def cancel_requests(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            self._end_wait(request_id)
            self._unsent_ids.discard(request_id)
            self.transfer.cancel_uploads(request_id)
        # The latest first, so that items that go back to a queue keep their order.
        for request_id in sorted(request_ids, reverse=True):
            self.context.cancel(request_id)

    def send_reply(
        self, request_id: int, reply: Reply, values: Sequence[StoredValue] = (), split_header: bool = False
    ) -> None:
        """`values` are added to `reply`, which is then a `Values`."""
        if self.waiting:
            self._end_wait(request_id)
        if self.backlog_bytes > MAX_UNREAD_BYTES:
            self.defer_reply(request_id, lambda: reply, values, split_header)
        else:
            self._transmit(request_id, reply, values, split_header)

    def send_cached_reply(self, request_id: int, cached: CachedReply) -> None:
        """Reply, and do so again if the request is repeated."""
        if self.is_resumable:
            self.context.cached_replies[request_id] = cached
        self.send_reply(request_id, cached.reply, cached.values)

    def send_error(self, request_id: int, error: Error) -> None:
        failure = messages.Failure(describe_error(error), self._end_wait(request_id))
        self.state.error_counts[failure.error.kind] += 1
        if failure.accepted_count:
            self.send_cached_reply(request_id, CachedReply(failure))
        else:
            self.send_reply(request_id, failure)

    def defer_reply(
        self,
        request_id: int,
        build_reply: Callable[[], Reply],
        values: Sequence[StoredValue] = (),
        split_header: bool = False,
    ) -> None:
        """Reply once all earlier output is written, so that a client that does not read costs little memory."""

        def send_deferred() -> Iterator[None]:
            self._job_count -= 1
            # Only a resumable session's IDs must differ, so only there does a missing ID mean a cancellation.
            if request_id in self._unsent_ids or not self.is_resumable:
                self._unsent_ids.discard(request_id)
                try:
                    self._transmit(request_id, build_reply(), values, split_header)
                except Error as error:
                    self._transmit(request_id, messages.Failure(describe_error(error)), (), False)
            yield from ()

        self._start_job(request_id, send_deferred())

    def _start_job(self, request_id: int, job: Iterator[None]) -> None:
        self._unsent_ids.add(request_id)
        self._job_count += 1
        self.add_job(job)

    def _end_wait(self, request_id: int) -> int:
        """Returns how many of the request's items a queue had accepted."""
        waiting = self.waiting.pop(request_id, None)
        if waiting is None:
            return 0
        waiting.remove()
        return waiting.accepted_count

    def _handle_repeated(self, request_id: int) -> None:
        if request_id in self._unsent_ids or request_id in self.waiting:
            raise ProtocolError(f"request {request_id} is being answered already")
        self.transfer.cancel_uploads(request_id)
        cached = self.context.cached_replies[request_id]
        self.send_reply(request_id, cached.reply, cached.values)

    def _transmit(self, request_id: int, reply: Reply, values: Sequence[StoredValue], split_header: bool) -> None:
        reply.id = request_id
        self._unconfirmed_count = 0
        if values:
            references: list[Any] = []
            reply.values = references  # type: ignore[attr-defined]
            streams = []
            for value in values:
                if value.block is None:
                    references.append(value.data)
                    continue
                block_id = request_id + 1 + len(references)
                reference, stream = self.transfer.describe_large_value(value, block_id, self.context, split_header)
                references.append(reference)
                if stream:
                    streams.append(stream)
            if streams:
                return self._start_job(request_id, self._send_parts(reply, chain.from_iterable(streams)))
        self.write_reply(reply)

    def _send_parts(self, reply: Reply, parts: PartStream) -> Iterator[None]:
        """The reply is written together with the last part."""
        buffers = next(parts, None)
        while buffers and reply.id in self._unsent_ids:
            self.write_parts(buffers)
            if buffers := next(parts, None):
                yield
        self._job_count -= 1
        if reply.id in self._unsent_ids:
            self._unsent_ids.remove(reply.id)
            self.write_reply(reply)


def _make_memory_error() -> Error:
    return Full("the server is full: the system refused it memory for this request")


def _make_shutdown_error() -> Error:
    return Unavailable("the server is shutting down")
