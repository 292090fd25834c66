"""A FunctionDef or a concrete function, as an op that a worker can run."""

import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from google.protobuf.message import Message

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.errors import InvalidArgument, Unsupported

_FunctionDef = protos.load("op").FunctionDef
_RegisterFunctionOp = protos.load("eager").RegisterFunctionOp


@dataclass(frozen=True)
class Function:
    """`signature` is an OpDef, and `registration` a serialized RegisterFunctionOp."""

    signature: Any
    registration: bytes


_concrete_functions: weakref.WeakKeyDictionary[Any, Function] = weakref.WeakKeyDictionary()


def is_concrete_function(value: Any) -> bool:
    return hasattr(value, "function_def")


def load_function(source: Any, library: Any) -> Function:
    """`library` is a FunctionDefLibrary of the functions that a FunctionDef calls."""
    if is_concrete_function(source):
        if source not in _concrete_functions:
            _concrete_functions[source] = load_function(source.function_def, source.graph.as_graph_def().library)
        return _concrete_functions[source]
    if hasattr(source, "get_concrete_function"):
        raise Unsupported("a tf.function must be traced first: pass the result of its get_concrete_function")
    definition = _serialize_message(
        source, "FunctionDef", "op is a string such as 'MatMul', a concrete function or a FunctionDef"
    )
    signature = wire.parse_message(_FunctionDef, definition).signature
    if not signature.name:
        raise InvalidArgument("the FunctionDef has no signature")
    library = _serialize_message(
        b"" if library is None else library, "FunctionDefLibrary", "library is a FunctionDefLibrary"
    )
    return Function(signature, _RegisterFunctionOp(function_def=definition, library=library).SerializeToString())


def _serialize_message(message: Any, type_name: str, requirement: str) -> bytes:
    if isinstance(message, Message) and message.DESCRIPTOR.name == type_name:
        return message.SerializeToString(deterministic=True)
    if not isinstance(message, bytes):
        raise Unsupported(f"{requirement}, not {type(message).__name__}")
    return message


def bind_captures(concrete: Any, signature: Any, input_count: int) -> dict[str, Any]:
    """The captured tensors by input name, unless the caller's `input_count` inputs include them."""
    captures = concrete.captured_inputs
    if not captures or input_count == len(signature.input_arg):
        return {}
    arguments = signature.input_arg[-len(captures) :]
    if any(tensor.dtype.name == "resource" for tensor in captures):
        raise Unsupported(
            "it captures variables or tables of this process: after its inputs, pass the worker's value for each of "
            + ", ".join(argument.name for argument in arguments)
        )
    return {argument.name: tensor for argument, tensor in zip(arguments, captures, strict=True)}


def pack_outputs(concrete: Any, handles: Sequence[Any]) -> Any:
    """`handles` in the structure that the function returns. A composite becomes a tuple of its components."""
    # TensorFlow made `concrete`, so it is already imported.
    nest, remaining = sys.modules["tensorflow"].nest, iter(handles)

    def take_handles(leaf: Any) -> Any:
        if leaf is None:
            return None
        components = nest.flatten(leaf, expand_composites=True)
        if components and components[0] is leaf:
            return next(remaining)
        return tuple(islice(remaining, sum(component is not None for component in components)))

    return nest.map_structure(take_handles, concrete.structured_outputs)
