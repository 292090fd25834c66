"""Both ends of the gRPC layer, frame by frame, against HTTP/2 and gRPC's mapping onto it."""

import contextlib
import gzip
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import h2.config
import h2.connection
import h2.events
import pytest
from h2.errors import ErrorCodes as Code

from fuzz.frames import encode_message
from tensorferry import errors
from tensorferry.concurrency.deadlines import compute_deadline
from tensorferry.errors import Status
from tensorferry.grpc import connection, frames, headers
from tensorferry.grpc.calls import make_route
from tensorferry.grpc.channel import Channel
from tensorferry.grpc.frames import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    GOAWAY,
    HEADERS,
    PADDED,
    PING,
    PRIORITY,
    PUSH_PROMISE,
    RST_STREAM,
    SETTINGS,
    WINDOW_UPDATE,
    encode_frame,
    encode_window_update,
)
from tensorferry.grpc.server import Router
from tensorferry.net.address import Address
from tensorferry.net.backends import BLOCKING, run_blocking
from tensorferry.net.server import SocketServer, open_listener
from tests.grpc.raw import HEADER_TABLE_SIZE, INITIAL_WINDOW_SIZE, RawHttp2Peer, encode_settings, join_data

ECHO, HOLD = "/test/Echo", "/test/Hold"


