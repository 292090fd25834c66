"""Our gRPC layer against grpcio, in both directions."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

from tensorferry import errors
from tensorferry.concurrency.deadlines import compute_deadline
from tensorferry.grpc import headers
from tensorferry.grpc.calls import make_route
from tensorferry.grpc.channel import Channel
from tensorferry.grpc.server import Router
from tensorferry.net.address import Address
from tensorferry.net.asyncio_backend import ASYNCIO
from tensorferry.net.backends import BLOCKING, run_blocking
from tensorferry.net.server import SocketServer, make_tls_factory, open_listener
from tensorferry.net.tls import TLS
from tensorferry.net.transport import Transport

SIZES = [0, 1, 1023, 1024, 1025, 16384, 65535, 65536, 1 << 20, (9 << 20) + 3]
UNLIMITED = [("grpc.max_receive_message_length", -1)]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    directory, ca = tmp_path_factory.mktemp("tls"), trustme.CA()
    ca.cert_pem.write_to_path(directory / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "leaf.pem")
    return directory


@pytest.fixture(params=["plaintext", "tls"])
def use_tls(request):
    return request.param == "tls"


@pytest.fixture
def channel(use_tls, authority):
    def reject_call(request, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no 100% naïve\nmodel")

    methods = {
        "Echo": lambda request, context: request,
        "Refuse": reject_call,
        "Slow": lambda request, context: time.sleep(0.3) or request,
        "Metadata": lambda request, context: dict(context.invocation_metadata())["trace-bin"],
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    server = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("t", handlers)], options=UNLIMITED
    )
    if use_tls:
        leaf = (authority / "leaf.pem").read_bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(leaf, leaf)]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    channel = Channel(Address("127.0.0.1", port), TLS(ca=authority / "ca.pem") if use_tls else None)
    yield channel
    channel.close()
    server.stop(0).wait()


@pytest.fixture
def grpcio_channel(use_tls, authority):
    def reject_call(call, request):
        raise errors.NotFound("no 100% naïve\nmodel")

    server = SocketServer()
    router = Router(
        server.loop,
        {
            "/t/Echo": make_route(lambda call, request: call.finish_with_reply([request.data]), max_request=1 << 24),
            "/t/Each": make_route(
                lambda call, request: call.send_message([request.data]), max_request=99, streaming=True
            ),
            "/t/Refuse": make_route(reject_call, max_request=99),
        },
    )
    listener = open_listener(Address("127.0.0.1", 0))
    target = f"127.0.0.1:{listener.getsockname()[1]}"
    context = TLS(cert=authority / "leaf.pem").create_context(server_side=True)
    server.add_listener(listener, router.create_connection, make_tls_factory(context) if use_tls else Transport)
    server.start()
    credentials = grpc.ssl_channel_credentials((authority / "ca.pem").read_bytes())
    with (
        grpc.secure_channel(target, credentials, UNLIMITED)
        if use_tls
        else grpc.insecure_channel(target, UNLIMITED) as c
    ):
        yield c
    server.stop()


def call(channel, method, request, **options):
    return run_blocking(channel.call_unary(BLOCKING, f"/t/{method}", [request], **options)).tobytes()


def test_client_echoes_every_size(channel):
    for size in SIZES:
        request = os.urandom(size)
        assert call(channel, "Echo", request) == request


def test_client_is_shared_by_threads_and_tasks(channel):
    requests = [os.urandom(size) for size in SIZES * 3]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda request: call(channel, "Echo", request), requests)) == requests

    async def gather():
        return await asyncio.gather(*(channel.call_unary(ASYNCIO, "/t/Echo", [request]) for request in requests))

    assert [reply.tobytes() for reply in asyncio.run(gather())] == requests


def test_client_reads_a_status(channel):
    with pytest.raises(errors.NotFound, match=r"^no 100% naïve\nmodel$"):
        call(channel, "Refuse", b"")
    with pytest.raises(errors.RpcError) as caught:
        call(channel, "Absent", b"")
    assert caught.value.code == errors.Status.UNIMPLEMENTED


def test_timeout_ends_only_its_own_call(channel):
    assert call(channel, "Echo", b"before") == b"before"
    with pytest.raises(errors.Timeout):
        call(channel, "Slow", b"late", deadline=compute_deadline(0.05))
    assert call(channel, "Echo", b"next") == b"next"


def test_binary_metadata_arrives(channel):
    assert call(channel, "Metadata", b"", metadata=headers.encode_metadata({"Trace-Bin": b"\0\xff"})) == b"\0\xff"


def test_server_echoes_every_size(grpcio_channel):
    for size in SIZES:
        request = os.urandom(size)
        assert grpcio_channel.unary_unary("/t/Echo")(request) == request


def test_server_streams(grpcio_channel):
    requests = [b"%d" % number for number in range(200)]
    assert list(grpcio_channel.stream_stream("/t/Each")(iter(requests))) == requests


@pytest.mark.parametrize(
    ("method", "size", "options", "code", "text"),
    [
        ("Refuse", 1, {}, "NOT_FOUND", "no 100% naïve\nmodel"),
        ("Absent", 1, {}, "UNIMPLEMENTED", "no method"),
        ("Refuse", 100, {}, "RESOURCE_EXHAUSTED", "over the limit of 99"),
        ("Echo", 9999, {"compression": grpc.Compression.Gzip}, "UNIMPLEMENTED", "compressed"),
    ],
)
def test_server_refuses_with_a_status(grpcio_channel, method, size, options, code, text):
    with pytest.raises(grpc.RpcError) as caught:
        grpcio_channel.unary_unary(f"/t/{method}")(bytes(size), **options)
    assert caught.value.code().name == code
    assert text in caught.value.details()
    assert grpcio_channel.unary_unary("/t/Echo")(b"still") == b"still"
