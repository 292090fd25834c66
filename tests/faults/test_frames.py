"""What invalid or abusive frames of the store's own protocol can cost a server and its other clients."""

import contextlib
import socket

import pytest

import tensorferry as ferry
from tensorferry.grpc.server import Router
from tensorferry.net import server as socket_server
from tensorferry.net.address import Address
from tensorferry.store.client import session as client_session
from tensorferry.store.protocol import messages, queue_messages
from tensorferry.store.protocol.constants import MAX_OUTPUTS
from tensorferry.store.protocol.framing import CLIENT_MAGIC, FRAME_HEADER, PROTOCOL_VERSION, encode_frame
from tensorferry.store.server import session
from tensorferry.store.server.transfer import stream
from tests.faults.test_limits import MIB, TOKEN, limit_server_growth
from tests.store.raw import RawStoreClient
from tests.support import ServerProcess, make_random_bytes, wait_until

QUEUE = queue_messages.QueueSpec("q", None, None)
REFUSED = {
    "wrong token": (None, messages.Hello(b"wrong", "", 1, 0), "Unauthenticated", "is wrong"),
    "no token": (None, messages.Hello(b"", "", 1, 0), "Unauthenticated", "is missing"),
    "request without handshake": (None, messages.ListNames(1), "ProtocolError", "operation is unknown"),
    "oversized hello": (None, FRAME_HEADER.pack(MIB, 0), "ProtocolError", "over the limit"),
    "oversized request": (TOKEN, FRAME_HEADER.pack(2**32 - 1, 0), "ProtocolError", "over the limit"),
    "unknown operation": (TOKEN, FRAME_HEADER.pack(3, 0) + b"\x92\x3f\x01", "ProtocolError", "operation is unknown"),
    "truncated message": (TOKEN, FRAME_HEADER.pack(2, 0) + b"\x93\x09", "ProtocolError", "truncated"),
    "part out of order": (TOKEN, encode_frame(messages.Part(1, 9, 0, 5, b""), 1), "ProtocolError", "out of order"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_invalid_frame_is_refused_at_once_and_other_clients_go_on(serve, case):
    server, (token, data, expected_kind, expected_cause) = serve(token=TOKEN), REFUSED[case]
    with ferry.connect(server.address, token=TOKEN) as client, RawStoreClient(server.address, token) as peer:
        handle = client.put(7)
        peer.send(data)
        error = peer.read_refusal()
        assert error.kind == expected_kind and expected_cause in error.message
        assert client.get(handle) == 7


def test_connection_that_ends_inside_a_part_frees_its_memory(serve):
    server = serve(token=TOKEN)
    with RawStoreClient(server.address, TOKEN) as peer:
        peer.send(encode_frame(messages.Part(1, 8 * MIB, 0, 0, b""), MIB), bytes(1000))
        wait_until(lambda: server.stats()["used"] == 8 * MIB)
    wait_until(lambda: server.stats()["used"] == 0)


def test_peer_that_sends_no_hello_is_disconnected(serve, monkeypatch):
    monkeypatch.setattr(socket_server, "AUTHENTICATION_TIMEOUT_SECONDS", 0.1)
    server = serve()
    with RawStoreClient(server.address) as peer, socket.create_connection(Address.parse(server.address), 20) as silent:
        assert peer.read() is None and silent.recv(1) == b""


def test_server_refuses_another_protocol_version_and_names_both(serve):
    with RawStoreClient(serve().address, preface=CLIENT_MAGIC + (99).to_bytes(4)) as peer:
        assert int.from_bytes(peer.server_preface[-4:]) == PROTOCOL_VERSION
        assert f"version 99, and the server {PROTOCOL_VERSION}" in peer.read_refusal().message


def test_client_refuses_another_protocol_version_and_names_both(serve, monkeypatch):
    monkeypatch.setattr(client_session, "PROTOCOL_VERSION", 99)
    with pytest.raises(ferry.ProtocolError, match=f"version {PROTOCOL_VERSION}, and this client version 99"):
        ferry.connect(serve().address)


def test_client_explains_a_grpc_server_without_the_tunnel_method():
    server, listener = socket_server.SocketServer(), socket_server.open_listener(Address("127.0.0.1", 0))
    server.add_listener(listener, Router(server.loop, {}).create_connection)
    server.start()
    try:
        with pytest.raises(ferry.ProtocolError, match=r"0\.1\.0, which must be upgraded"):
            ferry.connect(str(Address(*listener.getsockname())))
    finally:
        server.stop()


def test_unauthenticated_peers_cost_little_memory():
    with limit_server_growth(12 * MIB) as (server, _), contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(RawStoreClient(server.address)).send(
                FRAME_HEADER.pack(16_000, 2**32 - 1), bytes(15_000)
            )


@pytest.mark.parametrize("source", ["small", "large", None])
def test_client_that_never_reads_costs_little_memory(source):
    with limit_server_growth(40 * MIB) as (server, client), RawStoreClient(server.address, TOKEN) as peer:
        ids = range(MAX_OUTPUTS, 5001 * MAX_OUTPUTS, MAX_OUTPUTS)
        peer.send(*(messages.Get(key, source) if source else messages.GetStats(key) for key in ids))
        wait_until(lambda: client.stats()["requests"] > 5000)


def test_flood_of_tiny_requests_does_not_starve_other_clients():
    with ServerProcess(token=TOKEN) as server, ferry.connect(server.address, token=TOKEN) as client:
        with RawStoreClient(server.address, TOKEN) as peer:
            peer.send(encode_frame(messages.Release(0, [], [])) * 100_000)
            counts = [0]
            while counts[-1] < 100_000:
                counts.append(client.stats()["requests"])
        assert len({count // 5000 for count in counts}) > 3


def test_small_reply_overtakes_a_large_value(serve):
    server = serve(token=TOKEN)
    with ferry.connect(server.address, token=TOKEN) as client, RawStoreClient(server.address, TOKEN) as peer:
        client.put(make_random_bytes(64 * MIB), name="large")
        peer.send(messages.Get(MAX_OUTPUTS, "large"))
        assert type(peer.read()) is messages.Part
        peer.send(messages.Ping(2 * MAX_OUTPUTS))
        received = [type(peer.read()) for _ in range(65)]
        assert received.index(messages.Ack) < 32 and received[-1] is messages.Values


def test_waiting_requests_and_unfinished_uploads_are_bounded(serve, monkeypatch):
    monkeypatch.setattr(session, "MAX_WAITING_REQUESTS", 2)
    monkeypatch.setattr(stream, "MAX_UPLOADS", 2)
    with RawStoreClient(serve(token=TOKEN).address, TOKEN) as peer:
        peer.send(*(queue_messages.QueueGet(index, QUEUE, 1) for index in (1, 2, 3)))
        assert peer.read().error.kind == "LimitExceeded"
        peer.send(*(encode_frame(messages.Part(index, 1 << 60, 0, 0, b""), 1) + b"x" for index in range(3)))
        assert "2 unfinished uploads" in peer.read_refusal().message
