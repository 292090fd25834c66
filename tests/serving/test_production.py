"""Replicas, retries, proxies, TLS and ports that are something else."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import trustme

from tensorferry import errors, serving
from tensorferry.net import dialing
from tensorferry.net.tls import TLS
from tensorferry.serving import replicas
from tests.serving.servers import ModelServer, run_nginx
from tests.support import run_python
from tests.tf.peers import find_free_port, listen_silently, serve_http1

X = np.float32([[1, 2]])
UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


def predicts_correctly(client, x=X, **options):
    return np.array_equal(client.predict("m", x, outputs=["y"], **options)["y"], x)


def write_certificates(directory, *names):
    """The paths of a new CA's certificate, and of a key and certificate that it issued for `names`."""
    authority, ca, leaf = trustme.CA(), directory / "ca.pem", directory / "leaf.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(leaf)
    return ca, leaf


def test_replicas_use_round_robin_and_fail_over(server, monkeypatch):
    monkeypatch.setattr(replicas, "_INITIAL_COOLDOWN_SECONDS", 0.01)
    with ModelServer(server.versions) as other, serving.connect([server.address, other.address]) as client:
        assert all(predicts_correctly(client) for _ in range(10))
        assert len(server.predictions) == len(other.predictions) == 5
        other.stop()
        assert all(predicts_correctly(client) for _ in range(10))
        with ModelServer(server.versions, other.port) as restarted:
            assert any(predicts_correctly(client) and restarted.predictions for _ in range(5000))


def test_ctrl_c_at_any_moment_leaves_the_client_usable(server):
    program = """
import sys
from tests.faults import interrupted
interrupted.predicting(sys.argv[1], 1)
"""
    assert run_python(program, server.address) == "intact\n"


def test_unreachable_replicas_cost_no_retries(server):
    with serve_http1() as other:
        addresses = [f"127.0.0.1:{find_free_port()}", other, f"127.0.0.1:{find_free_port()}", server.address]
        with serving.connect(",".join(addresses), retries=0) as client:
            assert all(predicts_correctly(client) for _ in range(8))


def test_unresponsive_replica_fails_over_within_deadline(server):
    with listen_silently() as silent, serving.connect([silent, server.address], retries=0) as client:
        assert all(client.status("m", timeout=2) for _ in range(4))


def test_name_is_resolved_again_after_a_failure(server, monkeypatch):
    resolve, ports = socket.getaddrinfo, [server.port]
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, port, *options: resolve("127.0.0.1", ports[-1], *options))
    with serving.connect("models.test") as client, ModelServer(server.versions) as moved:
        assert predicts_correctly(client)
        ports.append(moved.port)
        server.stop()
        assert predicts_correctly(client) and moved.predictions


def test_only_unavailable_is_retried_up_to_retries(server, client):
    server.faults.extend([UNAVAILABLE] * 2)
    assert predicts_correctly(client)
    first, second, third = (remaining for *_, remaining in server.predictions)
    assert first >= second >= third
    server.faults.extend([UNAVAILABLE] * 3 + [grpc.StatusCode.INTERNAL] * 2)
    with pytest.raises(errors.Unavailable, match=f"{server.address}: the model server is not ready"):
        predicts_correctly(client)
    with pytest.raises(errors.RpcError):
        predicts_correctly(client)
    assert len(server.faults) == 1


def test_one_deadline_covers_all_retries(server):
    with serving.connect(server.address, retries=1000) as client:
        assert predicts_correctly(client)
        server.faults.extend([UNAVAILABLE] * 1000)
        with pytest.raises(errors.Timeout):
            predicts_correctly(client, timeout=0.3)
    assert len(server.faults) >= 995


def test_slow_model_raises_timeout(server, client):
    assert predicts_correctly(client)
    server.faults.append(0.5)
    with pytest.raises(errors.Timeout) as caught:
        predicts_correctly(client, timeout=0.05)
    assert caught.value.code == errors.Status.DEADLINE_EXCEEDED
    assert predicts_correctly(client)


def test_server_stop_during_call_raises_unavailable(server, client):
    assert predicts_correctly(client)
    server.faults.append(0.5)
    threading.Timer(0.1, server.stop).start()
    with pytest.raises(errors.Unavailable, match=server.address):
        predicts_correctly(client)


