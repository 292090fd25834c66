"""Messages to frames and back.

Each end sends a preface and then frames. A frame is a fixed header with two sizes, a message, and a raw payload. Only
a `Part` has a payload, which moves between the socket and its final memory with no copy in between.
"""

import enum
import functools
import operator
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from tensorferry.errors import ProtocolError
from tensorferry.memory.buffers import Buffer
from tensorferry.memory.cursor import Cursor
from tensorferry.store.protocol import (  # noqa: F401  (they register messages)
    delta_messages,
    messages,
    queue_messages,
    shard_messages,
)
from tensorferry.store.protocol.messages import Message, Part

# Release 0.1.0 spoke version 1, which was protobuf messages in a gRPC stream.
PROTOCOL_VERSION = 2

# Both prefaces are valid HTTP/2, ending in a SETTINGS frame with one private setting: the version. An HTTP/2 proxy
# ignores that setting and answers with its own, from which the client learns that it needs a tunnel.
SERVER_MAGIC = b"\0\0\6\4\0\0\0\0\0\xf7\xfe"
CLIENT_MAGIC = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + SERVER_MAGIC
_VERSION_BYTES = 4

# The sizes of the message and of the payload.
FRAME_HEADER = struct.Struct("<II")
_HEADER_BYTES = FRAME_HEADER.size

# Holds the longest token and label.
MAX_HELLO_BYTES = 1 << 14
# Twice the inline values of one batch.
MAX_REQUEST_BYTES = 1 << 21
# A large value is cut into parts of this size, so that small messages pass between them.
PART_BYTES = 1 << 20
# A remainder up to this size joins the part before it.
_PART_SLACK_BYTES = 512
# AMD's Zen 3 copies several times slower to an address 1 to 31 bytes further into its page than the source. A socket
# buffer starts on a page, and a large array up to 64 bytes into one, so this padding moves payloads out of that range.
_PART_PADDING = bytes(96)

_encode = msgspec.msgpack.Encoder().encode
_pack_header, _unpack_header = FRAME_HEADER.pack, FRAME_HEADER.unpack_from


class State(enum.Enum):
    """What a reader accepts next."""

    PREFACE = enum.auto()
    # One `Hello`, or the reply to it.
    HANDSHAKE = enum.auto()
    OPEN = enum.auto()
    CLOSED = enum.auto()


class ForeignPeerError(ProtocolError):
    """The peer's first bytes are not this protocol's preface."""


class Grammar(NamedTuple):
    """The messages that are valid in one state."""

    decode: Callable[[Buffer], Any]
    max_message_bytes: int


def _make_grammar(message_types: Sequence[type[Message]], max_message_bytes: int) -> Grammar:
    return Grammar(msgspec.msgpack.Decoder(functools.reduce(operator.or_, message_types)).decode, max_message_bytes)


class Role(NamedTuple):
    own_magic: bytes
    peer_magic: bytes
    handshake: Grammar
    open: Grammar


@functools.cache
def get_server_role() -> Role:
    handshake = _make_grammar([messages.Hello], MAX_HELLO_BYTES)
    requests = _make_grammar([Part, *messages.list_message_types(messages.Request)], MAX_REQUEST_BYTES)
    return Role(SERVER_MAGIC, CLIENT_MAGIC, handshake, requests)


@functools.cache
def get_client_role() -> Role:
    handshake = _make_grammar([messages.Welcome, messages.Failure], MAX_HELLO_BYTES)
    replies = _make_grammar([Part, *messages.list_message_types(messages.Reply)], 2**32)
    return Role(CLIENT_MAGIC, SERVER_MAGIC, handshake, replies)


def encode_preface(role: Role) -> bytes:
    return role.own_magic + PROTOCOL_VERSION.to_bytes(_VERSION_BYTES)


def encode_frame(message: Message, payload_size: int = 0) -> bytes:
    """A frame's header and message. The payload follows."""
    body = _encode(message)
    return _pack_header(len(body), payload_size) + body


def iterate_parts(
    transfer_id: int, buffers: Sequence[Buffer], size: int, header_size: int, split_header: bool = False
) -> Iterator[list[Buffer]]:
    """The buffers of each `Part` frame of a value. With `split_header`, the first item is two frames."""
    cursor, frames = Cursor(buffers), list[Buffer]()
    while (offset := cursor.position) < size:
        stop = header_size if split_header and offset < header_size else size
        length = PART_BYTES if stop - offset > PART_BYTES + _PART_SLACK_BYTES else stop - offset
        frames += (
            encode_frame(Part(transfer_id, size, header_size, offset, _PART_PADDING), length),
            *cursor.take(length),
        )
        if cursor.position != stop or stop == size:
            yield frames
            frames = []


def iterate_generated_parts(transfer_id: int, buffers: Iterable[Buffer], size: int) -> Iterator[list[Buffer]]:
    """As `iterate_parts`, for `buffers` of at most `PART_BYTES` that are made only as they are needed."""
    payload, start, stop = list[Buffer](), 0, 0
    for buffer in buffers:
        payload.append(buffer)
        stop += len(buffer)
        if stop - start >= PART_BYTES or stop == size:
            yield [encode_frame(Part(transfer_id, size, 0, start, _PART_PADDING), stop - start), *payload]
            payload, start = [], stop


