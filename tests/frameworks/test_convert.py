"""`convert` on unusual tensors: layouts, ownership, writability, devices and nests."""

import collections
import dataclasses
import gc
import os
import subprocess
import sys
import textwrap
import warnings
import weakref

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch._lazy.ts_backend

from tensorferry import errors
from tensorferry.frameworks import convert, copy_into, is_tensor
from tensorferry.values.arrays import empty, view_read_only
from tensorferry.values.composites import DEAD
from tensorferry.values.registry import register
from tests.frameworks.natives import FRAMEWORKS, TYPES, get_pointer, make_native, make_sample, read_content


def copy_to_offset(array, offset):
    shifted = empty(array.nbytes + offset, "uint8")[offset:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


def make_record_field(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    **{f"offset {offset}": lambda array, offset=offset: copy_to_offset(array, offset) for offset in (1, 4, 8, 16, 32)},
    "read-only": view_read_only,
    "reversed": lambda array: array[::-1],
    "one row, reversed": lambda array: array[:1][::-1],
    "no rows, reversed": lambda array: array[::-1][:0],
    "read-only, reversed": lambda array: view_read_only(array[::-1]),
    "read-only, odd stride": lambda array: view_read_only(make_record_field(array)),
    "step 2": lambda array: array[:, ::2],
    "broadcast": lambda array: np.broadcast_to(array[0], (3, 6)),
    "fortran": np.asfortranarray,
    "odd stride": make_record_field,
    "one element, odd stride": lambda array: make_record_field(array)[1:2, :1],
    "scalar": lambda array: array[1, 1],
}


def run_python(code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, env=os.environ | environment
    )
    assert process.returncode == 0, process.stderr


@jax.enable_x64(True)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["float32", "bfloat16", "complex128", "qint32"])
def test_convert_preserves_values_of_any_layout(layout, name):
    array = LAYOUTS[layout](make_sample(name, (4, 6)))
    expected = read_content(np.array(array))
    for to in FRAMEWORKS:
        if (name, to) != ("qint32", "jax"):
            result = convert(array, to)
            assert read_content(result) == expected, to
            assert to != "torch" or result.data_ptr() % array.itemsize == 0
            if to != "numpy" and name != "qint32":
                assert (result + result).shape == array.shape  # misaligned memory would abort TensorFlow here
            try:
                shared = convert(array, to, copy=False)
            except errors.CopyRequired:
                continue
            assert read_content(shared) == expected
            assert layout == "scalar" or not array.size or get_pointer(shared) == get_pointer(array)


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_convert_copies_foreign_byte_order(to):
    swapped = np.arange(6, dtype=">i4")
    assert read_content(convert(swapped, to)) == read_content(np.arange(6, dtype="<i4"))
    with pytest.raises(errors.CopyRequired, match="byte order"):
        convert(swapped, to, copy=False)


