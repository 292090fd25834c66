"""What we know of TensorFlow without asking it: the op table and its fingerprint."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2

from scripts.op_table import registered_ops
from tensorferry.tf import attrs, ops
from tensorferry.values.identity import fingerprint_cat64


def test_the_op_table_agrees_with_the_installed_tensorflow():
    installed = {op.name: op for op in registered_ops().op}
    assert [name for name, op in ops.load_op_table().items() if installed.get(name) != op] == []
    assert [name for name in dir(tf.raw_ops) if name in installed and name not in ops.load_op_table()] == []


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (0, "int", {"i": 0}),
        (False, "bool", {"b": False}),
        (0.5, "float", {"f": 0.5}),
        ("é", "string", {"s": "é".encode()}),
        (tf.variant, "type", {"type": 21}),
        ([], "list(int)", {"list": {}}),
        ([np.int8, tf.string], "list(type)", {"list": {"type": [6, 7]}}),
        ([[None], None], "list(shape)", {"list": {"shape": [{"dim": [{"size": -1}]}, {"unknown_rank": True}]}}),
        (np.int32([1, 2]), "tensor", {"tensor": tf.make_tensor_proto([1, 2])}),
    ],
)
def test_attrs_are_tensorflows(value, kind, expected):
    assert attrs.infer_attr_type(value) == kind
    data = attrs.make_attr(kind, value).SerializeToString()
    assert attr_value_pb2.AttrValue.FromString(data) == attr_value_pb2.AttrValue(**expected)


def test_the_fingerprint_is_the_one_in_tensorflows_kernels():
    random = np.random.default_rng(0)
    for key in random.integers(1, 2**63, 4).tolist():
        values = np.append(random.integers(-(2**63), 2**63, 20), [0, -1])
        hashes = tf.sparse.cross_hashed([tf.constant(values[:, None])], hash_key=key).values.numpy().tolist()
        assert hashes == [fingerprint_cat64(key, value) % (2**63 - 1) for value in values.tolist()]
