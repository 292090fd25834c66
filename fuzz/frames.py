"""Fuzz targets for the HTTP/2 frames that a peer sends to a server and to a client."""

import hpack
import numpy as np

import tensorferry as ferry
from fuzz.support import TOKEN, MemoryTransport, deliver, is_valid_token, open_state
from tensorferry.grpc import frames, headers
from tensorferry.grpc.channel import _UnaryCall
from tensorferry.grpc.connection import Http2Connection
from tensorferry.grpc.frames import encode_frame
from tensorferry.grpc.health import Health
from tensorferry.grpc.server import Router
from tensorferry.net.connection import ConnectionOwner
from tensorferry.store.gateway.session import make_gateway_routes
from tensorferry.store.gateway.translation import pb
from tensorferry.store.protocol.constants import GRPC_SERVICE

_OWNER = ConnectionOwner()


def encode_message(body):
    return frames.PREFIX.pack(0, len(body)) + body


def _encode_headers(stream, fields, flags=0):
    return encode_frame(
        frames.HEADERS, frames.END_HEADERS | flags, stream, hpack.Encoder().encode(fields, huffman=False)
    )


def _encode_call(stream, path, *extra):
    return _encode_headers(stream, [*headers.make_request_headers(path, "host", False), *extra])


def encode_data(*bodies, stream=1):
    return encode_frame(frames.DATA, 0, stream, b"".join(map(encode_message, bodies)))


def accept_connection(state, seed):
    router = Router(state.loop, make_gateway_routes(state) | Health(GRPC_SERVICE).make_routes(), is_valid_token)
    return router.create_connection(MemoryTransport(seed), "the fuzzer", _OWNER, b"")


def fuzz_server(data):
    """Any frames, from a peer that may or may not show the token."""
    with open_state() as (state, connections, _):
        connections.append(accept_connection(state, len(data)))
        deliver(connections[0], frames.PREFACE + data)


def fuzz_client(data):
    """Any frames for a client with two unary calls open."""
    connection = Http2Connection(MemoryTransport(len(data)), "the fuzzer", _OWNER)
    for call in (_UnaryCall(connection, None), _UnaryCall(connection, None)):
        connection.start(call, headers.make_request_headers("/a/b", "host", False))
    call.send([bytes(70_000)], 70_000)
    call.close_with(lambda: connection.send_end(call))
    deliver(connection, data)


_SETTINGS = encode_frame(frames.SETTINGS, 0, 0)
WIDE_SETTINGS = encode_frame(frames.SETTINGS, 0, 0, b"\0\4\x7f\0\0\0") + frames.encode_window_update(0, 1 << 30)
OPEN_SESSION = _encode_call(1, f"/{GRPC_SERVICE}/Session", (b"authorization", f"Bearer {TOKEN}".encode()))
_END = encode_frame(frames.DATA, frames.END_STREAM | frames.PADDED, 1, b"\2\0\0")
_CONTROL = (
    encode_frame(frames.PING, 0, 0, bytes(8))
    + frames.encode_window_update(1, 9)
    + encode_frame(frames.PRIORITY, 0, 1, bytes(5))
)
_RESET = encode_frame(frames.RST_STREAM, 0, 1, bytes(4)) + frames.encode_goaway(1, 0, "bye")
_STATS = pb.Request(verb=pb.STATS).SerializeToString()
_VALUE = ferry.encode(np.arange(300, dtype=np.float32))
_PUT = pb.Request(verb=pb.PUT, values=[_VALUE]).SerializeToString()

TARGETS = {"server_frames": fuzz_server, "client_frames": fuzz_client}
SEEDS = {
    "server_frames": [
        _SETTINGS + _encode_call(1, "/grpc.health.v1.Health/Check", (b"grpc-timeout", b"1S")) + encode_data(b"") + _END,
        WIDE_SETTINGS + _encode_call(1, "/grpc.health.v1.Health/Watch") + encode_data(b"\x0a\x01x") + _CONTROL + _RESET,
        _SETTINGS + _encode_call(1, f"/{GRPC_SERVICE}/Call") + encode_data(_STATS) + _END + _encode_call(3, "/none"),
        _SETTINGS + OPEN_SESSION + encode_data(_STATS, _PUT) + _CONTROL + _END,
        _SETTINGS
        + encode_frame(frames.HEADERS, 0, 1, OPEN_SESSION[9:20])
        + encode_frame(frames.CONTINUATION, 4, 1, OPEN_SESSION[20:]),
    ],
    "client_frames": [
        WIDE_SETTINGS
        + _encode_headers(3, headers.RESPONSE)
        + encode_data(_VALUE, stream=3)
        + _encode_headers(3, headers.make_trailers(None), 1),
        _SETTINGS
        + _encode_headers(3, headers.RESPONSE + headers.make_trailers(ferry.NotFound("é")), 1)
        + _CONTROL
        + _RESET,
        _SETTINGS + _encode_headers(1, headers.RESPONSE) + encode_data(b"x") + _END,
    ],
}