@pytest.mark.parametrize("to", ["numpy", "jax", "tensorflow"])
def test_convert_resolves_lazy_torch_views(to):
    conjugate = torch.tensor([1 + 2j]).conj()
    negated = torch._neg_view(torch.ones(1, dtype=torch.bfloat16))
    for view, expected in ((conjugate, [1 - 2j]), (conjugate.imag, [-2]), (negated, [-1])):
        assert np.asarray(convert(view, to)).tolist() == expected
        with pytest.raises(errors.CopyRequired, match="lazy"):
            convert(view, to, copy=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameter_is_shared(dtype):
    parameter = torch.nn.Parameter(torch.ones(3, dtype=dtype))
    assert get_pointer(convert(parameter)) == get_pointer(parameter)
    assert convert(parameter * 2).tolist() == [2, 2, 2]


def test_copy_of_slice_allocates_only_its_elements():
    result = convert(torch.arange(100_000)[50:60], copy=True)
    assert result.tolist() == [*range(50, 60)]
    assert result.base.nbytes < 200


def test_int64_to_jax_without_x64_raises():
    value = {"step": np.array([2**40 + 5])}
    with pytest.raises(errors.Unsupported, match=r"\['step'\].*x64"):
        convert(value, "jax")
    with pytest.raises(errors.CastError, match=r"\['step'\].*1099511627781"):
        convert(value, "jax", cast={"int64": "int32"})
    with jax.enable_x64(True):
        assert convert(value, "jax")["step"].tolist() == [2**40 + 5]


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_write_to_the_source_shows_unless_it_was_copied(to):
    source = empty(16)
    source[:] = 1
    shared, copied = convert(source, to), convert(source, to, copy=True)
    source[0] = 5
    assert (float(shared[0]), float(copied[0])) == (5, 1)


def test_copy_for_jax_is_complete_on_return():
    source = copy_to_offset(np.ones(1 << 22, np.float32), 4)
    result = convert(source, "jax")
    source[::-1] = 0
    assert np.asarray(result).all()


def test_convert_never_exposes_immutable_memory_as_writable():
    data = bytes(64)
    for source in (np.frombuffer(data, np.float32), tf.constant(0.0), tf.zeros(4, tf.bfloat16), jax.numpy.zeros(4)):
        with warnings.catch_warnings(action="error"):
            convert(source, "torch").add_(9)
            convert(source, "torch", copy=False)
        assert not convert(source).flags.writeable
        assert not convert(source).any()
        assert convert(source, copy=True).flags.writeable


@pytest.mark.parametrize("name", ["float32", "bfloat16", "qint8"])
@pytest.mark.parametrize("writable", [True, False])
def test_shared_result_keeps_source_alive_until_released(name, writable):
    chain = ("torch", "tensorflow", "numpy") if name == "qint8" else ("torch", "jax", "tensorflow", "numpy")
    for length in range(1, len(chain) + 1):
        source, freed = make_sample(name, (4096,)), []
        expected = read_content(source)
        weakref.finalize(source.base, freed.append, True)
        result = source if writable else view_read_only(source)
        del source
        for to in chain[:length]:
            result = convert(result, to, copy=False)
        gc.collect(0)
        assert not freed
        assert read_content(result) == expected
        del result
        # JAX and TensorFlow defer releasing Python objects until their next call.
        for _ in range(2):
            tf.constant(np.zeros(1))
            gc.collect(0)
        assert freed == [True]


def test_view_outlives_a_deleted_jax_array_and_a_changed_variable():
    array, variable = jax.numpy.arange(4096.0), tf.Variable(tf.range(4096.0))
    views = convert([array, variable])
    array.delete()
    variable.assign_add(tf.ones(4096))
    jax.numpy.zeros(4096).block_until_ready()
    assert all(np.array_equal(view, np.arange(4096)) for view in views)


def test_strings_keep_their_nuls_and_become_bytes_for_tensorflow():
    expected = [b"a\0b", "é".encode()]
    for dtype in ("U3", "T", object):
        source = np.array(["a\0b", "é"], dtype)
        assert convert(source) is source
        assert convert(source, "tensorflow").numpy().tolist() == expected
    assert convert(tf.constant(b"a\0")).item() == convert(np.bytes_(b"a\0")).item() == b"a\0"


@dataclasses.dataclass
class Step:
    observation: object
    reward: float


register(Step, name="tests.frameworks.Step")


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_nest_keeps_its_containers_and_scalars(to):
    tensors = [make_native(source, make_sample("float32")) for source in FRAMEWORKS]
    value = collections.OrderedDict({3: (Step(tensors, 0.5), None), "z": [DEAD, b"x", "y", True]})
    result = convert(value, to)
    assert (type(result), list(result), result["z"]) == (collections.OrderedDict, [3, "z"], value["z"])
    assert (result[3][0].reward, result[3][1]) == (0.5, None)
    assert [(isinstance(t, TYPES[to]), read_content(t)) for t in result[3][0].observation] == [
        (True, read_content(tensors[0]))
    ] * 4


def test_state_dict_round_trips_through_every_framework():
    first, second = (torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)) for _ in range(2))
    state = first.state_dict()
    with jax.enable_x64(True):
        for to in ("jax", "tensorflow", "numpy", "torch"):
            state = convert(state, to)
    assert state._metadata == first.state_dict()._metadata
    second.load_state_dict(state)
    assert torch.equal(second[0].weight, first[0].weight)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_convert_to_same_framework_returns_input(framework):
    tensor = make_native(framework, np.arange(4, dtype=np.float32))
    assert convert(tensor, framework) is convert(tensor, framework, device="cpu", cast={"int64": "int32"}) is tensor
    assert get_pointer(convert(tensor, framework, copy=True)) != get_pointer(tensor)
    halved = convert(tensor, framework, cast={"float32": "bfloat16"})
    assert read_content(halved) == read_content(np.arange(4).astype(ml_dtypes.bfloat16))
    with pytest.raises(errors.CopyRequired, match="cast"):
        convert(tensor, framework, cast={"float32": "bfloat16"}, copy=False)


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_convert_to_missing_device_raises(to):
    assert read_content(convert(make_sample("int32"), to, device="cpu")) == read_content(make_sample("int32"))
    for absent in ("cuda:99", "nonsense", "meta", 2.5):
        with pytest.raises(errors.InvalidArgument, match="device"):
            convert(make_sample("int32"), to, device=absent)


