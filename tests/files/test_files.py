import io
import math
import os
import random
import stat
import zipfile

import ml_dtypes
import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.cli import spec_tree
from tensorferry.files import access
from tensorferry.files.flat_dicts import attach_metadata
from tensorferry.files.safetensors import _SAFETENSORS_DTYPES
from tensorferry.values import dtypes
from tests.support import make_random_bytes, run_python

SUFFIXES = [".safetensors", ".npy", ".npz", ".pb"]


def write_and_read(path, value):
    is_lone = type(value) is np.ndarray and path.suffix in (".safetensors", ".npz")
    ferry.save_file(path, {"x": value} if is_lone else value)
    return ferry.load_file(path)


def get_dtype_shape_bytes(array):
    return array.dtype, array.shape, array.tobytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_dtype_round_trips_or_is_rejected(tmp_path, suffix):
    supported = set()
    for dtype_info in (dtype_infos := [dtype_info for dtype_info in dtypes.ALL if dtype_info.itemsize]):
        raw = make_random_bytes(12 * dtype_info.itemsize) & (
            1 if dtype_info.kind == "bool" or dtype_info.bits < 8 else 255
        )
        matrix = raw.view(dtype_info.numpy).reshape(3, 4)
        try:
            for array in (matrix, matrix.T, matrix[::-1, ::2], matrix[1, 1, ...], matrix[:0]):
                loaded = write_and_read(tmp_path / f"x{suffix}", array)
                assert get_dtype_shape_bytes(
                    loaded["x"] if isinstance(loaded, dict) else loaded
                ) == get_dtype_shape_bytes(array), dtype_info
            supported.add(dtype_info.name)
        except ferry.Unsupported as error:
            assert dtype_info.name in str(error)
    assert {"bool", "uint64", "float16", "float64", "complex64"} <= supported
    assert ({"bfloat16", "float8_e4m3fn", "float8_e5m2"} <= supported) == (suffix in (".safetensors", ".pb"))
    assert suffix != ".pb" or len(supported) == len(dtype_infos)


def test_safetensors_files_interoperate_with_torch(tmp_path):
    import safetensors.torch
    import torch

    names = ["bfloat16", "float32", "int16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
    state = {name: torch.from_numpy(make_random_bytes(24, len(name))).view(getattr(torch, name)) for name in names}
    safetensors.torch.save_file(state, tmp_path / "theirs.safetensors", {"format": "pt", "note": "é\n"})
    ours = ferry.load_file(tmp_path / "theirs.safetensors")
    assert {key: get_dtype_shape_bytes(ours[key]) for key in ours} == {
        key: get_dtype_shape_bytes(ferry.convert(state[key], "numpy")) for key in state
    }
    ferry.save_file(tmp_path / "ours.safetensors", ferry.decode(ferry.encode(ours)))
    with safetensors.safe_open(tmp_path / "ours.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "note": "é\n"}
        for key, tensor in state.items():
            assert get_dtype_shape_bytes(ferry.convert(file.get_tensor(key), "numpy")) == get_dtype_shape_bytes(
                ferry.convert(tensor, "numpy")
            )


@pytest.mark.parametrize("seed", range(5))
def test_safetensors_writer_matches_library_bytes(tmp_path, seed):
    import safetensors

    rng, names = random.Random(seed), [*_SAFETENSORS_DTYPES.values()] * 2
    rng.shuffle(names)
    arrays, specs = {}, {}
    for index, name in enumerate(names):
        key, dtype = (
            "".join(rng.choices('aZ."\\\n\x1f\x7fé\uffff\U0001f600', k=3)) + str(index),
            dtypes.BY_NAME[name].numpy,
        )
        shape = rng.choice([(0, 3), (5,), (2, 3), *[()] * (not name.startswith("float4"))])
        raw = make_random_bytes(math.prod(shape) * dtype.itemsize, index) & (1 if name == "bool" else 255)
        arrays[key] = raw.view(dtype).reshape(shape)
        specs[key] = safetensors.TensorSpec(dtype=name, shape=shape, data_ptr=raw.ctypes.data, data_len=raw.nbytes)
    metadata = {"é\n": '"'} if seed % 2 else None
    safetensors.serialize_file(specs, tmp_path / "theirs", metadata)
    ferry.save_file(tmp_path / "ours", attach_metadata(arrays, {"__metadata__": metadata}), format="safetensors")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_a_file_with_metadata_loads_as_a_state_dict(tmp_path):
    import safetensors.torch
    import torch

    source, loaded, filled = (torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)) for _ in range(3))
    safetensors.torch.save_file(source.state_dict(), tmp_path / "m.safetensors", {"format": "pt"})
    with ferry.Server() as server, ferry.connect(server.address) as client:
        client.put(ferry.load_file(tmp_path / "m.safetensors"), name="m")
        loaded.load_state_dict(client.get("m", to="torch"))
        client.get("m", out=filled.state_dict())
        client.put(source.state_dict(), name="m")
        assert write_and_read(tmp_path / "m.safetensors", client.get("m")).keys() == source.state_dict().keys()
    assert torch.equal(loaded[0].weight, source[0].weight) and torch.equal(filled[0].weight, source[0].weight)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_write_keeps_tied_tensors_and_unusual_keys(tmp_path, suffix):
    tied = np.arange(6.0)
    value = dict.fromkeys(["file", "allow_pickle", "a", "a.npy", "layer/0", "", "重み"], tied)
    loaded = write_and_read(tmp_path / f"x{suffix}", value)
    assert {key: get_dtype_shape_bytes(array) for key, array in loaded.items()} == dict.fromkeys(
        value, get_dtype_shape_bytes(tied)
    )