@pytest.fixture
def address(caplog):
    routes = {
        ECHO: make_route(lambda call, request: call.finish_with_reply([request.data]), max_request=1 << 26),
        HOLD: make_route(lambda call, request: None, max_request=100),
    }
    server, listener = SocketServer(), open_listener(Address("127.0.0.1", 0))
    server.add_listener(listener, Router(server.loop, routes).create_connection)
    server.start()
    yield Address(*listener.getsockname())
    server.stop()
    assert not [record.exc_text for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def peer(address):
    with RawHttp2Peer.client(address) as peer:
        yield peer


def encode_reset(stream, code):
    return encode_frame(RST_STREAM, 0, stream, code.to_bytes(4))


OPEN_BLOCK = encode_frame(HEADERS, 0, 3, b"\x83")
VIOLATIONS = {
    "DATA on stream 0": (encode_frame(DATA, 0, 0, b"x"), Code.PROTOCOL_ERROR),
    "DATA on an idle stream": (encode_frame(DATA, 0, 3, b"x"), Code.PROTOCOL_ERROR),
    "DATA in a header block": (OPEN_BLOCK + encode_frame(DATA, 0, 1, b"x"), Code.PROTOCOL_ERROR),
    "WINDOW_UPDATE in a header block": (OPEN_BLOCK + encode_window_update(0, 1), Code.PROTOCOL_ERROR),
    "an unknown frame in a header block": (OPEN_BLOCK + encode_frame(99, 0, 0), Code.PROTOCOL_ERROR),
    "CONTINUATION of another stream": (OPEN_BLOCK + encode_frame(CONTINUATION, END_HEADERS, 1), Code.PROTOCOL_ERROR),
    "CONTINUATION of nothing": (encode_frame(CONTINUATION, END_HEADERS, 1), Code.PROTOCOL_ERROR),
    "endless headers": (OPEN_BLOCK + encode_frame(CONTINUATION, 0, 3, bytes(16000)) * 3, Code.ENHANCE_YOUR_CALM),
    "more padding than frame": (encode_frame(DATA, PADDED, 1, b"\3ab"), Code.PROTOCOL_ERROR),
    "a missing pad length": (encode_frame(DATA, PADDED, 1), Code.FRAME_SIZE_ERROR),
    "RST_STREAM on an idle stream": (encode_reset(3, Code.CANCEL), Code.PROTOCOL_ERROR),
    "a short RST_STREAM": (encode_frame(RST_STREAM, 0, 1, b"abc"), Code.FRAME_SIZE_ERROR),
    "a short PING": (encode_frame(PING, 0, 0, b"x"), Code.FRAME_SIZE_ERROR),
    "PING on a stream": (encode_frame(PING, 0, 1, bytes(8)), Code.PROTOCOL_ERROR),
    "ragged SETTINGS": (encode_frame(SETTINGS, 0, 0, b"abc"), Code.FRAME_SIZE_ERROR),
    "an acknowledgement with SETTINGS": (encode_frame(SETTINGS, 1, 0, bytes(6)), Code.FRAME_SIZE_ERROR),
    "too small a frame size": (encode_settings({5: 100}), Code.PROTOCOL_ERROR),
    "too large an initial window": (encode_settings({INITIAL_WINDOW_SIZE: 2**31}), Code.FLOW_CONTROL_ERROR),
    "a window past 2 GiB": (encode_window_update(0, 2**31 - 1), Code.FLOW_CONTROL_ERROR),
    "a stream's window past 2 GiB": (encode_window_update(1, 2**31 - 1), Code.FLOW_CONTROL_ERROR),
    "WINDOW_UPDATE of nothing": (encode_window_update(0, 0), Code.PROTOCOL_ERROR),
    "WINDOW_UPDATE on an idle stream": (encode_window_update(3, 1), Code.PROTOCOL_ERROR),
    "a short WINDOW_UPDATE": (encode_frame(WINDOW_UPDATE, 0, 0, b"x"), Code.FRAME_SIZE_ERROR),
    "GOAWAY on a stream": (encode_frame(GOAWAY, 0, 1, bytes(8)), Code.PROTOCOL_ERROR),
    "a push": (encode_frame(PUSH_PROMISE, END_HEADERS, 1, b"\0\0\0\2"), Code.PROTOCOL_ERROR),
    "HEADERS on an even stream": (encode_frame(HEADERS, END_HEADERS, 2, b"\x83"), Code.PROTOCOL_ERROR),
    "headers that do not decompress": (encode_frame(HEADERS, END_HEADERS, 1, b"\xff\xff\x7f"), Code.COMPRESSION_ERROR),
}


def read_goaway_code(peer):
    return int.from_bytes(peer.read_until(GOAWAY)[-1].body[4:8])


@pytest.mark.parametrize("violation", VIOLATIONS)
def test_server_sends_goaway_code_for_violation(peer, violation):
    sent, code = VIOLATIONS[violation]
    peer.send(peer.encode_call(1, HOLD), sent)
    assert read_goaway_code(peer) == code
    with pytest.raises((EOFError, ConnectionResetError)):
        peer.read()


@pytest.mark.parametrize("opening", [b"GET / HTTP/1.1\r\n\r\n", frames.PREFACE + encode_frame(PING, 0, 0, bytes(8))])
def test_wrong_preface_is_refused(address, opening):
    with RawHttp2Peer(socket.create_connection(address)) as peer:
        peer.send(opening)
        assert read_goaway_code(peer) == Code.PROTOCOL_ERROR


@pytest.mark.parametrize("piece", [1, 7, 1029, 5000])
def test_frames_may_split_and_pad_a_message_anywhere(peer, piece):
    body = encode_message(os.urandom(2500))
    pieces = [body[at : at + piece] for at in range(0, len(body), piece)]
    padded = [
        encode_frame(DATA, PADDED, 1, bytes([n % 256]) + each + bytes(n % 256)) for n, each in enumerate(pieces, 3)
    ]
    peer.send(
        peer.encode_call(1, ECHO),
        encode_frame(DATA, 0, 1),
        *padded,
        encode_frame(DATA, PADDED | END_STREAM, 1, b"\1\0"),
    )
    assert peer.read_response() == (body, {"grpc-status": "0"})


def test_padding_and_refused_data_count_against_the_window(peer, monkeypatch):
    monkeypatch.setattr(connection, "_WINDOW_UPDATE_THRESHOLD_BYTES", 300)
    peer.send(peer.encode_call(1, "/none"), peer.encode_call(3, HOLD))
    peer.read_pending()
    peer.send(encode_frame(DATA, 0, 1, bytes(100)), encode_frame(DATA, PADDED, 3, b"\xff\0" + bytes(255)))
    increments = {each.stream: int.from_bytes(each.body) for each in peer.read_pending() if each.kind == WINDOW_UPDATE}
    assert increments == {0: 357, 3: 257}


def test_server_ignores_unknown_frames_flags_and_settings(peer):
    ignored = (
        encode_frame(99, 0xFF, 1, b"?"),
        encode_frame(PRIORITY, 0, 9, bytes(5)),
        encode_settings({0x77: 1}),
        encode_frame(PING, 1, 0, bytes(8)),
    )
    ignored += tuple(encode_frame(kind, 0, 0, bytes(4)) for kind in range(CONTINUATION + 1, 32))
    opening = peer.encode_call(1, ECHO, (b"content-length", b"7"), (b"odd", b"\xe9"))
    split = encode_frame(HEADERS, 0, 1, opening[9:20]), encode_frame(CONTINUATION, END_HEADERS, 1, opening[20:])
    peer.send(*split, *ignored, encode_frame(DATA, 0x40 | END_STREAM, 1 | 1 << 31, encode_message(b"hi")))
    assert peer.read_response()[0] == encode_message(b"hi")
    peer.send(encode_window_update(1, 1), encode_reset(1, Code.CANCEL), peer.encode_unary_call(3, ECHO, b"again"))
    assert peer.read_response()[0] == encode_message(b"again")


@pytest.mark.parametrize(("offers", "size"), [([2**32 - 1], 4096), ([100], 100), ([200, 0, 8192, 9000], 0)])
def test_servers_header_table_is_no_larger_than_offered_and_never_grows(peer, offers, size):
    peer.send(*(encode_settings({HEADER_TABLE_SIZE: offer}) for offer in offers))
    for stream in (1, 3):
        peer.send(peer.encode_call(stream, "/none"))
        assert peer.read_response()[1]["grpc-status"] == "12"
    assert peer.decoder.header_table_size == size


def test_server_respects_tiny_and_shrinking_windows(address):
    with RawHttp2Peer.client(address, window=3) as peer:
        peer.send(peer.encode_unary_call(1, ECHO, b"0123456789"))
        assert join_data(peer.read_pending()) == b"\0\0\0"
        peer.send(encode_settings({INITIAL_WINDOW_SIZE: 0}), encode_window_update(1, 3))
        assert join_data(peer.read_pending()) == b""
        peer.send(peer.encode_unary_call(3, ECHO, b"other"), encode_window_update(3, 100))
        assert peer.read_response()[0] == encode_message(b"other")
        peer.send(encode_settings({INITIAL_WINDOW_SIZE: 4}))
        assert join_data(peer.read_pending()) == b"\0\x0a01"
        peer.send(encode_window_update(1, 8))
        assert peer.read_response() == (b"23456789", {"grpc-status": "0"})


def test_server_respects_connection_window_and_frame_size(address):
    with RawHttp2Peer.client(address, window=1 << 20) as peer:
        peer.send(peer.encode_unary_call(1, ECHO, bytes(100_000)))
        seen = peer.read_pending()
        assert (len(join_data(seen)), max(len(each.body) for each in seen)) == (65535, 16384)
        peer.send(encode_window_update(0, 1 << 20))
        assert len(peer.read_response()[0]) == 100_005 - 65535


@pytest.mark.parametrize(
    ("path", "body", "extra", "status"),
    [
        (ECHO, b"\1\0\0\0\1x", [(b"grpc-encoding", b"gzip")], Status.UNIMPLEMENTED),
        ("/test/Missing", encode_message(b""), [], Status.UNIMPLEMENTED),
        (HOLD, encode_message(b"cut short")[:-1], [], Status.INTERNAL),
        (HOLD, b"", [], Status.INTERNAL),
        (HOLD, encode_message(b"") * 2, [], Status.INTERNAL),
        (HOLD, b"\0\xff\xff\xff\xff", [], Status.RESOURCE_EXHAUSTED),
        (HOLD, encode_message(b""), [(b"grpc-timeout", b"1m")], Status.DEADLINE_EXCEEDED),
        (HOLD, encode_message(b""), [(b"grpc-timeout", b"soon")], Status.INVALID_ARGUMENT),
    ],
)
def test_invalid_call_gets_status_and_connection_stays_open(peer, path, body, extra, status):
    peer.send(peer.encode_call(1, path, *extra), encode_frame(DATA, END_STREAM, 1, body))
    _, fields = peer.read_response()
    assert (fields[":status"], int(fields["grpc-status"])) == ("200", status)
    assert fields["grpc-accept-encoding"] == "identity"
    peer.send(peer.encode_unary_call(3, ECHO, b"next"))
    assert peer.read_response()[0] == encode_message(b"next")


def test_non_grpc_request_gets_http_status_and_no_error_reset(peer):
    peer.send(
        peer.encode_headers(
            1, [*headers.make_request_headers(ECHO, "host", False)[:-1], (b"content-type", b"text/plain")]
        )
    )
    assert peer.read_response()[1][":status"] == "415"
    assert peer.read()[:4] == (RST_STREAM, 0, 1, bytes(4))


def test_deadline_cancels_call_blocked_by_flow_control(address):
    with RawHttp2Peer.client(address, window=0) as peer:
        peer.send(peer.encode_unary_call(1, ECHO, b"stuck", (b"grpc-timeout", b"20m")))
        assert peer.read_until(RST_STREAM)[-1].body == Code.CANCEL.to_bytes(4)


def test_data_after_the_end_of_a_request_resets_only_its_stream(peer):
    peer.send(
        peer.encode_unary_call(1, HOLD, b""),
        encode_frame(DATA, 0, 1, b"late"),
        peer.encode_unary_call(3, ECHO, b"next"),
    )
    assert peer.read_until(RST_STREAM)[-1].body == Code.STREAM_CLOSED.to_bytes(4)
    assert peer.read_response()[0] == encode_message(b"next")


def test_server_finishes_a_call_after_the_clients_goaway(peer):
    peer.send(
        peer.encode_call(1, ECHO),
        frames.encode_goaway(0, 0),
        encode_frame(DATA, END_STREAM, 1, encode_message(b"last")),
    )
    assert peer.read_response()[0] == encode_message(b"last")


def test_concurrent_calls_larger_than_socket_buffers_complete(address):
    channel, pieces = Channel(address), [os.urandom(4096) for _ in range(3000)]
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(
            lambda _: run_blocking(channel.call_unary(BLOCKING, ECHO, pieces, compute_deadline(30))), range(6)
        )
        assert {reply.tobytes() for reply in replies} == {b"".join(pieces)}
    channel.close()


class ScriptedServer:
    """Our client, with a test playing its server."""

    def __init__(self, listener, pool):
        self.listener, self._pool = listener, pool
        self.channel = Channel(Address(*listener.getsockname()))

    def call(self, body=b"ask"):
        return self._pool.submit(
            lambda: run_blocking(self.channel.call_unary(BLOCKING, ECHO, [body], compute_deadline(20))).tobytes()
        )

    def accept(self, **options):
        return RawHttp2Peer.server(self.listener, **options)


@pytest.fixture
def script():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2) as pool:
        listener.settimeout(20)
        script = ScriptedServer(listener, pool)
        yield script
        script.channel.close()


