"""One gRPC call's messages: reassembled from DATA frames, and framed within the peer's windows."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from tensorferry.errors import Error, LimitExceeded, ProtocolError, Status, make_status_error
from tensorferry.grpc import frames
from tensorferry.grpc.frames import PREFIX, PREFIX_SIZE
from tensorferry.grpc.headers import Headers
from tensorferry.grpc.writer import FrameWriter
from tensorferry.memory import pool
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.memory.cursor import Cursor
from tensorferry.net.connection import IO_BUDGET_BYTES

# protobuf's own limit.
MAX_MESSAGE = 2**31 - 1
# The bytes of a message that `locate` receives: enough for the fields in front of a bulk payload.
PEEK_BYTES = 1024

_EMPTY = memoryview(b"")


class Stream:
    """Subclasses override the `on_` methods. One that raises an `Error` ends the call with it."""

    max_message_bytes = MAX_MESSAGE
    accepts_compression = False
    # Whether the message that is arriving is compressed.
    is_compressed = False

    def __init__(self) -> None:
        self.id = 0
        self.is_open = False
        self.discard_input = False
        self.headers_seen = False
        self.local_ended = self.peer_ended = False
        self.window = 0
        self.unacknowledged_bytes = 0
        # The part of the arriving message that is still to be received.
        self.unfilled = _EMPTY
        self._partial_message = bytearray()
        self._receive_buffer: Bytes | None = None
        self._writer: FrameWriter
        self._unframed: deque[tuple[Cursor, int]] = deque()
        self._jobs: deque[Iterator[None]] = deque()
        self._on_flushed: Callable[[], None] | None = None

    def attach(self, stream_id: int, writer: FrameWriter, window: int) -> None:
        self.id, self._writer, self.window, self.is_open = stream_id, writer, window, True

    def detach(self) -> None:
        """Release the send and receive buffers."""
        self.is_open, self.discard_input = False, True
        self._writer.backlog_bytes -= sum(size for _, size in self._unframed)
        self._unframed.clear()
        self._jobs.clear()
        self.unfilled, self._receive_buffer, self._on_flushed = _EMPTY, None, None

    def on_headers(self, headers: Headers) -> None:
        """The peer's headers or trailers arrived."""

    def on_message(self, message: Bytes) -> None:
        """A message arrived, in memory of its own."""

    def on_end(self) -> None:
        """The peer will send no more."""

    def on_abort(self, error: Error) -> None:
        """The call was reset, or its connection is gone."""

    def on_error(self, error: Error) -> None:
        """The peer's input is invalid."""
        raise NotImplementedError

    def locate(self, start: memoryview, size: int) -> int:
        """Which byte of the message should be aligned. A bulk payload usually comes last."""
        return size

    def feed_data(self, data: memoryview) -> None:
        """Consume the next bytes of the peer's DATA frames."""
        while data and not self.discard_input:
            if self.unfilled:
                count = min(len(self.unfilled), len(data))
                self.unfilled[:count] = data[:count]
                data = data[count:]
                self.mark_filled(count)
                continue
            if self._partial_message:
                data = memoryview(self._partial_message + data)
                self._partial_message.clear()
            if len(data) < PREFIX_SIZE:
                self._partial_message += data
                return
            self.is_compressed, size = PREFIX.unpack_from(data)
            if self.is_compressed and not self.accepts_compression:
                raise make_status_error(
                    Status.UNIMPLEMENTED, "compressed requests are not supported: turn compression off"
                )
            if size > self.max_message_bytes:
                raise LimitExceeded(f"a message of {size:,} bytes is over the limit of {self.max_message_bytes:,}")
            if len(data) < PREFIX_SIZE + min(size, PEEK_BYTES):
                self._partial_message += data
                return
            data = data[PREFIX_SIZE:]
            self._receive_buffer = pool.allocate_pooled(size, self.locate(data, size))
            self.unfilled = self._receive_buffer.data
            if not size:
                self.mark_filled(0)

    def mark_filled(self, count: int) -> None:
        """Record that `count` bytes were written to the start of `unfilled`."""
        self.unfilled = self.unfilled[count:]
        if not self.unfilled and self._receive_buffer is not None:
            message, self._receive_buffer, self.unfilled = self._receive_buffer, None, _EMPTY
            self.on_message(message)

    def handle_end_of_input(self) -> None:
        self.peer_ended = True
        try:
            self.on_end()
        except Error as error:
            self.on_error(error)

    def check_complete(self) -> None:
        if self.unfilled or self._partial_message:
            raise ProtocolError("the peer ended the call in the middle of a message")

    def send(self, buffers: Sequence[Buffer], size: int) -> None:
        """Queue one message. Its buffers are borrowed until they are written."""
        if not self.is_open:
            return
        writer = self._writer
        framed_size = size + PREFIX_SIZE
        if self._unframed or framed_size > min(self.window, writer.window, writer.frame_size):
            if size > MAX_MESSAGE:
                raise LimitExceeded(f"a gRPC message holds at most 2 GiB, and this one has {size:,} bytes")
            self._unframed.append((Cursor([PREFIX.pack(0, size), *buffers]), framed_size))
            writer.backlog_bytes += framed_size
            writer.schedule(self)
        else:
            self.window -= framed_size
            writer.add_data(
                frames.encode_header(frames.DATA, 0, self.id, framed_size) + PREFIX.pack(0, size), buffers, framed_size
            )

    def add_job(self, job: Iterator[None]) -> None:
        """Step `job` each time all that was sent has been written. Jobs run round-robin."""
        if self.is_open:
            self._jobs.append(job)
            self._writer.schedule(self)

    def close_with(self, callback: Callable[[], None]) -> None:
        """Call `callback` once every message is framed."""
        if self.has_output:
            self._on_flushed = callback
        else:
            callback()

    @property
    def has_output(self) -> bool:
        return bool(self._unframed or self._jobs)

    def produce_frames(self) -> None:
        """Add up to `IO_BUDGET_BYTES` of frames to the empty writer."""
        if self._jobs and not self._unframed:
            job = self._jobs.popleft()
            if next(job, StopIteration) is None and self.is_open:
                self._jobs.append(job)
        elif not self._frame_messages():
            return
        if self.has_output:
            self._writer.schedule(self)
        elif self._on_flushed is not None:
            callback, self._on_flushed = self._on_flushed, None
            callback()

    def _frame_messages(self) -> bool:
        writer, budget = self._writer, IO_BUDGET_BYTES
        while self._unframed and budget > 0:
            cursor, remaining = self._unframed[0]
            size = min(remaining, self.window, writer.window, writer.frame_size)
            if size <= 0:
                return False
            if size < remaining:
                self._unframed[0] = cursor, remaining - size
            else:
                self._unframed.popleft()
            self.window -= size
            writer.backlog_bytes -= size
            budget -= size
            writer.add_data(frames.encode_header(frames.DATA, 0, self.id, size), cursor.take(size), size)
        return True
