"""The server's end of a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorferry.errors import Error, ProtocolError, Timeout
from tensorferry.grpc import headers
from tensorferry.grpc.connection import Http2Connection
from tensorferry.grpc.frames import ErrorCodes
from tensorferry.grpc.headers import Fields, Headers
from tensorferry.grpc.stream import Stream
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.net.loop import EventLoop, Timer


class ServerCall(Stream):
    """Every method runs on the loop's thread. `on_close` is called once, however the call ends."""

    def __init__(self, connection: Http2Connection, loop: EventLoop) -> None:
        super().__init__()
        self.connection = connection
        self.loop = loop
        self.finished = False
        self._response_started = False
        self._deadline_timer: Timer | None = None

    def on_close(self) -> None:
        """The call is over."""

    def on_headers(self, received: Headers) -> None:
        if b"grpc-timeout" in received:
            seconds = headers.parse_timeout(received[b"grpc-timeout"])
            self._deadline_timer = self.loop.call_later(
                seconds, lambda: self.terminate(Timeout("the deadline has passed"))
            )

    def detach(self) -> None:
        super().detach()
        if self._deadline_timer:
            self._deadline_timer.cancel()

    def start_response(self) -> None:
        if self.is_open and not self._response_started:
            self._response_started = True
            self.connection.send_headers(self, headers.RESPONSE)

    def send_message(self, message: Sequence[Buffer]) -> None:
        """Send one message, borrowing its buffers."""
        if not self.finished:
            self.start_response()
            self.send(message, sum(map(len, message)))

    def finish_with_reply(self, message: Sequence[Buffer]) -> None:
        """Send the only message of a unary call."""
        self.send_message(message)
        self.finish()

    def finish(self, error: Error | None = None) -> None:
        """End the call with a status, after its messages have been framed."""
        if not self.finished and self.is_open:
            self._mark_finished()
            self.close_with(
                lambda: self.send_trailers(
                    ([] if self._response_started else headers.RESPONSE) + headers.make_trailers(error)
                )
            )

    def terminate(self, error: Error) -> None:
        """End the call now: with a status, unless that would have to wait behind messages."""
        self.discard_input = True
        if self.has_output:
            self.connection.close_stream(self, ErrorCodes.CANCEL)
            self._mark_finished()
        else:
            self.finish(error)

    def send_trailers(self, fields: Fields) -> None:
        self.connection.send_headers(self, fields, end=True)
        self.connection.close_stream(self)

    def on_error(self, error: Error) -> None:
        # Message boundaries are lost after an error.
        self.discard_input = True
        self.finish(error)

    def on_abort(self, error: Error) -> None:
        self._mark_finished()

    def _mark_finished(self) -> None:
        if not self.finished:
            self.finished = True
            self.on_close()


@dataclass(frozen=True)
class Route:
    """How to serve one method. A `public` one needs no token."""

    open_call: Callable[[Http2Connection, EventLoop], ServerCall]
    public: bool = False


class HandledCall(ServerCall):
    """A call whose messages go to a function. Set `on_done` to learn when it ends or is cancelled."""

    def __init__(
        self, connection: Http2Connection, loop: EventLoop, handler: Handler, streaming: bool, limit: int
    ) -> None:
        super().__init__(connection, loop)
        self.on_done: Callable[[], None] | None = None
        self.max_message_bytes = limit
        self._handler = handler
        self._streaming = streaming
        self._request_count = 0

    def on_message(self, message: Bytes) -> None:
        self._request_count += 1
        if self._request_count > 1 and not self._streaming:
            raise ProtocolError("this method takes one message")
        self._handler(self, message)

    def on_end(self) -> None:
        self.check_complete()
        if self._streaming:
            self.finish()
        elif not self._request_count:
            raise ProtocolError("the call ended without a request")

    def on_close(self) -> None:
        if self.on_done:
            self.on_done()


type Handler = Callable[[HandledCall, Bytes], None]


def make_route(handler: Handler, *, max_request: int, streaming: bool = False, public: bool = False) -> Route:
    """A route that gives each request to `handler`, which replies now or later through the call, or raises.

    A `streaming` call takes many requests and ends when the client's side does.
    """
    return Route(lambda connection, loop: HandledCall(connection, loop, handler, streaming, max_request), public)
