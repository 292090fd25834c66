"""Classes that travel with no registration, and the names that must select none."""

import argparse
import collections
import dataclasses
import enum
import functools
import importlib.util
import pathlib
import random
import subprocess
import sys
import types
import typing

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry
from tensorferry import codec
from tensorferry.values.packed_lists import PackedList
from tests.codec.support import assert_same, scatter_value

calls = []


class Phase(enum.IntEnum):
    TRAIN = 1
    TEST = 2


class Access(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()


class Batch(typing.NamedTuple):
    x: object
    step: object = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: object


@dataclasses.dataclass
class Config:
    weight: object
    rate: float = 0.1

    def __post_init__(self):
        calls.append("post_init")
        self.derived = 7

    def __setattr__(self, name, value):
        calls.append("setattr")
        super().__setattr__(name, value)

    def save(self):
        pass


@dataclasses.dataclass
class Finalized:
    path: str

    def __del__(self):
        calls.append("del")


class Plain:
    def __init__(self, *arguments, **options):
        calls.append("init")


class Outer:
    @dataclasses.dataclass
    class Inner:
        x: object


def round_trip(value, **options):
    return ferry.decode(ferry.encode(value), **options)


def get_type_name(value):
    """Return a test ID that is equal in every xdist worker. A set's repr depends on the hash seed."""
    return type(value).__name__


HASHABLE = [
    *(Phase.TEST, Access.READ | Access.WRITE, Access(0), Batch(1, "a"), Point(1.5), 1 - 2j, frozenset({1, (2, "a")})),
    *(pathlib.Path("/a/é"), pathlib.PureWindowsPath("C:/a"), range(1, 9, 2), np.dtype("M8[s]"), np.float32, int),
    *(torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")),
    *(np.float64(-0.0), np.int8(3), np.uint64(2**63), np.True_, np.complex64(1j), ml_dtypes.bfloat16(1.5)),
    *(np.str_("é\0"), np.str_(""), np.bytes_(b"a\0"), np.datetime64("2020-01-02"), np.timedelta64(3, "ms")),
]
MUTABLE = [
    *({1, Phase.TRAIN}, collections.Counter({30: 1}), collections.defaultdict(list, a=[1]), collections.defaultdict()),
    *(collections.deque([1, 2], 5), collections.ChainMap({"a": 1}, {"a": 2}), collections.UserDict(a=1)),
    *(types.MappingProxyType({"a": 1}), types.SimpleNamespace(a=1), argparse.Namespace(lr=0.1), Outer.Inner(1)),
]


@pytest.mark.parametrize("value", HASHABLE + MUTABLE, ids=get_type_name)
def test_ordinary_value_keeps_its_type_in_every_entry_point(value):
    nest = {"value": value, "w": np.ones(2, "f4")}
    results = [
        round_trip(nest, to="torch"),
        ferry.convert(nest, "torch"),
        ferry.spec(nest),
        ferry.spec(ferry.encode(nest)),
    ]
    out = {"value": None, "w": np.zeros(2, "f4")}
    assert scatter_value(nest, out) is out
    for result in (*results, out):
        assert_same(result["value"], value)
        assert isinstance(value, set | frozenset) or repr(result["value"]) == repr(value)
    assert ferry.describe(nest).isprintable()


@pytest.mark.parametrize("key", HASHABLE, ids=get_type_name)
def test_hashable_value_is_a_key(key):
    for _ in range(2):
        assert_same(round_trip({key: 1, (key, 2): 3}), {key: 1, (key, 2): 3})


def test_numpy_scalar_is_a_tensor_only_outside_a_nest():
    assert isinstance(round_trip(np.float32(1), to="torch"), torch.Tensor)
    assert ferry.spec(np.float32(1)) == ferry.Spec("float32", ())
    assert ferry.copy_into(np.zeros(()), np.float64(2)) == 2


def test_dataclass_is_rebuilt_with_its_attributes_and_none_of_its_code():
    config = Config(np.ones(2))
    calls.clear()
    result = round_trip(config, to="torch")
    assert (type(result), type(result.weight), result.derived, calls) == (Config, torch.Tensor, 7, [])


def test_local_classes_of_one_name_keep_their_types_in_convert():
    first, second = (collections.namedtuple("Pair", "a") for _ in range(2))
    assert [*map(type, ferry.convert([first(1), second(2)]))] == [first, second]
    assert type(round_trip(second(2))) is second


def test_class_that_is_not_imported_decodes_as_unregistered_and_encodes_again():
    program = """
import sys, tensorferry as ferry
value = ferry.decode(sys.stdin.buffer.read())
((key, (batch, size)),) = value.items()
assert key.fields == {"name": "TEST"} and batch.fields["x"].tolist() == [1, 1] and size.fields == {"sizes": (2,)}
assert "torch" not in sys.modules and "tests" not in sys.modules
sys.stdout.buffer.write(ferry.encode(value))
"""
    data = ferry.encode({Phase.TEST: [Batch(np.ones(2)), torch.Size([2])]})
    assert subprocess.run([sys.executable, "-c", program], input=data, stdout=subprocess.PIPE).stdout == data


def test_key_is_rebuilt_once_its_class_is_imported(monkeypatch):
    data = ferry.encode({ferry.Unregistered("late.Mode", {"name": "A"}): 1})
    assert type(*ferry.decode(data)) is ferry.Unregistered
    monkeypatch.setitem(sys.modules, "late", module := types.ModuleType("late"))
    for _ in range(2):
        module.Mode = enum.Enum("Mode", "A", module="late")
        assert ferry.decode(data) == {module.Mode.A: 1}


def test_registering_a_new_definition_replaces_the_class():
    old, new = (ferry.register(dataclasses.make_dataclass("Cell", ["a"], module="notebook")) for _ in range(2))
    assert [*map(type, round_trip([old(1), new(1)]))] == [new, new]


HOSTILE_NAMES = [
    *("os.system", "subprocess.Popen", "builtins.eval", "builtins.object", "builtins.dict", "builtins.bytearray"),
    *("antigravity.X", "this.X", "numpy.ndarray", "numpy.f2py.X", "torch.Tensor", "torch.onnx.X", "torch.nn.Linear"),
    *("tensorferry.values.composites.Ragged", "tensorferry.values.variants.Opaque", "tensorferry.net.tls.TLS"),
    *("", ".", "..", "os.", "a." * 5000, "os.path.os.system", "\0", "\x1b[2J", "sys.modules"),
    *(
        f"{__name__}.{name}"
        for name in ("Plain", "Finalized", "calls", "round_trip", "Config.__class__", "Config.save")
    ),
]


@pytest.mark.parametrize("name", HOSTILE_NAMES, ids=lambda name: ascii(name[-30:]))
def test_hostile_class_name_imports_nothing_and_runs_nothing(name):
    round_trip([Batch(1), torch.Size([1])])
    calls.clear()
    modules = set(sys.modules)
    for context in (None, ("torch", None), ("jax", None), ("__tensor_flatten__", None)):
        value = ferry.Unregistered(name, {"path": "x"}, context)
        assert round_trip({value: value}) == {value: value}
    assert (calls, set(sys.modules)) == ([], modules)


def test_lookup_does_not_load_a_lazy_module(monkeypatch, tmp_path):
    (path := tmp_path / "lazy.py").write_text("raise AssertionError")
    spec = importlib.util.spec_from_file_location("lazy", path)
    module = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    monkeypatch.setitem(sys.modules, "lazy", module)
    assert type(round_trip(ferry.Unregistered("lazy.Class", {}))) is ferry.Unregistered


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("builtins.type", {"name": "subprocess.Popen"}),
        ("builtins.type", {"name": f"{__name__}.Config"}),
        ("builtins.set", {"items": range(2**62)}),
        ("builtins.set", {"items": [index * (2**61 - 1) for index in range(1000)]}),
        ("collections.deque", {"items": range(2**62), "maxlen": 0}),
        ("collections.defaultdict", {"items": {}, "default_factory": "os.system"}),
        ("numpy.dtype", {"description": '"O"'}),
        ("torch.dtype", {"name": "torch.load"}),
        (f"{__name__}.Phase", {"name": "__class__"}),
        (f"{__name__}.Config", {"weight": 1, "rate": 1, "__class__": int}),
    ],
)
def test_hostile_field_is_refused(name, fields):
    with pytest.raises(ferry.InvalidArgument):
        round_trip(ferry.Unregistered(name, fields))


