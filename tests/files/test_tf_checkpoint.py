"""Checkpoints and SavedModels that TensorFlow writes."""

import itertools
import random
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tensorferry as ferry
from fuzz import files as fuzz_files
from tensorferry.files import tensor_bundle
from tensorferry.values import dtypes
from tests.support import make_random_bytes, run_python

SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


def save_tensors(prefix, entries):
    """Write `(name, shape_and_slice, tensor)` triples with TensorFlow's own op."""
    names, slices, tensors = zip(*entries, strict=True)
    tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=names, shape_and_slices=slices, tensors=list(tensors))
    return prefix


def test_every_dtype_is_read_bit_for_bit(tmp_path):
    expected = {"strings": np.array([[b"", b"a\0"], [b"\xff" * 200, b"b" * 70000]], object)}
    expected |= {"no strings": np.empty((0, 2), object), "no floats": np.zeros((3, 0)), "重み": np.array(1.5)}
    expected["large"] = make_random_bytes(1 << 20).view(np.float32)
    for dtype_info in dtypes.BY_TF_ENUM.values():
        if dtype_info.itemsize:
            mask = 1 if dtype_info.kind == "bool" or dtype_info.bits < 8 else 255
            expected[dtype_info.name] = (make_random_bytes(6 * dtype_info.itemsize) & mask).view(dtype_info.numpy)
    entries = [(name, "", ferry.convert(array, "tensorflow")) for name, array in expected.items()]
    loaded = ferry.load_file(save_tensors(tmp_path / "all", entries))
    assert loaded.keys() == expected.keys()
    assert all(ferry.encode(loaded[name]) == ferry.encode(array) for name, array in expected.items())


def test_index_with_several_blocks_is_read(tmp_path):
    names = [f"{index:04}/{'x' * 900}" for index in range(400)]
    save_tensors(tmp_path / "many", [(name, "", np.int32(index)) for index, name in enumerate(names)])
    assert (tmp_path / "many.index").stat().st_size > 1 << 18
    assert ferry.load_file(tmp_path / "many") == dict(zip(names, range(400), strict=True))


@pytest.mark.parametrize("seed", range(6))
def test_partitioned_variables_in_several_shards_are_assembled(tmp_path, seed):
    rng = random.Random(seed)
    row_count = rng.choice([5, 200, 20000])
    bounds = [0, *sorted(rng.sample(range(1, row_count), 3)), row_count]
    numbers = np.arange(row_count * 3, dtype=np.int32).reshape(-1, 3)
    strings = np.array([b"%d" % index for index in range(row_count)], object)
    prefixes = []
    for start, end in itertools.pairwise(bounds):
        rows = f"{start},{end - start}"
        entries = [
            ("rows", f"{row_count} 3 {rows}:-", numbers[start:end]),
            ("tiles", f"{row_count} 3 {rows}:0,1", numbers[start:end, :1]),
            ("tiles", f"{row_count} 3 {rows}:1,2", numbers[start:end, 1:]),
            ("strings", f"{row_count} {rows}", strings[start:end]),
        ]
        prefixes.append(str(save_tensors(tmp_path / f"part{start}", entries)))
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=prefixes, destination_prefix=str(tmp_path / "x"), delete_old_dirs=False
    )
    assert len(list(tmp_path.glob("x.data-*-of-00004"))) == 4
    loaded = {name: array.tolist() for name, array in ferry.load_file(tmp_path / "x").items()}
    assert loaded == {"rows": numbers.tolist(), "tiles": numbers.tolist(), "strings": strings.tolist()}


@pytest.mark.parametrize(("extents", "cause"), [(["0,2"], "hold 2 elements"), (["0,2", "1,2"], "overlap")])
def test_slices_that_do_not_tile_their_tensor_are_rejected(tmp_path, extents, cause):
    save_tensors(tmp_path / "x", [("w", f"4 {extent}", np.ones(2)) for extent in extents])
    with pytest.raises(ferry.DecodeError, match=f"partitioned tensor 'w': .*{cause}"):
        ferry.load_file(tmp_path / "x")