@pytest.mark.parametrize("violation", VIOLATIONS)
def test_client_sends_goaway_and_raises_on_violation(script, violation):
    call = script.call()
    with script.accept() as peer:
        peer.read_until(DATA, END_STREAM)
        peer.send(VIOLATIONS[violation][0])
        assert read_goaway_code(peer) in (VIOLATIONS[violation][1], Code.PROTOCOL_ERROR)
        assert isinstance(call.exception(), errors.ProtocolError)


def test_client_respects_tiny_window_and_accepts_padding_and_content_length(script):
    call = script.call(b"0123456789")
    with script.accept(window=1) as peer:
        received = b""
        while len(received) < 15:
            received += (piece := join_data(peer.read_until(DATA)))
            assert len(piece) == 1
            peer.send(encode_window_update(1, 1))
        assert received == encode_message(b"0123456789")
        peer.send(peer.encode_headers(1, [*headers.RESPONSE, (b"content-length", b"7")]))
        peer.send(encode_frame(DATA, PADDED, 1, b"\2" + encode_message(b"ok") + b"\0\0"))
        peer.send(peer.encode_headers(1, headers.make_trailers(None), END_HEADERS | END_STREAM))
        assert call.result() == b"ok"


def test_goaway_completes_accepted_calls_and_retries_others(script):
    accepted = script.call(b"first")
    with script.accept() as old:
        old.read_until(DATA, END_STREAM)
        moved = script.call(b"second")
        old.read_until(DATA, END_STREAM)
        old.send(frames.encode_goaway(1, 0))
        with script.accept() as new:
            assert join_data(new.read_until(DATA, END_STREAM)) == encode_message(b"second")
            new.send(new.encode_response(1, b"2"))
            old.send(old.encode_response(1, b"1"))
            assert (accepted.result(), moved.result()) == (b"1", b"2")