def test_npy_and_npz_files_interoperate_with_numpy(tmp_path):
    arrays = {"big": np.arange(4, dtype=">i4"), "columns": np.asfortranarray(np.eye(2, 3)), "text": np.array(["é", ""])}
    np.savez_compressed(tmp_path / "theirs.npz", **arrays)
    np.save(tmp_path / "theirs.npy", arrays["columns"])
    assert ferry.load_file(tmp_path / "theirs.npy").tolist() == arrays["columns"].tolist()
    ferry.save_file(tmp_path / "ours.npz", ferry.decode(ferry.encode(ferry.load_file(tmp_path / "theirs.npz"))))
    with np.load(tmp_path / "ours.npz") as loaded:
        assert [loaded[key].tolist() for key in loaded] == [[0, 1, 2, 3], np.eye(2, 3).tolist(), ["é", ""]]


@pytest.mark.parametrize(
    ("suffix", "value", "cause"),
    [
        (".npy", {"a": np.zeros(1)}, "one dense tensor"),
        (".npy", np.array([b"a\0"], object), "drop the NUL"),
        (".npy", np.zeros(1, [("a", ml_dtypes.bfloat16, 2)]), "lose the dtype"),
        (".npy", np.array(["a\0"], "T"), "drop the NUL"),
        (".npz", {"a\0b": np.zeros(1)}, "cannot hold the key"),
        (".npz", {0: np.zeros(1)}, "string keys"),
        (".safetensors", {"step": 3}, "'step': 3"),
        (".safetensors", [np.zeros(1)], "flat dict"),
        (".safetensors", {"__metadata__": np.zeros(1)}, "reserves"),
        (".safetensors", attach_metadata({}, {"__metadata__": {"step": 3}}), "dict from str to str"),
        (".safetensors", {"w": np.zeros((), dtypes.BY_NAME["float4_e2m1fn_x2"].numpy)}, "rank 0"),
        (".safetensors", {"s": np.array([b"a"], object)}, r"\['s'\]: the format has no string"),
    ],
)
def test_write_rejects_value_that_format_would_change(tmp_path, suffix, value, cause):
    with pytest.raises(ferry.Unsupported, match=cause):
        ferry.save_file(tmp_path / f"x{suffix}", value)
    assert not os.listdir(tmp_path)


def test_read_rejects_npy_with_void_dtype(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(2, ml_dtypes.bfloat16))
    with pytest.raises(ferry.Unsupported, match="loses the dtype"):
        ferry.load_file(tmp_path / "x.npy")


