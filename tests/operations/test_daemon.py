"""`tensorferry serve` left running: settings, health, metrics and stopping."""

import contextlib
import resource
import signal
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import tensorferry as ferry
from tests.cli.support import COMMAND, ServeProcess, make_environment, run_expecting_error
from tests.operations.relay import SlowRelay
from tests.support import make_random_bytes, wait_until

HEALTH = health_pb2.HealthCheckResponse
FUNCTIONS = "tests.store.functions:TABLE"


def test_serve_prints_only_its_address_and_exits_on_sigint():
    command = [*COMMAND, "serve", "--listen=localhost:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=make_environment()) as process:
        try:
            ferry.connect(process.stdout.readline()).close()
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stdout.read() == ""
    assert process.returncode == 0


def test_flags_override_environment_variables():
    script = [str(Path(sys.executable).with_name("tensorferry"))]
    variables = {"TENSORFERRY_MEMORY_LIMIT": "1G", "TENSORFERRY_FUNCTIONS": FUNCTIONS, "TENSORFERRY_LOG_LEVEL": "ERROR"}
    with ServeProcess("--memory-limit", "2 MB", command=script, **variables) as server:
        with ferry.connect(server.address) as client:
            assert client.stats()["limit"] == 2_000_000
            assert client.get(client.call("add", 2, b=3)) == 5
            with pytest.raises(ferry.Full):
                client.put(make_random_bytes(3 << 20), name="x")
        assert server.log == ""


def test_lease_expiry_of_killed_client_is_logged():
    program = "import os, sys, tensorferry; client = tensorferry.connect(sys.argv[1], label='a\\nb'); os._exit(0)"
    with ServeProcess("--lease=0.1") as server:
        subprocess.run([sys.executable, "-c", program, server.address], check=True, env=make_environment())
        wait_until(lambda: "the lease of client 'a\\nb' ran out" in server.log, 10)


def test_the_descriptor_limit_is_raised():
    with ServeProcess(command=["sh", "-c", 'ulimit -S -n 256 && exec "$@"', "sh", *COMMAND]) as server:
        soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        assert soft == hard > 256


@pytest.mark.parametrize(
    ("code", "option", "cause"),
    [
        (2, "--memory-limit=8 gigs", "'8 gigs' is not a size"),
        (2, "--token-file=absent", "does not exist"),
        (2, f"--tls-key={__file__}", "need --tls-cert"),
        (1, f"--tls-cert={__file__}", "PEM"),
        (1, "--functions=absent.module:TABLE", "No module named 'absent'"),
        (1, "--functions=json", "pkg.module:TABLE"),
        (1, "--metrics=yes", "'yes' is not an address"),
    ],
)
def test_invalid_setting_prints_one_line(code, option, cause):
    assert cause in run_expecting_error(code, "serve", "--listen=127.0.0.1:0", "--log-level=warning", option)


def test_port_in_use_error_names_address():
    with ferry.Server() as existing_server:
        assert existing_server.address in run_expecting_error(4, "serve", "--listen", existing_server.address)
        options = ["--listen=127.0.0.1:0", "--log-level=warning", "--metrics", existing_server.address]
        assert f"metrics on {existing_server.address}" in run_expecting_error(4, "serve", *options)


@pytest.mark.parametrize("in_process", [False, True])
def test_health_watch_reports_not_serving_on_shutdown(in_process):
    with ferry.Server() if in_process else ServeProcess() as server, grpc.insecure_channel(server.address) as channel:
        stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        assert stub.Check(request, timeout=10).status == HEALTH.SERVING
        with pytest.raises(grpc.RpcError) as exception_info:
            stub.Check(health_pb2.HealthCheckRequest(service="other"), timeout=10)
        assert exception_info.value.code() == grpc.StatusCode.NOT_FOUND
        watch = stub.Watch(request, timeout=30)
        assert next(watch).status == HEALTH.SERVING
        stop_server = server.close if in_process else server.process.terminate
        (timer := threading.Timer(0.2, stop_server)).start()
        assert next(watch).status == HEALTH.NOT_SERVING
        timer.join()


@pytest.mark.parametrize("direction", ["put", "get"])
def test_sigterm_lets_a_transfer_finish(direction):
    sent = make_random_bytes(1 << 24)
    with (
        ServeProcess(TENSORFERRY_TOKEN="t") as server,
        SlowRelay(server.address) as relay,
        ThreadPoolExecutor() as pool,
    ):
        with ferry.connect(server.address, token="t") as local_client:
            local_client.put(sent, name="x")
        with ferry.connect(relay.address, token="t", transport="tcp", reconnect=0) as client:
            transfer = pool.submit(client.get, "x") if direction == "get" else pool.submit(client.put, sent, name="x")
            wait_until(lambda: relay.moved > 1 << 20)
            with grpc.insecure_channel(server.address) as channel:
                check, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
                assert check(request, timeout=10).status == HEALTH.SERVING
                server.process.terminate()
                wait_until(lambda: check(request, timeout=10).status == HEALTH.NOT_SERVING)
            assert not transfer.done()
            assert server.stop() == 0
            assert np.array_equal(transfer.result(), sent) if direction == "get" else transfer.result().version == 2


def test_reply_in_kernel_buffers_is_delivered_after_close():
    sent = make_random_bytes(1 << 22)
    with ferry.Server() as server, SlowRelay(server.address) as relay, ThreadPoolExecutor() as pool:
        with ferry.connect(server.address) as local_client:
            local_client.put(sent, name="x")
        with ferry.connect(relay.address, token=server.token, transport="tcp", reconnect=0) as client:
            transfer = pool.submit(client.get, "x")
            wait_until(lambda: relay.moved > 1 << 17)
            pool.submit(server.close)
            # Bytes that reach a closed socket reset the connection.
            with contextlib.suppress(ferry.Unavailable):
                while not wait([transfer], 0.002).done:
                    client.put(0)
            assert np.array_equal(transfer.result(), sent)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_sigterm_wakes_waiters_and_does_not_wait_for_them(transport):
    with (
        ThreadPoolExecutor() as pool,
        ServeProcess("--grace=600", "--functions", FUNCTIONS) as server,
        ferry.connect(server.address, transport=transport, reconnect=0) as client,
    ):
        waits = [pool.submit(client.lookup, "never", timeout=600), pool.submit(client.queue("empty").get)]
        wait_until(lambda: client.stats()["queues"]["empty"]["consumers_waiting"])
        assert server.stop() == 0
        assert [type(wait.exception(20)) for wait in waits] == [ferry.Unavailable] * 2


def scrape_metrics(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_metrics_track_server_with_fixed_series():
    with ServeProcess("--metrics=0", "--memory-limit=64M") as server:
        assert server.metrics.startswith("127.0.0.1:")
        before = scrape_metrics(server.metrics)
        with ferry.connect(server.address, transport="tcp", label='a"\nb') as client:
            client.put(make_random_bytes(1 << 20), name="weights")
            for index in range(20):
                client.queue(f"queue {index}").put_many([1, 2])
            poisoned = client.queue("poisoned")
            poisoned.put(0)
            for _ in range(5):
                with pytest.raises(ZeroDivisionError), poisoned.reserve() as (item,):
                    assert 1 / item
            poisoned.delete()
            for _ in range(200):
                with pytest.raises(ferry.NotFound):
                    client.get("missing")
            client.queue("poisoned.failed").get()
            after = scrape_metrics(server.metrics)
    for series, expected in {"unacknowledged_items": 1, "redelivered_items_total": 4, "failed_items_total": 1}.items():
        assert (before[f"tensorferry_queue_{series}",], after[f"tensorferry_queue_{series}",]) == (0, expected)
    assert after["tensorferry_errors_total", "NotFound"] == 200
    assert (
        after["tensorferry_request_duration_seconds_count",] >= 3 and after["tensorferry_request_duration_seconds_sum",]
    )
    assert before.keys() == after.keys() and ("process_resident_memory_bytes",) in after
    assert (before["tensorferry_queue_items",], after["tensorferry_queue_items",]) == (0, 40)
    assert after["tensorferry_memory_limit_bytes",] == 1 << 26 and after["tensorferry_clients", "connected"] == 1
    for series in [("held_bytes", "names"), ("memory_bytes", "used"), ("received_bytes_total",)]:
        assert 1 << 20 <= after[f"tensorferry_{series[0]}", *series[1:]] < 1 << 21
