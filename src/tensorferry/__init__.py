"""Move tensors between frameworks, processes and machines with no needless copy and no changed bit."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorferry.errors import (
    CastError,
    Closed,
    CopyRequired,
    DecodeError,
    Error,
    Full,
    FunctionError,
    InvalidArgument,
    LimitExceeded,
    Lost,
    Mismatch,
    MissingDependency,
    NotFound,
    PartialWrite,
    ProtocolError,
    RpcError,
    StaleVersion,
    Status,
    Timeout,
    Unauthenticated,
    Unavailable,
    Unsupported,
)

if TYPE_CHECKING:
    from tensorferry import aio, ray, serving, tf, xla
    from tensorferry.codec import decode, describe, encode, encode_frames, encode_into, spec
    from tensorferry.files.access import load_file, save_file
    from tensorferry.frameworks import convert, copy_into
    from tensorferry.net.tls import TLS
    from tensorferry.store.client.blocking import Client, connect
    from tensorferry.store.client.collate import Collate
    from tensorferry.store.client.handles import Handle
    from tensorferry.store.client.queues import Queue
    from tensorferry.store.service import Server
    from tensorferry.values.arrays import empty
    from tensorferry.values.composites import DEAD, Composite, IndexedSlices, Ragged, Sparse
    from tensorferry.values.registry import Unregistered, register
    from tensorferry.values.shards import Shard
    from tensorferry.values.specs import Spec
    from tensorferry.values.variants import Opaque, OptionalValue, TensorList, Variants, Wrapped

__version__ = "0.1.0"

# fmt: off
__all__ = [  # noqa: RUF022
    "convert", "copy_into", "decode", "describe", "empty", "encode", "encode_frames", "encode_into", "register", "spec",
    "load_file", "save_file",
    "DEAD", "Composite", "IndexedSlices", "Ragged", "Shard", "Sparse", "Spec",
    "Opaque", "OptionalValue", "TensorList", "Unregistered", "Variants", "Wrapped",
    "Client", "Collate", "Handle", "Queue", "Server", "TLS", "connect",
    "aio", "ray", "serving", "tf", "xla",
    "CastError", "Closed", "CopyRequired", "DecodeError", "Error", "Full", "FunctionError", "InvalidArgument",
    "LimitExceeded", "Lost", "Mismatch", "MissingDependency", "NotFound", "PartialWrite", "ProtocolError", "RpcError",
    "StaleVersion", "Status", "Timeout", "Unauthenticated", "Unavailable", "Unsupported",
]
# fmt: on

# Imported on first use: a program that only encodes does not load the network code, and the command line can
# configure the process before NumPy is loaded.
_SUBMODULES = ("aio", "ray", "serving", "tf", "xla")
_NAMES_BY_MODULE = {
    "codec": ("decode", "describe", "encode", "encode_frames", "encode_into", "spec"),
    "files.access": ("load_file", "save_file"),
    "frameworks": ("convert", "copy_into"),
    "net.tls": ("TLS",),
    "store.client.blocking": ("Client", "connect"),
    "store.client.collate": ("Collate",),
    "store.client.handles": ("Handle",),
    "store.client.queues": ("Queue",),
    "store.service": ("Server",),
    "values.arrays": ("empty",),
    "values.composites": ("DEAD", "Composite", "IndexedSlices", "Ragged", "Sparse"),
    "values.registry": ("Unregistered", "register"),
    "values.shards": ("Shard",),
    "values.specs": ("Spec",),
    "values.variants": ("Opaque", "OptionalValue", "TensorList", "Variants", "Wrapped"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
