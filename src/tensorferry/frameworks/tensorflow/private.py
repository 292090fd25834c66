"""Every use of TensorFlow's private API."""

from typing import Any

from tensorferry.frameworks.private_names import import_private
from tensorferry.values.arrays import Array

EagerTensor = import_private("tensorflow.python.framework.ops:EagerTensor")
StructuredValue = import_private("tensorflow.core.protobuf.struct_pb2:StructuredValue")
encode_structure = import_private("tensorflow.python.saved_model.nested_structure_coder:encode_structure")
decode_structure = import_private("tensorflow.python.saved_model.nested_structure_coder:decode_proto")
lookup_type_spec = import_private("tensorflow.python.framework.type_spec_registry:lookup")
_get_context = import_private("tensorflow.python.eager.context:context")


def share_array(array: Array) -> Any:
    """An eager tensor that shares `array` if it is aligned. Raises `TypeError` if the private API has changed.

    `tf.constant` always copies. DLPack lacks 15 dtypes, and accepts misaligned memory that aborts the first kernel.
    """
    context = _get_context()
    context.ensure_initialized()
    return EagerTensor(array, context.device_name or None)  # "" is equivalent, and four times slower