def test_client_reconnects_when_stream_ids_are_exhausted(script):
    call = script.call()
    with script.accept() as old:
        old.read_until(DATA, END_STREAM)
        old.send(old.encode_response(1, b"1"))
        call.result()
        script.channel._drivers[0].connection.last_stream_id = frames.MAX_STREAM_ID - 4
        call = script.call()
        old.send(old.encode_response(old.read_until(DATA, END_STREAM)[-1].stream, b"last"))
        assert call.result() == b"last"
        call = script.call()
        with script.accept() as new:
            new.send(new.encode_response(new.read_until(DATA, END_STREAM)[-1].stream, b"fresh"))
            assert call.result() == b"fresh"


def test_client_retries_refused_stream_and_only_acknowledges_pings(script):
    call = script.call()
    with script.accept() as peer:
        seen = peer.read_until(DATA, END_STREAM)
        peer.send(encode_frame(PING, 0, 0, b"anybody?"), encode_reset(1, Code.REFUSED_STREAM))
        seen += peer.read_until(DATA, END_STREAM)
        peer.send(peer.encode_response(3, b"ok"))
        assert call.result() == b"ok"
        assert [(each.flags, each.body) for each in seen if each.kind == PING] == [(1, b"anybody?")]


@pytest.mark.parametrize(
    ("response", "status"),
    [
        (encode_reset(1, Code.NO_ERROR), Status.INTERNAL),
        (encode_reset(1, Code.CANCEL), Status.CANCELLED),
        (encode_reset(1, Code.ENHANCE_YOUR_CALM), Status.RESOURCE_EXHAUSTED),
        (encode_reset(1, Code.INADEQUATE_SECURITY), Status.PERMISSION_DENIED),
        (encode_frame(DATA, 0, 1, encode_message(b"before any headers")), Status.INTERNAL),
        ([(b":status", b"503")], Status.UNAVAILABLE),
        ([(b":status", b"200"), (b"content-type", b"text/html")], Status.UNKNOWN),
        (headers.RESPONSE, Status.UNKNOWN),
        ([*headers.RESPONSE, (b"grpc-status", b"0")], Status.INTERNAL),
        ([*headers.RESPONSE, (b"grpc-status", b"5"), (b"grpc-message", b"%zz%ff%")], Status.NOT_FOUND),
    ],
)
def test_client_maps_each_stream_ending_to_status(script, response, status):
    call = script.call()
    with script.accept() as peer:
        peer.read_until(DATA, END_STREAM)
        peer.send(
            response if isinstance(response, bytes) else peer.encode_headers(1, response, END_HEADERS | END_STREAM)
        )
        assert call.exception().code == status


