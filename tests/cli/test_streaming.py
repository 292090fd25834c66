"""`get` over TCP writes a large value while it arrives."""

import collections
import os
import subprocess

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import tensorferry as ferry
from tensorferry.cli import transfer
from tensorferry.files.flat_dicts import attach_metadata
from tests.cli.support import COMMAND, make_environment
from tests.operations.relay import SlowRelay
from tests.support import make_random_bytes, run_python, wait_until

Pair = collections.namedtuple("Pair", "first second")
TIED = np.arange(6, dtype=np.int16).reshape(2, 3)
FLAT = {"z": np.ones(3, np.uint8), "b": TIED, "a": TIED, "empty": np.zeros((0, 2)), "scalar": np.array(0.5)}
VALUES = {
    "flat": FLAT,
    "metadata": attach_metadata(FLAT, {"__metadata__": {"a": "b"}, "__config_files__": {"config.json": "{}"}}),
    "nested": {"b": [FLAT, (TIED + 1, 2)], 7: np.float32(1), "name": "x" * 5000, "a": [*range(200)], "none": {}},
    "bfloat16": {"a": np.ones(2), "b": np.ones(2, ml_dtypes.bfloat16)},
    "text": {"b": np.array(["é"]), "a": np.array([b"x"], object), "at": np.zeros(1, "M8[s]")},
    "composite": {"b": ferry.Ragged(np.arange(3), np.array([0, 1, 3])), "a": TIED},
    "instance": {"b": Pair(TIED, 3)},
    "lone": TIED,
}
GET_AND_PRINT_PEAK = """
import sys
from tensorferry.cli import commands, deferred, transfer
from tests.support import read_memory_status
before = read_memory_status("VmHWM")
commands.main(["get", "x", *sys.argv[1:], "--transport=tcp"], standalone_mode=False)
print(read_memory_status("VmHWM") - before)
"""


@pytest.mark.parametrize("options", [[], ["--flatten"], ["--flatten", "--select=b"]], ids=" ".join)
@pytest.mark.parametrize("name", VALUES)
def test_streamed_get_matches_whole_get(address_flag, client, tmp_path, monkeypatch, name, options):
    client.put(VALUES[name], name="x")
    results = []
    for threshold in (0, 1 << 27):
        monkeypatch.setattr(transfer, "_STREAMING_THRESHOLD_BYTES", threshold)
        (directory := tmp_path / str(threshold)).mkdir()
        monkeypatch.chdir(directory)
        outcomes = [
            CliRunner().invoke(transfer.get, ["x", *destination, *options, address_flag, "--transport=tcp"])
            for destination in (["x.safetensors"], ["x.npz"], ["model", "--max-shard-size=16"])
        ]
        assert all(isinstance(outcome.exception, ferry.Error | None) for outcome in outcomes)
        files = {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
        results.append(([(outcome.output, repr(outcome.exception)) for outcome in outcomes], files))
    assert results[0] == results[1]


@pytest.fixture
def large_value(client):
    block = make_random_bytes(1 << 22)
    client.put(value := {f"w{index}": block + np.uint8(index) for index in range(40)}, name="x")
    return value


def assert_file_holds(path, expected):
    loaded = ferry.load_file(path)
    assert loaded.keys() == expected.keys() and all(np.array_equal(loaded[key], expected[key]) for key in expected)


@pytest.mark.parametrize("file", ["x.safetensors", "x.npz", "model/"])
def test_get_of_160_mib_adds_under_40_mib_of_memory(address_flag, large_value, tmp_path, file):
    assert int(run_python(GET_AND_PRINT_PEAK, f"{tmp_path}/{file}", address_flag).split()[-1]) < 40 << 20
    assert_file_holds(tmp_path / file, large_value)


@pytest.mark.parametrize("event", ["replaced", "terminated"])
def test_streamed_get_writes_one_version_or_nothing(server, client, large_value, tmp_path, event):
    (path := tmp_path / "x.safetensors").write_bytes(b"existing")
    with SlowRelay(server.address) as relay:
        # The first batch is 16 MiB, so w4 is requested after the event.
        command = [*COMMAND, "get", "x", path, "--select=w[0-4]", "--transport=tcp", "--address", relay.address]
        with subprocess.Popen(command, env=make_environment(TENSORFERRY_TOKEN=server.token)) as process:
            wait_until(lambda: relay.moved > 1 << 20)
            assert len(os.listdir(tmp_path)) == 2
            if event == "replaced":
                client.put({"w4": np.zeros(1 << 22, np.uint8)}, name="x")
            else:
                process.terminate()
    assert os.listdir(tmp_path) == [path.name]
    if event == "replaced":
        assert_file_holds(path, {f"w{index}": large_value[f"w{index}"] for index in range(5)})
    else:
        assert (process.returncode, path.read_bytes()) == (130, b"existing")


def test_reader_streams_sharded_value_as_whole_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_STREAMING_THRESHOLD_BYTES", 0)
    with ferry.Server(read_token="reader") as server, ferry.connect(server.address) as client:
        for rank in range(2):
            shards = {"w": ferry.Shard(TIED[rank : rank + 1], (rank, 0), TIED.shape), "bias": TIED[0]}
            client.put(shards, name="x", version=1, rank=rank, world_size=2)
        arguments = ["x", f"{tmp_path}/x.safetensors", "--address", server.address]
        CliRunner(env={"TENSORFERRY_TOKEN": "reader"}).invoke(transfer.get, arguments, catch_exceptions=False)
    assert_file_holds(tmp_path / "x.safetensors", {"w": TIED, "bias": TIED[0]})
