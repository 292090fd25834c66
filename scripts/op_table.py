"""Write src/tensorferry/tf/ops.binpb.gz from the installed TensorFlow: `python scripts/op_table.py`.

No call of a worker returns an op's signature, so the client carries them. The table holds the names, types and
defaults in TensorFlow's op registry (Copyright The TensorFlow Authors, Apache License 2.0), without their descriptions.
"""

import gzip
from pathlib import Path

from tensorflow.python.client import pywrap_tf_session

from tensorferry import protos

TABLE = Path(__file__).parents[1] / "src/tensorferry/tf/ops.binpb.gz"


def registered_ops():
    """The installed TensorFlow's OpList, cut down to the fields of op.proto."""
    registry = pywrap_tf_session.TF_GetAllOpList()
    ops = protos.load("op").OpList.FromString(pywrap_tf_session.TF_GetBuffer(registry))
    ops.DiscardUnknownFields()
    return ops


if __name__ == "__main__":
    TABLE.write_bytes(gzip.compress(registered_ops().SerializeToString(deterministic=True), mtime=0))
