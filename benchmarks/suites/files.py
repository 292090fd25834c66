"""TFRecord files and TensorFlow checkpoints

The files are in the page cache, and imports are not counted. We and TensorFlow verify every checksum; the `tfrecord`
package verifies none, and its rows include only what it needs to make the same batches. A "mapped" checkpoint is what
`load_file` returns by default, with every byte read once for its checksum.
"""

import collections
import importlib
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import tensorferry as ferry
from benchmarks.harness import compare
from tensorferry.tf import Feature

# tfrecord's copy of example.proto cannot be registered beside TensorFlow's, so it gets TensorFlow's equal classes.
sys.modules["tfrecord.example_pb2"] = tf.train
tfrecord = importlib.import_module("tfrecord")

BATCH_SIZE = 256
TFRECORD_TYPES = {"int64": "int", "float32": "float", "string": "byte"}
# For each workload: the record count, the target, and each feature's dtype, shape and generator.
WORKLOADS = {
    "text Examples": (
        8192,
        5,
        {
            "id": ("int64", (), lambda rng: rng.integers(1 << 40)),
            "tokens": ("int64", None, lambda rng: rng.integers(0, 50_000, rng.integers(8, 128))),
            "embedding": ("float32", (16,), lambda rng: rng.random(16, np.float32)),
            "source": ("string", (), lambda rng: rng.bytes(12).hex()),
        },
    ),
    "Examples of 40 scalars": (
        2048,
        5,
        {f"count{index}": ("int64", (), lambda rng: rng.integers(1000)) for index in range(20)}
        | {f"score{index}": ("float32", (), lambda rng: rng.random(1, np.float32)) for index in range(20)},
    ),
    "Examples of a 100 KB image": (
        512,
        None,
        {
            "label": ("int64", (), lambda rng: rng.integers(1000)),
            "image": ("string", (), lambda rng: rng.bytes(100_000)),
        },
    ),
}
CHECKPOINTS = {"64 x 4 MiB": (64, 1 << 20), "2,000 x 4 KiB": (2000, 1 << 10)}
TIMING = {"rounds": 5, "seconds": 0.05}


def run():
    with tempfile.TemporaryDirectory() as directory:
        for label, workload in WORKLOADS.items():
            yield from _measure_records(str(Path(directory, "x.tfrecord")), label, *workload)
        for label, (count, length) in CHECKPOINTS.items():
            yield from _measure_checkpoint(str(Path(directory, f"checkpoint{count}")), label, count, length)


def _consume_items(iterable):
    collections.deque(iterable, 0)


def _measure_records(path, label, record_count, target, schema):
    rng = np.random.default_rng(0)
    rows = ({name: generate(rng) for name, (_, _, generate) in schema.items()} for _ in range(record_count))
    ferry.tf.write_records(path, map(ferry.tf.encode_example, rows))
    features = {name: Feature(dtype, shape) for name, (dtype, shape, _) in schema.items()}
    description = {name: TFRECORD_TYPES[feature.dtype] for name, feature in features.items()}
    tf_features = {
        name: tf.io.RaggedFeature(dtype) if shape is None else tf.io.FixedLenFeature(shape, dtype)
        for name, (dtype, shape, _) in schema.items()
    }
    dataset = tf.data.TFRecordDataset(path, buffer_size=1 << 18)
    parsed_dataset = dataset.batch(BATCH_SIZE).map(lambda batch: tf.io.parse_example(batch, tf_features))

    def decode_with_tensorferry():
        for records in itertools.batched(ferry.tf.read_records(path), BATCH_SIZE, strict=True):
            batch = ferry.tf.decode_examples(records, features)
        return batch

    def decode_with_tfrecord():
        for examples in itertools.batched(tfrecord.tfrecord_loader(path, None, description), BATCH_SIZE, strict=True):
            batch = {name: _collate_rows([example[name] for example in examples], features[name]) for name in features}
        return batch

    assert ferry.encode(decode_with_tensorferry()) == ferry.encode(decode_with_tfrecord())
    yield compare(
        f"{label} to batches of {BATCH_SIZE}, per record",
        decode_with_tensorferry,
        {"tfrecord": decode_with_tfrecord},
        target=target,
        limits={"tf.io.parse_example": lambda: _consume_items(parsed_dataset)},
        **TIMING,
    ).per(record_count)
    yield compare(
        f"raw records of {label}, per record",
        lambda: _consume_items(ferry.tf.read_records(path)),
        {"TFRecordDataset": lambda: _consume_items(dataset.as_numpy_iterator())},
        target=1,
        limits={"tfrecord, with no checksum or copy": lambda: _consume_items(tfrecord.tfrecord_iterator(path))},
        **TIMING,
    ).per(record_count)


def _collate_rows(rows, feature):
    if feature.dtype == "string":
        return np.fromiter(rows, object, len(rows))
    if feature.shape == (None,):
        return ferry.Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))
    return np.concatenate(rows).reshape(-1, *feature.shape)


def _measure_checkpoint(prefix, label, count, length):
    tensors = {f"layer{index:04}/kernel": np.arange(length, dtype=np.float32) + index for index in range(count)}
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=list(tensors), shape_and_slices=[""] * count, tensors=list(tensors.values())
    )

    def load_with_tensorflow():
        reader = tf.train.load_checkpoint(prefix)
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}

    assert ferry.encode(ferry.load_file(prefix)) == ferry.encode(tensors)
    for mode, writable, target in (("mapped", False, 2), ("copied", True, None)):
        yield compare(
            f"checkpoint of {label}, {mode}",
            lambda writable=writable: ferry.load_file(prefix, writable=writable),
            {"tf.train.load_checkpoint": load_with_tensorflow},
            target=target,
            **TIMING,
        )
