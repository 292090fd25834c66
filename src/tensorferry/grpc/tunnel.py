"""A byte stream inside one gRPC call, for a protocol that has to pass an HTTP/2 proxy.

Each gRPC message holds the next bytes of the stream, and message boundaries mean nothing.
"""

from collections import deque
from collections.abc import Callable, Iterator

from tensorferry.errors import Error, RpcError, Unavailable
from tensorferry.grpc import headers
from tensorferry.grpc.calls import Route, ServerCall
from tensorferry.grpc.client import ClientCall, connect_http2
from tensorferry.grpc.connection import Http2Connection
from tensorferry.grpc.headers import Fields, Headers
from tensorferry.grpc.stream import Stream
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.memory.cursor import Cursor
from tensorferry.net.connection import IO_BUDGET_BYTES, Connection, ConnectionOwner
from tensorferry.net.dialing import Dialer
from tensorferry.net.loop import EventLoop
from tensorferry.net.transport import Transport


class _StreamTransport(Transport):
    def __init__(self, stream: Stream, connection: Http2Connection) -> None:
        self.socket = connection.transport.socket
        self.inbound: deque[memoryview] = deque()
        self.error: Error | None = None
        self._stream = stream
        self._connection = connection

    def send(self, buffers: list[Buffer]) -> int:
        if self._stream.has_output or self._connection.backlog_bytes > IO_BUDGET_BYTES:
            return 0
        # The stream borrows what it is given, and the caller may reuse `buffers` once they count as sent.
        message = b"".join(Cursor(buffers).peek(IO_BUDGET_BYTES, len(buffers)))
        self._stream.send([message], len(message))
        return len(message)

    def receive(self, buffers: list[Buffer]) -> int:
        if not self.inbound and self.error:
            raise self.error
        cursor, capacity = Cursor(buffers), sum(map(len, buffers))
        while self.inbound and cursor.position < capacity:
            data, remaining = self.inbound.popleft(), capacity - cursor.position
            if len(data) > remaining:
                self.inbound.appendleft(data[remaining:])
            cursor.fill(data[:remaining])
        return cursor.position

    def has_unread(self) -> bool:
        return bool(self.inbound or self.error)


class _TunnelClientCall(ClientCall):
    def __init__(self, connection: Http2Connection) -> None:
        super().__init__(connection)
        self.transport = _ClientTransport(self, connection)

    def on_message(self, message: Bytes) -> None:
        self.transport.inbound.append(self.decompress(message).data)

    def on_abort(self, error: Error) -> None:
        # A proxy resets a call that is idle, or whose server it has lost. That is an ordinary broken connection.
        self.on_close(Unavailable(str(error)) if isinstance(error, RpcError) else error)

    def on_close(self, error: Error | None) -> None:
        self.transport.error = error or Unavailable(f"{self.connection.peer} ended the call")


class _ClientTransport(_StreamTransport):
    """Owns the HTTP/2 connection, and does its I/O."""

    def send(self, buffers: list[Buffer]) -> int:
        count = super().send(buffers) if buffers else 0
        self._process_io(False)
        return count

    def receive(self, buffers: list[Buffer]) -> int:
        if not self.inbound:
            self._process_io(True)
        return super().receive(buffers)

    def close(self) -> None:
        # This writes nothing, so it is safe in a forked child.
        self._connection.close(Unavailable("the tunnel is closed"))

    def _process_io(self, readable: bool) -> None:
        self._connection.process_io(readable)
        self.has_unflushed = self._connection.needs_write
        self.awaits_peer = self._stream.has_output and not self.has_unflushed


def open_tunnel(dialer: Dialer, path: str, get_metadata: Callable[[Transport], Fields], deadline: float) -> Transport:
    """`get_metadata` is given the connected transport, since the credentials may depend on the peer's address."""
    connection = connect_http2(dialer, deadline).detach()
    call = _TunnelClientCall(connection)
    try:
        if not connection.has_capacity:
            raise Unavailable(f"{connection.peer} accepts no calls")
        fields = headers.make_request_headers(path, dialer.authority, dialer.tls is not None)
        connection.start(call, fields + get_metadata(connection.transport))
    except BaseException:
        connection.close(Unavailable("the tunnel could not be opened"))
        raise
    return call.transport


class _TunnelServerCall(ServerCall):
    def __init__(self, connection: Http2Connection, loop: EventLoop, create_inner: _InnerFactory) -> None:
        super().__init__(connection, loop)
        self._transport = _ServerTransport(self, connection)
        self._create_inner = create_inner
        self.inner: Connection | None = None

    def on_headers(self, received: Headers) -> None:
        super().on_headers(received)
        self.start_response()
        self.inner = self._create_inner(self._transport, self.connection.peer, _InnerOwner(self.connection.owner))

    def on_message(self, message: Bytes) -> None:
        self._transport.inbound.append(message.data)
        if self.inner:
            self.inner.process_io(True)

    def on_end(self) -> None:
        self.finish()

    def on_close(self) -> None:
        inner, self.inner = self.inner, None
        if inner:
            inner.close(Unavailable(f"the call of {inner.peer} ended"))


class _InnerOwner(ConnectionOwner):
    """Has its own receive buffer, because the outer connection is still parsing the shared one."""

    def __init__(self, outer: ConnectionOwner) -> None:
        super().__init__()
        self.schedule_flush = outer.schedule_flush  # type: ignore[method-assign]


class _ServerTransport(_StreamTransport):
    _stream: _TunnelServerCall
    _flush_scheduled = False

    def send(self, buffers: list[Buffer]) -> int:
        count = super().send(buffers)
        if not self._flush_scheduled:
            self._flush_scheduled = True
            self._stream.add_job(self._flush_when_drained())
        return count

    def close(self) -> None:
        self._stream.finish()

    def _flush_when_drained(self) -> Iterator[None]:
        self._flush_scheduled = False
        if inner := self._stream.inner:
            inner.process_io(False)
        yield from ()


type _InnerFactory = Callable[[Transport, str, ConnectionOwner], Connection]


def make_tunnel_route(create_inner: _InnerFactory) -> Route:
    """A route that serves each call's bytes through the connection that `create_inner` makes."""
    return Route(lambda connection, loop: _TunnelServerCall(connection, loop, create_inner))
