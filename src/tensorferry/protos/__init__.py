"""Message classes for the `.proto` files in this directory.

They live in a pool of our own, so they clash with nothing that TensorFlow registers. `make protos` compiles each file
to the descriptor beside it, which any protobuf release can load.
"""

import functools
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_pool = descriptor_pool.DescriptorPool()
_loading = threading.RLock()


@functools.cache
def load(stem: str) -> Any:
    """The top-level message classes and enum values of `<stem>.proto`, as attributes."""
    compiled = Path(__file__).with_name(f"{stem}.binpb").read_bytes()
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    with _loading:
        for dependency in file.dependency:
            load(dependency.removesuffix(".proto"))
        descriptor = _pool.AddSerializedFile(file.SerializeToString())
        classes = {name: message_factory.GetMessageClass(m) for name, m in descriptor.message_types_by_name.items()}
    constants = {value.name: value.number for enum in file.enum_type for value in enum.value}
    return SimpleNamespace(**classes, **constants)
