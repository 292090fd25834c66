"""A client that grpcio's own tools generate from the published `.proto`."""

import importlib
import sys

import grpc
import numpy as np
import pytest
from grpc_tools import protoc

import tensorferry as ferry
from tests.support import ROOT, make_random_bytes


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generated")
    options = [f"-I{ROOT}/src/tensorferry/protos", f"--python_out={directory}", f"--grpc_python_out={directory}"]
    assert protoc.main(["protoc", *options, "store.proto"]) == 0
    sys.path.append(str(directory))
    yield importlib.import_module("store_pb2"), importlib.import_module("store_pb2_grpc")
    sys.path.remove(str(directory))


@pytest.fixture
def pb(generated):
    return generated[0]


@pytest.fixture
def stub(generated, server):
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as channel:
        yield generated[1].StoreStub(channel)


@pytest.fixture
def token(server):
    return {"metadata": [("authorization", f"Bearer {server.token}")]}


@pytest.mark.parametrize("size", [10, 5 << 20])
def test_unary_put_and_get(pb, stub, token, client, size):
    put = pb.Request(verb=pb.PUT, name="theirs", values=[ferry.encode(make_random_bytes(size))])
    assert stub.Call(put, **token).version == 1
    assert np.array_equal(got := client.get("theirs"), make_random_bytes(size))
    assert got.ctypes.data % 64 == 0
    client.put({"x": make_random_bytes(size)}, name="ours")
    (data,) = stub.Call(pb.Request(verb=pb.GET, name="ours"), **token).values
    assert np.array_equal(ferry.decode(data)["x"], make_random_bytes(size))


def test_a_session_keeps_handles(pb, stub, token, server):
    requests = [
        pb.Request(id=1 << 16, verb=pb.PUT, values=[ferry.encode(np.arange(3))]),
        pb.Request(id=2 << 16, verb=pb.CALL, name="add", arguments=[1 << 16, 1 << 16], count=1),
        pb.Request(id=3 << 16, verb=pb.GET, handle=2 << 16),
    ]
    (reply,) = stub.Session(iter(requests), **token)
    assert (reply.id, ferry.decode(reply.values[0]).tolist()) == (3 << 16, [0, 2, 4])
    assert server.stats()["used"] == 0


def test_broken_bytes_replace_nothing(pb, stub, token, client):
    client.put("good", name="w")
    reply = stub.Call(pb.Request(verb=pb.PUT, name="w", values=[ferry.encode(make_random_bytes(100))[:-1]]), **token)
    assert reply.failure.kind == "DecodeError"
    assert client.get("w") == "good"


def test_the_token_is_required(pb, stub):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Call(pb.Request(verb=pb.NAMES))
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_batch_comes_as_separate_items(pb, stub, token, client):
    items = [make_random_bytes(4096, seed) for seed in range(40)]
    client.queue("q").put_many(items)
    reply = stub.Call(pb.Request(verb=pb.QUEUE_GET, name="q", count=100), **token)
    assert reply.values[:] == [ferry.encode(item) for item in items]


@pytest.mark.parametrize("sizes", [[1], [5, 100], [5, 6, 7], [11, 0], [1] * 5000])
def test_sizes_that_do_not_add_up_add_nothing(pb, stub, token, client, sizes):
    value = ferry.encode(np.uint8(1))
    reply = stub.Call(pb.Request(verb=pb.QUEUE_PUT, name="q", values=[value], sizes=sizes), **token)
    assert reply.failure.kind == "ProtocolError"
    assert client.queue("q").size() == 0
