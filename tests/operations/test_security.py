"""TLS, tokens and addresses, each through the Python API and through the command."""

import logging
import os
import socket
import stat
from types import SimpleNamespace

import numpy as np
import pytest
import trustme

import tensorferry as ferry
from tensorferry.net.address import Address
from tensorferry.store import tokens
from tests.cli.support import ServeProcess, run_expecting_error, run_json
from tests.support import make_random_bytes

EXIT_CODES = {ferry.Unavailable: 4, ferry.Unauthenticated: 5}


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    directory, ours, other = tmp_path_factory.mktemp("pki"), trustme.CA(), trustme.CA()
    server = ours.issue_cert("localhost", "::1")
    blobs = {
        "ca": ours.cert_pem,
        "other_ca": other.cert_pem,
        "cert": server.cert_chain_pems[0],
        "key": server.private_key_pem,
        "client": ours.issue_cert("worker").private_key_and_cert_chain_pem,
        "foreign": other.issue_cert("worker").private_key_and_cert_chain_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(directory / f"{name}.pem")
    return SimpleNamespace(**{name: directory / f"{name}.pem" for name in blobs})


@pytest.fixture(scope="module")
def tls_server(pki):
    with ServeProcess("--tls-cert", pki.cert, TENSORFERRY_TLS_KEY=pki.key) as server:
        yield server


def flags(tls):
    settings = {} if tls is None else vars(tls)
    return ["--tls"] * bool(settings) + [f"--tls-{k.replace('_', '-')}={v}" for k, v in settings.items() if v]


def assert_admitted(address, tls=None, token=None):
    with ferry.connect(address, tls=tls, token=token, transport="tcp") as client:
        client.put(sent := make_random_bytes(3 << 20), name="x")
        assert np.array_equal(client.get("x"), sent)
    listed = run_json("ls", "--address", address, *flags(tls), TENSORFERRY_TOKEN=token or "")
    assert [entry["name"] for entry in listed] == ["x"]


def assert_refused(kind, cause, address, tls=None, token=None):
    with pytest.raises(kind, match=cause):
        ferry.connect(address, tls=tls, token=token)
    arguments = ["ls", "--address", address, *flags(tls)]
    assert cause in run_expecting_error(EXIT_CODES[kind], *arguments, TENSORFERRY_TOKEN=token or "")


def test_tls_verifies_the_host_name(tls_server, pki):
    assert_admitted(f"localhost:{tls_server.port}", ferry.TLS(ca=pki.ca))
    assert_admitted(tls_server.address, ferry.TLS(ca=pki.ca, server_name="localhost"))


def test_certificates_are_verified_by_default(tls_server, pki):
    assert_refused(ferry.Unavailable, "certificate verify failed", f"localhost:{tls_server.port}", ferry.TLS())
    assert_refused(ferry.Unavailable, "verify failed", f"localhost:{tls_server.port}", ferry.TLS(ca=pki.other_ca))
    assert_refused(ferry.Unavailable, "mismatch", tls_server.address, ferry.TLS(ca=pki.ca))


def test_tls_and_plaintext_peers_refuse_each_other(tls_server, pki):
    assert_refused(ferry.Unavailable, "TLS", tls_server.address)
    with ferry.Server() as plain:
        assert_refused(ferry.Unavailable, "TLS", plain.address, ferry.TLS(ca=pki.ca))
        assert_admitted(plain.address)


def test_mutual_tls_admits_only_signed_client_certificates(pki):
    with ServeProcess("--tls-cert", pki.cert, "--tls-key", pki.key, "--tls-ca", pki.ca) as server:
        address = f"localhost:{server.port}"
        assert_refused(ferry.Unavailable, "certificate", address, ferry.TLS(ca=pki.ca))
        assert_refused(ferry.Unavailable, "certificate", address, ferry.TLS(pki.foreign, ca=pki.ca))
        assert_refused(ferry.Unauthenticated, "token", address, ferry.TLS(pki.client, ca=pki.ca), "wrong")
        assert_admitted(address, ferry.TLS(pki.client, ca=pki.ca))


def test_client_connects_over_ipv6(pki):
    with ServeProcess("--listen", "[::1]:0") as server:
        assert server.address.startswith("[::1]:")
        assert_admitted(server.address)
    with ferry.Server("[::1]:0", tls=ferry.TLS(pki.cert, pki.key)) as server:
        assert_admitted(server.address, ferry.TLS(ca=pki.ca))


def test_token_file_overrides_the_environment(tmp_path):
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    (tmp_path / "unix").write_bytes(b"s3cret\n")
    with ServeProcess("--token-file", tmp_path / "windows", TENSORFERRY_TOKEN="overruled") as server:
        assert_refused(ferry.Unauthenticated, "token", server.address)
        assert_refused(ferry.Unauthenticated, "token", server.address, token="overruled")
        assert run_json("ls", "--address", server.address, "--token-file", tmp_path / "unix") == []
        assert_admitted(server.address, token="s3cret")


def test_a_generated_token_is_private_and_is_removed_when_the_server_stops(tmp_path):
    with ServeProcess(TMPDIR=tmp_path) as server:
        (file,) = tmp_path.glob("*/*.token")
        assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(file.parent.stat().st_mode)) == (0o600, 0o700)
        assert run_json("ls", "--address", server.address, TMPDIR=tmp_path) == []
    assert not file.exists()


