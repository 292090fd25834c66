"""Predict, signatures and status."""

import asyncio
import subprocess
import sys

import grpc
import numpy as np
import pytest
import tensorflow as tf
import torch

from tensorferry import errors, serving
from tensorferry.serving import ModelStatus, TensorInfo
from tensorferry.tf import encode_example
from tensorferry.values.composites import Ragged, Sparse
from tests.serving.servers import ModelServer

X = np.float32([[1, 2], [4, 3]])


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("rows", [0, 2, 100_000])
def test_predict_returns_aligned_arrays_and_the_version(client, rows):
    x = np.random.default_rng(0).random((2, rows), np.float32).T
    result = client.predict("m", {"x": x})
    assert (result.model, result.version, result.signature) == ("m", 1, "serving_default")
    assert isinstance(result, dict) and set(result) == {"y", "best"}
    assert_equal(result["y"], x)
    assert_equal(result["best"], x.argmax(1))
    assert not any(array.flags.writeable or (rows and array.ctypes.data % 64) for array in result.values())


def test_predict_selects_version_label_and_outputs(server, client, models):
    server.versions[2] = models[2]
    for choice, version in [({}, 2), ({"version": 1}, 1), ({"label": "stable"}, 1)]:
        result = client.predict("m", X, outputs="y", **choice)
        assert (result.version, list(result), result["y"].tolist()) == (version, ["y"], (X * version).tolist())
    with pytest.raises(errors.NotFound):
        client.predict("m", X, version=0)


def test_predict_returns_requested_framework(client):
    result = client.predict("m", {"x": torch.from_numpy(X)}, to="torch", cast={"int64": "int32"})
    assert torch.equal(result["y"].add_(1), torch.from_numpy(X + 1))
    assert result["best"].dtype == torch.int32
    assert client.predict("m", X, writable=True)["y"].flags.writeable


def test_python_values_take_the_signatures_dtypes(client):
    assert_equal(client.predict("m", {"x": [[1, 0.1]]})["y"], np.float32([[1, 0.1]]))
    clipped = client.predict("m", {"text": ["ab\0c", b"\xff"], "n": 3}, signature="clip")
    assert clipped["start"].tolist() == [b"ab\0", b"\xff"]
    assert client.predict("m", {"text": "héllo", "n": np.int64(1)}, signature="clip")["start"].item() == b"h"
    examples = [encode_example({"age": [age]}) for age in (3, 40)]
    assert client.predict("m", examples, signature="parse")["age"].tolist() == [3, 40]


@pytest.mark.parametrize("x", [np.float64([[np.nan, -np.inf]]), np.int64([[2**24, -1]]), np.array([[True, False]])])
def test_another_dtype_is_cast_when_no_value_changes(client, x):
    assert_equal(client.predict("m", x)["y"], x.astype(np.float32))


@pytest.mark.parametrize("x", [np.float64([[0.1, 1]]), np.int64([[2**24 + 1, 0]]), [np.float64([0.1, 1])]])
def test_lossy_input_cast_requires_cast_option(server, client, x):
    actual = np.asarray(x).dtype.name
    with pytest.raises(errors.CastError, match=f"input 'x': it is {actual}, and float32 is needed.*cast="):
        client.predict("m", {"x": x})
    assert not server.predictions
    assert_equal(client.predict("m", {"x": x}, cast={actual: "float32"})["y"], np.float32(x))


