"""HTTP/2 frames (RFC 9113), and the prefix of a gRPC message."""

import struct
from enum import IntEnum

from tensorferry.errors import ProtocolError

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
TABLE_SIZE, ENABLE_PUSH, CONCURRENT_STREAMS, WINDOW_SIZE, FRAME_SIZE, HEADER_LIST_SIZE = range(1, 7)

MAX_WINDOW = MAX_STREAM_ID = 2**31 - 1
INITIAL_WINDOW = 65535
INITIAL_FRAME_SIZE = 16384
MAX_FRAME_SIZE = 2**24 - 1

# The 24-bit length and the type share the first word.
HEADER = struct.Struct(">IBI")
HEADER_SIZE = HEADER.size
# gRPC puts a compression flag and a length before each message.
PREFIX = struct.Struct(">BI")
PREFIX_SIZE = PREFIX.size

_SETTING = struct.Struct(">HI")
_FIXED_SIZES = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}


class ErrorCodes(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    INTERNAL_ERROR = 2
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11
    INADEQUATE_SECURITY = 12


class Http2Violation(ProtocolError):
    """A connection error, with the code that the GOAWAY frame reports."""

    def __init__(self, message: str, reason: int = ErrorCodes.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.reason = reason


def validate_control_frame(frame_type: int, flags: int, stream_id: int, size: int) -> None:
    """Check the stream and size of a frame other than DATA. Unknown types pass."""
    if frame_type == PUSH_PROMISE:
        raise Http2Violation("server push is disabled")
    if frame_type in ((SETTINGS, PING, GOAWAY) if stream_id else (HEADERS, PRIORITY, RST_STREAM)):
        raise Http2Violation(f"a frame of type {frame_type} is not allowed on stream {stream_id}")
    if (
        size != _FIXED_SIZES.get(frame_type, size)
        or (frame_type == GOAWAY and size < 8)
        or (frame_type == SETTINGS and size and (flags & ACK or size % _SETTING.size))
    ):
        raise Http2Violation(f"a frame of type {frame_type} cannot have {size} bytes", ErrorCodes.FRAME_SIZE_ERROR)


def read_padding_size(payload: memoryview, size: int) -> int:
    """The padding of a padded frame that has `size` bytes for its pad length, content and padding."""
    if size <= 0:
        raise Http2Violation("a padded frame has no pad length", ErrorCodes.FRAME_SIZE_ERROR)
    if payload[0] >= size:
        raise Http2Violation(f"a frame of {size} bytes has {payload[0]} bytes of padding")
    return payload[0]


def extract_header_fragment(flags: int, body: memoryview) -> memoryview:
    """The body of a HEADERS frame without its padding and priority."""
    priority_size = _FIXED_SIZES[PRIORITY] if flags & HAS_PRIORITY else 0
    if flags & PADDED:
        body = body[1 : len(body) - read_padding_size(body, len(body) - priority_size)]
    if len(body) < priority_size:
        raise Http2Violation("a HEADERS frame is too short for its priority", ErrorCodes.FRAME_SIZE_ERROR)
    return body[priority_size:]


def parse_settings(body: memoryview) -> list[tuple[int, int]]:
    settings = list(_SETTING.iter_unpack(body))
    for key, value in settings:
        if key == WINDOW_SIZE and value > MAX_WINDOW:
            raise Http2Violation("the initial window is over 2 GiB", ErrorCodes.FLOW_CONTROL_ERROR)
        if (key == ENABLE_PUSH and value > 1) or (
            key == FRAME_SIZE and not INITIAL_FRAME_SIZE <= value <= MAX_FRAME_SIZE
        ):
            raise Http2Violation(f"setting {key} cannot be {value}")
    return settings


def encode_header(frame_type: int, flags: int, stream_id: int, length: int) -> bytes:
    return HEADER.pack(length << 8 | frame_type, flags, stream_id)


def encode_frame(frame_type: int, flags: int, stream_id: int, body: bytes = b"") -> bytes:
    return encode_header(frame_type, flags, stream_id, len(body)) + body


def encode_settings(settings: dict[int, int]) -> bytes:
    return encode_frame(SETTINGS, 0, 0, b"".join(_SETTING.pack(*setting) for setting in settings.items()))


def encode_reset(stream_id: int, reason: int) -> bytes:
    return encode_frame(RST_STREAM, 0, stream_id, reason.to_bytes(4))


def encode_window_update(stream_id: int, increment: int) -> bytes:
    return encode_frame(WINDOW_UPDATE, 0, stream_id, increment.to_bytes(4))


def encode_goaway(last_stream_id: int, reason: int, explanation: str = "") -> bytes:
    body = last_stream_id.to_bytes(4) + reason.to_bytes(4) + explanation.encode(errors="replace")[:200]
    return encode_frame(GOAWAY, 0, 0, body)
