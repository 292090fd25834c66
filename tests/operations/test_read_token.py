import pickle

import grpc
import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.store.client.references import ReferenceTracker
from tensorferry.store.gateway.translation import pb
from tensorferry.store.protocol.constants import GRPC_SERVICE
from tests.support import make_random_bytes, wait_until

WEIGHTS = make_random_bytes(1 << 20)


@pytest.fixture
def server():
    with ferry.Server(read_token="reader", functions={"abs": abs}) as server, ferry.connect(server.address) as writer:
        writer.put({"w": WEIGHTS}, name="model")
        writer.queue("q").put(1)
        yield server
        assert (writer.names(), writer.lookup("model").version, writer.queue("q").size()) == (["model"], 1, 1)


@pytest.fixture
def reader(server):
    with ferry.connect(server.address, token="reader") as reader:
        yield reader


def test_reader_gets_named_values_over_tcp(reader):
    assert (reader.transport, reader.names()) == ("tcp", ["model"])
    assert np.array_equal(reader.get(reader.lookup("model"))["w"], WEIGHTS)
    assert np.array_equal(reader.get("model", select={"w": slice(5)})["w"], WEIGHTS[:5])


def test_reader_passes_handles_on_and_drops_them(reader):
    used, dropped = (pickle.loads(pickle.dumps(reader.lookup("model"))) for _ in range(2))
    assert np.array_equal(reader.get(used)["w"], WEIGHTS)
    del dropped
    wait_until(lambda: not reader.stats()["tickets"]["count"])
    assert not reader.stats()["errors"]


def test_reader_cannot_change_anything(reader):
    operations = [
        lambda: reader.put(WEIGHTS, name="model"),
        lambda: reader.put(WEIGHTS).wait(),
        lambda: reader.put(1).wait(),
        lambda: reader.put(1, name="model", version=9, rank=0, world_size=1),
        lambda: reader.call("abs", 1).wait(),
        lambda: reader.delete("model"),
        lambda: reader.queue("q"),
    ]
    for operation in operations:
        with pytest.raises(ferry.Unauthenticated, match="read-only"):
            operation()
    assert reader.stats()["errors"]["Unauthenticated"] >= len(operations)


def test_reader_is_refused_on_the_unix_socket(server, reader):
    with pytest.raises(ferry.InvalidArgument, match="read-only"):
        ferry.connect(server.address, token="reader", transport="shm")
    endpoint = reader._core._manager.endpoint
    with pytest.raises(ferry.Unauthenticated, match="read-only"):
        endpoint._handshake(endpoint._dial_locally(server._state.local_socket), None, None, ReferenceTracker(), 1e18)


def test_reader_cannot_resume_context_of_writer(server, reader):
    with ferry.connect(server.address) as writer:
        context = writer._core._manager.session.context
        session = reader._core._manager.endpoint.open_session(context, ReferenceTracker(), 1e18)
        session.driver.close(ferry.Closed("the test is over"))
        assert not session.welcome.resumed


def test_stock_grpc_client_is_read_only_too(server):
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary(f"/{GRPC_SERVICE}/Call", pb.Request.SerializeToString, pb.Reply.FromString)
        for verb, name in [(pb.GET, "model"), (pb.PUT, "model"), (pb.DELETE, "model"), (pb.QUEUE_GET, "q")]:
            request = pb.Request(id=1, verb=verb, name=name, values=[ferry.encode(1)], count=1)
            reply = call(request, metadata=[("authorization", "Bearer reader")])
            assert reply.failure.kind == ("" if verb == pb.GET else "Unauthenticated")


def test_read_token_must_differ_from_token():
    with pytest.raises(ferry.InvalidArgument, match="must differ"):
        ferry.Server(token="same", read_token="same\n")


def test_token_file_variable_works_in_python(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TOKEN", "ignored")
    monkeypatch.setenv("TENSORFERRY_TOKEN_FILE", str(tmp_path / "token"))
    with pytest.raises(ferry.InvalidArgument, match="cannot read the token file"):
        ferry.Server()
    (tmp_path / "token").write_text("s3cret\n")
    with ferry.Server() as server, ferry.connect(server.address) as client:
        assert (server.token, client.names()) == ("s3cret", [])
