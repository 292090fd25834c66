"""Model directories and PyTorch files, against transformers and PyTorch."""

import json
import os
import pathlib
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry as ferry
from tensorferry.files.model_directory import plan_shards
from tests.support import run_python

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def model():
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=99, n_positions=8)
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config).to(torch.bfloat16).eval()


def assert_loads_in_transformers(directory, model):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values()), report
    tokens = torch.arange(5)[None]
    assert loaded.dtype == torch.bfloat16 and torch.equal(loaded(tokens).logits, model(tokens).logits)


def make_weights(count, fill=0):
    return {f"w{index}": np.full(4, fill + index, np.int8) for index in range(count)}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(("source_size", "copy_size"), [(4000, None), (10**9, 3000)])
def test_transformers_directory_round_trips_through_server(tmp_path, model, source_size, copy_size):
    model.save_pretrained(tmp_path / "source", max_shard_size=source_size)
    with ferry.Server() as server, ferry.connect(server.address) as client:
        client.put(ferry.load_file(tmp_path / "source"), name="model")
        ferry.save_file(f"{tmp_path}/copy/", client.get("model"), max_shard_size=copy_size)
    assert (tmp_path / "source" / INDEX).exists() != (tmp_path / "copy" / INDEX).exists()
    assert (tmp_path / "copy/config.json").read_bytes() == (tmp_path / "source/config.json").read_bytes()
    assert_loads_in_transformers(tmp_path / "copy", model)


def test_state_dict_with_tied_weights_is_written_beside_existing_config(tmp_path, model):
    model.config.save_pretrained(tmp_path)
    ferry.save_file(tmp_path, model.state_dict(), max_shard_size=5000)
    assert_loads_in_transformers(tmp_path, model)
    loaded = ferry.load_file(tmp_path / INDEX, to="torch")
    assert list(loaded) == list(model.state_dict())
    torch.testing.assert_close(dict(loaded), dict(model.state_dict()), rtol=0, atol=0)


def test_directory_of_pytorch_shards_linked_from_cache_is_read(tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    weight_map = {key: f"pytorch_model-0000{number}-of-00002.bin" for number, key in enumerate("ab", 1)}
    for key, name in weight_map.items():
        torch.save({key: torch.tensor([ord(key)])}, tmp_path / key)
        (snapshot / name).symlink_to(f"../{key}")
    (snapshot / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}), "utf-8-sig")
    assert {key: array.tolist() for key, array in ferry.load_file(snapshot).items()} == {"a": [97], "b": [98]}


def test_overwriting_removes_stale_weights_and_keeps_other_files(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    for count, limit, file_count in [(1, None, 1), (4, 4, 5), (4, 8, 3), (2, None, 1)]:
        ferry.save_file(tmp_path, make_weights(count, file_count), max_shard_size=limit)
        assert len(os.listdir(tmp_path)) == file_count + 1
        assert ferry.encode(dict(ferry.load_file(tmp_path))) == ferry.encode(make_weights(count, file_count))


def test_failed_or_interrupted_write_preserves_directory(tmp_path, monkeypatch):
    ferry.save_file(tmp_path, make_weights(2), max_shard_size=4)
    before, rename = read_files(tmp_path), pathlib.Path.rename
    with pytest.raises(ferry.Unsupported, match="complex128"):
        ferry.save_file(tmp_path, make_weights(2, 1) | {"z": np.zeros(1, complex)}, max_shard_size=4)
    for rename_count in range(6):
        countdown = iter(range(rename_count, -99, -1))

        def rename_then_interrupt(source, destination, countdown=countdown):
            rename(source, destination)
            if next(countdown) == 0:
                raise KeyboardInterrupt

        monkeypatch.setattr(pathlib.Path, "rename", rename_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            ferry.save_file(tmp_path, make_weights(2, 1), max_shard_size=4)
        assert read_files(tmp_path) == before


def test_stored_metadata_cannot_choose_file_names(tmp_path):
    state_dict = torch.nn.Linear(1, 1).state_dict()
    state_dict._metadata["__config_files__"] = {"../escaped": "", "modeling.py": "", "config.json": "{}"}
    ferry.save_file(f"{tmp_path}/model/", state_dict)
    assert {path.name for path in tmp_path.rglob("*")} == {"model", "config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ({"weight_map": {"w0": "absent.safetensors"}}, "'absent.safetensors' is missing"),
        ({"weight_map": {"w0": "../outside.safetensors"}}, "outside its directory"),
        ({"weight_map": {"w0": "TMP/outside.safetensors"}}, "outside its directory"),
        ({"weight_map": {"w9": "shard.safetensors"}}, "assigns 'w9' to shard.safetensors"),
        ({"weight_map": {"w0": INDEX}}, INDEX),
        ({"weight_map": {"w0": 1}}, "weight_map"),
        ({"weight_map": {}}, "weight_map"),
        ([], "weight_map"),
    ],
)
def test_invalid_index_is_rejected(tmp_path, index, cause):
    (directory := tmp_path / "model").mkdir()
    for path in (tmp_path / "outside.safetensors", directory / "shard.safetensors"):
        ferry.save_file(path, make_weights(1))
    (directory / INDEX).write_text(json.dumps(index).replace("TMP", str(tmp_path)))
    with pytest.raises(ferry.InvalidArgument, match=f"cannot read {directory}: .*{cause}"):
        ferry.load_file(directory)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 20)), st.integers(1, 30))
