"""Splitting a socket's bytes into frames, with DATA read straight into the memory that its stream chose."""

from time import monotonic
from typing import Protocol

from tensorferry.errors import Error
from tensorferry.grpc import frames
from tensorferry.grpc.frames import DATA, END_STREAM, HEADER_SIZE, MAX_STREAM_ID, PADDED, ErrorCodes, Http2Violation
from tensorferry.grpc.stream import Stream
from tensorferry.net.connection import IO_BUDGET_BYTES, IO_BUDGET_SECONDS
from tensorferry.net.transport import Transport

# Frames other than DATA are buffered whole. Real peers stay far below this size.
MAX_CONTROL_FRAME = 65536
# HPACK decoding is slow, so each read from an unauthenticated connection is limited to this size.
_UNAUTHENTICATED_READ_BYTES = 2048


class FrameHandler(Protocol):
    def on_control(self, frame_type: int, flags: int, stream_id: int, body: memoryview) -> None: ...
    def on_data(self, stream_id: int, length: int) -> Stream | None: ...


class FrameReader:
    def __init__(self, transport: Transport, shared_buffer: memoryview, preface: bytes, received: bytes) -> None:
        self.received_bytes = 0
        self._transport = transport
        self._shared_buffer = self._read_buffer = shared_buffer
        self._preface = preface
        self._handshake_complete = False
        self._unparsed = received
        # The DATA frame that is arriving: its stream, what is left of its body and padding, and whether it is the last.
        self._stream: Stream | None = None
        self._body_remaining = 0
        self._padding = 0
        self._ends_stream = 0

    def throttle(self, throttled: bool) -> None:
        self._read_buffer = self._shared_buffer[:_UNAUTHENTICATED_READ_BYTES] if throttled else self._shared_buffer

    def read(self, handler: FrameHandler) -> None:
        """Read and parse the available bytes, up to the I/O budget."""
        transport, start, start_time = self._transport, self.received_bytes, monotonic()
        while True:
            stream = self._stream
            if stream and stream.unfilled:
                has_more = count = transport.receive([stream.unfilled[: self._body_remaining]])
                self._record_direct_read(stream, count)
            else:
                unparsed, buffer = self._unparsed, self._read_buffer
                if unparsed:
                    self._shared_buffer[: len(unparsed)] = unparsed
                    buffer = self._shared_buffer[len(unparsed) : len(unparsed) + len(buffer)]
                count = transport.receive([buffer])
                self._parse_frames(self._shared_buffer[: len(unparsed) + count], handler)
                has_more = count and (self._body_remaining or count == len(buffer))
            self.received_bytes += count
            should_yield = (
                not has_more
                or self.received_bytes - start >= IO_BUDGET_BYTES
                or monotonic() - start_time > IO_BUDGET_SECONDS
            )
            if should_yield and not transport.has_unread():
                return

    def _record_direct_read(self, stream: Stream, count: int) -> None:
        """`count` bytes were received directly into `stream.unfilled`."""
        self._body_remaining -= count
        try:
            stream.mark_filled(count)
        except Error as error:
            stream.on_error(error)
        if not self._body_remaining:
            self._stream = None
            if self._ends_stream and stream.is_open:
                stream.handle_end_of_input()

    def _parse_frames(self, data: memoryview, handler: FrameHandler) -> None:
        offset, end = 0 if self._handshake_complete else self._validate_preface(data), len(data)
        stream, body = self._stream, self._body_remaining
        while offset < end and self._handshake_complete:
            if not body:
                if self._padding:
                    count = min(self._padding, end - offset)
                    self._padding -= count
                    offset += count
                    continue
                start = offset + HEADER_SIZE
                if start > end:
                    break
                word, flags, stream_id = frames.HEADER.unpack_from(data, offset)
                length = word >> 8
                if (frame_type := word & 0xFF) != DATA:
                    if length > MAX_CONTROL_FRAME:
                        message = f"a control frame of {length:,} bytes is too large"
                        raise Http2Violation(message, ErrorCodes.FRAME_SIZE_ERROR)
                    if start + length > end:
                        break
                    handler.on_control(frame_type, flags, stream_id & MAX_STREAM_ID, data[start : start + length])
                    offset = start + length
                    continue
                if not flags & PADDED:
                    offset, body = start, length
                elif length and start == end:
                    break
                else:
                    self._padding = frames.read_padding_size(data[start:], length)
                    offset, body = start + 1, length - 1 - self._padding
                self._ends_stream = flags & END_STREAM
                stream = handler.on_data(stream_id & MAX_STREAM_ID, length)
            chunk = data[offset : offset + body]
            offset += len(chunk)
            body -= len(chunk)
            if stream:
                try:
                    stream.feed_data(chunk)
                except Error as error:
                    stream.on_error(error)
                if self._ends_stream and not body and stream.is_open:
                    stream.handle_end_of_input()
        self._stream, self._body_remaining = stream if body else None, body
        self._unparsed = bytes(data[offset:]) if offset < end else b""

    def _validate_preface(self, data: memoryview) -> int:
        """Validate the connection preface, and return the offset of the first frame."""
        start = len(self._preface)
        first_bytes = bytes(data[: start + HEADER_SIZE])
        is_complete = len(first_bytes) == start + HEADER_SIZE
        if first_bytes.startswith((b"\x15\x03", b"\x16\x03")):
            raise Http2Violation("the peer speaks TLS, and this end does not")
        if first_bytes.startswith(b"HTTP/"):
            raise Http2Violation("the peer speaks HTTP/1, not gRPC")
        if not self._preface.startswith(first_bytes[:start]) or (
            is_complete and first_bytes[start + 3] != frames.SETTINGS
        ):
            raise Http2Violation(f"the peer does not speak HTTP/2: it began with {first_bytes[:8]!r}")
        self._handshake_complete = is_complete
        return start if is_complete else 0