@pytest.mark.parametrize(
    ("inputs", "options", "error_type", "text"),
    [
        ({"z": X}, {}, ValueError, r"no input 'z'; it has \{'x': float32\[\?,2\]\}"),
        ({}, {}, ValueError, "expects"),
        ({"x": np.array([["a", "b"]])}, {}, TypeError, "input 'x': it is string, and float32"),
        ({"x": [[1], [2, 3]]}, {}, ValueError, "input 'x'"),
        ({"x": None}, {}, TypeError, "input 'x'"),
        ({"x": np.float64([[1e300, 0]])}, {}, OverflowError, "input 'x': it is float64, and float32.*cast="),
        ({"text": "a", "n": 1.5}, {"signature": "clip"}, OverflowError, "input 'n': 1.5 does not fit int32"),
        ({"text": 5, "n": 1}, {"signature": "clip"}, ValueError, "input 'text'.*not int"),
        ("a", {"signature": "clip"}, ValueError, "a dict by name"),
        (X, {"signature": "nope"}, RuntimeError, "no signature 'nope'; it has 'classify', 'clip', "),
        (X, {"version": 1, "label": "stable"}, ValueError, "not both"),
        (X, {"version": "1"}, ValueError, "version is an integer"),
        (X, {"outputs": [1]}, ValueError, "named by text"),
        (X, {"outputs": 1}, ValueError, "named by text"),
        (X, {"to": "pandas"}, ValueError, "to="),
        (X, {"timeout": -1}, ValueError, "timeout"),
        (X, {"metadata": {"key": "a\r\nb: c"}}, ValueError, "printable"),
        (X, {"metadata": "key"}, ValueError, "pairs"),
        (np.zeros((1 << 28, 2), np.float32), {}, errors.LimitExceeded, "2 GiB"),
    ],
)
def test_bad_request_names_its_cause(client, inputs, options, error_type, text):
    with pytest.raises(error_type, match=text) as caught:
        client.predict("m", inputs, **options)
    assert isinstance(caught.value, errors.Error)
    assert_equal(client.predict("m", X)["y"], X)


def test_every_error_has_its_status_code(server, client):
    for method in (client.signature, client.status, lambda model: client.predict(model, X)):
        with pytest.raises(errors.NotFound, match="absent") as caught:
            method("absent")
        assert caught.value.code == errors.Status.NOT_FOUND
    for code in set(grpc.StatusCode) - {grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE}:
        server.faults.append(code)
        with pytest.raises(errors.Error, match="not ready") as caught:
            client.predict("m", X)
        assert caught.value.code.name == code.name


def test_signature_is_refetched_only_after_mismatch(server, client, models):
    for _ in range(3):
        client.predict("m", [[0.1, 1]])
    assert server.metadata_calls == 1
    server.versions[2] = models[2]
    assert_equal(client.predict("m", [[0.1, 1]])["y"], np.float64([[0.2, 2]]))
    assert server.metadata_calls == 2


def test_server_without_metadata_gets_inputs_as_they_are(server, client):
    server.has_metadata = False
    for _ in range(2):
        assert_equal(client.predict("m", {"x": [[0.5, 1]]})["y"], np.float32([[0.5, 1]]))
    assert server.metadata_calls == 1


def test_metadata_and_the_deadline_reach_the_server_and_no_token_does(server, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TOKEN", "secret")
    with serving.connect(server.address, metadata={"Team": "a", "key": "old"}) as client:
        client.predict("m", X, metadata=[("key", "1"), ("key", "2"), ("trace-bin", b"\0\xff")], timeout=20)
    ((_, metadata, remaining),) = server.predictions
    assert sorted(map(tuple, metadata)) == [("key", "1"), ("key", "2"), ("team", "a"), ("trace-bin", b"\0\xff")]
    assert 0 < remaining < 21


def test_signature_and_status_describe_model(client):
    signature = client.signature("m")
    assert (signature.name, signature.version) == ("serving_default", 1)
    assert signature.outputs == {"y": TensorInfo("float32", (None, 2)), "best": TensorInfo("int64", (None,))}
    assert client.signature("m", "clip").inputs == {"text": TensorInfo("string", None), "n": TensorInfo("int32", ())}
    available = ModelStatus(1, "AVAILABLE")
    assert client.status("m") == [ModelStatus(9, "END", errors.Status.NOT_FOUND, "no variables"), available]
    assert client.status("m", label="stable") == [available]


def test_asyncio_shares_a_client_and_cancels_one_call(server):
    async def main():
        async with serving.aio.connect(server.address) as client:
            assert (await client.signature("m")).version == (await client.status("m", version=1))[0].version
            results = await asyncio.gather(*(client.predict("m", X + n) for n in range(20)))
            assert [result["y"][0, 0] for result in results] == list(range(1, 21))
            server.faults.append(0.5)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.predict("m", X), 0.05)
            assert_equal((await (await client).predict("m", X))["y"], X)
        with pytest.raises(errors.Closed):
            await client.predict("m", X)

    asyncio.run(main())