class FrameHandler(Protocol):
    def handle_preface(self, version: int) -> None: ...

    def handle_message(self, message: Any) -> None: ...

    def open_part(self, part: Part, payload_size: int) -> Cursor:
        """The memory that receives the part's payload. An empty cursor discards it."""


class FrameReader:
    """Raises `ProtocolError` for bytes that are invalid in its state. Memory grows only with the bytes received."""

    def __init__(self, role: Role, handler: FrameHandler) -> None:
        self.state = State.PREFACE
        # While `payload_remaining` is not 0, the caller may itself fill `sink`, and then call `advance_payload`.
        self.sink = Cursor(())
        self.payload_remaining = 0
        self._role = role
        self._handler = handler
        self._decode, self._max_message_bytes = role.handshake
        # The start of an incomplete frame, and the size at which parsing can go on.
        self._partial = bytearray()
        self._required_size = 0

    def complete_handshake(self) -> None:
        self.state = State.OPEN
        self._decode, self._max_message_bytes = self._role.open

    def close(self) -> None:
        # No message fits this limit, so a `feed` that is in progress stops.
        self.state, self._max_message_bytes = State.CLOSED, -1
        self.sink, self.payload_remaining, self._partial = _NO_SINK, 0, bytearray()
        del self._handler

    def advance_payload(self, count: int) -> None:
        self.payload_remaining -= count
        if not self.payload_remaining:
            self.sink = _NO_SINK

    def feed(self, data: memoryview) -> None:
        """Parse the next bytes of the stream. Nothing keeps a reference to `data`."""
        offset = 0
        if self._partial or self.payload_remaining or self.state is _PREFACE:
            data = self._resume(data)
        end = len(data)
        while offset < end:
            if (start := offset + _HEADER_BYTES) > end:
                return self._keep_partial(data[offset:], _HEADER_BYTES)
            message_size, payload_size = _unpack_header(data, offset)
            if (stop := start + message_size) > end or message_size > self._max_message_bytes:
                return self._keep_partial(data[offset:], stop - offset)
            try:
                message = self._decode(data[start:stop])
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"a message is malformed, or its operation is unknown: {error}") from None
            if payload_size or type(message) is Part:
                if not payload_size or type(message) is not Part:
                    raise ProtocolError(f"a {type(message).__name__} cannot have a payload of {payload_size:,} bytes")
                self.sink, self.payload_remaining = self._handler.open_part(message, payload_size), payload_size
                offset = stop + self._copy_payload(data[stop:])
            else:
                self._handler.handle_message(message)
                offset = stop

    def _resume(self, data: memoryview) -> memoryview:
        """Go on with the payload, frame or preface that is incomplete. Returns the bytes that are left to parse."""
        if self.payload_remaining:
            return data[self._copy_payload(data) :]
        self._partial += data
        if len(self._partial) < self._required_size:
            return data[:0]
        data, self._partial = memoryview(self._partial), bytearray()
        if self.state is not _PREFACE:
            return data
        magic = self._role.peer_magic
        size = len(magic) + _VERSION_BYTES
        if not magic.startswith(data[: len(magic)]):
            raise ForeignPeerError(f"the peer does not speak tensorferry's protocol: it sent {bytes(data[:8])!r}")
        if len(data) < size:
            self._partial += data
            return data[:0]
        self.state = State.HANDSHAKE
        self._handler.handle_preface(int.from_bytes(data[len(magic) : size]))
        return data[size:]

    def _keep_partial(self, data: memoryview, frame_size: int) -> None:
        if self.state is State.CLOSED:
            return
        if (size := frame_size - _HEADER_BYTES) > self._max_message_bytes:
            raise ProtocolError(f"a message of {size:,} bytes is over the limit of {self._max_message_bytes:,}")
        self._partial += data
        self._required_size = frame_size

    def _copy_payload(self, data: memoryview) -> int:
        payload = data[: self.payload_remaining]
        self.sink.fill(payload)
        self.advance_payload(len(payload))
        return len(payload)


_PREFACE = State.PREFACE
_NO_SINK = Cursor(())


class FrameWriter:
    """Whole frames that wait for the socket, and jobs that add more whenever those have been written."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.backlog_bytes = 0
        self.jobs: deque[Iterator[None]] = deque()

    def write_frame(self, frame: bytes) -> None:
        self.buffers.append(frame)
        self.backlog_bytes += len(frame)

    def write_buffers(self, buffers: Sequence[Buffer]) -> None:
        """`buffers` are whole frames, and are borrowed until they are written."""
        self.buffers += buffers
        self.backlog_bytes += sum(map(len, buffers))

    def consume(self, count: int) -> None:
        """Drop the first `count` bytes, which have been written."""
        self.backlog_bytes -= count
        if not self.backlog_bytes:
            return self.buffers.clear()
        index = 0
        while count >= len(self.buffers[index]):
            count -= len(self.buffers[index])
            index += 1
        self.buffers[: index + 1] = (memoryview(self.buffers[index])[count:],)

    def run_next_job(self) -> None:
        """Run one step of the first job. Jobs take turns, so no large value delays another."""
        job = self.jobs.popleft()
        if next(job, StopIteration) is None:
            self.jobs.append(job)

    def clear(self) -> None:
        self.buffers.clear()
        self.jobs.clear()
        self.backlog_bytes = 0
