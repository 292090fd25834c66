"""`get_spec`, `select=`, `subset=`, `rename=`, `cast="out"` and `iter_tensors`."""

import asyncio
import collections
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry
from tensorferry.memory import buffers, pool
from tensorferry.sharding import plans
from tests.sharding.support import assert_same_bits, make_random_index, split_rows

Pair = collections.namedtuple("Pair", "left right")


def make_model(seed=0):
    rng = np.random.default_rng(seed)
    layers = [{"w": rng.random((256, 256), np.float32), "b": rng.random(256)} for _ in range(4)]
    return {"embed": rng.random((1000, 128), np.float32), "layers": layers, "step": seed}


def make_mixed_value():
    return {
        "pair": Pair(np.arange(50_000), "text"),
        "strings": np.array([b"a", b"bc"], object),
        "long": "x" * 100_000,
        "ragged": ferry.Ragged(np.arange(5), np.array([0, 2, 5])),
        "numbers": [*range(100)],
        "many numbers": [*range(100_000)],
        "empty": np.zeros((0, 3)),
        "scalar": np.array(2.5, ml_dtypes.bfloat16),
    }


@pytest.mark.parametrize(
    "value", [make_mixed_value(), np.zeros((300, 300)), np.ones(2), None, 7, np.array([b"x" * 99_999], object), {}]
)
def test_spec_and_whole_selection_match_a_plain_get(client, value):
    handle = client.put(value)
    assert client.get_spec(handle) == ferry.spec(client.get(handle))
    assert ferry.encode(client.get(handle, select=[()])) == ferry.encode(value)


def test_selection_keeps_the_nesting_and_moves_only_its_bytes(client):
    model = make_model()
    client.put(model, name="model")
    before = client.bytes_moved
    assert client.get_spec("model")["layers"][0]["w"] == ferry.Spec("float32", (256, 256))
    assert client.bytes_moved - before < 2000
    result = client.get("model", select=["step", ("layers", -1)])
    assert client.bytes_moved - before < 1.05 * 256 * 256 * 4
    assert ferry.encode(result) == ferry.encode({"layers": {3: model["layers"][3]}, "step": 0})
    assert not result["layers"][3]["w"].flags.writeable
    biases = client.get("model", select=lambda path: path[-1] == "b", to="torch")
    assert [[*layer] for layer in biases["layers"]] == [["b"]] * 4
    assert_same_bits(biases["layers"][2]["b"], model["layers"][2]["b"])


def test_random_slices_match_numpy(client):
    rng = np.random.default_rng(0)
    array = rng.random((40, 300, 100), np.float32)
    handle = client.put({"a": array})
    for index in [np.s_[..., 1:99], np.s_[:, 7], *(make_random_index(rng, array.shape) for _ in range(40))]:
        before = client.bytes_moved
        assert_same_bits(client.get(handle, select={"a": index})["a"], array[index])
        assert client.bytes_moved - before < array[index].nbytes + 2000
        out = {"a": np.zeros(array[index].shape[::-1], np.float32).T}
        assert_same_bits(client.get(handle, select={"a": index}, out=out)["a"], array[index])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"select": ["embed", "nope", ("layers", 9)]}, ferry.NotFound, r"\['nope'\], \['layers'\]\[9\]"),
        ({"select": lambda path: False}, ferry.NotFound, "every path"),
        ({"select": {"embed": np.s_[900:1100]}}, ferry.InvalidArgument, r"\['embed'\].*out of range.*1000"),
        ({"select": {"embed": np.s_[0, 128]}}, ferry.InvalidArgument, "out of range for axis 1"),
        ({"select": {"embed": np.s_[::-1]}}, ferry.InvalidArgument, "positive step"),
        ({"select": {"embed": np.s_[0, 0, 0]}}, ferry.InvalidArgument, "too many"),
        ({"select": {"step": np.s_[:1]}}, ferry.InvalidArgument, r"\['step'\].*only a dense tensor"),
        ({"select": 3}, ferry.InvalidArgument, "select= takes"),
        ({"rename": lambda key: "same"}, ferry.InvalidArgument, "both of"),
        ({"subset": True}, ferry.InvalidArgument, "needs out="),
        ({"cast": "out"}, ferry.InvalidArgument, "needs out="),
    ],
)
def test_invalid_options_name_the_cause(client, options, error, message):
    with pytest.raises(error, match=message):
        client.get(client.put(make_model()), **options)


