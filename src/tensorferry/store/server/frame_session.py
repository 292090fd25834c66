"""A session of the store's own protocol: the handshake, and frames in both directions."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from tensorferry.errors import Closed, Error, ProtocolError, Unauthenticated, Unavailable
from tensorferry.memory.buffers import Buffer
from tensorferry.memory.cursor import Cursor
from tensorferry.net.connection import ConnectionOwner
from tensorferry.net.transport import Transport
from tensorferry.net.unix import FdSendingTransport, HasDescriptor, get_peer_process_id
from tensorferry.store.connection import FrameConnection
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.errors import describe_error
from tensorferry.store.protocol.framing import PROTOCOL_VERSION, encode_frame, get_server_role
from tensorferry.store.protocol.messages import Hello, Part, Reply
from tensorferry.store.server.handlers import HANDLERS
from tensorferry.store.server.handlers.read_only import restrict_handlers
from tensorferry.store.server.session import Session
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.transfer.shared import SharedMemoryTransfer
from tensorferry.store.server.transfer.stream import StreamTransfer

_MAX_LABEL_LENGTH = 200

_log = logging.getLogger("tensorferry.server")


class FrameSession(Session):
    transfer: StreamTransfer

    def __init__(
        self,
        state: ServerState,
        is_valid_token: Callable[[bytes], bool],
        transport: Transport,
        peer: str,
        owner: ConnectionOwner,
    ) -> None:
        self._process_id = 0
        self._is_read_only = False
        if isinstance(transport, FdSendingTransport):
            self.is_local, self._files, self._process_id = True, transport.files, get_peer_process_id(transport.socket)
            transfer: StreamTransfer = SharedMemoryTransfer(state, transport, self.write_reply)
        else:
            transfer = StreamTransfer(state)
        super().__init__(state, _HANDLERS, transfer)
        self.connection = FrameConnection(transport, peer, owner, get_server_role(), self)
        self._is_valid_token = is_valid_token
        self._writer = self.connection.writer
        self._schedule_flush = owner.schedule_flush

    @property
    def backlog_bytes(self) -> int:
        return self._writer.backlog_bytes

    def write_reply(self, reply: Reply) -> None:
        reply.applied_count = self.context.applied_count
        self._writer.write_frame(encode_frame(reply))
        self._schedule_flush(self.connection)

    def write_parts(self, buffers: list[Buffer]) -> None:
        self._writer.write_buffers(buffers)

    def send_descriptor(self, notification: Reply, descriptor: HasDescriptor) -> None:
        self._files.append(descriptor)
        self.write_reply(notification)

    def add_job(self, job: Iterator[None]) -> None:
        self._writer.jobs.append(job)
        self._schedule_flush(self.connection)

    def abort(self, error: Error) -> None:
        self.state.error_counts[describe_error(error).kind] += 1
        self._close_with_failure(error)

    def _close_with_failure(self, error: Error) -> None:
        self.connection.close_after(encode_frame(messages.Failure(describe_error(error))), error)

    def handle_close(self) -> None:
        super().handle_close()
        if self.is_resumable and self._process_id:
            self.state.watch_process(self.context, self._process_id)

    def handle_preface(self, version: int) -> None:
        if version != PROTOCOL_VERSION:
            _log.info("refused %s: it speaks protocol version %d", self.connection.peer, version)
            raise ProtocolError(f"the client speaks protocol version {version}, and the server {PROTOCOL_VERSION}")

    def open_part(self, part: Part, payload_size: int) -> Cursor:
        if self._is_read_only:
            return Cursor(())
        return self.transfer.open_part(part, payload_size)

    def handle_goodbye(self, request: messages.Goodbye) -> None:
        self.is_resumable = False
        self.connection.close(Closed("the client closed"))

    def handle_hello(self, hello: Hello) -> None:
        try:
            self._complete_handshake(hello)
        except Error as error:
            self.abort(error)

    def _complete_handshake(self, hello: Hello) -> None:
        state, connection = self.state, self.connection
        if not self._is_valid_token(hello.token):
            _log.info("refused %s: no valid token", connection.peer)
            problem = "is wrong" if hello.token else "is missing: pass token= or set TENSORFERRY_TOKEN"
            raise Unauthenticated(f"the token {problem}")
        if state.stopping:
            raise Unavailable("the server is shutting down")
        self._is_read_only = is_read_only = state.is_read_token(hello.token)
        if is_read_only and self.is_local:
            raise Unauthenticated("the token is read-only, and shared memory is writable: use TCP")
        previous = state.contexts.get(hello.resume_id)
        resumed = previous is not None and (previous in state.read_only_contexts) == is_read_only
        if not resumed and hello.context_id in state.contexts:
            raise ProtocolError(f"context {hello.context_id} exists already")
        state.add_session(self)
        if resumed:
            context = state.contexts[hello.resume_id]
        else:
            context = self.context = state.create_context(hello.context_id, hello.label[:_MAX_LABEL_LENGTH])
        if is_read_only:
            self.handlers = _READ_ONLY_HANDLERS
            state.read_only_contexts.add(context)
        else:
            state.inherit_deliveries(context, hello.resume_id)
        self.transfer.attach_context(context)
        if context.fence:
            context.fence()
        if context.lease:
            context.lease.cancel()
        # It is not counted as an error, because each move to shared memory causes one.
        context.fence = functools.partial(
            self._close_with_failure, Unavailable("a newer connection resumed this context")
        )
        self.context, self.is_resumable = context, True
        connection.reader.complete_handshake()
        connection.owner.mark_authenticated(connection)
        local_socket = "" if is_read_only else state.local_socket
        self.write_reply(messages.Welcome(state.server_id, resumed, state.lease, local_socket, state.queues.epoch))


_HANDLERS: dict[type, Any] = HANDLERS | {
    Hello: FrameSession.handle_hello,
    messages.Goodbye: FrameSession.handle_goodbye,
}
_READ_ONLY_HANDLERS = restrict_handlers(_HANDLERS)
