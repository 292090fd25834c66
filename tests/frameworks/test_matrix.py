"""Every dtype between every pair of frameworks."""

import itertools
from pathlib import Path

import jax
import pytest
import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DataType

from tensorferry import errors
from tensorferry.frameworks import convert, copy_into, get_dtype_and_shape
from tensorferry.values import dtypes
from tests.frameworks.natives import FRAMEWORKS, TYPES, get_pointer, has_dtype, make_native, make_sample, read_content

NAMES = [dtype.name for dtype in dtypes.ALL]
PACKED_BY_JAX = {"int2", "int4", "uint2", "uint4", "float4_e2m1fn"}


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def list_framework_pairs(name):
    return [(a, b) for a, b in itertools.permutations(FRAMEWORKS, 2) if has_dtype(a, name) and has_dtype(b, name)]


def check_sharing(name, source, to):
    """Convert one cell with `copy=False`, and say whether the result has its source's address."""
    array = make_sample(name)
    tensor = make_native(source, array)
    try:
        result = convert(tensor, to, copy=False)
    except errors.CopyRequired:
        return False
    assert read_content(result) == read_content(array)
    assert get_pointer(result) == get_pointer(tensor), "copy=False made a copy"
    return True


def test_all_312_pairs_convert_and_282_share():
    table = [(name, *cell) for name in NAMES if has_dtype("tensorflow", name) for cell in list_framework_pairs(name)]
    assert len({name for name, _, _ in table}) == 31
    assert len(table) == 312
    copied = [(name, *cell) for name, *cell in table if not check_sharing(name, *cell)]
    assert len(table) - len(copied) == 282
    assert all(name == "string" or (name in PACKED_BY_JAX and "jax" in cell) for name, *cell in copied)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(64,), (), (0, 3), (2, 3, 4)], ids=str)
def test_convert_preserves_bits_between_all_frameworks(name, shape):
    array = make_sample(name, shape, seed=1)
    for source, to in list_framework_pairs(name):
        tensor = make_native(source, array)
        assert get_dtype_and_shape(tensor) == (dtypes.BY_NAME[name], shape)
        for copy in (None, True):
            result = convert(tensor, to, copy=copy)
            assert isinstance(result, TYPES[to])
            assert read_content(result) == read_content(array), (source, to, copy)
            assert not (copy and array.size) or get_pointer(result) != get_pointer(tensor)


@pytest.mark.parametrize("name", NAMES)
def test_default_shares_all_but_immutable_memory_with_torch(name):
    for source, to in list_framework_pairs(name):
        if name != "string":
            tensor = make_native(source, make_sample(name))
            expected = check_sharing(name, source, to) and (to != "torch" or source == "numpy")
            assert (get_pointer(convert(tensor, to)) == get_pointer(tensor)) == expected, (source, to)


@pytest.mark.parametrize("name", NAMES)
def test_copy_into_accepts_sources_of_every_framework(name):
    for source, to in itertools.product(FRAMEWORKS, ("numpy", "torch")):
        if has_dtype(source, name) and has_dtype(to, name):
            array, out = make_sample(name, (4, 4), seed=2), make_native(to, make_sample(name, (4, 4), seed=3))
            assert copy_into(out, make_native(source, array)) is out
            assert read_content(out) == read_content(array), (source, to)


@pytest.mark.parametrize("name", NAMES)
def test_dtype_that_the_target_lacks_is_named(name):
    for to in FRAMEWORKS:
        if not has_dtype(to, name):
            with pytest.raises(errors.Unsupported, match=f"has no {name} dtype"):
                convert(make_sample(name), to)


def test_table_agrees_with_tensorflow():
    for dtype in dtypes.BY_TF_ENUM.values():
        theirs = tf.as_dtype(dtype.tf_enum)
        assert (theirs.name, DataType.Name(dtype.tf_enum)) == (dtype.name, f"DT_{dtype.tf_name.upper()}")
        assert dtypes.resolve(theirs) is dtype


def test_documented_dtype_matrix_matches_conversion():
    page = Path(__file__).parents[2].joinpath("docs/frameworks.md").read_text()
    section = page.partition("## Dtypes")[2].partition("\n## ")[0]
    shown = {}
    for line in section.splitlines():
        if line.startswith("| `"):
            names, *cells = (cell.strip() for cell in line.strip("|").split("|"))
            shown |= dict.fromkeys(names.replace("`", "").split(", "), cells)
    assert shown == {
        name: [
            "-" if not has_dtype(to, name) else "shares" if check_sharing(name, "numpy", to) else "copies"
            for to in FRAMEWORKS[1:]
        ]
        for name in NAMES
    }