@pytest.mark.parametrize("key", ["ragged", "numbers", "many numbers"])
def test_composite_or_packed_list_is_selected_only_whole(client, key):
    with pytest.raises(ferry.InvalidArgument, match="only be selected whole"):
        client.get(client.put(make_mixed_value()), select=[(key, 0)])


def test_subset_rename_and_cast_fill_a_different_state_dict(client):
    stored = {f"_orig_mod.{key}": torch.rand(200, 200) for key in "abc"} | {"step": 3}
    out = {"c": torch.zeros(200, 200, dtype=torch.bfloat16), "a": torch.zeros(200, 200), "step": 0}
    options = {"subset": True, "rename": lambda key: key.removeprefix("_orig_mod."), "cast": "out"}
    assert client.get(client.put(stored), out=out, **options) is out
    assert torch.equal(out["c"], stored["_orig_mod.c"].bfloat16())
    assert torch.equal(out["a"], stored["_orig_mod.a"])
    assert out["step"] == 3


def test_rename_leaves_the_metadata_of_a_state_dict_unchanged(client):
    state = torch.nn.Linear(2, 2).state_dict()
    result = client.get(client.put(state), rename={"weight": "w", "bias": "b"}.__getitem__)
    assert ([*result], result._metadata) == (["w", "b"], state._metadata)


def test_list_with_no_tensor_is_replaced_whole(client):
    out = {"groups": [{"lr": 1.0}], "w": np.zeros(2)}
    client.get(client.put({"groups": [{"eps": 2.0}, {}], "w": np.ones(2)}), out=out, cast="out")
    assert out["groups"] == [{"eps": 2.0}, {}]


def test_planned_read_fills_strings_composites_and_scalars(client):
    value, out = make_mixed_value(), make_mixed_value()
    out["pair"].left[:], out["strings"][:], out["ragged"].values[:], out["long"], out["numbers"] = 0, b"", 0, "", []
    assert ferry.encode(client.get(client.put(value | {"more": 1}), out=out, subset=True)) == ferry.encode(value)


def test_target_tied_to_a_filled_one_counts_as_filled(client):
    value, tied = {"embed": np.arange(50_000.0)}, np.zeros(50_000)
    out = {"head": tied[:], "embed": tied}
    assert client.get(client.put(value), out=out) is out
    assert_same_bits(tied, value["embed"])


def test_saved_model_fills_its_own_tied_model(client, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    saved, *models = (
        LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)) for _ in range(3)
    )
    saved.save_pretrained(tmp_path)
    value = ferry.load_file(tmp_path)
    assert "lm_head.weight" not in value
    client.get(client.put(value), out=models[0].state_dict())
    ferry.copy_into(models[1].state_dict(), value)
    for model in models:
        assert all(torch.equal(tensor, saved.state_dict()[key]) for key, tensor in model.state_dict().items())


def test_mismatch_lists_missing_and_extra_keys_together(client):
    out = {key: np.zeros(2) for key in ("a", "x", "y")}
    with pytest.raises(ferry.Mismatch, match=r"target lacks the keys \['b'\], \['c'\]; .* keys \['x'\], \['y'\]"):
        client.get(client.put({key: np.ones(2) for key in "abc"}), out=out)
    assert not out["a"].any()


def test_refused_contents_leave_every_target_unchanged(client, monkeypatch):
    monkeypatch.setattr(plans, "BATCH_BYTES", 100)
    handle = client.put({"a": np.ones(20_000), "b": np.full(20_000, 2.0), "c": np.full(20_000, 1e9)})
    out = {key: np.zeros(20_000, np.float16) for key in "abc"}
    with pytest.raises(ferry.CastError, match=r"\['c'\]"):
        client.get(handle, out=out, cast="out")
    assert not any(array.any() for array in out.values())
    out = {"a": np.zeros(20_000), "b": (tied := np.zeros(20_000)), "c": tied}
    with pytest.raises(ferry.Mismatch, match="tied"):
        client.get(handle, out=out, subset=True)
    assert not any(array.any() for array in out.values())


