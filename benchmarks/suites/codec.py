"""Encoding and decoding, beside TensorFlow's own routes."""

import itertools
import pickle
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import tensorflow as tf
import torch
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.ops import composite_tensor_ops

from benchmarks.harness import Row, compare
from tensorferry import codec
from tensorferry.tf import encode_example
from tensorferry.values.composites import Ragged

SIZES = {"64 B": 64, "4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
MILLION = 1_000_000
QUICK = {"rounds": 5, "seconds": 0.04}
# Constant-time work may take this much longer at 64 MiB than at 4 KiB.
CONSTANT_TIME_RATIO = 1 / 1.25


def run():
    rng = np.random.default_rng(0)
    for label, size in SIZES.items():
        yield from compare_dense(label, rng.random(size // 4, np.float32))
    yield from compare_across_sizes(rng)
    yield from compare_typed_fields(rng)
    yield from compare_strings(rng)
    yield compare_example(rng)
    yield from compare_ragged(rng)
    yield from compare_nests(rng)
    yield from compare_with_pickle(rng)
    yield from measure_extra_memory(rng)
    yield from compare_startup()


def compare_dense(label, array):
    tensor, data = tf.constant(array), codec.encode(array)
    serialized = tf.constant(data)
    row = compare(
        f"encode float32, {label}",
        lambda: codec.encode(array),
        {
            "make_tensor_proto": lambda: tf.make_tensor_proto(array).SerializeToString(),
            "serialize_tensor": lambda: tf.raw_ops.SerializeTensor(tensor=tensor).numpy(),
        },
        target=2.5,
        limits={"tobytes": array.tobytes},
        **QUICK,
    )
    # Nothing that returns bytes can beat one copy, so coming within 1.15x of it meets the target too.
    row.target = min(row.target, row.peers[row.best_peer] / (1.15 * row.limits["tobytes"]))
    yield row
    yield compare(
        f"decode float32, {label}",
        lambda: codec.decode(data),
        {
            "make_ndarray": lambda: tf.make_ndarray(TensorProto.FromString(data)),
            "parse_tensor": lambda: tf.raw_ops.ParseTensor(serialized=serialized, out_type=tf.float32),
        },
        target=3,
        **QUICK,
    )


def compare_across_sizes(rng):
    small, large = (rng.random(SIZES[label] // 4, np.float32) for label in ("4 KiB", "64 MiB"))
    small_data, large_data = codec.encode(small), codec.encode(large)
    at_4_kib = {"itself at 4 KiB": lambda: codec.encode_frames(small)}
    yield compare(
        "encode_frames, 64 MiB", lambda: codec.encode_frames(large), at_4_kib, target=CONSTANT_TIME_RATIO, **QUICK
    )
    at_4_kib = {"itself at 4 KiB": lambda: codec.decode(small_data)}
    yield compare("decode, 64 MiB", lambda: codec.decode(large_data), at_4_kib, target=CONSTANT_TIME_RATIO, **QUICK)


def compare_typed_fields(rng):
    floats = rng.random(MILLION, np.float32)
    cases = [
        ("float_val", tf.float32, floats, 2),
        ("half_val", tf.float16, floats.astype(np.float16).view(np.uint16), 2),
        ("int64_val", tf.int64, rng.integers(0, 1 << 40, MILLION), 1.3),
    ]
    for field, dtype, values, target in cases:
        shape = tf.TensorShape([MILLION]).as_proto()
        data = TensorProto(dtype=dtype.as_datatype_enum, tensor_shape=shape, **{field: values.tolist()})
        data = data.SerializeToString()
        peers = {"make_ndarray": lambda data=data: tf.make_ndarray(TensorProto.FromString(data))}
        yield compare(f"decode 1M in {field}", lambda data=data: codec.decode(data), peers, target=target, **QUICK)


def compare_strings(rng):
    words = np.array([rng.bytes(length) for length in rng.integers(4, 20, 100_000)], object)
    data = codec.encode(words)
    peers = {"make_tensor_proto": lambda: tf.make_tensor_proto(words).SerializeToString()}
    yield compare("encode 100,000 strings", lambda: codec.encode(words), peers, target=4, **QUICK)
    peers = {"make_ndarray": lambda: tf.make_ndarray(TensorProto.FromString(data))}
    yield compare("decode 100,000 strings", lambda: codec.decode(data), peers, **QUICK)


def compare_example(rng):
    def encode_with_tensorflow():
        message = tf.train.Example()
        features = message.features.feature
        for name, ids in values.items():
            features[name].int64_list.value.extend(ids)
        return message.SerializeToString(deterministic=True)

    values = {f"feature {number}": rng.integers(0, 999, 5).tolist() for number in range(100)}
    assert encode_example(values) == encode_with_tensorflow()
    peers = {"tf.train.Example": encode_with_tensorflow}
    return compare("encode an Example of 100 features", lambda: encode_example(values), peers, **QUICK)


def compare_ragged(rng):
    splits = np.concatenate([[0], rng.integers(0, 8, MILLION).cumsum()])
    ours = Ragged(rng.random(splits[-1], np.float32), splits)
    theirs = tf.RaggedTensor.from_row_splits(ours.values, splits)

    def tensorflow_encode():
        return tf.io.serialize_tensor(composite_tensor_ops.composite_tensor_to_variants(theirs))

    def tensorflow_decode(serialized):
        variant = tf.io.parse_tensor(serialized, tf.variant)
        return composite_tensor_ops.composite_tensor_from_variant(variant, tf.type_spec_from_value(theirs))

    data, their_data = codec.encode(ours), tensorflow_encode()
    our_data = tf.constant(data)
    work = "ragged tensor of 1M rows"
    peers = {"TensorFlow": lambda: tensorflow_encode().numpy()}
    yield compare(f"encode a {work}", lambda: codec.encode(ours), peers, target=3, **QUICK)
    peers = {
        "TensorFlow": lambda: tensorflow_decode(their_data),
        "TensorFlow, given our bytes": lambda: tensorflow_decode(our_data),
    }
    yield compare(f"decode a {work}", lambda: codec.decode(data), peers, target=3, **QUICK)


def compare_nests(rng):
    from safetensors import numpy as safetensors

    weights = {f"layer.{index}": rng.random(1024, np.float32) for index in range(1000)}
    data, saved = codec.encode(weights), safetensors.save(weights)
    work = "a dict of 1,000 x 4 KiB"
    peers = {"safetensors": lambda: safetensors.save(weights)}
    yield compare(f"encode {work}", lambda: codec.encode(weights), peers, **QUICK)
    peers = {"safetensors": lambda: safetensors.load(saved)}
    yield compare(f"decode {work}", lambda: codec.decode(data), peers, **QUICK)


def compare_with_pickle(rng):
    def make_floats(*shape):
        return rng.random(shape, np.float32)

    def make_tree(depth):
        subtrees = {"left": make_tree(depth - 1), "right": make_tree(depth - 1)} if depth else {}
        return {"w": make_floats(4), **subtrees}

    # Each case cycles through its values. There are more of the changing ones than any header cache holds.
    sizes = rng.integers(1, 60, (10_000, 3)).tolist()
    splits = [np.r_[0, rng.integers(0, 20, 30 + rows).cumsum()] for rows, _, _ in sizes]
    state = {i: {"step": torch.tensor(1.0), "mean": torch.rand(1024), "square": torch.rand(1024)} for i in range(333)}
    cases = {
        "a torch state dict of 1,000 x 4 KiB": ("torch", [{f"layer.{i}": torch.rand(1024) for i in range(1000)}]),
        "an optimizer state of 999 tensors": ("torch", [{"state": state, "groups": [{"params": [*state]}]}]),
        "small dicts of changing shapes": (
            "numpy",
            [{"x": make_floats(a, b), "y": make_floats(c), "step": a} for a, b, c in sizes],
        ),
        "small ragged batches of changing shapes": ("numpy", [Ragged(make_floats(rows[-1]), rows) for rows in splits]),
        "a tree of 1,023 small dicts": ("numpy", [make_tree(9)]),
        "a transposed matrix, 16 MiB": ("numpy", [make_floats(2048, 2048).T]),
        "a list of 10,000 short strings": ("numpy", [[f"word{i}" for i in range(10_000)]]),
        "an array of 10,000 short strings": ("numpy", [np.array([b"word%d" % i for i in range(10_000)], object)]),
    }
    for work, (to, values) in cases.items():
        ours, theirs = itertools.cycle(values), itertools.cycle(values)
        yield compare(
            f"encode and decode {work}",
            lambda ours=ours, to=to: codec.decode(codec.encode(next(ours)), to=to),
            {"pickle 5": lambda theirs=theirs: pickle.loads(pickle.dumps(next(theirs), 5))},
            target=1,
            **QUICK,
        )


def measure_extra_memory(rng):
    """The peak of what Python and NumPy allocate, as a share of the payload, against the share allowed."""
    weights = {f"layer.{index}": rng.random(1 << 18, np.float32) for index in range(64)}
    out = {name: np.empty_like(array) for name, array in weights.items()}
    payload = sum(array.nbytes for array in weights.values())
    data, header_size = codec.encode(weights), codec.encode_value(weights).header_size

    def scatter_into_out():
        receiver, offset = codec.Scatter(data[:header_size], len(data), out), header_size
        for buffer in receiver.buffers:
            buffer[:] = memoryview(data)[offset : offset + len(buffer)]
            offset += len(buffer)
        receiver.finish()

    cases = [
        ("encode_frames", lambda: codec.encode_frames(weights), 5),
        ("decode to writable arrays", lambda: codec.decode(data, writable=True), 105),
        ("decode into out=", scatter_into_out, 5),
    ]
    for work, function, allowed in cases:
        tracemalloc.start()
        function()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        yield Row(f"extra memory: {work}, 64 x 1 MiB", 100 * peak / payload, {"allowed": allowed}, 1, unit="%")


def compare_startup():
    ours = measure_startup("import numpy, tensorferry; tensorferry.encode(numpy.ones(4))", times=3)
    theirs = measure_startup("import tensorflow", times=2)
    yield Row("import and a first encode", ours[0], {"import tensorflow": theirs[0]}, 15)
    yield Row("memory after that", ours[1], {"import tensorflow": theirs[1]}, 10, unit="MB")


def measure_startup(program, times):
    """The least seconds that a new interpreter takes to run `program`, and its peak resident megabytes."""
    # `ru_maxrss` would start from this process's own size.
    report = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        finished = subprocess.run([sys.executable, "-c", f"{program}\n{report}"], capture_output=True, check=True)
        seconds.append(time.perf_counter() - started)
    return min(seconds), int(finished.stdout.split()[-1]) * 1024 / 1e6
