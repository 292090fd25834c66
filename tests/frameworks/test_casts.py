"""Dtype names, `empty` and `cast=`."""

import itertools
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

from tensorferry import errors
from tensorferry.frameworks import convert
from tensorferry.values import casts, dtypes
from tensorferry.values.arrays import empty, view_bytes

NUMBERS = [dtype_info for dtype_info in dtypes.ALL if dtype_info.itemsize]
INTEGERS = [dtype for dtype in NUMBERS if dtype.kind in ("int", "uint")]


def cast_values(values, source, target):
    source, target = dtypes.resolve(source), dtypes.resolve(target)
    result = convert(np.array(values, source.plain).view(source.numpy), cast={source: target})
    assert result.dtype == target.numpy
    return result.view(target.plain).tolist()


def test_resolve_accepts_every_dtype_notation():
    for name in ("bfloat16", ml_dtypes.bfloat16, np.dtype("bfloat16"), torch.bfloat16, tf.bfloat16, jax.numpy.bfloat16):
        assert dtypes.resolve(name).name == "bfloat16"
    assert [dtypes.resolve(name).name for name in (">f4", bool, str, bytes, tf.string, torch.qint8)] == [
        *("float32", "bool", "string", "string", "string", "qint8")
    ]
    for invalid in (None, "float33", "i4,(", 3, torch.quint4x2, tf.variant, "i4,O", tf.ones(1)):
        with pytest.raises(errors.Unsupported):
            dtypes.resolve(invalid)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_empty_is_aligned_and_has_flat_bytes(dtype):
    for shape in ((), (0, 2), (3, 5), 7):
        array = empty(shape, dtype.name)
        assert (array.dtype, array.shape) == (dtype.numpy, np.empty(shape).shape)
        assert not array.size or array.ctypes.data % 64 == 0
        view_bytes(array)[:] = b"\1" * array.nbytes
        assert array.tobytes() == b"\1" * array.nbytes


def test_empty_refuses_bad_shapes():
    assert empty((2,), "string").tolist() == [b"", b""]
    for shape in ((-1,), (1.5,), "ab", None, (1,) * 65, (0, 2**40, 2**40), (2**64,)):
        with pytest.raises(errors.InvalidArgument):
            empty(shape, "float32")


def test_cast_preserves_one_for_all_dtypes_and_ranks():
    for source, target in itertools.product(NUMBERS, repeat=2):
        assert (cast_values([1], source, target), cast_values(1, source, target), cast_values([], source, target)) == (
            [1],
            1,
            [],
        )


def test_integers_fit_exactly_or_raise():
    for source, target in itertools.product(INTEGERS, repeat=2):
        source_range, target_range = (ml_dtypes.iinfo(dtype.plain) for dtype in (source, target))
        for number in (
            target_range.min - 1,
            target_range.min,
            target_range.max,
            target_range.max + 1,
            source_range.min,
            source_range.max,
        ):
            if source_range.min <= number <= source_range.max and target_range.min <= number <= target_range.max:
                assert cast_values([0, number], source, target) == [0, number]
            elif source_range.min <= number <= source_range.max:
                with pytest.raises(errors.CastError, match=f"{number} does not fit {target}"):
                    cast_values([0, number], source, target)


def test_floats_round_as_in_torch():
    numbers = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2):
        assert torch.equal(convert(numbers, "torch", cast={torch.float32: dtype}).float(), numbers.to(dtype).float())
    assert cast_values([1.7, -2.5, 127.4], "float32", "int8") == [2, -2, 127]
    assert str(cast_values([np.inf, -np.inf, np.nan], "float64", "bfloat16")) == "[inf, -inf, nan]"


@pytest.mark.parametrize(
    ("number", "source", "target"),
    [
        (1e300, "float64", "float32"),
        (70000, "int32", "float16"),
        (1000, "float32", "float8_e4m3fn"),
        (np.inf, "float32", "float8_e4m3fn"),
        (-1, "float32", "float8_e8m0fnu"),
        (7, "float32", "float4_e2m1fn"),
        (np.nan, "float32", "float4_e2m1fn"),
        (np.nan, "float32", "int32"),
        (np.inf, "bfloat16", "int64"),
        (2.0**63, "float64", "int64"),
        (127.5, "float32", "int8"),
        (1j, "complex64", "float32"),
        (1e300j, "complex128", "complex64"),
        (2, "int32", "bool"),
        (0.5, "float32", "bool"),
    ],
)
def test_lossy_cast_raises_cast_error(number, source, target):
    large = np.ones(1 << 19, type(number))
    large[400_000] = number
    for values in ([1, number], number, large):
        with pytest.raises(errors.CastError, match=f"does not fit {target}"):
            cast_values(values, source, target)


@pytest.mark.parametrize(
    "target", [dtype_info for dtype_info in NUMBERS if dtype_info.kind == "float" and dtype_info.bits > 4], ids=str
)
@pytest.mark.parametrize("odd", [1, 0, -1, 1e-30, 3e38, -3e38, np.inf, np.nan])
def test_tiled_cast_matches_small_cast(target, odd):
    def try_cast(count):
        values = np.resize(np.float32([0.5, 2, 0.7]), (2, count))
        values[1, 1] = odd
        try:
            return convert(values.T, cast={"float32": target})[:3].tobytes()
        except errors.CastError as error:
            return str(error)

    assert try_cast(150_000) == try_cast(3)


def test_cast_needs_little_memory_beside_its_result():
    source = np.ones(1 << 24, ml_dtypes.bfloat16)
    tracemalloc.start()
    result = convert(source, cast={"bfloat16": "float32"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * result.nbytes and result.min() == result.max() == 1


def test_strings_do_not_cast():
    with pytest.raises(errors.Unsupported, match="no cast from string"):
        convert(np.ones(1), cast={"string": "int32"})


def test_from_python_converts_exactly_or_raises():
    assert casts.from_python([[1, 2**64 - 1]], "uint64").tolist() == [[1, 2**64 - 1]]
    assert casts.from_python([2.0, 2**53 + 1], "int64").tolist() == [2, 2**53 + 1]
    assert casts.from_python(2**70, "float32").tolist() == 2.0**70
    assert casts.from_python([["é", b"\0"]], "string").tolist() == [["é".encode(), b"\0"]]
    assert casts.from_python([], "int4").shape == (0,)
    for value, dtype in [
        *(
            (invalid, "int8")
            for invalid in (300, 1.7, np.nan, np.inf, 2**70, 10**5000, "1", None, [[1], []], [-1, 2**63])
        ),
        (10**400, "float64"),
        (1, "string"),
        ([["a"], []], "string"),
    ]:
        with pytest.raises(errors.InvalidArgument):
            casts.from_python(value, dtype)


@pytest.mark.parametrize("source", NUMBERS, ids=str)
def test_cast_reported_as_safe_never_raises(source):
    patterns = np.arange(1 << 16, dtype="u2").repeat(max(source.itemsize // 2, 1)).view("u1")
    values = (patterns & (1 if source.kind == "bool" else (1 << min(source.bits, 8)) - 1)).view(source.numpy)
    safe_targets = [target for target in NUMBERS if not casts.may_overflow_cast(source.numpy, target)]
    assert [casts.cast(values, target).dtype for target in safe_targets] == [target.numpy for target in safe_targets]
