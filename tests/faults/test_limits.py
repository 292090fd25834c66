"""What a gRPC peer, with or without the token, can cost a server and its other clients."""

import contextlib
import socket
import time
from pathlib import Path

import numpy as np
import pytest
from h2.errors import ErrorCodes

import tensorferry as ferry
from fuzz.frames import encode_message
from tensorferry.errors import Status
from tensorferry.grpc import frames
from tensorferry.grpc.frames import DATA, GOAWAY, PING, encode_frame
from tensorferry.grpc.server import MAX_UNAUTHENTICATED_STREAMS
from tensorferry.net import server as socket_server
from tensorferry.net.address import Address
from tensorferry.store.gateway.translation import pb
from tensorferry.store.protocol.constants import GRPC_SERVICE, MAX_OUTPUTS
from tensorferry.store.server import state
from tensorferry.store.server.storage import names, queues, tickets
from tests.faults.workload import number_of, stamped
from tests.grpc.raw import RawHttp2Peer, join_data
from tests.support import ServerProcess, make_random_bytes, read_memory_status, wait_until

SESSION, WATCH = f"/{GRPC_SERVICE}/Session", "/grpc.health.v1.Health/Watch"
TOKEN = "a-token-for-tests"
AUTHORIZATION = (b"authorization", f"Bearer {TOKEN}".encode())
MIB = 1 << 20


def encode_requests(*each, stream=1):
    return encode_frame(
        DATA, 0, stream, b"".join(encode_message(pb.Request(**fields).SerializeToString()) for fields in each)
    )


@contextlib.contextmanager
def limit_server_growth(size, **options):
    """A server in its own process, with a client that must still be served at the end."""
    with ServerProcess(token=TOKEN, **options) as server, ferry.connect(server.address, token=TOKEN) as client:
        client.put(make_random_bytes(60_000), name="small")
        client.put(make_random_bytes(4 * MIB), name="large")
        before = read_memory_status("VmHWM", server.pid)
        yield server, client
        assert number_of(client.get(client.put(stamped(1, 100)), timeout=10)) == 1
        assert read_memory_status("VmHWM", server.pid) - before < size


def test_unauthenticated_peers_with_large_messages_use_bounded_memory():
    with limit_server_growth(12 * MIB) as (server, _), contextlib.ExitStack() as stack:
        for number in range(200):
            peer = stack.enter_context(RawHttp2Peer.client(server.address))
            size = MIB if number < 20 else 0
            peer.send(
                peer.encode_call(1, SESSION),
                peer.encode_call(3, WATCH),
                encode_frame(DATA, 0, 3, b"\0\x7f\xff\xff\xff"),
            )
            peer.send(frames.encode_header(DATA, 0, 1, 2**24 - 1), b"\0\x0f\xff\xff\xff", bytes(size))
            statuses = [int(peer.read_response()[1]["grpc-status"]) for _ in range(2)]
            assert statuses == [Status.UNAUTHENTICATED, Status.RESOURCE_EXHAUSTED]


@pytest.mark.parametrize(
    "flood", [encode_frame(PING, 0, 0, bytes(8)), encode_frame(frames.SETTINGS, 0, 0), encode_frame(DATA, 0, 1)]
)
def test_frame_budget_applies_only_to_unauthenticated_peer(serve, flood):
    server = serve(token=TOKEN)
    with RawHttp2Peer.client(server.address) as unauthenticated, RawHttp2Peer.client(server.address) as authenticated:
        unauthenticated.send(unauthenticated.encode_call(1, WATCH), flood * 1000)
        assert unauthenticated.read_until(GOAWAY)[-1].body[4:8] == ErrorCodes.ENHANCE_YOUR_CALM.to_bytes(4)
        authenticated.send(
            authenticated.encode_call(1, SESSION, AUTHORIZATION), flood * 1000, encode_requests({"verb": pb.NAMES})
        )
        assert b"[]" in join_data(authenticated.read_until(DATA))


