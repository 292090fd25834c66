"""One connection's session with the server: it sends requests and matches replies to them."""

from collections.abc import Iterator, Sequence
from time import monotonic

from tensorferry.errors import Closed, Error, ProtocolError, Timeout, Unavailable
from tensorferry.memory.buffers import Buffer
from tensorferry.memory.cursor import Cursor
from tensorferry.net.backends import IOBackend
from tensorferry.net.connection import ConnectionOwner
from tensorferry.net.driver import Waiter, start_driver
from tensorferry.net.transport import Transport
from tensorferry.net.unix import FdReceivingTransport, OwnedDescriptor
from tensorferry.store.client.context import ClientContext
from tensorferry.store.client.grants import PendingQueueRequest
from tensorferry.store.client.pending import PendingRequest
from tensorferry.store.client.references import ReferenceTracker
from tensorferry.store.client.transfer import create_transfer
from tensorferry.store.client.transfer.base import Uploads
from tensorferry.store.connection import FrameConnection
from tensorferry.store.protocol import messages, queue_messages, restart_messages
from tensorferry.store.protocol.constants import MAX_OUTPUTS
from tensorferry.store.protocol.errors import build_error
from tensorferry.store.protocol.framing import PROTOCOL_VERSION, encode_frame, get_client_role
from tensorferry.store.protocol.messages import Part, Reply, Request, Welcome

# When the server times a wait, the client raises `Timeout` only after this long with no byte moved.
SERVER_TIMEOUT_MARGIN_SECONDS = 1.0
# A one-way request would not notice a dead connection, so the socket is read first after this much idle time.
_IDLE_READ_SECONDS = 0.002
# It is also read when the resend log is this long, because the confirmations wait there.
_RESEND_LOG_READ_THRESHOLD = 32
# Deferred requests are written once they add up to this.
_MAX_DEFERRED_BYTES = 1 << 15