def test_plan_shards_keeps_order_and_fills_each_shard_up_to_limit(sizes, limit):
    groups = plan_shards(dict(enumerate(sizes)), limit)
    assert [key for group in groups for key in group] == [*range(len(sizes))]
    totals = [sum(sizes[key] for key in group) for group in groups]
    assert all(total <= limit or len(group) == 1 for total, group in zip(totals, groups, strict=True))
    assert all(total + sizes[following[0]] > limit for total, following in zip(totals, groups[1:], strict=False))


def test_resharding_allocates_about_one_tensor(tmp_path):
    program = """
import sys, tracemalloc, numpy, tensorferry as ferry, tensorferry.files.model_directory
tracemalloc.start()
# Each tensor needs a contiguous copy of 4 MiB before it can be written.
weights = {str(index): numpy.broadcast_to(numpy.uint8(index), 1 << 22) for index in range(16)}
ferry.save_file(sys.argv[1] + "/a", weights, max_shard_size=1 << 23)
ferry.save_file(sys.argv[1] + "/b", ferry.load_file(sys.argv[1] + "/a"), max_shard_size=1 << 22)
print(tracemalloc.get_traced_memory()[1])
"""
    assert 1 << 22 < int(run_python(program, tmp_path)) < 1 << 23


def test_training_checkpoint_interoperates_with_torch(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    optimizer = torch.optim.AdamW(module.parameters())
    module(torch.randn(4, 2).bfloat16()).sum().backward()
    optimizer.step()
    checkpoint = {"model": module.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}
    torch.save(checkpoint, tmp_path / "reference.pth")
    loaded = ferry.load_file(tmp_path / "reference.pth")
    assert type(loaded["model"]["0.weight"]) is np.ndarray
    ferry.save_file(tmp_path / "written.pt", ferry.decode(ferry.encode(loaded)))
    restored = torch.load(tmp_path / "written.pt", weights_only=True)
    assert ferry.encode(restored) == ferry.encode(checkpoint) and restored["model"]._metadata
    ferry.save_file(tmp_path / "flat.safetensors", loaded, flatten=True)
    assert "optimizer.state.0.exp_avg" in ferry.load_file(tmp_path / "flat.safetensors")


def test_pytorch_file_with_code_is_rejected_without_running_it(tmp_path, monkeypatch):
    class PickleProbe:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    for value, cause in [(PickleProbe(), "mkdir"), (torch.nn.Linear(1, 1), "Linear, which .*state_dict")]:
        torch.save(value, tmp_path / "x.pt")
        with pytest.raises(ferry.Unsupported, match=cause):
            ferry.load_file(tmp_path / "x.pt")
    assert not (tmp_path / "unpickled").exists()


def test_pytorch_errors_name_the_cause(tmp_path, monkeypatch):
    with pytest.raises(ferry.Unsupported, match="weights_only loader would refuse"):
        ferry.save_file(tmp_path / "x.pt", {"a": ferry.DEAD})
    torch.save(torch.ones(99), tmp_path / "x.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ferry.Unsupported, match=r"before PyTorch 1\.6"):
        ferry.load_file(tmp_path / "x.pt")
    torch.save(torch.ones(99), tmp_path / "x.pt")
    for content in ((tmp_path / "x.pt").read_bytes()[:-99], b"GGUF model"):
        (tmp_path / "x.bin").write_bytes(content)
        with pytest.raises(ferry.DecodeError, match=r"truncated, corrupt or not a file that torch\.save wrote"):
            ferry.load_file(tmp_path / "x.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ferry.MissingDependency, match="pip install torch"):
        ferry.load_file(tmp_path / "x.pt")


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "pt", "pb"])
def test_save_file_keeps_storage_resizable_and_refuses_dtype_metadata(tmp_path, suffix):
    tensor, path = torch.ones(3), tmp_path / f"state.{suffix}"
    ferry.save_file(path, {"a": tensor})
    assert tensor.untyped_storage().resizable()
    with pytest.raises(ferry.Unsupported, match="its metadata"):
        ferry.save_file(path, {"a": np.zeros(3, np.dtype("u1", metadata={"unit": "m"}))})