def test_client_resets_with_no_error_after_early_response(script):
    call = script.call(bytes(100))
    with script.accept(window=0) as peer:
        peer.read_until(HEADERS)
        peer.send(peer.encode_response(1, b"early"))
        assert (call.result(), peer.read_until(RST_STREAM)[-1].body) == (b"early", bytes(4))


def test_client_rejects_malformed_headers_after_valid_responses(script):
    call = script.call()
    with script.accept() as peer:
        for stream in (1, 3, 5):
            peer.read_until(DATA, END_STREAM)
            peer.send(peer.encode_response(stream, b"ok"))
            assert call.result() == b"ok"
            call = script.call()
        peer.read_until(DATA, END_STREAM)
        peer.send(peer.encode_headers(7, [*headers.RESPONSE, (b"Upper-Case", b"x")]))
        assert isinstance(call.exception(), errors.ProtocolError)


def test_client_rejects_cached_trailers_as_response_headers(script):
    call = script.call()
    with script.accept() as peer:
        for stream in (1, 3, 5):
            peer.read_until(DATA, END_STREAM)
            peer.send(peer.encode_response(stream, b"ok"))
            assert call.result() == b"ok"
            call = script.call()
        peer.read_until(DATA, END_STREAM)
        opening = peer.encode_headers(7, headers.make_trailers(None)) + encode_frame(
            DATA, 0, 7, encode_message(b"no :status")
        )
        peer.send(opening, peer.encode_headers(7, headers.make_trailers(None), END_HEADERS | END_STREAM))
        assert isinstance(call.exception(), errors.ProtocolError)