def test_pickles_are_never_loaded(tmp_path):
    class PickleProbe:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.save(tmp_path / "x.npy", np.array([PickleProbe()]))
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    for name in ("x.npy", "x.npz"):
        with pytest.raises(ferry.DecodeError, match=r"(?i)object"):
            ferry.load_file(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_of_corrupt_file_raises_error_with_path(tmp_path, suffix):
    path, rng = tmp_path / f"x{suffix}", random.Random(0)
    write_and_read(path, np.arange(6.0))
    original = path.read_bytes()
    # A TensorProto that is cut between its fields is a valid one.
    for length in range(len(original) - 47 if suffix == ".pb" else 0, len(original)):
        path.write_bytes(original[:length])
        with pytest.raises(ferry.Error, match=f"cannot read {path}"):
            ferry.load_file(path)
    for _ in range(200):
        corrupted = bytearray(original)
        corrupted[rng.randrange(len(original))] = rng.randrange(256)
        path.write_bytes(corrupted)
        try:
            spec_tree.build_tree(access.read_spec(path))
        except ferry.Error as error:
            assert str(path) in str(error)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_writing_keeps_permissions_and_links(tmp_path, suffix):
    real, link, plain = tmp_path / f"real{suffix}", tmp_path / f"link{suffix}", tmp_path / "plain"
    plain.touch()
    write_and_read(real, np.zeros(1))
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o640)
    link.symlink_to(real)
    before = real.read_bytes()
    write_and_read(link, np.ones(1))
    assert link.is_symlink() and real.read_bytes() != before and stat.S_IMODE(real.stat().st_mode) == 0o640


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_past_file_size_limit_preserves_existing_file(tmp_path, suffix):
    program = """
import resource, sys, numpy, tensorferry
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
try:
    array = numpy.zeros(1 << 16)
    tensorferry.save_file(sys.argv[1], array if sys.argv[1].endswith(".npy") else {"x": array})
except tensorferry.Error as error:
    print(error)
"""
    (path := tmp_path / f"x{suffix}").write_bytes(b"existing")
    assert run_python(program, path).startswith(f"cannot write {path}")
    assert path.read_bytes() == b"existing" and os.listdir(tmp_path) == [path.name]


def test_unregistered_class_is_inspected_and_round_trips(tmp_path):
    program = """
import dataclasses, pathlib, sys, numpy, tensorferry as ferry
Step = dataclasses.make_dataclass("Step", ["reward"])
ferry.register(Step, name="agent.Step")
pathlib.Path(sys.argv[1]).write_bytes(ferry.encode(Step(numpy.zeros(2))))
"""
    run_python(program, path := tmp_path / "step.pb")
    tree = spec_tree.build_tree(access.read_spec(path))
    assert (tree["type"], tree["children"][0]["key"], tree["bytes"]) == ("agent.Step", ".reward", 16)
    ferry.save_file(tmp_path / "copy.pb", ferry.load_file(path))
    assert (tmp_path / "copy.pb").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".pt", ".tfrecord", ".index"])
@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS")]
)
def test_empty_file_and_lfs_pointer_errors_name_the_cause(tmp_path, suffix, content, cause):
    (path := tmp_path / f"x{suffix}").write_bytes(content)
    if (suffix, content) == (".tfrecord", b""):
        assert ferry.load_file(path).shape == (0,)
    else:
        with pytest.raises(ferry.DecodeError, match=f"cannot read {path}: .*{cause}"):
            ferry.load_file(path)


@pytest.mark.parametrize("name", ["safetensors", "npz", "pb", "pt"])
def test_stream_round_trips_with_format(name):
    stream = io.BytesIO()
    ferry.save_file(stream, {"w": np.arange(3.0)}, format=name)
    stream.seek(0)
    assert ferry.load_file(stream, format=name)["w"].tolist() == [0, 1, 2]
    with pytest.raises(ferry.InvalidArgument, match="a stream needs format="):
        ferry.load_file(stream)


def test_load_file_converts_casts_and_copies(tmp_path):
    import torch

    ferry.save_file(path := tmp_path / "X.SafeTensors", {"w": torch.arange(6.0).reshape(2, 3).T.requires_grad_()})
    assert not ferry.load_file(path)["w"].flags.writeable
    assert ferry.load_file(str(path), writable=True)["w"].flags.writeable
    tensor = ferry.load_file(path, to="torch", cast={"float32": "bfloat16"})["w"]
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [[0, 3], [1, 4], [2, 5]])
    tensor += 1
    assert ferry.load_file(path)["w"][0, 0] == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ferry.load_file(3), "path must be"),
        (lambda: ferry.load_file(__file__), "implies no format"),
        (lambda: ferry.load_file(__file__, format="csv"), "format must be one of"),
        (lambda: ferry.load_file("absent"), "cannot read absent: No such file"),
        (lambda: ferry.save_file("absent/x.index", {}), "only read"),
        (lambda: ferry.save_file("absent/x", {}), "a model directory ends in /"),
        (lambda: ferry.save_file("absent/x.npz", {}), "No such file"),
        (lambda: ferry.save_file("absent/x.npz", {}, max_shard_size=1), "needs a model directory"),
        (lambda: ferry.save_file("absent/x", {}, max_shard_size="5GB"), "max_shard_size must be an integer"),
    ],
)
def test_invalid_argument_error_names_the_cause(call, cause):
    with pytest.raises(ferry.InvalidArgument, match=cause):
        call()


