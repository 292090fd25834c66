"""An array of another dtype than TensorFlow needs is converted only if no value changes."""

import itertools

import numpy as np
import pytest

from tensorferry import errors
from tensorferry.tf.tensors import convert_to_dtype
from tensorferry.values import dtypes

INTEGERS = [dtype_info for dtype_info in dtypes.ALL if dtype_info.in_numpy and dtype_info.kind in ("int", "uint")]
FLOATS = [dtype_info for dtype_info in dtypes.ALL if dtype_info.in_numpy and dtype_info.kind in ("float", "complex")]


@pytest.mark.parametrize(("found", "expected"), [*itertools.product(INTEGERS, INTEGERS + FLOATS)], ids=str)
def test_the_largest_integer_is_kept_or_refused(found, expected):
    largest = np.iinfo(found.numpy).max - 2
    array = np.array([largest], found.numpy)
    with np.errstate(all="ignore"):
        is_exact = array.astype(expected.numpy).item() == largest
    if is_exact:
        assert convert_to_dtype(array, expected, {}).item() == largest
    else:
        with pytest.raises(errors.CastError):
            convert_to_dtype(array, expected, {})