def test_generated_token_is_sent_only_to_loopback_addresses(monkeypatch):
    with ferry.Server("0.0.0.0:0", plaintext=True) as server:
        port = Address.parse(server.address).port
        assert_admitted(f"127.0.0.1:{port}")
        assert tokens.find_token("192.0.2.1", port) is None
        monkeypatch.setattr(tokens, "is_loopback", lambda ip: False)
        with pytest.raises(ferry.Unauthenticated, match="missing"):
            ferry.connect(f"127.0.0.1:{port}")
        assert_admitted(f"127.0.0.1:{port}", token=server.token)


def test_token_file_of_a_killed_server_does_not_hide_a_newer_one():
    with ferry.Server("0.0.0.0:0", plaintext=True) as server:
        port = Address.parse(server.address).port
        os.utime(stale_file := tokens.publish_token("stale", "127.0.0.1", port), (1, 1))
        assert tokens.find_token("127.0.0.1", port) == server.token
        stale_file.unlink()


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_needs_tls_or_plaintext(listen):
    with pytest.raises(ferry.InvalidArgument, match="other hosts"):
        ferry.Server(listen)
    assert "--plaintext" in run_expecting_error(1, "serve", "--listen", listen)
    with ServeProcess("--listen", listen, "--plaintext") as server:
        assert server.address.startswith(listen[:-1])


def test_connecting_to_an_absent_server_raises_unavailable():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert_refused(ferry.Unavailable, f"cannot connect to {address}", address)


def test_the_command_logs_no_secret(pki):
    options = ["--tls-cert", pki.cert, "--tls-key", pki.key, "--log-level=DEBUG", "--metrics=0"]
    with ServeProcess(*options, TENSORFERRY_TOKEN="right-s3cret") as server:
        address, tls = f"localhost:{server.port}", ferry.TLS(ca=pki.ca)
        ferry.connect(address, tls=tls, token="right-s3cret").close()
        with pytest.raises(ferry.Unauthenticated) as caught:
            ferry.connect(address, tls=tls, token="wrong-s3cret")
        assert server.stop() == 0
        assert "no valid token" in server.log and "s3cret" not in server.log + str(caught.value)
        assert pki.key.read_text().splitlines()[1] not in server.log


def test_a_program_that_logs_everything_logs_no_secret(caplog):
    with caplog.at_level(logging.DEBUG), ferry.Server(token="right-s3cret") as server:
        ferry.connect(server.address, token="right-s3cret").close()
        with pytest.raises(ferry.Unauthenticated):
            ferry.connect(server.address, token="wrong-s3cret")
    assert "no valid token" in caplog.text and "s3cret" not in caplog.text + repr(server)
