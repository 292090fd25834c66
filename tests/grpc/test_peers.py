"""A server against other implementations of HTTP/2 and gRPC: nghttp, nginx and grpcurl, found on PATH."""

import base64
import json
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorferry as ferry
from fuzz.frames import encode_message
from tensorferry.store.gateway.translation import pb
from tensorferry.store.protocol.constants import GRPC_SERVICE
from tests.faults.workload import Workload, assert_nothing_held, counter, number_of, stamped
from tests.support import make_random_bytes, wait_until

PROTOS = Path(ferry.__file__).parent / "protos"

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} http2;
        client_max_body_size 0;
        location / {{ grpc_pass grpc://{upstream}; grpc_read_timeout {idle}; }}
    }}
}}
"""


@pytest.fixture
def server():
    with ferry.Server(functions={"count": counter()}) as server:
        yield server


@pytest.mark.parametrize("options", [[], ["--padding=200", "--continuation", "-w4", "-W10"], ["-w30", "-W30", "-c0"]])
def test_nghttp_puts_and_gets_a_value(server, tmp_path, options):
    def call(**fields):
        (tmp_path / "body").write_bytes(encode_message(pb.Request(**fields).SerializeToString()))
        header_lines = "content-type: application/grpc", "te: trailers", f"authorization: Bearer {server.token}"
        command = ["nghttp", *options, *(f"-H{line}" for line in header_lines), "-d", tmp_path / "body"]
        url = f"http://{server.address}/{GRPC_SERVICE}/Call"
        return pb.Reply.FromString(subprocess.run([*command, url], capture_output=True, check=True).stdout[5:])

    encoded = ferry.encode(make_random_bytes(70_000))
    assert call(verb=pb.PUT, name="w", values=[encoded]).version == 1
    assert call(verb=pb.GET, name="w").values == [encoded]


def test_grpcurl_works_from_the_published_proto_files(server):
    def grpcurl(method, *requests, token=server.token):
        proto = "health.proto" if "Health" in method else "store.proto"
        command = ["grpcurl", "-plaintext", "-import-path", PROTOS, "-proto", proto, "-d", "@"]
        command += ["-H", f"authorization: Bearer {token}", server.address, method]
        return subprocess.run(command, input="".join(map(json.dumps, requests)), capture_output=True, text=True)

    value = np.arange(50_000, dtype=np.float32)
    text = base64.b64encode(ferry.encode(value)).decode()
    session = grpcurl(
        f"{GRPC_SERVICE}/Session", {"id": 9, "verb": "PUT", "values": [text]}, {"verb": "GET", "handle": 9}
    )
    assert json.loads(session.stdout)["values"] == [text]
    assert grpcurl(f"{GRPC_SERVICE}/Call", {"verb": "PUT", "name": "w", "values": [text]}).returncode == 0
    with ferry.connect(server.address) as client:
        assert np.array_equal(client.get("w"), value)
    assert "Unauthenticated" in grpcurl(f"{GRPC_SERVICE}/Call", {"verb": "NAMES"}, token="wrong").stderr
    assert json.loads(grpcurl("grpc.health.v1.Health/Check", {}, token="wrong").stdout) == {"status": "SERVING"}


@pytest.fixture
def proxied_client(server, tmp_path, idle):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, upstream=server.address, idle=idle))

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            wait_until(is_listening)
            with ferry.connect(f"127.0.0.1:{port}", token=server.token, transport="tcp") as client:
                yield client
        finally:
            nginx.kill()


@pytest.mark.parametrize("idle", ["60s"])
def test_client_works_through_nginx(proxied_client):
    client, workload = proxied_client, Workload(proxied_client, 0)
    for _ in range(100):
        workload.choose()()
    assert number_of(client.get(client.put(stamped(1, 40_000_000)))) == 1
    workload.assert_accounting()
    assert_nothing_held(client.stats)


@pytest.mark.parametrize("idle", ["200ms"])
def test_wait_outlasts_nginx_ending_idle_calls(proxied_client):
    handle = proxied_client.put(stamped(1, 100))
    with pytest.raises(ferry.Timeout):
        proxied_client.queue("q").get(timeout=0.7)
    assert number_of(proxied_client.get(handle)) == 1
