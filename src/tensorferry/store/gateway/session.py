"""One gRPC call of `Call` or `Session`, as a session of the store."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError as ProtobufError

from tensorferry import codec
from tensorferry.codec.wire import MAX_MESSAGE
from tensorferry.errors import Error, LimitExceeded, ProtocolError
from tensorferry.grpc.calls import Route, ServerCall
from tensorferry.grpc.connection import Http2Connection
from tensorferry.grpc.headers import Headers
from tensorferry.memory.buffers import Bytes
from tensorferry.store.gateway.translation import pb, translate_reply, translate_request
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.constants import GRPC_SERVICE
from tensorferry.store.server.contexts import ServerContext
from tensorferry.store.server.handlers import HANDLERS
from tensorferry.store.server.handlers.contexts import handle_release
from tensorferry.store.server.handlers.read_only import restrict_handlers
from tensorferry.store.server.session import Session
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.storage.memory import StoredValue
from tensorferry.store.server.transfer.base import ServerTransfer

# A request holds its values whole, and is copied more than once.
MAX_GRPC_REQUEST_BYTES = 1 << 28
# A larger request counts against the memory limit while it arrives.
_UNCOUNTED_REQUEST_BYTES = 1 << 21
# For a reply's fields other than its values.
_REPLY_OVERHEAD_BYTES = 1 << 16
_READ_ONLY_HANDLERS = restrict_handlers(HANDLERS)


class _WholeValueTransfer(ServerTransfer):
    supports_joined_items = False

    def store_bytes(self, data: bytes) -> StoredValue:
        self._state.schedule_cleanup()
        return self._state.memory.store_copy([data], len(data), codec.find_header_size(data))

    def describe_large_value(
        self, value: StoredValue, block_id: int, context: ServerContext, split_header: bool
    ) -> tuple[bytes, None]:
        _check_reply_size(len(value.data))
        return bytes(value.data), None


def _check_reply_size(size: int) -> None:
    if size > MAX_MESSAGE - _REPLY_OVERHEAD_BYTES:
        raise LimitExceeded(f"a reply with {size:,} bytes of values is over gRPC's 2 GiB: use tensorferry's client")


class _GatewaySession(Session):
    def __init__(self, state: ServerState, call: _GatewayCall) -> None:
        super().__init__(state, HANDLERS, _WholeValueTransfer(state))
        self._call = call

    @property
    def backlog_bytes(self) -> int:
        return self._call.connection.backlog_bytes

    @property
    def is_transferring(self) -> bool:
        return super().is_transferring or bool(self._call.unfilled)

    def write_reply(self, reply: messages.Reply) -> None:
        if isinstance(reply, messages.Values):
            _check_reply_size(sum(len(value) for value in reply.values if isinstance(value, bytes)))
        self._call.send_reply(translate_reply(reply).SerializeToString())

    def add_job(self, job: Iterator[None]) -> None:
        self._call.add_job(job)

    def abort(self, error: Error) -> None:
        self._call.terminate(error)


class _GatewayCall(ServerCall):
    def __init__(self, connection: Http2Connection, state: ServerState, is_unary: bool) -> None:
        super().__init__(connection, state.loop)
        self.max_message_bytes = min(MAX_GRPC_REQUEST_BYTES, state.memory.limit + _UNCOUNTED_REQUEST_BYTES)
        self._state = state
        self._session: _GatewaySession | None = _GatewaySession(state, self)
        self._needs_reply = is_unary
        # Charges the request that is arriving to the memory limit.
        self._request_charge: StoredValue | None = None

    def on_headers(self, received: Headers) -> None:
        super().on_headers(received)
        if self._session:
            if self._state.is_read_token(received.get(b"authorization", b"").partition(b" ")[2]):
                self._session.handlers = _READ_ONLY_HANDLERS
                self.max_message_bytes = _UNCOUNTED_REQUEST_BYTES
            self._state.add_session(self._session)
        self.start_response()

    def locate(self, start: memoryview, size: int) -> int:
        if size > _UNCOUNTED_REQUEST_BYTES:
            self._request_charge = self._state.memory.store_inline(b"", size)
        return size

    def on_message(self, message: Bytes) -> None:
        self._request_charge = None
        if (session := self._session) is None:
            return
        try:
            request = pb.Request.FromString(message.data)
        except ProtobufError:
            raise ProtocolError("a message is not a tensorferry.v1.Request") from None
        if request.release or request.cancel:
            handle_release(session, messages.Release(0, request.release[:], request.cancel[:]))
        try:
            translated = translate_request(request)
        except Error as error:
            return session.send_error(request.id, error)
        if isinstance(translated, messages.Goodbye):
            self.finish()
        elif translated is not None:
            session.handle_message(translated)

    def on_end(self) -> None:
        self.check_complete()
        self._finish_if_idle()

    def on_close(self) -> None:
        session, self._session, self._request_charge = self._session, None, None
        if session:
            session.handle_close()

    def send_reply(self, data: bytes) -> None:
        self._needs_reply = False
        self.send_message([data])
        if self.peer_ended:
            self._finish_if_idle()

    def _finish_if_idle(self) -> None:
        if self._session and self._session.is_idle:
            if self._needs_reply:
                self.send_message([pb.Reply().SerializeToString()])
            self.finish()


def make_gateway_routes(state: ServerState) -> dict[str, Route]:
    return {
        f"/{GRPC_SERVICE}/Call": Route(lambda connection, loop: _GatewayCall(connection, state, is_unary=True)),
        f"/{GRPC_SERVICE}/Session": Route(lambda connection, loop: _GatewayCall(connection, state, is_unary=False)),
    }