def test_client_does_not_reuse_connection_closed_after_ping(script, monkeypatch):
    monkeypatch.setattr("tensorferry.grpc.channel._poll_idle_connection", lambda reference: None)
    for _ in range(2):
        call = script.call()
        with script.accept() as peer:
            peer.read_until(DATA, END_STREAM)
            peer.send(peer.encode_response(1, b"ok"))
            assert call.result() == b"ok"
            peer.send(encode_frame(PING, 0, 0, bytes(8)))


def test_client_waits_while_peer_allows_no_streams(script):
    call = script.call()
    with RawHttp2Peer(script.listener.accept()[0]) as peer:
        assert peer._file.read(len(frames.PREFACE)) == frames.PREFACE
        peer.send(encode_settings({frames.CONCURRENT_STREAMS: 0}))
        assert HEADERS not in [frame.kind for frame in peer.read_pending()]
        peer.send(encode_settings({frames.CONCURRENT_STREAMS: 1}))
        peer.read_until(DATA, END_STREAM)
        peer.send(peer.encode_response(1, b"ok"))
        assert call.result() == b"ok"


def test_client_stops_redialling_peer_that_drains_every_connection(script):
    call = script.call()
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            sock = stack.enter_context(script.listener.accept()[0])
            sock.sendall(encode_settings({}) + frames.encode_goaway(0, 0))
        assert isinstance(call.exception(), errors.Unavailable)


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        (b"gzip", b"corrupt"),
        (b"gzip", gzip.compress(b"ok")[:-1]),
        (b"gzip", gzip.compress(b"") + b"x"),
        (b"snappy", b"x"),
    ],
    ids=["corrupt", "truncated", "extra bytes", "unknown encoding"],
)
def test_client_rejects_invalid_compressed_reply(script, encoding, body):
    call = script.call()
    with script.accept() as peer:
        peer.read_until(DATA, END_STREAM)
        peer.send(peer.encode_headers(1, [*headers.RESPONSE, (b"grpc-encoding", encoding)]))
        peer.send(encode_frame(DATA, 0, 1, frames.PREFIX.pack(1, len(body)) + body))
        peer.send(peer.encode_headers(1, headers.make_trailers(None), END_HEADERS | END_STREAM))
        assert isinstance(call.exception(), errors.ProtocolError) and "compressed reply" in str(call.exception())


def test_client_skips_informational_response(script):
    call = script.call()
    with script.accept() as peer:
        peer.read_until(DATA, END_STREAM)
        peer.send(peer.encode_headers(1, [(b":status", b"103")]), peer.encode_response(1, b"ok"))
        assert call.result() == b"ok"


def test_server_resets_only_malformed_and_excess_streams(peer, monkeypatch):
    monkeypatch.setattr(connection, "MAX_STREAMS", 1)
    peer.send(peer.encode_call(1, ECHO, (b"Upper", b"x")), peer.encode_call(3, ECHO), peer.encode_call(5, ECHO))
    resets = {frame.stream: int.from_bytes(frame.body) for frame in peer.read_pending() if frame.kind == RST_STREAM}
    assert resets == {1: Code.PROTOCOL_ERROR, 5: Code.REFUSED_STREAM}
    peer.send(encode_frame(DATA, END_STREAM, 3, encode_message(b"ok")))
    assert peer.read_response()[0] == encode_message(b"ok")


def test_headers_larger_than_frame_size_are_continued(script):
    fields = [(b"large", b"x" * 20_000)]
    call = script._pool.submit(
        run_blocking, script.channel.call_unary(BLOCKING, ECHO, [], compute_deadline(20), fields)
    )
    with script.accept() as peer:
        server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        server.initiate_connection()
        events = server.receive_data(frames.PREFACE)
        while not any(isinstance(event, h2.events.StreamEnded) for event in events):
            events += server.receive_data(peer._file.read1())
        assert [event.headers[-1] for event in events if isinstance(event, h2.events.RequestReceived)] == fields
        peer.send(peer.encode_response(1, b"ok"))
        assert call.result().tobytes() == b"ok"


def test_client_retries_repeatedly_refused_stream_with_backoff(script):
    call = script.call()
    with script.accept() as peer:
        for _ in range(6):
            peer.send(encode_reset(peer.read_until(DATA, END_STREAM)[-1].stream, Code.REFUSED_STREAM))
        peer.send(peer.encode_response(peer.read_until(DATA, END_STREAM)[-1].stream, b"ok"))
        assert call.result() == b"ok"