def test_cast_and_iteration_need_memory_for_one_batch(client, monkeypatch):
    monkeypatch.setattr(plans, "BATCH_BYTES", 1 << 20)
    # tracemalloc does not see the pool's own mappings.
    monkeypatch.setattr(pool, "allocate_pooled", buffers.allocate)
    handle = client.put({str(index): np.full(1 << 18, index, np.float32) for index in range(32)}).wait()
    out = {str(index): np.zeros(1 << 18, np.float16) for index in range(32)}
    tracemalloc.start()
    try:
        client.get(handle, out=out, cast={"float32": "float16"})
        assert [(key, tensor[-1]) for key, tensor in client.iter_tensors(handle)] == [(str(i), i) for i in range(32)]
        assert 1 << 20 < tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()
    assert [array[-1] for array in out.values()] == [*range(32)]


def test_iteration_reads_one_version_while_the_name_is_republished(client, monkeypatch):
    monkeypatch.setattr(plans, "BATCH_BYTES", 1 << 16)
    model = make_model()
    client.put(model, name="model")
    items = []
    for item in client.iter_tensors("model", to="torch"):
        items.append(item)
        client.put(make_model(1), name="model")
    assert [key for key, _ in items] == ["embed", *(("layers", index, key) for index in range(4) for key in "wb")]
    assert_same_bits(items[0][1], model["embed"])
    assert_same_bits(items[-1][1], model["layers"][3]["b"])


def test_version_is_found_while_its_name_or_a_handle_holds_it(client):
    first = client.put(1, name="n", version=1)
    client.put(2, name="n", version=5)
    assert [client.get(client.lookup("n", version=version)) for version in (1, 5)] == [1, 2]
    first.release()
    for version in (1, 3):
        with pytest.raises(ferry.StaleVersion, match=f"version {version}"):
            client.lookup("n", version=version, timeout=5)
    with pytest.raises(ferry.NotFound):
        client.lookup("n", version=6)
    with pytest.raises(ferry.Timeout):
        client.lookup("n", version=6, timeout=0.01)


def test_asyncio_client_writes_shards_and_reads_parts(server, transport):
    array = np.random.default_rng(0).random((400, 400))

    async def main():
        async with ferry.aio.connect(server.address, transport=transport) as client:
            lookup = asyncio.create_task(client.lookup("w", version=2, timeout=10))
            options = {"name": "w", "version": 2, "world_size": 2}
            await asyncio.gather(*(client.put({"a": split_rows(array, r, 2)}, rank=r, **options) for r in range(2)))
            handle = await lookup
            assert await client.get_spec(handle) == ferry.spec({"a": array})
            assert_same_bits((await client.get(handle, select={"a": np.s_[:, 5:9]}))["a"], array[:, 5:9])
            [(key, tensor)] = [item async for item in client.iter_tensors("w")]
            assert key == "a"
            assert_same_bits(tensor, array)

    asyncio.run(main())


def test_header_travels_once_for_repeated_reads_of_a_version(connect):
    client, value = connect(transport="tcp"), {f"tensor {index}": np.full(16, index) for index in range(2000)}
    client.put(value, name="weights")
    client.get_spec("weights")
    initial_bytes = client.bytes_moved
    assert client.get("weights", select=["tensor 7"])["tensor 7"][0] == 7
    assert client.bytes_moved - initial_bytes < 2000
    client.put({"tensor 7": np.zeros(3)}, name="weights")
    assert client.get("weights", select=["tensor 7"])["tensor 7"].shape == (3,)


@pytest.mark.parametrize("options", [{}, {"rank": 0, "world_size": 1}])
def test_changing_a_result_does_not_change_the_next_read(client, options):
    value = {"w": np.ones(20_000), "ids": [*range(100)], "text": np.array([b"a"], object)}
    handle = client.put(value, name="weights", version=1, **options)
    for _ in range(2):
        out = client.get(handle, out={"ids": None, "w": np.zeros(20_000)}, subset=True)
        selected = client.get(handle, select=["ids", "text"], writable=True)
        assert selected["text"].tolist() == [b"a"]
        selected["text"][0] = b"b"
        for result in (out, selected, client.get_spec(handle)):
            assert result["ids"] == value["ids"]
            result["ids"].clear()