class ClientSession:
    """It resumes `previous_context` if the server still has that, and otherwise has a new context."""

    def __init__(
        self, transport: Transport, peer: str, references: ReferenceTracker, previous_context: ClientContext | None
    ) -> None:
        self.created_at = self._last_one_way_time = monotonic()
        self.context = ClientContext()
        self._previous_context = previous_context
        self.pending_requests: dict[int, PendingRequest] = {}
        # By request ID, the parts that have yet to be written. They borrow the caller's memory.
        self._uploads: dict[int, Uploads] = {}
        self.welcome: Welcome | None = None
        self.transfer = create_transfer(self, transport, references)
        self._references = references
        self.connection = FrameConnection(transport, peer, ConnectionOwner(), get_client_role(), self)
        self._writer = self.connection.writer
        self.driver = start_driver(self.connection)

    def send_hello(self, token: str | None, label: str) -> None:
        resume_id = self._previous_context.id if self._previous_context else 0
        hello = messages.Hello((token or "").encode(), label, self.context.id, resume_id)
        self.send_unlogged(hello)

    def send_unlogged(self, message: messages.Message) -> None:
        """Send a message that is not sent again on the next connection."""
        with self.driver.lock, self.driver:
            self._writer.write_frame(encode_frame(message))
            self.driver.process_io(False)

    def replay_log(self) -> None:
        """Send again the one-way requests that did not reach the server over the previous connection."""
        with self.driver.lock, self.driver:
            for frames in self.context.resend_log:
                self._writer.write_buffers(frames)
            self.driver.process_io(False)

    def send_one_way(self, request: Request | None, parts: Sequence[Buffer] = (), may_defer: bool = False) -> bool:
        """Send the pending releases, then `request` after `parts`, which the resend log keeps.

        With `may_defer`, the write may wait for the next request or the keepalive thread. Returns False if the
        connection had failed, so that nothing was logged.
        """
        driver, writer, resend_log = self.driver, self._writer, self.context.resend_log
        with driver.lock:
            try:
                now = monotonic()
                if now > self._last_one_way_time + _IDLE_READ_SECONDS or len(resend_log) > _RESEND_LOG_READ_THRESHOLD:
                    driver.process_io(True)
                self._last_one_way_time = now
                if self.connection.error:
                    return False
                if self._references.has_pending_releases:
                    self._write_releases()
                if request is not None:
                    resend_log.append(frames := (*parts, encode_frame(request)))
                    writer.write_buffers(frames)
                if not may_defer or writer.backlog_bytes >= _MAX_DEFERRED_BYTES:
                    driver.process_io(False)
            except BaseException as error:
                driver.abort(type(error))
                raise
        return True

    def submit(self, pending: PendingRequest, uploads: Uploads | None = None) -> None:
        """Send the pending releases, then `uploads`, then the request."""
        driver = self.driver
        with driver.lock:
            try:
                if self.connection.error:
                    return
                # First, because what they free may be needed for the request's values.
                if self._references.has_pending_releases:
                    self._write_releases()
                self.pending_requests[pending.request.id] = pending
                if uploads:
                    self._uploads[pending.request.id] = uploads
                    self._writer.jobs.append(self._upload(pending))
                else:
                    pending.sent = True
                    self._writer.write_frame(encode_frame(pending.request))
                driver.process_io(False)
            except BaseException as error:
                driver.abort(type(error))
                raise

    async def wait_for_reply(
        self, backend: IOBackend, pending: PendingRequest, deadline: float, server_keeps_time: bool
    ) -> None:
        """Afterwards `pending` is done, unless the connection broke and the request can be sent again."""
        connection, transferred_bytes = self.connection, -1
        while True:
            await backend.wait(self.driver, pending, deadline)
            if pending.done or connection.error:
                break
            if not server_keeps_time or transferred_bytes == (transferred_bytes := connection.transferred_bytes):
                raise Timeout(f"{connection.peer} did not answer in time")
            deadline = monotonic() + SERVER_TIMEOUT_MARGIN_SECONDS
        if not pending.done:
            self.withdraw(pending)
            if not pending.done and not isinstance(connection.error, (Unavailable, Closed)):
                raise ProtocolError(f"the session failed: {connection.error}") from connection.error
        if pending.error:
            raise pending.error

    def create_flush_waiter(self) -> Waiter:
        """A waiter that is done once the output so far has been written."""
        waiter = Waiter()

        def finish_waiter() -> Iterator[None]:
            waiter.finish()
            yield from ()

        with self.driver.lock, self.driver:
            self._writer.jobs.append(finish_waiter())
            self.driver.process_io(False)
        return waiter

    def withdraw(self, pending: PendingRequest) -> None:
        """Stop sending and receiving for a request. Afterwards nothing references the caller's memory."""
        with self.driver.lock:
            self.pending_requests.pop(pending.request.id, None)
            if self._uploads.pop(pending.request.id, None):
                # A frame that is partly written must be completed.
                self._writer.buffers[:] = map(bytes, self._writer.buffers)
            if not pending.done:
                pending.discard_downloads()

    def handle_preface(self, version: int) -> None:
        if version != PROTOCOL_VERSION:
            raise ProtocolError(
                f"{self.connection.peer} speaks protocol version {version}, and this client version "
                f"{PROTOCOL_VERSION}: install the same release of tensorferry at both ends"
            )

    def handle_message(self, reply: Reply) -> None:
        if not reply.id:
            return self._handle_notification(reply)
        if reply.applied_count != self.context.confirmed_count:
            self.context.confirm(reply.applied_count)
        if pending := self.pending_requests.pop(reply.id, None):
            pending.reply, pending.transfer = reply, self.transfer
            pending.finish()

    def open_part(self, part: Part, payload_size: int) -> Cursor:
        pending = self.pending_requests.get(part.transfer_id - part.transfer_id % MAX_OUTPUTS)
        if pending is not None:
            try:
                return pending.open_part(part, payload_size)
            except Error as error:
                del self.pending_requests[pending.request.id]
                pending.error = error
                pending.finish()
        return Cursor(())

    def abort(self, error: Error) -> None:
        self.connection.close(error)

    def handle_close(self) -> None:
        # Only replies that have yet to be read keep the old one, and with it the server's shared memory.
        self.transfer.release_unused()
        self.transfer = create_transfer(self, self.connection.transport, self._references)

    def _handle_notification(self, message: Reply) -> None:
        if type(message) is messages.Failure:
            raise build_error(message.error)
        if type(message) is Welcome and self.welcome is None:
            if message.resumed and self._previous_context:
                self.context = self._previous_context
            self.context.server_id, self.context.lease = message.server_id, message.lease
            self._previous_context = None
            self._references.restore_queue_epochs(message.epoch)
            self.connection.reader.complete_handshake()
            self.transfer.attach_context(self.context)
            self.welcome = message
        self.context.confirm(message.applied_count)
        if isinstance(message, queue_messages.Grant):
            self._handle_grant(message)
        elif type(message) is restart_messages.QueueEpoch:
            pending = self.pending_requests.get(message.request_id)
            # The request shares its spec with the `Queue` that sent it.
            if pending and (spec := getattr(pending.request, "queue", None)):
                spec.epoch = message.epoch
        elif type(message) is restart_messages.Stopping:
            self._references.clear_queue_epochs(message)
        else:
            self.transfer.handle_notification(message)

    def _handle_grant(self, grant: queue_messages.Grant) -> None:
        transport = self.connection.transport
        if not isinstance(transport, FdReceivingTransport) or not transport.descriptors:
            raise ProtocolError(f"the server sent {type(grant).__name__} without passing its descriptor")
        descriptor = OwnedDescriptor(transport.descriptors.popleft())
        if isinstance(pending := self.pending_requests.get(grant.request_id), PendingQueueRequest):
            pending.attach_grant(grant, descriptor, self.connection)

    def _write_releases(self) -> None:
        release = self._references.build_release()
        self.context.resend_log.append((frame := encode_frame(release),))
        self._references.discard_sent(release)
        self._writer.write_frame(frame)

    def _upload(self, pending: PendingRequest) -> Iterator[None]:
        request = pending.request
        while request.id in self.pending_requests and (buffers := next(self._uploads[request.id], None)):
            self._writer.write_buffers(buffers)
            del buffers
            yield
        self._uploads.pop(request.id, None)
        # The request follows only when every byte is written, so a caller that has given up cannot change the value.
        if request.id in self.pending_requests:
            pending.sent = True
            self._writer.write_frame(encode_frame(request))
