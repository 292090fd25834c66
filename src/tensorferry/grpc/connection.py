"""The state of one HTTP/2 connection: its settings, streams and flow-control windows."""

import functools
import math
from collections.abc import Callable

from tensorferry.errors import Error, ProtocolError, Status, Unavailable, make_status_error
from tensorferry.grpc import frames, hpack_tables
from tensorferry.grpc.frames import END_STREAM, MAX_WINDOW, ErrorCodes, Http2Violation
from tensorferry.grpc.headers import Fields, Headers
from tensorferry.grpc.reader import FrameReader
from tensorferry.grpc.stream import PEEK_BYTES, Stream
from tensorferry.grpc.writer import FrameWriter
from tensorferry.net.connection import IO_BUDGET_BYTES, Connection, ConnectionOwner
from tensorferry.net.transport import Transport

# Calls open at once on a connection.
MAX_STREAMS = 1024
# Twice what grpcio allows, as sent and as decoded.
MAX_HEADER_BYTES = 32768
# Every byte is consumed as it arrives, so the windows stay at their maximum and only TCP applies backpressure.
_WINDOW_UPDATE_THRESHOLD_BYTES = 1 << 28
# Charged to `frame_budget` for each frame, since even an empty one costs CPU time.
_FRAME_OVERHEAD_BYTES = 128
# Bytes of frames parsed for an unauthenticated peer in each authentication period: a hundred health checks.
UNAUTHENTICATED_FRAME_BUDGET = 1 << 16

_RESET_STATUS: dict[int, Status] = {
    ErrorCodes.CANCEL: Status.CANCELLED,
    ErrorCodes.ENHANCE_YOUR_CALM: Status.RESOURCE_EXHAUSTED,
    ErrorCodes.INADEQUATE_SECURITY: Status.PERMISSION_DENIED,
}
_LOCAL_SETTINGS = {
    frames.ENABLE_PUSH: 0,
    frames.CONCURRENT_STREAMS: MAX_STREAMS,
    frames.WINDOW_SIZE: MAX_WINDOW,
    frames.FRAME_SIZE: frames.MAX_FRAME_SIZE,
    frames.HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}


class CallRefused(Unavailable):
    """The peer did not process the call, so it is safe to retry."""


class CallNotSent(CallRefused):
    """The call was still queued when its connection stopped accepting calls."""


