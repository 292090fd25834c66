"""Our channel and grpcio's, against the same grpcio server in configurations that deployments use."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tensorferry import errors
from tensorferry.concurrency.deadlines import compute_deadline
from tensorferry.grpc import channel as channel_module
from tensorferry.grpc.channel import Channel
from tensorferry.net.address import parse_target
from tensorferry.net.asyncio_backend import ASYNCIO
from tensorferry.net.backends import BLOCKING, run_blocking
from tests.support import wait_until
from tests.tf.peers import listen_silently

METHODS = {
    "Echo": lambda request, context: request,
    "Fail": lambda request, context: context.abort(grpc.StatusCode.NOT_FOUND, request.decode()),
    "Sleep": lambda request, context: time.sleep(float(request)) or context.peer().encode(),
}


@contextlib.contextmanager
def serve(listen="127.0.0.1:0", **options):
    """Yields a grpcio server, its target and our channel to it."""
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in METHODS.items()}
    server = grpc.server(ThreadPoolExecutor(64), [grpc.method_handlers_generic_handler("t", handlers)], **options)
    port = server.add_insecure_port(listen)
    server.start()
    target = listen if listen.startswith("unix") else f"dns:///127.0.0.1:{port}"
    with contextlib.closing(Channel(parse_target(target))) as channel:
        yield server, target, channel
    server.stop(0).wait()


def call(channel, method, request, timeout=20):
    return run_blocking(channel.call_unary(BLOCKING, f"/t/{method}", [request], compute_deadline(timeout))).tobytes()


def call_with_grpcio(target, method, request):
    with grpc.insecure_channel(target) as channel:
        return channel.unary_unary(f"/t/{method}")(request, timeout=20)


@pytest.mark.parametrize("message", [b" leading", b"trailing: ", b"\ttab\t", b" "])
def test_status_message_with_whitespace_fails_only_its_call(message):
    with serve() as (_, target, channel), ThreadPoolExecutor() as threads:
        peer = call(channel, "Sleep", b"0")
        concurrent_call = threads.submit(call, channel, "Sleep", b"0.1")
        with pytest.raises(grpc.RpcError) as expected:
            call_with_grpcio(target, "Fail", message)
        with pytest.raises(errors.NotFound) as actual:
            call(channel, "Fail", message)
        assert str(actual.value) == expected.value.details()
        assert concurrent_call.result() == call(channel, "Sleep", b"0") == peer


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_reply_is_decompressed_within_limit(compression, monkeypatch):
    with serve(compression=compression) as (_, target, channel):
        for request in (b"", b"x", b"tensor" * 300_000):
            assert call(channel, "Echo", request) == call_with_grpcio(target, "Echo", request) == request
        monkeypatch.setattr(channel_module.ClientCall, "max_message_bytes", 10_000)
        assert call(channel, "Echo", bytes(10_000)) == bytes(10_000)
        with pytest.raises(errors.LimitExceeded, match="decompressed reply is over the limit of 10,000"):
            call(channel, "Echo", bytes(10_001))


@pytest.mark.parametrize("form", ["unix:{}/s", "unix://{}/s", "unix-abstract:{}"])
def test_unix_target_connects(form, tmp_path_factory):
    with serve(form.format(tmp_path_factory.mktemp("u"))) as (_, target, channel):
        request = bytes(1 << 20)
        assert call(channel, "Echo", request) == call_with_grpcio(target, "Echo", request) == request


@pytest.mark.parametrize("max_connections", [1, 3, 32])
def test_calls_past_stream_limit_all_complete(max_connections, monkeypatch):
    monkeypatch.setattr(channel_module, "MAX_CONNECTIONS", max_connections)

    async def call_concurrently():
        deadline = compute_deadline(30)
        return await asyncio.gather(*(channel.call_unary(ASYNCIO, "/t/Sleep", [b"0.01"], deadline) for _ in range(200)))

    with serve(options=[("grpc.max_concurrent_streams", 4)]) as (_, _, channel):
        assert len({reply.tobytes() for reply in asyncio.run(call_concurrently())}) <= max_connections


def test_queued_call_times_out_without_blocking_later_calls(monkeypatch):
    monkeypatch.setattr(channel_module, "MAX_CONNECTIONS", 1)
    with serve(options=[("grpc.max_concurrent_streams", 1)]) as (_, _, channel), ThreadPoolExecutor() as threads:
        running = threads.submit(call, channel, "Sleep", b"0.5")
        wait_until(lambda: channel.connected and channel._drivers[0].connection.streams)
        with pytest.raises(errors.Timeout):
            call(channel, "Echo", b"never sent", timeout=0.05)
        assert call(channel, "Sleep", b"0") == running.result()


def test_idle_connection_answers_keepalive_pings():
    options = {"keepalive_time_ms": 50, "keepalive_timeout_ms": 700, "http2.ping_timeout_ms": 700}
    options |= {"keepalive_permit_without_calls": 1, "http2.max_pings_without_data": 0}
    with serve(options=[(f"grpc.{key}", value) for key, value in options.items()]) as (_, _, channel):
        peer = call(channel, "Sleep", b"0")
        time.sleep(1.5)
        assert call(channel, "Sleep", b"0") == peer


def test_graceful_stop_does_not_wait_for_idle_client():
    with serve() as (server, target, channel):
        call(channel, "Echo", b"")
        assert server.stop(60).wait(10)
        wait_until(lambda: not channel.connected)
        with serve(target.removeprefix("dns:///")):
            assert call(channel, "Echo", b"restarted") == b"restarted"


def test_task_waiting_behind_slow_dial_keeps_its_own_deadline():
    async def call_twice(channel):
        slow = asyncio.create_task(channel.call_unary(ASYNCIO, "/t/Echo", [], compute_deadline(1)))
        await asyncio.sleep(0.05)
        with pytest.raises(errors.Timeout):
            await channel.call_unary(ASYNCIO, "/t/Echo", [], compute_deadline(0.02))
        assert not slow.done()
        with pytest.raises(errors.Timeout):
            await slow

    with listen_silently() as address:
        asyncio.run(call_twice(Channel(parse_target(address))))
