"""gRPC's headers and trailers."""

import base64
import math
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from tensorferry.errors import Error, InvalidArgument, Status, make_status_error

type Fields = list[tuple[bytes, bytes]]
type Headers = dict[bytes, bytes]
type Metadata = Mapping[str, str | bytes] | Iterable[tuple[str, str | bytes]]

CONTENT_TYPE = (b"content-type", b"application/grpc")
RESPONSE: Fields = [(b":status", b"200"), (b"grpc-accept-encoding", b"identity"), CONTENT_TYPE]

# grpcio refuses more than 8 KiB of trailers, and quoting can grow a character to 12 bytes.
_MAX_STATUS_MESSAGE = 600
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")
_KEY = re.compile(r"[0-9a-z_.-]+")
_RESERVED = re.compile(
    r"grpc-.*|content-(type|length)|te|host|connection|keep-alive|upgrade|transfer-encoding|proxy-connection"
)
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNIT_SECONDS = {b"n": 1e-9, b"u": 1e-6, b"m": 1e-3, b"S": 1.0, b"M": 60.0, b"H": 3600.0}
_HTTP_STATUS = {
    b"400": Status.INTERNAL,
    b"401": Status.UNAUTHENTICATED,
    b"403": Status.PERMISSION_DENIED,
    b"404": Status.UNIMPLEMENTED,
    **dict.fromkeys((b"429", b"502", b"503", b"504"), Status.UNAVAILABLE),
}


def make_request_headers(path: str, authority: str, secure: bool, timeout: float | None = None) -> Fields:
    fields = [
        (b":method", b"POST"),
        (b":scheme", b"https" if secure else b"http"),
        (b":path", path.encode()),
        (b":authority", authority.encode()),
        (b"te", b"trailers"),
        (b"grpc-accept-encoding", b"identity,deflate,gzip"),
    ]
    if timeout is not None and math.isfinite(timeout):
        fields.append((b"grpc-timeout", _format_timeout(timeout)))
    return [*fields, CONTENT_TYPE]


def _format_timeout(seconds: float) -> bytes:
    # Whole milliseconds repeat from call to call, so the header table already has them.
    for unit in (b"m", b"S", b"H"):
        amount = max(math.ceil(seconds / _UNIT_SECONDS[unit]), 1)
        if amount < 10**8:
            return b"%d%s" % (amount, unit)
    return b"99999999H"


def parse_timeout(value: bytes) -> float:
    match = _TIMEOUT.fullmatch(value)
    if match is None:
        raise InvalidArgument(f"malformed grpc-timeout {value[:20]!r}")
    return int(match[1]) * _UNIT_SECONDS[match[2]]


def encode_metadata(metadata: Metadata | None) -> Fields:
    """A caller's metadata as header fields. Errors never quote a value, which may be a secret."""
    try:
        pairs = [
            (name, value) for name, value in (metadata.items() if isinstance(metadata, Mapping) else metadata or ())
        ]
    except TypeError, ValueError:
        raise InvalidArgument("metadata is a dict, or pairs of a key and a value") from None
    fields = []
    for name, value in pairs:
        key = name.lower() if isinstance(name, str) else ""
        if not _KEY.fullmatch(key) or _RESERVED.fullmatch(key):
            raise InvalidArgument(f"metadata key {name!r} is reserved, or is not letters, digits, '-', '_' and '.'")
        if key.endswith("-bin") and isinstance(value, bytes):
            fields.append((key.encode(), base64.b64encode(value).rstrip(b"=")))
        elif not key.endswith("-bin") and isinstance(value, str) and value.isascii() and value.isprintable():
            fields.append((key.encode(), value.strip().encode()))
        else:
            raise InvalidArgument(
                f"metadata {name!r} must be printable ASCII text, or bytes under a key ending in -bin"
            )
    return fields


def is_grpc(headers: Headers) -> bool:
    return headers.get(b"content-type", b"").split(b"+")[0].split(b";")[0] == CONTENT_TYPE[1]


def make_trailers(error: Error | None) -> Fields:
    if error is None:
        return [(b"grpc-status", b"0")]
    message = quote(str(error)[:_MAX_STATUS_MESSAGE].strip(), safe=_PRINTABLE, errors="replace")
    return [(b"grpc-status", b"%d" % error.code), (b"grpc-message", message.encode())]


def parse_status(headers: Headers) -> Error | None:
    """The error, if any, that a response's headers and trailers together report."""
    status = headers.get(b"grpc-status")
    if status == b"0":
        return None
    if status is not None:
        code = int(status) if status.isdigit() and len(status) < 3 else Status.UNKNOWN
        return make_status_error(code, unquote(headers.get(b"grpc-message", b"")) or f"gRPC status {code}")
    http = headers.get(b":status", b"")
    description = f"HTTP status {unquote(http[:8])!r} with content type {unquote(headers.get(b'content-type', b''))!r}"
    return make_status_error(
        _HTTP_STATUS.get(http, Status.UNKNOWN), f"the reply has no gRPC status: it is {description}"
    )