class Http2Connection(Connection):
    """Not thread-safe. A server's connection has `accept`, which makes the stream for a request's headers."""

    def __init__(
        self,
        transport: Transport,
        peer: str,
        owner: ConnectionOwner,
        accept: Callable[[Http2Connection, Headers], Stream] | None = None,
        received: bytes = b"",
    ) -> None:
        super().__init__(transport, peer, owner)
        self.streams: dict[int, Stream] = {}
        # A client's calls that wait for capacity, oldest first, each with the function that starts it.
        self.queued_calls: dict[Stream, Callable[[], None]] = {}
        self.ready = False
        self.draining = False
        # The bytes of frames that may still be parsed. A server limits it until the peer is authenticated.
        self.frame_budget = UNAUTHENTICATED_FRAME_BUDGET if accept else math.inf
        self.reader = FrameReader(transport, owner.receive_buffer, frames.PREFACE if accept else b"", received)
        self.reader.throttle(accept is not None)
        self.writer = FrameWriter(transport, functools.partial(owner.schedule_flush, self))
        self._accept = accept
        self.last_stream_id = 0
        self._last_accepted_id = frames.MAX_STREAM_ID
        self._max_streams = MAX_STREAMS
        self._stream_window = frames.INITIAL_WINDOW
        self._unacknowledged_bytes = 0
        self._encoder, self._decoder = hpack_tables.Encoder(), hpack_tables.Decoder(MAX_HEADER_BYTES)
        # The header block that is arriving: its stream or 0, its first frame's flags, and its size with frame headers.
        self._block_stream_id = self._block_flags = self._block_size = 0
        self._block = bytearray()
        self.writer.add((b"" if accept else frames.PREFACE) + frames.encode_settings(_LOCAL_SETTINGS))
        self.writer.add(frames.encode_window_update(0, MAX_WINDOW - frames.INITIAL_WINDOW))

    def process_io(self, readable: bool) -> None:
        if self.error:
            return self._start_queued_calls()
        try:
            if readable:
                self.reader.read(self)
            if self.queued_calls:
                self._start_queued_calls()
            self.writer.flush()
            self.needs_write = self.writer.has_output and not self.transport.awaits_peer
        except Http2Violation as violation:
            last_id = min(self.last_stream_id, self._last_accepted_id) if self._accept else 0
            self.writer.send_final_frame(frames.encode_goaway(last_id, violation.reason, str(violation)))
            self.close(ProtocolError(f"{self.peer}: {violation}"))
        except OSError as error:
            self.close(Unavailable(f"the connection to {self.peer} broke: {error}"))

    def handle_close(self, error: Error) -> None:
        self.writer.close()
        self._start_queued_calls()
        for stream in list(self.streams.values()):
            self._abort(stream, error)

    @property
    def is_authenticated(self) -> bool:
        return self.frame_budget == math.inf

    def mark_authenticated(self) -> None:
        self.frame_budget = math.inf
        self.reader.throttle(False)
        self.owner.mark_authenticated(self)

    def renew_unauthenticated(self) -> bool:
        self.frame_budget = UNAUTHENTICATED_FRAME_BUDGET
        return bool(self.streams)

    @property
    def backlog_bytes(self) -> int:
        return self.writer.backlog_bytes

    @property
    def transferred_bytes(self) -> int:
        return self.reader.received_bytes + self.writer.written_bytes

    @property
    def has_capacity(self) -> bool:
        """Whether a client may start another call here."""
        return not self.error and not self.draining and len(self.streams) < self._max_streams

    def start(self, stream: Stream, fields: Fields) -> None:
        """Open a call, as a client."""
        self.last_stream_id = self.last_stream_id + 1 | 1
        self.draining |= self.last_stream_id >= frames.MAX_STREAM_ID - 2
        self._attach(stream, self.last_stream_id)
        self.send_headers(stream, fields)

    def send_headers(self, stream: Stream, fields: Fields, end: bool = False) -> None:
        block, size = self._encoder.encode(fields), self.writer.frame_size
        frame_type, flags, stream.local_ended = frames.HEADERS, END_STREAM * end, end
        while len(block) > size:
            self.writer.add(frames.encode_frame(frame_type, flags, stream.id, block[:size]))
            frame_type, flags, block = frames.CONTINUATION, 0, block[size:]
        self.writer.add(frames.encode_frame(frame_type, flags | frames.END_HEADERS, stream.id, block))

    def send_end(self, stream: Stream) -> None:
        stream.local_ended = True
        self.writer.add(frames.encode_header(frames.DATA, END_STREAM, stream.id, 0))

    def close_stream(self, stream: Stream, reason: int = ErrorCodes.NO_ERROR) -> None:
        """Remove a stream, and reset it unless both ends have ended it."""
        if self.streams.pop(stream.id, None):
            stream.detach()
            if not (self.error or (stream.local_ended and stream.peer_ended)):
                self.writer.add(frames.encode_reset(stream.id, reason))

    def drain(self) -> None:
        """Tell the peer to start no more calls here. Calls in progress continue."""
        if not self.draining:
            self.draining = True
            self._last_accepted_id = self.last_stream_id
            self.writer.add(frames.encode_goaway(self._last_accepted_id, ErrorCodes.NO_ERROR))

    def on_data(self, stream_id: int, length: int) -> Stream | None:
        if self._block_stream_id:
            raise Http2Violation("a DATA frame interrupts a header block")
        self._consume_frame_budget(0)
        self._unacknowledged_bytes += length
        stream = self._find_stream(stream_id)
        if stream and (stream.peer_ended or not stream.headers_seen):
            reason = ErrorCodes.STREAM_CLOSED if stream.peer_ended else ErrorCodes.PROTOCOL_ERROR
            self._abort(stream, ProtocolError(f"{self.peer} sent DATA outside a call's body"), reason)
            stream = None
        elif stream:
            stream.unacknowledged_bytes += length
        if self._unacknowledged_bytes > _WINDOW_UPDATE_THRESHOLD_BYTES:
            self._send_window_updates()
        return stream

    def on_control(self, frame_type: int, flags: int, stream_id: int, body: memoryview) -> None:
        if self.error:
            return
        self._consume_frame_budget(frames.HEADER_SIZE + len(body))
        is_continuation = frame_type == frames.CONTINUATION
        if (is_continuation or self._block_stream_id) and not (
            is_continuation and 0 < stream_id == self._block_stream_id
        ):
            raise Http2Violation("a header block must continue in CONTINUATION frames of its own stream")
        frames.validate_control_frame(frame_type, flags, stream_id, len(body))
        match frame_type:
            case frames.HEADERS:
                self._block_stream_id, self._block_flags, self._block_size = stream_id, flags, 0
                self._on_header_fragment(flags, frames.extract_header_fragment(flags, body))
            case frames.CONTINUATION:
                self._on_header_fragment(flags, body)
            case frames.WINDOW_UPDATE:
                self._on_window_update(stream_id, int.from_bytes(body) & MAX_WINDOW)
            case frames.RST_STREAM if stream := self._find_stream(stream_id):
                self._on_reset(stream, int.from_bytes(body))
            case frames.SETTINGS if not flags & frames.ACK:
                self._on_settings(body)
            case frames.PING if not flags & frames.ACK:
                self.writer.add(frames.encode_frame(frames.PING, frames.ACK, 0, bytes(body)))
            case frames.GOAWAY:
                self._on_goaway(body)

    def _consume_frame_budget(self, size: int) -> None:
        self.frame_budget -= size + _FRAME_OVERHEAD_BYTES
        if self.frame_budget < 0:
            raise Http2Violation("too many frames were sent without a token", ErrorCodes.ENHANCE_YOUR_CALM)

    def _find_stream(self, stream_id: int) -> Stream | None:
        """None for a closed stream, whose frames may have been sent before the peer received our reset."""
        if stream_id % 2 == 0 or stream_id > self.last_stream_id:
            raise Http2Violation(f"a frame arrived for stream {stream_id}, which was never opened")
        return self.streams.get(stream_id)

    def _start_queued_calls(self) -> None:
        while self.queued_calls and (self.has_capacity or self.draining or self.error):
            start_call = self.queued_calls.pop(stream := next(iter(self.queued_calls)))
            if self.has_capacity:
                start_call()
            else:
                stream.on_abort(CallNotSent(f"the connection to {self.peer} accepts no more calls"))

    def _send_window_updates(self) -> None:
        self.writer.add(frames.encode_window_update(0, self._unacknowledged_bytes))
        self._unacknowledged_bytes = 0
        for stream in self.streams.values():
            if stream.unacknowledged_bytes and not stream.peer_ended:
                self.writer.add(frames.encode_window_update(stream.id, stream.unacknowledged_bytes))
                stream.unacknowledged_bytes = 0

    def _on_window_update(self, stream_id: int, increment: int) -> None:
        if not increment:
            raise Http2Violation("a WINDOW_UPDATE frame has an increment of 0")
        if owner := self._find_stream(stream_id) if stream_id else self.writer:
            self._increase_window(owner, increment)

    def _increase_window(self, owner: FrameWriter | Stream, increment: int) -> None:
        was_blocked = owner.window <= 0
        owner.window += increment
        if owner.window > MAX_WINDOW:
            raise Http2Violation("a flow-control window grew past 2 GiB", ErrorCodes.FLOW_CONTROL_ERROR)
        if was_blocked:
            for stream in (owner,) if isinstance(owner, Stream) else self.streams.values():
                if stream.has_output:
                    self.writer.schedule(stream)

    def _on_goaway(self, body: memoryview) -> None:
        self.draining = True
        last_id, reason = int.from_bytes(body[:4]) & frames.MAX_STREAM_ID, int.from_bytes(body[4:8])
        message = f"{self.peer} is closing the connection" + (f": {bytes(body[8:208])!r}" if len(body) > 8 else "")
        if not self._accept:
            for stream in [stream for stream in self.streams.values() if stream.id > last_id]:
                self._abort(stream, CallRefused(message))
        if reason != ErrorCodes.NO_ERROR:
            self.close(Unavailable(message))

    def _on_settings(self, body: memoryview) -> None:
        stream_window = self._stream_window
        for key, value in frames.parse_settings(body):
            match key:
                case frames.TABLE_SIZE:
                    self._encoder.limit_table_size(value)
                case frames.CONCURRENT_STREAMS:
                    self._max_streams = min(value, MAX_STREAMS)
                case frames.FRAME_SIZE:
                    self.writer.frame_size = min(value, IO_BUDGET_BYTES + PEEK_BYTES)
                case frames.WINDOW_SIZE:
                    stream_window = value
        for stream in self.streams.values():
            self._increase_window(stream, stream_window - self._stream_window)
        self.ready, self._stream_window = True, stream_window
        self.writer.add(frames.encode_frame(frames.SETTINGS, frames.ACK, 0))

    def _on_reset(self, stream: Stream, reason: int) -> None:
        stream.local_ended = stream.peer_ended = True
        message = f"{self.peer} reset the call ({ErrorCodes(reason).name if reason in ErrorCodes else reason})"
        if reason == ErrorCodes.REFUSED_STREAM:
            self._abort(stream, CallRefused(message))
        else:
            self._abort(stream, make_status_error(_RESET_STATUS.get(reason, Status.INTERNAL), message))

    def _on_header_fragment(self, flags: int, fragment: memoryview) -> None:
        self._block_size += frames.HEADER_SIZE + len(fragment)
        if self._block_size > MAX_HEADER_BYTES:
            raise Http2Violation(
                f"headers are over the limit of {MAX_HEADER_BYTES:,} bytes", ErrorCodes.ENHANCE_YOUR_CALM
            )
        self._block += fragment
        if not flags & frames.END_HEADERS:
            return
        # Every block is decoded, even that of a closed stream, because it may modify the dynamic table.
        headers, stream_id = self._decoder.decode(bytes(self._block)), self._block_stream_id
        self._block_stream_id = 0
        self._block.clear()
        if self._accept and stream_id % 2 and stream_id > self.last_stream_id:
            self.last_stream_id = stream_id
            if headers is None or stream_id > self._last_accepted_id or len(self.streams) >= MAX_STREAMS:
                reason = ErrorCodes.PROTOCOL_ERROR if headers is None else ErrorCodes.REFUSED_STREAM
                return self.writer.add(frames.encode_reset(stream_id, reason))
            self._attach(self._accept(self, headers), stream_id)
        if stream := self._find_stream(stream_id):
            self._on_headers(stream, headers, bool(self._block_flags & END_STREAM))

    def _on_headers(self, stream: Stream, headers: Headers | None, ends_stream: bool) -> None:
        is_trailers = stream.headers_seen
        # Only the first block of a response has a status.
        has_valid_status = headers is not None and (b":status" in headers) != bool(is_trailers or self._accept)
        if headers is None or not has_valid_status or stream.peer_ended or (is_trailers and not ends_stream):
            return self._abort(stream, ProtocolError(f"{self.peer} sent malformed headers"), ErrorCodes.PROTOCOL_ERROR)
        if not ends_stream and headers.get(b":status", b"").startswith(b"1"):
            return None
        stream.headers_seen = True
        try:
            if not (is_trailers and self._accept):
                stream.on_headers(headers)
            if ends_stream and stream.is_open:
                stream.handle_end_of_input()
        except Error as error:
            stream.on_error(error)

    def _attach(self, stream: Stream, stream_id: int) -> None:
        stream.attach(stream_id, self.writer, self._stream_window)
        self.streams[stream_id] = stream

    def _abort(self, stream: Stream, error: Error, reason: int = ErrorCodes.CANCEL) -> None:
        self.close_stream(stream, reason)
        stream.on_abort(error)
