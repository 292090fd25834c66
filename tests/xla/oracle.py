"""jaxlib's XLA as a reader and writer of LiteralProto, by way of a module that is one constant."""

import jax
import numpy as np
from jax.extend.backend import get_backend
from jaxlib import _hlo, _jax

from tensorferry.codec import wire


def get_field(message, *numbers):
    for field_number in numbers:
        (message,) = (
            message[start:end] for number, _, start, end in wire.iterate_fields(message) if number == field_number
        )
    return message


def embed_field(number, payload):
    return wire.encode_prefix(number, len(payload)) + payload


def encode_id_field(number):
    return wire.encode_varint(number << 3) + b"\1"


def extract_literal(module):
    return get_field(module.as_serialized_hlo_module_proto(), 3, 2, 8)


def write_literal(shape, values):
    """What XLA writes for a literal in its text form."""
    return extract_literal(_hlo.hlo_module_from_text(f"HloModule m\nENTRY e {{ ROOT c = {shape} constant({values}) }}"))


def build_module_proto(literal):
    shape = get_field(literal, 1)
    instruction = (
        embed_field(1, b"c")
        + embed_field(2, b"constant")
        + embed_field(3, shape)
        + embed_field(8, literal)
        + encode_id_field(35)
    )
    program_shape = embed_field(4, embed_field(2, shape))
    computation = (
        embed_field(1, b"e") + embed_field(2, instruction) + program_shape + encode_id_field(5) + encode_id_field(6)
    )
    return (
        embed_field(1, b"m") + embed_field(2, b"e") + embed_field(3, computation) + program_shape + encode_id_field(6)
    )


def read_literal(literal):
    return _hlo.HloModule.from_serialized_hlo_module_proto(build_module_proto(literal))


def rewrite_literal(literal):
    """What XLA writes once it has read these bytes."""
    return extract_literal(read_literal(literal))


def evaluate_literal(literal):
    """The array that XLA computes from these bytes."""
    backend = get_backend("cpu")
    program = _jax.mlir.hlo_to_stablehlo(build_module_proto(literal))
    executable = backend.compile_and_load(program, _jax.DeviceList(tuple(backend.devices()[:1])), _jax.CompileOptions())
    with jax.enable_x64(True):
        return np.asarray(executable.execute([])[0])