def test_checkpoint_is_found_from_any_of_its_paths_without_tensorflow(tmp_path):
    weight = tf.Variable(np.arange(600, dtype=np.float32))
    checkpoint = tf.train.Checkpoint(weight=weight)
    policy = tf.train.experimental.MaxShardSizePolicy(1000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    checkpoint.save(tmp_path / "run/model.ckpt", options)
    weight.assign_add(np.ones(600))
    checkpoint.save(tmp_path / "run/model.ckpt", options)
    directory = (tmp_path / "run").rename(tmp_path / "moved")
    shards = sorted(directory.glob("model.ckpt-2.data-*"))
    assert len(shards) > 2
    reader = tf.train.load_checkpoint(str(directory / "model.ckpt-2"))
    for path in (directory, directory / "model.ckpt-2", directory / "model.ckpt-2.index", shards[1]):
        loaded = ferry.load_file(path)
        assert {*loaded, *loaded._metadata} == reader.get_variable_to_shape_map().keys()
        assert all(np.array_equal(array, reader.get_tensor(name)) for name, array in loaded.items())
    assert ferry.load_file(directory / "model.ckpt-1", to="torch")[f"weight{SUFFIX}"].tolist() == [*range(600)]
    program = "import sys, tensorferry; print(len(tensorferry.load_file(sys.argv[1])), 'tensorflow' in sys.modules)"
    assert run_python(program, directory) == "2 False\n"
    (directory / "checkpoint").write_text('model_checkpoint_path: "/elsewhere/model.ckpt-9"')
    with pytest.raises(ferry.DecodeError, match=r"'/elsewhere/model\.ckpt-9', which is not beside it"):
        ferry.load_file(directory)
    (directory / "checkpoint").unlink()
    with pytest.raises(ferry.InvalidArgument, match="2 checkpoints"):
        ferry.load_file(directory)


def test_iterator_state_is_read_as_opaque_variant(tmp_path):
    iterator = iter(tf.data.Dataset.range(5).shuffle(3))
    prefix = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "x"))
    ((name, state),) = ferry.load_file(prefix).items()
    (expected,) = tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[tf.variant])
    assert (state.type_name, state.shape) == ("tensorflow::Iterator", tuple(expected.shape))
    assert tf.io.parse_tensor(ferry.encode(state), tf.variant).shape == expected.shape


def test_saved_model_variables_are_read_and_convert_to_safetensors(tmp_path):
    module = tf.Module()
    module.kernel = tf.Variable([[1.0, 2.0]])
    tf.saved_model.save(module, str(tmp_path / "model"))
    for path in (tmp_path / "model", tmp_path / "model/saved_model.pb", tmp_path / "model/variables"):
        ferry.save_file(tmp_path / "x.safetensors", ferry.load_file(path))
        assert ferry.load_file(tmp_path / "x.safetensors")[f"kernel{SUFFIX}"].tolist() == [[1, 2]]
    shutil.copy(tmp_path / "model/saved_model.pb", tmp_path / "graph.pb")
    with pytest.raises(ferry.DecodeError, match="another message such as a GraphDef"):
        ferry.load_file(tmp_path / "graph.pb")
    shutil.rmtree(tmp_path / "model/variables")
    with pytest.raises(ferry.InvalidArgument, match=r"SavedModel's tensors are in .*variables\.index"):
        ferry.load_file(tmp_path / "model/saved_model.pb")


def test_every_corrupt_or_missing_byte_is_detected(tmp_path):
    prefix = save_tensors(tmp_path / "x", [("a", "", np.arange(3, dtype=np.int32)), ("b", "", [b"cd", b"e"])])
    expected = ferry.encode(ferry.load_file(prefix))
    data_path, index_path = tmp_path / "x.data-00000-of-00001", tmp_path / "x.index"
    for path in (data_path, index_path):
        original = path.read_bytes()
        for position in range(len(original)):
            location = f"'a' at offset 0 of {path.name}" if position < 12 else f"'b' at offset 12 of {path.name}"
            for content in (
                original[:position],
                original[:position] + bytes([original[position] ^ 1]) + original[position + 1 :],
            ):
                path.write_bytes(content)
                try:
                    # Only the index's padding and its unused metaindex block have no effect.
                    assert ferry.encode(ferry.load_file(prefix)) == expected and path == index_path
                except ferry.DecodeError as error:
                    assert (location if path == data_path else path.name) in str(error)
        path.write_bytes(original)
    data_path.unlink()
    with pytest.raises(ferry.InvalidArgument, match=f"{data_path.name}: No such file"):
        ferry.load_file(prefix)


def test_corruption_of_large_tensor_is_detected(tmp_path):
    save_tensors(tmp_path / "x", [(name, "", np.zeros(1 << 19, np.uint8)) for name in "abcd"])
    with (tmp_path / "x.data-00000-of-00001").open("r+b") as file:
        file.seek(3 << 19)
        file.write(b"\1")
    with pytest.raises(ferry.DecodeError, match=f"'d' at offset {3 << 19} .*checksum"):
        ferry.load_file(tmp_path / "x")


def test_entries_that_share_bytes_are_rejected():
    table, data = fuzz_files.make_bundle()
    table |= {b"copy%d" % index: table[b"floats"] for index in range(2)}
    with pytest.raises(ferry.DecodeError, match="same bytes"):
        tensor_bundle.read_tensors(table, "x", lambda name: memoryview(data))