def put_and_get(source, copy):
    with ferry.Server() as server, ferry.connect(server.address) as client:
        ferry.save_file(copy, client.get(client.put(ferry.load_file(source))))


def test_numpy_only_dtypes_survive_put_and_get(tmp_path):
    record_dtype = np.dtype([("id", ">i4"), ("name", "U3"), ("at", "M8[s]"), ("xy", [("v", "f4", 2)])])
    arrays = {
        "text": np.array([["é", ""], ["a\0b", "重み"]], "U9"),
        "scalar text": np.array("x"),
        "no text": np.empty((0, 2), "U4"),
        "bytes": np.array([b"\xff", b""], "S5"),
        "times": np.array(["2027-01-09T01:02", "NaT"], "M8[ns]"),
        "durations": np.array([3], "m8[2D]"),
        "records": np.array([(1, "abc", 7, ([0.5, 2],))], record_dtype),
        "long": np.array([1, 3], np.longdouble) / 3,
        "complex long": np.array([1j], np.clongdouble) / 3,
    }
    for array in arrays.values():
        np.save(tmp_path / "source.npy", array)
        put_and_get(tmp_path / "source.npy", tmp_path / "copy.npy")
        assert (tmp_path / "copy.npy").read_bytes() == (tmp_path / "source.npy").read_bytes(), array
    np.savez(tmp_path / "source.npz", **arrays)
    put_and_get(tmp_path / "source.npz", tmp_path / "copy.npz")
    with np.load(tmp_path / "copy.npz") as copy:
        assert list(copy) == list(arrays)
        assert [*map(get_dtype_shape_bytes, copy.values())] == [*map(get_dtype_shape_bytes, arrays.values())]
    tree = spec_tree.build_tree(access.read_spec(tmp_path / "source.npz"))
    assert {child["key"]: child["bytes"] for child in tree["children"]}["['records']"] == record_dtype.itemsize


def test_float4_survives_put_and_get(tmp_path):
    import safetensors.torch
    import torch

    packed = torch.from_numpy(make_random_bytes(6)).reshape(2, 3)
    source, copy = tmp_path / "source.safetensors", tmp_path / "copy.safetensors"
    safetensors.torch.save_file({"w": packed.view(torch.float4_e2m1fn_x2), "scale": torch.ones(1)}, source)
    put_and_get(source, copy)
    assert b'"F4","shape":[2,6]' in copy.read_bytes() and copy.read_bytes() == source.read_bytes()
    tensor = ferry.load_file(copy, to="torch")["w"]
    assert tensor.dtype == torch.float4_e2m1fn_x2 and torch.equal(tensor.view(torch.uint8), packed)
    source.write_bytes(source.read_bytes().replace(b"[2,6]", b"[4,3]"))
    with pytest.raises(ferry.Unsupported, match="even last dimension"):
        ferry.load_file(source)


def test_flatten_joins_paths_and_keeps_scalars(tmp_path):
    ragged = ferry.Ragged(np.arange(3), np.array([0, 1, 3]))
    value = {"model": {"layers": [{"w": np.ones(2)}], 7: ragged}, "step": 3, "rate": (0.5,), "name": "é"}
    expected = {"model.layers.0.w": [1, 1], "model.7.values": [0, 1, 2], "model.7.row_splits": [0, 1, 3]}
    expected |= {"step": 3, "rate.0": 0.5}
    ferry.save_file(tmp_path / "x.npz", value, flatten=True)
    with np.load(tmp_path / "x.npz") as archive:
        assert {key: archive[key].tolist() for key in archive} == expected | {"name": "é"}
    ferry.save_file(tmp_path / "x.safetensors", value | {"unset": None}, flatten=True)
    loaded = ferry.load_file(tmp_path / "x.safetensors")
    assert {key: array.tolist() for key, array in loaded.items()} == expected
    assert loaded._metadata == {"__metadata__": {"name": "é", "unset": "None"}}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"a": {"b": 1}, "a.b": 2}, "two paths flatten to the key 'a.b'"),
        ({"a": [None]}, "'a.0': None"),
        ({"a": [2**70]}, r"\['a.0'\]"),
        ({"a": ferry.Sparse([[0]], [1.0], (4,))}, "'a': sparse"),
    ],
)
def test_flatten_rejects_value_that_it_would_change(tmp_path, value, cause):
    with pytest.raises(ferry.Unsupported, match=cause):
        ferry.save_file(tmp_path / "x.npz", value, flatten=True)
