"""Classify, Regress and reloading the configuration."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from tensorferry import errors, serving
from tensorferry.tf import encode_example
from tests.serving.servers import ModelServer
from tests.tf.peers import find_free_port

CONFIG = """
model_config_list {
  config {
    name: "m"  # A comment.
    base_path: "/models/m"
    model_platform: "tensorflow"
    model_version_policy { specific { versions: 1 versions: 2 } }
    version_labels { key: "live" value: 1 }
    logging_config { sampling_config { sampling_rate: 0.5 } }
  }
}"""
FIELDS = {
    "base_path": Path("/models/m"),
    "model_version_policy": {"specific": {"versions": [1, 2]}},
    "version_labels": {"live": 1},
    "logging_config": {"sampling_config": {"sampling_rate": 0.5}},
}


def test_classify_accepts_dicts_bytes_and_messages(client):
    examples = [{"age": 1}, encode_example({"age": 2}), tf.train.Example.FromString(encode_example({"age": 3}))]
    result = client.classify("m", iter(examples), signature="classify")
    assert (result.model, result.version, result.signature) == ("m", 1, "classify")
    assert result["classes"].tolist() == [[b"old", b"young"]] * 3
    np.testing.assert_array_equal(result["scores"], np.float32([[1, -1], [2, -2], [3, -3]]), strict=True)
    assert client.classify("m", examples[2], signature="classify")["scores"].tolist() == [[3, -3]]


def test_regress_applies_context_to_each_example(server):
    async def regress(examples, **options):
        async with serving.aio.connect(server.address) as client:
            return (await client.regress("m", examples, signature="regress", **options))["outputs"].tolist()

    assert asyncio.run(regress({"age": 3})) == [1.5]
    assert asyncio.run(regress([{"name": "a"}, {"name": "b"}], context={"age": 8})) == [4, 4]


@pytest.mark.parametrize(
    ("examples", "signature", "text"),
    [
        ([], "classify", "Input is empty"),
        ([{"age": 1}, 5], "classify", "example 1"),
        ({"age": 1}, "nope", "No signature"),
    ],
)
def test_invalid_classify_call_names_cause(client, examples, signature, text):
    with pytest.raises(errors.InvalidArgument, match=text):
        client.classify("m", examples, signature=signature)


@pytest.mark.parametrize(
    "config",
    [CONFIG, "\ufeff" + CONFIG.replace("\n", "\r\n"), {"m": FIELDS}, text_format.Parse(CONFIG, ModelServerConfig())],
    ids=["text", "windows text", "dict", "message"],
)
def test_reload_config_updates_every_replica(server, config):
    with ModelServer(server.versions) as other, serving.connect([server.address, other.address]) as client:
        client.reload_config(config)
        assert server.config == other.config == text_format.Parse(CONFIG, ModelServerConfig())
        assert client.predict("m", [[1, 2]], label="live").version == 1


def test_reload_config_continues_past_failed_replica(server):
    stopped = f"127.0.0.1:{find_free_port()}"
    with (
        serving.connect([stopped, server.address], retries=0) as client,
        pytest.raises(errors.Unavailable, match=stopped),
    ):
        client.reload_config({"m": "/models/m"})
    assert server.config.model_config_list.config[0].base_path == "/models/m"


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"m": "relative"}, "absolute path"),
        ({"m": {"path": "/m"}}, "path"),
        ("models.config", "not a valid"),
        ("", "ModelConfigList"),
        (None, "NoneType"),
    ],
)
def test_invalid_config_changes_nothing(server, client, config, text):
    with pytest.raises(errors.InvalidArgument, match=text):
        client.reload_config(config)
    assert server.config is None