def test_torch_device_is_staged_through_the_host():
    # The one device besides the CPU that holds data and that every build of PyTorch has.
    torch._lazy.ts_backend.init()
    for name in ("float32", "bfloat16"):
        first, second = (np.arange(6).astype(name).reshape(2, 3)[::step] for step in (1, -1))
        on_device = convert(view_read_only(first), "torch", device="lazy")
        assert (on_device.device.type, read_content(convert(on_device))) == ("lazy", read_content(first))
        copy_into(on_device, second)
        assert (
            read_content(on_device.cpu())
            == read_content(convert(on_device, "torch", device="cpu"))
            == read_content(second)
        )
        assert convert(on_device, "torch", copy=True).device == on_device.device
        for source, options in ((on_device, {}), (first, {"to": "torch", "device": "lazy"})):
            with pytest.raises(errors.CopyRequired, match="lazy"):
                convert(source, copy=False, **options)


def make_freed_tensor():
    whole = torch.ones(1000)
    part = whole[500:]
    whole.untyped_storage().resize_(0)
    return part


def make_deleted_array():
    array = jax.numpy.ones(3)
    array.delete()
    return array


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (object, "object is not a value"),
        (lambda: print, "method is not a value"),
        (lambda: np.ndarray, "class ndarray is not a value"),
        (lambda: np.array([1, None]), "bytes or str"),
        (lambda: np.array(["a", b"b"], object), "only bytes or only str"),
        (lambda: np.zeros(2, "i4,O"), "Python objects"),
        (lambda: np.ma.array([1, 2], mask=[0, 1]), "mask"),
        (lambda: torch.empty(3, device="meta"), "meta"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 0.5, 1, torch.quint4x2), "packed"),
        (lambda: torch.zeros([1] * 65), "dimensions"),
        (lambda: torch.ones(2).to_mkldnn(), "mkldnn"),
        (torch.nn.UninitializedParameter, "ninitialized"),
        (make_freed_tensor, "freed"),
        (make_deleted_array, "deleted"),
        (lambda: tf.Variable(1.0).handle, "resource"),
        (lambda: tf.raw_ops.OptionalNone(), "variant"),
        (lambda: tf.ones([1] * 65), "dimensions"),
    ],
)
def test_unsupported_leaf_raises_with_path(make, cause):
    for copy in (None, True):
        with pytest.raises(errors.InvalidArgument, match=rf"\['a'\]\[1\]: .*{cause}"):
            convert({"a": [0, make()]}, copy=copy)


