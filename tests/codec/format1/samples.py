"""The values of the `.pb` files in this directory, which release 0.1.0 wrote. Never rewrite those files."""

import collections
import dataclasses
import fractions

import ml_dtypes
import numpy as np

import tensorferry as ferry


@dataclasses.dataclass
class Step:
    observation: object
    reward: float


class Ratio(fractions.Fraction):
    pass


Pair = collections.namedtuple("Pair", "left right")

ferry.register(Step, name="format1.Step")
ferry.register(Pair, name="format1.Pair")
ferry.register(Ratio, name="format1.Ratio", encode=Ratio.as_integer_ratio, decode=lambda ratio: Ratio(*ratio))


def make_samples():
    floats = np.arange(3, dtype=np.float32)
    state = collections.OrderedDict(weight=floats, tied=floats)
    state._metadata = {"": {"version": 1}}
    ragged = ferry.Ragged(ferry.Ragged(floats, [0, 1, 3]), [0, 2], uniform_row_length=2)
    return {
        "containers": {"state": state, 7: [(), {}], (1.5, ("a", "b"), None): ([floats + 1],), b"key": True},
        "scalars": [None, True, False, ferry.DEAD, -3, 2**64, -0.0, "é", "\udc80", b"\0", "é" * 1024, b"x" * 1024],
        "runs": [[*range(-150, 150)], [index / 4 for index in range(300)], [f"w{index}" for index in range(300)]],
        "tensors": [
            *(np.full((2, 2), index, np.int16) for index in range(3)),
            np.array(True),
            np.zeros((0, 2)),
            floats.astype(ml_dtypes.bfloat16),
            floats.astype(ml_dtypes.float8_e3m4),
            floats.astype(ml_dtypes.int4),
            np.array([b"a\0", b""], object),
        ],
        "bare_tensor": floats.astype(ml_dtypes.float8_e4m3),
        "bare_scalar": 7,
        "classes": [Step(floats, 0.5), Pair(1, floats), Ratio(1, 3), ferry.Unregistered("format1.Unknown", {"x": 1})],
        "composites": [
            ragged,
            ferry.Ragged(floats, [0, 3], as_variant=True),
            ferry.Sparse([[0, 1]], [2.5], (2, 2)),
            ferry.IndexedSlices([[1]], [0], (3, 1), shape_dtype="int32"),
            ferry.Composite(b"\x08\x07", [floats]),
        ],
        "variants": [
            ferry.Variants((2,), [None, ragged]),
            ferry.TensorList([None, floats], "float32", (None,), 5),
            ferry.OptionalValue((floats,)),
            ferry.OptionalValue(None),
            ferry.Wrapped(floats),
            ferry.Opaque("resource", (), "", b"\x08\x14"),
            ferry.Opaque("variant", (), "x", b"\x08\x15\x22\x04\x03\x0a\x01x"),
        ],
    }