@pytest.mark.parametrize("fields", [{"weight": 1}, {"weight": 1, "rate": 1, "save": 1}])
def test_dataclass_with_other_fields_decodes_as_unregistered(fields):
    value = ferry.Unregistered(f"{__name__}.Config", fields)
    assert round_trip(value) == value


@pytest.fixture(params=["copy_into", "scatter"])
def write_into(request):
    return ferry.copy_into if request.param == "copy_into" else lambda out, value: scatter_value(value, out)


def test_out_receives_scalars_in_every_mutable_container(write_into):
    def make_state(number):
        tensors = [np.full(2, number) for _ in range(5)]
        return {
            "list": [tensors[0], number, {"lr": np.float32(number)}],
            "config": Config(tensors[1], number),
            "batch": Batch(tensors[2], number),
            "tuple": (tensors[3], Point(number)),
            "mapping": collections.defaultdict(int, w=tensors[4], step=number),
            "counter": collections.Counter({number: 1}),
            "tokens": [*range(number * 40)],
            "names": ["a"] * number,
        }

    out = make_state(1)
    mutable = {name: item for name, item in out.items() if name not in ("batch", "tuple")}
    weight = out["batch"].x
    assert write_into(out, make_state(2)) is out
    assert ferry.encode(out) == ferry.encode(make_state(2))
    assert all(out[name] is item for name, item in mutable.items()) and out["batch"].x is weight


