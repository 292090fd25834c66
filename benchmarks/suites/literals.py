"""XLA literals

XLA has no public way to do this work from Python, so the baselines are one copy and protobuf's generated classes.
"""

from functools import partial

import ml_dtypes
import numpy as np

from benchmarks.harness import compare
from tensorferry import protos
from tensorferry.xla import Literal

SIZES = {"1 MiB": 1 << 20, "64 MiB": 1 << 26}
# Within 1.3x of the baseline.
TARGET_RATIO = 1 / 1.3


def run():
    literal_proto = protos.load("xla").LiteralProto
    small, large = (np.ones((size // 256, 64), np.float32) for size in (4096, SIZES["64 MiB"]))
    at_4_kib = {"itself at 4 KiB": partial(Literal.borrow, small)}
    yield compare("borrow, 64 MiB", partial(Literal.borrow, large), at_4_kib, target=TARGET_RATIO)
    for label, size in SIZES.items():
        for dtype in map(np.dtype, (np.float32, ml_dtypes.bfloat16)):
            array = np.ones(size, np.uint8).view(dtype)
            literal, raw = Literal.borrow(array), array.view(np.uint8)
            yield compare(f"encode {dtype}, {label}", literal.encode, {"one copy": raw.tobytes}, target=TARGET_RATIO)
        data = literal.encode()
        parse = {"protobuf": lambda data=data: np.frombuffer(literal_proto.FromString(data).bf16s, ml_dtypes.bfloat16)}
        yield compare(f"decode bfloat16, {label}", partial(Literal.decode, data), parse)
    integers = np.random.default_rng(0).integers(0, 50_000, 1_000_000, np.int32)
    literal = Literal.borrow(integers)
    data = literal.encode()
    write = {"protobuf": lambda: literal_proto(s32s=integers.tolist()).SerializeToString()}
    parse = {"protobuf": lambda: np.array(literal_proto.FromString(data).s32s, np.int32)}
    yield compare("encode 1M int32 varints", literal.encode, write)
    yield compare("decode 1M int32 varints", partial(Literal.decode, data), parse)
