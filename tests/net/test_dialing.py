"""Targets, host names with several addresses, and private CAs."""

import contextlib
import socket
import subprocess
import threading
from time import monotonic

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorferry as ferry
from tensorferry.net.address import Address, UnixAddress, parse_target
from tensorferry.net.dialing import Dialer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (":7311", Address("127.0.0.1", 7311)),
        ("dns:///models:8500", Address("models", 8500)),
        ("dns:///models", Address("models", 1)),
        ("dns:models:8500", Address("models", 8500)),
        ("dns:///[::1]:8500", Address("::1", 8500)),
        ("ipv4:10.0.0.1:8500", Address("10.0.0.1", 8500)),
        ("ipv6:[::1]:8500", Address("::1", 8500)),
        ("dns:53", Address("dns", 53)),
        ("unix:8500", Address("unix", 8500)),
        ("unix:run/Model.sock", UnixAddress("run/Model.sock")),
        ("unix:/run/a b", UnixAddress("/run/a b")),
        (" unix:///run/m.sock\n", UnixAddress("/run/m.sock")),
        ("unix-abstract:m", UnixAddress("\0m")),
    ],
)
def test_parse_target_reads_grpc_names(text, expected):
    assert parse_target(text, 1) == parse_target(str(expected)) == expected


@pytest.mark.parametrize(
    "text", ["", ":", "::1", ":x", "dns:///", "dns://10.0.0.1/models:1", "xds:///models", 5, b"a:1"]
)
def test_parse_target_rejects_invalid_names(text):
    with pytest.raises(ferry.InvalidArgument, match="is not an address"):
        parse_target(text, 1)


@pytest.fixture
def silent_address():
    """A listener whose backlog is full, so that the kernel drops further connection attempts."""
    with (
        socket.create_server(("127.0.0.2", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield listener.getsockname()


@pytest.fixture
def set_lookup(monkeypatch):
    """Makes a function the resolver of every name. It returns socket addresses."""
    resolve = socket.getaddrinfo

    def install(look_up):
        def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
            if flags & socket.AI_NUMERICHOST:
                return resolve(host, port, family, type, proto, flags)
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", tuple(address)) for address in look_up()]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)

    return install


def test_store_client_connects_past_silent_addresses(set_lookup, silent_address):
    with ferry.Server() as server:
        set_lookup(lambda: [silent_address, silent_address, Address.parse(server.address)])
        with ferry.connect("store.test", token=server.token) as client:
            assert client.names() == []


def test_dial_does_not_delay_after_refused_addresses(set_lookup):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        set_lookup(lambda: [unused.getsockname()] * 40 + [listener.getsockname()])
        with contextlib.closing(Dialer(Address("store.test", 1), None).dial(monotonic() + 3)) as transport:
            assert transport.socket.getpeername() == listener.getsockname()


def test_dial_has_one_deadline_for_all_addresses(set_lookup, silent_address):
    set_lookup(lambda: [silent_address] * 20)
    start_time = monotonic()
    with pytest.raises(ferry.Timeout, match=r"store\.test:1: timed out"):
        Dialer(Address("store.test", 1), None).dial(start_time + 0.4)
    assert monotonic() - start_time < 3


def test_dial_deadline_covers_name_resolution(set_lookup):
    finished = threading.Event()
    set_lookup(lambda: finished.wait(20) and [])
    with pytest.raises(ferry.Timeout, match="name resolution"):
        Dialer(Address("store.test", 1), None).dial(monotonic() + 0.05)
    finished.set()


def make_certificates(directory):
    """A CA and a certificate for models.test, made as most tutorials do."""
    directory.mkdir()
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"req -x509 {key} -keyout ca.key -out ca.pem -subj /CN=authority",
        f"req {key} -keyout leaf.key -out leaf.csr -subj /CN=models.test -addext subjectAltName=DNS:models.test",
        "x509 -req -in leaf.csr -CA ca.pem -CAkey ca.key -copy_extensions copy -out leaf.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=directory, check=True, capture_output=True)
    return directory / "leaf.pem", directory / "leaf.key", directory / "ca.pem"


def test_plain_openssl_ca_is_accepted_and_still_verifies(tmp_path):
    cert, key, ca = make_certificates(tmp_path / "ours")
    other_cert, other_key, other_ca = make_certificates(tmp_path / "other")
    with ferry.Server(tls=ferry.TLS(cert, key, ca)) as server:
        credentials = grpc.ssl_channel_credentials(ca.read_bytes(), key.read_bytes(), cert.read_bytes())
        with grpc.secure_channel(
            server.address, credentials, [("grpc.ssl_target_name_override", "models.test")]
        ) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=20).status == 1
        with ferry.connect(server.address, token=server.token, tls=ferry.TLS(cert, key, ca, "models.test")) as client:
            assert client.names() == []
        for tls, cause in [
            (ferry.TLS(cert, key, ca, "other.test"), "mismatch"),
            (ferry.TLS(cert, key, other_ca, "models.test"), "certificate verify failed"),
            (ferry.TLS(other_cert, other_key, ca, "models.test"), "certificate"),
        ]:
            with pytest.raises(ferry.Unavailable, match=cause):
                ferry.connect(server.address, token=server.token, tls=tls)


@pytest.mark.parametrize(
    ("name", "authority"), [(None, "10.0.0.7:1"), ("bücher.test", "xn--bcher-kva.test"), ("::1", "[::1]")]
)
def test_server_name_is_the_authority(name, authority):
    assert Dialer(Address("10.0.0.7", 1), ferry.TLS(server_name=name)).authority == authority


@pytest.mark.parametrize("name", ["models:443", "a/b", 5])
def test_invalid_server_name_is_rejected(name):
    with pytest.raises(ferry.InvalidArgument, match="server_name"):
        Dialer(Address("10.0.0.7", 1), ferry.TLS(server_name=name))