def test_predict_imports_neither_tensorflow_nor_grpcio(server):
    program = f"""
import sys
from tensorferry import serving
print(serving.connect({server.address!r}).predict("m", [[1, 2]])["y"], {{"tensorflow", "grpc"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[[1. 2.]] set()\n"


@pytest.mark.parametrize("has_metadata", [True, False])
def test_unknown_label_and_signature_have_servers_statuses(server, client, has_metadata):
    server.has_metadata = has_metadata
    for options, code in [({"label": "nope"}, "INVALID_ARGUMENT"), ({"signature": "nope"}, "FAILED_PRECONDITION")]:
        with pytest.raises(errors.Error, match="nope") as caught:
            client.predict("m", {"x": X}, **options)
        assert caught.value.code.name == code


def test_status_resolves_label_to_one_version(server, client, models):
    server.versions[2], server.labels["canary"] = models[2], 2
    assert [[status.version for status in client.status("m", label=label)] for label in server.labels] == [[1], [2]]
    with pytest.raises(errors.InvalidArgument, match="label: nope"):
        client.status("m", label="nope")


def test_signatures_lists_one_version_without_initializers(server, client, models):
    server.versions[2] = models[2]
    assert list(client.signatures("m")) == ["clip", "parse", "serving_default"]
    assert client.signatures("m", label="stable")["shift"] == client.signature("m", "shift", version=1)
    with pytest.raises(errors.NotFound, match="no signature 'shift'"):
        client.signature("m", "shift")


def test_input_with_default_may_be_omitted(client):
    assert repr(client.signature("m", "shift").inputs) == "{'by': optional float32[], 'x': float32[?]}"
    for inputs, expected in [([1], 11), ({"x": [1]}, 11), ({"x": [1], "by": 2}, 3)]:
        assert client.predict("m", inputs, signature="shift")["y"].tolist() == [expected]


ROWS = Ragged(Ragged(np.float32([1, 2, 3]), np.int32([0, 2, 3])), np.int32([0, 0, 2]))
SPARSE = Sparse([[0, 1], [1, 2]], np.int64([4, 5]), (2, 3))


@pytest.mark.parametrize("is_native", [False, True])
def test_composites_go_in_and_come_out(client, is_native):
    inputs = {"rows": ROWS, "sparse": SPARSE}
    if is_native:
        inputs["rows"] = tf.ragged.constant([[], [[1.0, 2.0], [3.0]]])
        inputs["sparse"] = torch.tensor([[0, 4, 0], [0, 0, 5]]).to_sparse()
    result = client.predict("m", inputs, signature="double", to="tensorflow")
    assert result["rows"].to_list() == [[], [[2, 4], [6]]]
    assert tf.sparse.to_dense(result["sparse"]).numpy().tolist() == [[0, 8, 0], [0, 0, 10]]


def test_composite_that_does_not_match_signature_is_rejected(server, client):
    with pytest.raises(errors.Mismatch, match="input 'rows': this Sparse has the components"):
        client.predict("m", {"rows": SPARSE, "sparse": SPARSE}, signature="double")
    with pytest.raises(errors.Mismatch, match="input 'x': this Ragged"):
        client.predict("m", ROWS)
    with pytest.raises(errors.InvalidArgument, match="'rows_1' is also given"):
        client.predict("m", {"rows": ROWS, "rows_1": [0]}, signature="native")
    assert not server.predictions


def test_composite_output_that_server_cannot_fetch_is_described(client):
    outputs = client.signature("m", "native").outputs
    assert (repr(outputs["rows"]), repr(outputs["sparse"])) == ("ragged float32[?,?,?]", "sparse float32[?,?,?]")
    with pytest.raises(errors.InvalidArgument, match=r"cannot feed or fetch the composites \['rows', 'sparse'\]"):
        client.predict("m", ROWS, signature="native")
    assert client.predict("m", ROWS, signature="native", outputs="sum")["sum"] == 6


def test_gzip_reply_is_aligned(server):
    x = np.ones((100_000, 2), np.float32)
    with (
        ModelServer(server.versions, compression=grpc.Compression.Gzip) as gzip,
        serving.connect(gzip.address) as client,
    ):
        result = client.predict("m", x, writable=True)["y"]
    assert_equal(result, x)
    assert result.ctypes.data % 64 == 0 and result.flags.writeable