def test_traced_values_are_refused():
    with pytest.raises(errors.Unsupported, match="JAX"):
        jax.jit(convert)(np.ones(2))
    with pytest.raises(errors.Unsupported, match="symbolic"):
        tf.function(convert, autograph=False)(tf.ones(2))
    with torch._subclasses.FakeTensorMode(), pytest.raises(errors.Unsupported, match="FakeTensor"):
        convert(torch.ones(2))


def test_jax_result_matches_device_put():
    array = make_sample("int32")
    with jax.transfer_guard("disallow"):
        for device in (None, jax.devices()[0]):
            ours, theirs = convert(array, "jax", device=device), jax.device_put(array, device)
            assert (ours.aval, ours.sharding, ours.committed) == (theirs.aval, theirs.sharding, theirs.committed)


def test_donating_jax_result_leaves_source_unchanged():
    array = make_sample("int32", (4096,))
    before = read_content(array)
    jax.jit(lambda x: x + 1, donate_argnums=0)(convert(view_read_only(array), "jax", copy=False)).block_until_ready()
    assert read_content(array) == before


def test_convert_works_during_tracing():
    array = make_sample("int32")
    assert read_content(jax.jit(lambda: convert(array, "jax"))()) == read_content(array)
    assert read_content(tf.function(lambda: convert(array, "tensorflow") + 0, autograph=False)()) == read_content(array)


def test_invalid_option_raises_with_its_name():
    for options in ({"to": "mxnet"}, {"to": ["torch"]}, {"copy": "yes"}, {"cast": "int32"}):
        with pytest.raises(errors.InvalidArgument, match=f"{next(iter(options))}="):
            convert(np.ones(1), **options)


def test_python_scalars_are_not_tensors():
    assert not any(map(is_tensor, (1, 1.0, "a", b"a", None, [1], DEAD)))
    assert is_tensor(np.float64(1))


def test_distributed_torch_tensors_are_refused():
    from torch.distributed import HashStore, destroy_process_group, init_process_group
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (a group that opens no socket)

    init_process_group("fake", store=HashStore(), rank=0, world_size=2)
    try:
        shard = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
        with pytest.raises(errors.Unsupported, match=r"DTensor.*full_tensor"):
            convert(shard)
    finally:
        destroy_process_group()


def test_convert_shards_and_gathers_jax_arrays():
    run_python(
        """
        import jax, numpy as np, pytest
        from tensorferry.errors import CopyRequired, InvalidArgument
        from tensorferry.frameworks import convert

        halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        sharded = convert(np.arange(32, dtype="f4"), "jax", device=halves)
        assert sharded.sharding == convert(sharded, "jax", copy=True).sharding == halves
        assert convert(sharded).tolist() == [*range(32)]
        assert convert(sharded, "jax", device="cpu:1").device == jax.devices()[1]
        with jax.default_device(jax.devices()[1]):
            assert convert(np.ones(2, "f4"), "jax").device == jax.devices()[1]
        with jax.set_mesh(halves.mesh):
            assert (convert(np.ones(32, "f4"), "jax") + sharded).sum() == 528
        pytest.raises(CopyRequired, convert, sharded, copy=False)
        pytest.raises(InvalidArgument, convert, np.ones(3, "f4"), "jax", device=halves)
        """,
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
        JAX_PLATFORMS="cpu",
    )


def test_no_framework_is_imported_and_a_missing_one_says_how_to_install_it():
    run_python("""
        import sys, numpy as np, pytest
        from tensorferry.errors import MissingDependency
        from tensorferry.frameworks import convert

        convert({"a": np.ones(2), "b": bytearray(2)})
        assert not {"torch", "jax", "tensorflow", "scipy"} & sys.modules.keys()
        for name in ("torch", "jax", "tensorflow"):
            sys.modules[name] = None
            with pytest.raises(MissingDependency, match=f"pip install {name}"):
                convert(np.ones(2), name)
        """)
