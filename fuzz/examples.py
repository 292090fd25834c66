"""Fuzz targets for Example and SequenceExample. They may raise `tensorferry.Error` and nothing else."""

import contextlib

import numpy as np

from tensorferry import Error, tf

_FEATURES = {"i": tf.Feature("int64", None), "f": tf.Feature("float32", None), "s": tf.Feature("string", None)}
_DENSE_FEATURES = {"i": tf.Feature("int64", (2,), 0), "s": tf.Feature("string", (), b"")}
_VALUES = {"i": [1, -300], "f": [0.5], "s": [b"abc"]}
_EXAMPLE = tf.encode_example(_VALUES)


def fuzz_batch(data):
    """A record must not change its neighbors, and must agree with the parser of single records."""
    with contextlib.suppress(Error):
        tf.decode_examples([data], _DENSE_FEATURES)
    batch = tf.decode_examples([_EXAMPLE, data, _EXAMPLE], _FEATURES)
    rows = {name: np.split(ragged.values, ragged.row_splits[1:-1]) for name, ragged in batch.items()}
    assert all(rows[name][0].tolist() == rows[name][2].tolist() == values for name, values in _VALUES.items())
    single = tf.decode_example(data)
    for name in single.keys() & rows.keys():
        assert repr(rows[name][1].tolist()) == repr(single[name].tolist())


def fuzz_sequence(data):
    encoded = tf.encode_sequence_example(*tf.decode_sequence_example(data))
    assert tf.encode_sequence_example(*tf.decode_sequence_example(encoded)) == encoded


TARGETS = {"batch": fuzz_batch, "sequence": fuzz_sequence}
SEEDS = {
    "batch": [_EXAMPLE, tf.encode_example({"i": [], "other": 1})],
    "sequence": [tf.encode_sequence_example(_VALUES, {"a": [[1], [], [2, 3]], "b": [[b"x"]]})],
}