def test_threads_share_a_client_behind_nginx(server, tmp_path):
    with run_nginx(tmp_path, server.address) as proxy, serving.connect(proxy, retries=0, timeout=30) as client:
        batches = [np.full((rows, 2), rows, np.float32) for rows in [*range(60), 9000, 300_000]]
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(lambda x: predicts_correctly(client, x), batches))
        with pytest.raises(errors.NotFound, match="any versions of model absent"):
            client.status("absent")
        with pytest.raises(errors.Error, match="413"):
            predicts_correctly(client, np.zeros((2 << 20, 2), np.float32))
        server.stop()
        with pytest.raises(errors.Unavailable, match="502"):
            predicts_correctly(client)


def test_tls_and_mutual_tls_verify_certificates(server, tmp_path):
    ca, leaf = write_certificates(tmp_path, "127.0.0.1", "models.test")
    pair = [(leaf.read_bytes(), leaf.read_bytes())]
    with (
        ModelServer(server.versions, credentials=grpc.ssl_server_credentials(pair)) as tls_server,
        ModelServer(
            server.versions, credentials=grpc.ssl_server_credentials(pair, ca.read_bytes(), True)
        ) as mutual_tls_server,
    ):
        for target, tls in [
            (tls_server, TLS(ca=ca)),
            (mutual_tls_server, TLS(cert=leaf, ca=ca, server_name="models.test")),
        ]:
            with serving.connect(target.address, tls=tls) as client:
                assert predicts_correctly(client, np.ones((50_000, 2), np.float32))
        for target, tls, cause in [
            (tls_server, None, "TLS"),
            (tls_server, True, "certificate verify failed"),
            (tls_server, TLS(ca=ca, server_name="other.test"), "mismatch"),
            (mutual_tls_server, TLS(ca=ca), "certificate"),
            (server, TLS(ca=ca), "TLS"),
        ]:
            with (
                serving.connect(target.address, tls=tls, retries=0) as client,
                pytest.raises(errors.Unavailable, match=cause),
            ):
                predicts_correctly(client)


@pytest.mark.parametrize(("name", "other_name"), [(None, "models.test"), ("models.test", None)])
def test_tls_over_unix_socket_verifies_localhost_or_server_name(server, tmp_path_factory, name, other_name):
    directory = tmp_path_factory.mktemp("u")
    ca, leaf = write_certificates(directory, name or "localhost")
    credentials = grpc.ssl_server_credentials([(leaf.read_bytes(), leaf.read_bytes())], ca.read_bytes(), True)
    with ModelServer(server.versions, credentials=credentials, socket_path=directory / "s") as tls_server:
        with serving.connect(tls_server.address, tls=TLS(cert=leaf, ca=ca, server_name=name)) as client:
            assert predicts_correctly(client, np.ones((500_000, 2), np.float32))
        for tls, cause in [(TLS(cert=leaf, ca=ca, server_name=other_name), "mismatch"), (None, "TLS")]:
            with (
                serving.connect(tls_server.address, tls=tls, retries=0) as client,
                pytest.raises(errors.Unavailable, match=cause),
            ):
                predicts_correctly(client)


def test_non_grpc_port_raises_descriptive_error(monkeypatch):
    with (
        serve_http1() as address,
        serving.connect(address) as client,
        pytest.raises(errors.Unavailable, match="HTTP/1"),
    ):
        predicts_correctly(client)
    with listen_silently() as address, serving.connect(address, retries=10**6) as client:
        with pytest.raises(errors.Timeout, match="did not answer as a gRPC server"):
            predicts_correctly(client, timeout=0.05)
        monkeypatch.setattr(dialing, "CONNECT_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(errors.Unavailable, match="did not answer as a gRPC server"):
            predicts_correctly(client)


@pytest.mark.parametrize(
    "options", [{"addresses": []}, {"addresses": 8500}, {"addresses": "http://a/b"}, {"retries": -1}, {"tls": "ca.pem"}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(errors.InvalidArgument):
        serving.connect(**{"addresses": "127.0.0.1:1", **options})


def test_server_name_selects_nginx_virtual_host(server, tmp_path):
    ca, leaf = write_certificates(tmp_path, "127.0.0.1", "models.test")
    with run_nginx(tmp_path, server.address, leaf) as proxy:
        with serving.connect(f"dns:///{proxy}", tls=TLS(ca=ca, server_name="models.test")) as client:
            assert predicts_correctly(client)
        with serving.connect(proxy, tls=TLS(ca=ca)) as client, pytest.raises(errors.RpcError, match="404"):
            client.status("m")
