"""Objects of other libraries: DLPack, the buffer protocol and `__array__`."""

import array
import ctypes
import gc
import weakref

import jax
import numpy as np
import pyarrow as pa
import pytest
import torch

from tensorferry import errors
from tensorferry.frameworks import convert, copy_into
from tensorferry.values import dtypes
from tests.frameworks.natives import get_pointer, has_dtype, make_native, make_sample, read_content


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class LegacyDLPack(OnlyDLPack):
    def __init__(self, tensor):
        super().__init__(tensor)
        self.__dlpack__ = lambda stream=None: tensor.__dlpack__()


class OnlyArray:
    def __init__(self, make):
        self.make = make

    def __array__(self, dtype=None, copy=None):
        return np.array(self.make(), copy=copy)


@pytest.mark.parametrize("dtype", dtypes.BY_DLPACK.values(), ids=str)
@pytest.mark.parametrize("wrap", [OnlyDLPack, LegacyDLPack])
def test_dlpack_shares_every_dtype_that_it_has(dtype, wrap):
    source = make_sample(dtype.name, (4, 6))
    for framework in ("torch", "jax"):
        if has_dtype(framework, dtype.name):
            with jax.enable_x64(True):
                tensor = make_native(framework, source)
            result = convert(wrap(tensor), copy=False)
            assert (read_content(result), get_pointer(result)) == (read_content(source), get_pointer(tensor))
            assert framework == "torch" or not result.flags.writeable


def test_dlpack_memory_is_freed_once_by_its_last_user():
    source, freed = np.arange(8.0), []
    weakref.finalize(source, freed.append, True)
    result = convert(OnlyDLPack(source[::-1]))
    del source
    assert (freed, result[0]) == ([], 7)
    assert convert(OnlyDLPack(result), "torch").tolist() == result.tolist()
    del result
    gc.collect(0)
    assert freed == [True]


def test_unknown_dlpack_dtype_is_refused():
    with pytest.raises(errors.Unsupported, match="DLPack type 17"):
        convert(OnlyDLPack(torch.empty(2, dtype=torch.float4_e2m1fn_x2)))


def test_buffers_are_shared_and_can_be_targets():
    for buffer in (bytearray(2), array.array("f", [0, 0]), (ctypes.c_int16 * 2)(), memoryview(np.zeros(2, "i8"))):
        tensor = convert(buffer, "torch")
        tensor += 1
        assert list(buffer) == [1, 1]
        copy_into(buffer, tensor + 1)
        assert list(buffer) == [2, 2]
    assert not convert(memoryview(b"ab")).flags.writeable


@pytest.mark.filterwarnings("ignore:Exporting an unversioned")
def test_arrow_arrays_convert_and_are_read_only():
    numbers = pa.array([1, 2, 3])
    assert get_pointer(convert(numbers, copy=False)) == numbers.buffers()[1].address
    convert(numbers, "torch").zero_()
    assert numbers.to_pylist() == [1, 2, 3]
    assert convert(pa.array(["a", "b"])).tolist() == ["a", "b"]
    assert convert(pa.array([True, False])).tolist() == [True, False]
    with pytest.raises(errors.InvalidArgument, match="read-only"):
        copy_into(numbers, np.arange(3))


def test_array_protocol_shares_or_raises_copy_required():
    source = np.arange(3.0)
    assert get_pointer(convert(OnlyArray(lambda: source), "torch", copy=False)) == get_pointer(source)
    computed = OnlyArray(lambda: [1, 2])
    assert convert(computed).tolist() == [1, 2]
    with pytest.raises(errors.CopyRequired):
        convert(computed, copy=False)
    with pytest.raises(errors.CopyRequired):
        copy_into(computed, np.arange(2))
    with pytest.raises(errors.Unsupported, match="OnlyArray: division by zero"):
        convert(OnlyArray(lambda: 1 / 0))
