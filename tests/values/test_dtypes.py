"""ml_dtypes is imported only when one of its dtypes is met, by whichever route that is."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.values import dtypes

VALUE = np.array([1.5, -2], ml_dtypes.bfloat16)
START = """
import sys, numpy as np, tensorferry as ferry
ferry.decode(ferry.encode({"a": np.ones(3), "b": np.array(["x"])}, cast={"float64": "int8"}))
assert "ml_dtypes" not in sys.modules
"""
MAKE = "import ml_dtypes; x = np.array([1.5, -2], ml_dtypes.bfloat16)\n"


@pytest.mark.parametrize(
    "program",
    [
        MAKE + f"import tensorferry as ferry; assert ferry.encode(x) == {ferry.encode(VALUE)!r}",
        START + MAKE + f"assert ferry.encode([x]) == {ferry.encode([VALUE])!r}",
        START + MAKE + "assert ferry.convert(x, copy=False) is x",
        START + MAKE + "ferry.xla.Literal.borrow(x, writable=True)",
        START + f"assert ferry.decode({ferry.encode([VALUE])!r})[0].tolist() == [1.5, -2]",
    ],
    ids=["imported first", "imported later", "shared", "as a target", "only received"],
)
def test_ml_dtypes_is_imported_on_first_use(program):
    subprocess.run([sys.executable, "-c", "import numpy as np\n" + program], check=True)


def test_in_numpy_matches_builtin_dtypes():
    assert all(
        dtype_info.in_numpy == (dtype_info.numpy.isbuiltin == 1 and dtype_info is not dtypes.STRING)
        for dtype_info in dtypes.ALL
    )