def test_flood_of_tiny_requests_does_not_starve_other_clients():
    with ServerProcess(token=TOKEN) as server, ferry.connect(server.address, token=TOKEN) as client:
        with RawHttp2Peer.client(server.address) as peer:
            peer.send(
                peer.encode_call(1, SESSION, AUTHORIZATION),
                encode_frame(
                    DATA,
                    0,
                    1,
                    encode_message(pb.Request(verb=pb.PUT, values=[ferry.encode(np.int8(0))]).SerializeToString())
                    * 50_000,
                ),
            )
            counts = [0]
            while counts[-1] < 50_000:
                counts.append(client.stats()["requests"])
        assert len({count // 2500 for count in counts}) > 3


def test_unauthenticated_peers_are_limited_in_time_count_and_streams(serve, monkeypatch):
    monkeypatch.setattr(socket_server, "MAX_UNAUTHENTICATED", 3)
    monkeypatch.setattr(socket_server, "AUTHENTICATION_TIMEOUT_SECONDS", 1.0)
    server = serve()
    with ferry.connect(server.address, transport="tcp") as client, contextlib.ExitStack() as stack:
        oldest = stack.enter_context(RawHttp2Peer.client(server.address))
        oldest.send(
            *(oldest.encode_unary_call(1 + 2 * number, WATCH, b"") for number in range(MAX_UNAUTHENTICATED_STREAMS + 1))
        )
        assert "too many calls" in oldest.read_response()[1]["grpc-message"]
        for peer in [oldest, *(stack.enter_context(RawHttp2Peer.client(server.address)) for _ in range(3))]:
            peer.read_until(GOAWAY)
        assert client.names() == []


def test_stalled_tls_handshake_uses_no_cpu(tls):
    def read_cpu_ticks():
        return sum(map(int, Path(f"/proc/{server.pid}/stat").read_text().split()[13:15]))

    prelude = f"import functools; ferry.Server = functools.partial(ferry.Server, tls=ferry.TLS({str(tls[0].cert)!r}))"
    with ServerProcess(prelude=prelude) as server, socket.create_connection(Address.parse(server.address)):
        time.sleep(0.3)
        before = read_cpu_ticks()
        time.sleep(0.5)
        assert read_cpu_ticks() - before < 10


@pytest.mark.parametrize("window", [0, 2**31 - 1], ids=["no window", "no reading"])
@pytest.mark.parametrize("asked", [{"name": "small"}, {"name": "large"}, {"verb": pb.STATS}], ids=str)
def test_client_that_never_reads_uses_bounded_memory(window, asked):
    with limit_server_growth(40 * MIB) as (server, client), RawHttp2Peer.client(server.address, window) as peer:
        peer.send(frames.encode_window_update(0, 1 << 30), peer.encode_call(1, SESSION, AUTHORIZATION))
        peer.send(encode_requests(*({"id": number, "verb": pb.GET, **asked} for number in range(5000))))
        wait_until(lambda: client.stats()["requests"] > 5000)


def test_replies_blocked_by_flow_control_all_arrive(serve):
    server = serve(token=TOKEN)
    with ferry.connect(server.address, token=TOKEN) as client, RawHttp2Peer.client(server.address, 0) as peer:
        client.put(value := make_random_bytes(60_000), name="w")
        peer.send(peer.encode_call(1, SESSION, AUTHORIZATION), encode_requests(*[{"verb": pb.GET, "name": "w"}] * 100))
        peer.send(
            encode_frame(DATA, frames.END_STREAM, 1), *(frames.encode_window_update(each, 1 << 30) for each in (0, 1))
        )
        body = peer.read_response()[0]
        assert body == body[: len(body) // 100] * 100 and body.count(ferry.encode(value)) == 100


def test_handles_that_hold_no_value_are_bounded_too():
    with (
        limit_server_growth(100 * MIB, memory_limit=16 * MIB) as (server, _),
        RawHttp2Peer.client(server.address) as peer,
    ):
        calls = ({"id": n * MAX_OUTPUTS, "verb": pb.CALL, "name": "none", "count": MAX_OUTPUTS} for n in range(200))
        peer.send(peer.encode_call(1, SESSION, AUTHORIZATION), encode_requests(*calls))
        assert "this client had the most" in peer.read_response()[1]["grpc-message"]


def test_waiting_request_releases_its_payload():
    with limit_server_growth(30 * MIB) as (server, client), RawHttp2Peer.client(server.address) as peer:
        peer.send(peer.encode_call(1, SESSION, AUTHORIZATION))
        for number in range(100):
            peer.send(encode_requests({"id": number, "verb": pb.QUEUE_GET, "name": "q", "data": bytes(MIB)}))
        wait_until(lambda: client.stats()["queues"]["q"]["consumers_waiting"] == 100)


def test_long_messages_count_against_the_memory_limit_while_they_arrive(serve):
    server = serve(token=TOKEN, memory_limit=16 * MIB)
    with RawHttp2Peer.client(server.address) as peer:
        for stream in (1, 3):
            start = frames.PREFIX.pack(0, 10 * MIB) + bytes(2000)
            peer.send(peer.encode_call(stream, SESSION, AUTHORIZATION), encode_frame(DATA, 0, stream, start))
        assert "the server is full" in peer.read_response()[1]["grpc-message"]
        assert server.stats()["used"] == 10 * MIB
    wait_until(lambda: server.stats()["used"] == 0)


def test_each_server_table_raises_full_at_its_limit(serve, monkeypatch):
    for module, limit in (
        (names, "MAX_NAMES"),
        (queues, "MAX_QUEUES"),
        (state, "MAX_CONTEXTS"),
        (tickets, "MAX_TICKETS"),
    ):
        monkeypatch.setattr(module, limit, 1)
    server = serve(token=TOKEN)
    with ferry.connect(server.address, token=TOKEN) as client:
        client.put(1, name="one"), client.queue("one")
        for what, add in {
            "names": lambda: client.put(2, name="two"),
            "queues": lambda: client.queue("two"),
            "clients": lambda: ferry.connect(server.address, token=TOKEN),
        }.items():
            with pytest.raises(ferry.Full, match=f"has 1 {what}"):
                add()
        handle = client.put(3, name="one")
        failures = [handle.__reduce__()[1][-1] for _ in range(2)]
        assert not failures[0] and "has 1 unclaimed tickets" in failures[1].message


def test_client_of_protocol_version_1_is_told_to_upgrade(serve):
    with RawHttp2Peer.client(serve(token=TOKEN).address) as peer:
        peer.send(
            peer.encode_call(1, SESSION, AUTHORIZATION),
            encode_requests({"id": 1, "verb": pb.HELLO, "hello": {"context": 1}}),
        )
        assert "upgrade the client" in pb.Reply.FromString(join_data(peer.read_until(DATA))[5:]).failure.message