def test_out_that_is_a_tuple_is_returned_as_a_new_tuple(write_into):
    result = write_into(out := (np.zeros(1), 1), (np.ones(1), 2))
    assert result[0] is out[0] and result == (1, 2)


def make_registered_class(name, read):
    cls = type(name, (types.SimpleNamespace,), {})
    return ferry.register(
        cls, encode=lambda item: {"w": read(item.w), "step": item.step}, decode=lambda state: cls(**state)
    )


@pytest.mark.parametrize(
    ("read", "step", "cause"),
    [(np.copy, 0, "copies"), (functools.partial(np.reshape, shape=-1), 1, "no way to assign")],
)
def test_out_refuses_registered_class_that_cannot_be_written(write_into, read, step, cause):
    cls = make_registered_class(f"Model{step}", read)
    out = [np.zeros(2), cls(w=np.zeros(2), step=0)]
    with pytest.raises(ferry.InvalidArgument, match=rf"\[1\].*{cause}"):
        write_into(out, [np.ones(2), cls(w=np.ones(2), step=step)])
    assert not out[0].any() and not out[1].w.any()


def test_out_writes_through_registered_class_that_gives_views(write_into):
    cls = make_registered_class("Viewing", torch.from_numpy)
    out = cls(w=np.zeros(2), step=[*range(50)])
    assert write_into(out, cls(w=np.ones(2), step=[*range(50)])) is out and out.w.all()


ITEMS = [
    0,
    -(2**31),
    2**31 - 1,
    2**31,
    True,
    None,
    1.0,
    -0.0,
    "",
    "é",
    "a\0b",
    "\udc80",
    b"abcd",
    [],
    Phase.TEST,
    np.int32(1),
]


@pytest.mark.parametrize("seed", range(60))
def test_long_list_with_any_one_other_item_round_trips(seed):
    rng = random.Random(seed)
    for item in ITEMS:
        filler = rng.choice([7, 0.5, "word"])
        rows = [[filler] * rng.choice([0, 1, 31, 32, 70]) for _ in range(rng.randint(1, 3))]
        row = rng.choice([rows, *rows])
        row.insert(rng.randint(0, len(row)), item)
        assert_same(round_trip(rows), rows)


@pytest.mark.parametrize("items", [[*range(5000)], [[*range(300)]] * 20, [0.5] * 3000, ["word"] * 5000], ids=range(4))
def test_large_packed_list_is_a_payload_in_every_entry_point(items, write_into):
    value = {"items": items, "again": items, "w": np.ones(2), "step": 1}
    assert codec.encode_value(value).header_size <= 192
    out = {"items": [], "again": None, "w": np.zeros(2), "step": 0}
    for result in (round_trip(value, to="torch"), ferry.spec(ferry.encode(value)), write_into(out, value)):
        assert result["items"] == result["again"] == items
    assert round_trip(items) == items


def test_small_packed_lists_are_in_the_header_and_each_decode_makes_new_ones():
    value = {"rows": [[*range(300)]] * 8, "words": ["a"] * 99, "scores": [0.5] * 99}
    encoded = codec.encode_value(value)
    assert encoded.header_size == encoded.size < 11_000
    for _ in range(3):
        result = ferry.decode(b"".join(encoded.frames))
        assert result == value
        result["rows"][0].clear()


@pytest.mark.parametrize(
    ("tag", "data"), [("A", b"123"), ("G", b"1234"), ("W", b"\xff"), ("M", b"\2\0\0\0abcd"), ("M", b"\xff" * 4)]
)
def test_malformed_packed_list_is_refused(tag, data):
    with pytest.raises(ferry.DecodeError, match="packed list"):
        round_trip([PackedList(ord(tag), data)])


@pytest.mark.parametrize(("out", "value"), [({}, 5), ([], {"a": 1}), (set(), [1] * 40)])
def test_out_of_another_type_is_refused(write_into, out, value):
    with pytest.raises(ferry.Mismatch):
        write_into(out, value)


@pytest.mark.parametrize("name", ["OrderedDict", "Counter", "UserDict", "ChainMap"])
def test_standard_mapping_with_an_attribute_is_refused(name):
    mapping = getattr(collections, name)[str, int]({"a": 1})
    assert round_trip(mapping) == mapping
    mapping.epoch = 3
    with pytest.raises(ferry.Unsupported, match=rf"^at \['state'\]: this {name} would lose its attributes \['epoch'\]"):
        ferry.encode({"state": mapping})
