"""The client's end of an HTTP/2 connection and of a call, shared by channels and tunnels."""

import zlib
from time import monotonic

from tensorferry.errors import Error, LimitExceeded, ProtocolError, Timeout, Unavailable
from tensorferry.grpc import headers
from tensorferry.grpc.connection import Http2Connection
from tensorferry.grpc.frames import ErrorCodes
from tensorferry.grpc.headers import Headers
from tensorferry.grpc.stream import Stream
from tensorferry.memory import pool
from tensorferry.memory.buffers import Bytes
from tensorferry.net import dialing
from tensorferry.net.connection import ConnectionOwner
from tensorferry.net.driver import ConditionWaiter, Driver, start_driver
from tensorferry.net.transport import TlsTransport

_WINDOW_BITS = {b"deflate": zlib.MAX_WBITS, b"gzip": zlib.MAX_WBITS | 16}


def connect_http2(dialer: dialing.Dialer, deadline: float) -> Driver[Http2Connection]:
    """Dial, and exchange HTTP/2 settings."""
    transport, peer = dialer.dial(deadline), str(dialer.address)
    driver = start_driver(connection := Http2Connection(transport, peer, ConnectionOwner()))
    try:
        driver.wait(
            ConditionWaiter(lambda: connection.ready), min(deadline, monotonic() + dialing.CONNECT_TIMEOUT_SECONDS)
        )
    finally:
        failure = connection.error
        if not connection.ready:
            driver.close(Unavailable(f"the handshake with {peer} did not finish"))
    if connection.ready:
        return driver
    if isinstance(failure, Unavailable):
        requirement = "a client certificate" if isinstance(transport, TlsTransport) else "TLS"
        raise Unavailable(
            f"{failure} (before it spoke HTTP/2: it may need {requirement}, be full or not be a gRPC server)"
        )
    error_type = Timeout if monotonic() >= deadline else Unavailable
    raise failure or error_type(f"{peer} accepted the connection but did not answer as a gRPC server")


class ClientCall(Stream):
    """The client's end of a call."""

    accepts_compression = True

    def __init__(self, connection: Http2Connection) -> None:
        super().__init__()
        self.connection = connection
        self._headers: Headers = {}

    def on_close(self, error: Error | None) -> None:
        """The call is over, however it ended."""

    def on_headers(self, received: Headers) -> None:
        self._headers |= received
        is_grpc = self._headers.get(b":status") == b"200" and headers.is_grpc(self._headers)
        if not is_grpc and (error := headers.parse_status(self._headers)):
            raise error

    def decompress(self, message: Bytes) -> Bytes:
        """`message`, decompressed if the peer compressed it."""
        if not self.is_compressed:
            return message
        encoding = self._headers.get(b"grpc-encoding", b"identity")
        if encoding not in _WINDOW_BITS:
            raise ProtocolError(f"{self.connection.peer} sent a compressed reply with grpc-encoding {encoding[:40]!r}")
        decompressor = zlib.decompressobj(_WINDOW_BITS[encoding])
        try:
            data = memoryview(decompressor.decompress(message.data, self.max_message_bytes + 1))
        except zlib.error as error:
            raise ProtocolError(f"{self.connection.peer} sent a corrupt compressed reply: {error}") from None
        if len(data) > self.max_message_bytes:
            raise LimitExceeded(f"a decompressed reply is over the limit of {self.max_message_bytes:,} bytes")
        if not decompressor.eof or decompressor.unused_data:
            raise ProtocolError(f"{self.connection.peer} sent a compressed reply that is truncated or has extra bytes")
        message = pool.allocate_pooled(len(data), self.locate(data, len(data)))
        message.data[:] = data
        return message

    def on_end(self) -> None:
        error = headers.parse_status(self._headers)
        if error is None:
            self.check_complete()
        self.connection.close_stream(self)
        self.on_close(error)

    def on_abort(self, error: Error) -> None:
        self.on_close(error)

    def on_error(self, error: Error) -> None:
        self.connection.close_stream(self, ErrorCodes.CANCEL)
        self.on_close(error)
