"""A value of NumPy arrays to a TensorProto that TensorFlow reads, with variants written through the registry."""

from itertools import chain
from typing import Any

import numpy as np

from tensorferry.codec import wire
from tensorferry.codec.nest import layouts
from tensorferry.codec.tensor_proto import dense, strings, variants
from tensorferry.errors import Unsupported
from tensorferry.frameworks.leaves import to_root
from tensorferry.memory.buffers import ALIGNMENT, Buffer
from tensorferry.values import dtypes
from tensorferry.values.variants import Opaque, Variants

_FILLER_PREFIX_BYTES = len(wire.encode_prefix(strings.FILLER_FIELD, 0))


def write(value: Any) -> list[Buffer]:
    value = to_root(value)
    if type(value) is np.ndarray:
        return strings.encode_frames(value) if value.dtype.kind in dtypes.STRING_KINDS else dense.encode_frames(value)
    if type(value) is Opaque:
        return [value.proto]
    shape, items = (value.shape, value.items) if type(value) is Variants else ((), [value])
    entries = [[] if item is None and type(value) is Variants else _encode_variant(item) for item in items]
    sizes = [*map(wire.count_bytes, entries)]
    lengths = strings.write_varints(sizes)
    header = dense.encode_dtype_and_shape(dtypes.DT_VARIANT, shape)
    return [header, dense.encode_content_prefix(len(lengths) + sum(sizes)), lengths, *chain.from_iterable(entries)]


def _encode_variant(value: Any) -> list[Buffer]:
    """A VariantTensorDataProto whose large payloads are a multiple of 64 bytes apart."""
    if type(value) not in variants.WRITERS:
        raise Unsupported(
            f"TensorFlow cannot read an object of type {type(value).__qualname__} there; "
            "make lists and scalars a tensor first, as dtype= does"
        )
    type_name, metadata, tensors = variants.WRITERS[type(value)](value)
    frames = wire.embed_field(layouts.NAME, [type_name.encode()])
    if metadata:
        frames += wire.embed_field(layouts.METADATA, [metadata])
    aligned_offset = None
    for tensor in tensors:
        field = wire.embed_field(layouts.TENSORS, write(tensor))
        is_borrowed = type(field[-1]) is memoryview and len(field[-1]) >= wire.BORROW_THRESHOLD_BYTES
        payload_size = len(field[-1]) if is_borrowed else 0
        if aligned_offset is not None:
            if payload_size and (gap := -(aligned_offset + wire.count_bytes(field) - payload_size) % ALIGNMENT):
                field[:0] = wire.embed_field(strings.FILLER_FIELD, [bytes((gap - _FILLER_PREFIX_BYTES) % ALIGNMENT)])
            aligned_offset += wire.count_bytes(field)
        elif payload_size:
            aligned_offset = payload_size
        frames += field
    return frames
