"""The text that TensorFlow's DebugString gives for composites and the tensors in them."""

import math
from typing import Any

import numpy as np

from tensorferry.codec.tensor_proto import composites, variants
from tensorferry.errors import Unsupported
from tensorferry.frameworks.leaves import to_root
from tensorferry.values import dtypes
from tensorferry.values.arrays import Array, Shape, normalize
from tensorferry.values.composites import Ragged
from tensorferry.values.kinds import COMPOSITES
from tensorferry.values.variants import Opaque, OptionalValue, Variants, Wrapped

# TensorFlow shows every component, and all of each string. We stop at this many characters.
MAX_LENGTH = 2000
_MAX_COMPONENTS = MAX_LENGTH // len("Tensor<type: bool shape: [] values: 0>")
_MAX_SHOWN_VALUES = 3

# TensorFlow prints a question mark for each value of these.
_UNPRINTABLE_DTYPES = {"complex64", "complex128", "qint32", "float8_e4m3fnuz", "float8_e5m2fnuz"}
# C's escapes. Python has decoded the bytes that are not UTF-8 to lone surrogates.
_ESCAPES = {code: f"\\{code & 0xFF:03o}" for code in (*range(0x20), 0x7F, *range(0xDC80, 0xDD00))}
_ESCAPES |= {ord(letter): f"\\{name}" for letter, name in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)}


def format_variant(value: Any) -> str:
    """The text for the content of a variant, whose tensors are NumPy's."""
    if type(value) is Ragged and value.as_variant:
        splits = composites.get_row_splits(value)
        return _format_ragged(value.flat_values, len(splits), splits[0].dtype.name)
    if type(value) in COMPOSITES:
        spec, components = composites.split_composite(value)
        spec_class = composites.read_spec(spec, len(components)).spec_class
        shown = ", ".join(map(_format_tensor, components[: _MAX_COMPONENTS + 1]))
        return f"<CompositeTensorVariant type={composites.SPEC_CLASSES.get(spec_class, '')}, components=[{shown}]>"
    if type(value) is OptionalValue:
        if value.components is None:
            return "OptionalVariant<None>"
        return f"OptionalVariant<values: ({''.join(map(_format_tensor, value.components[-1:]))})>"
    if type(value) is Wrapped:
        is_row = value.type_name == "RaggedTensorVariant" and type(value.tensor) is np.ndarray
        return _format_ragged(value.tensor, 0, "INVALID") if is_row else _format_tensor(value.tensor)
    return "[empty]" if value is None else type(value).__name__


def _format_ragged(values: Array, rank: int, splits_dtype: str) -> str:
    # TensorFlow leaves the bracket open.
    name = dtypes.from_numpy(values.dtype).tf_name
    return f"RaggedTensorVariant(dtype={name}, ragged_rank={rank}, splits_dtype={splits_dtype}"


def _format_tensor(value: Any) -> str:
    value = to_root(value)
    if type(value) in variants.WRITERS:
        value = Variants((), [value])
    if type(value) is np.ndarray:
        value = normalize(value)
        dtype_info = dtypes.from_numpy(value.dtype)
        elements = value.flat[:_MAX_SHOWN_VALUES].view(dtype_info.plain).tolist()
        name, shown = dtype_info.tf_name, [_format_element(item, dtype_info) for item in elements]
    elif type(value) is Variants:
        name, shown = "variant", [f"<{format_variant(item)}>" for item in value.items[:_MAX_SHOWN_VALUES]]
    elif type(value) is Opaque:
        name, shown = value.dtype, [f"<{value.type_name[:MAX_LENGTH]}>"]
    else:
        raise Unsupported(f"a component is a tensor, not a {type(value).__qualname__}")
    suffix = "..." if math.prod(value.shape) > len(shown) else ""
    is_flat = len(value.shape) < 2 or name in _UNPRINTABLE_DTYPES or type(value) is not np.ndarray
    values = " ".join(shown) if is_flat else _format_rows(shown, value.shape)
    return f"Tensor<type: {name} shape: [{','.join(map(str, value.shape))}] values: {values}{suffix}>"


def _format_rows(shown: list[str], shape: Shape) -> str:
    """TensorFlow brackets each row that it starts, and marks the one in which it stops. This consumes `shown`."""
    if len(shape) == 1:
        row = shown[: shape[0]]
        del shown[: shape[0]]
        return " ".join(row) + ("..." if len(row) < shape[0] else "")
    text = ""
    for _ in range(shape[0]):
        if not shown:
            break
        text += f"[{_format_rows(shown, shape[1:])}]"
    return text


def _format_element(item: Any, dtype_info: dtypes.DType) -> str:
    if dtype_info.name in _UNPRINTABLE_DTYPES or dtype_info.kind == "opaque":
        return "?"
    if dtype_info.kind == "string":
        return str(item[:MAX_LENGTH], "utf-8", "surrogateescape").translate(_ESCAPES)
    if dtype_info.kind != "float":
        return str(int(item))
    if math.isnan(item):
        return "-nan" if math.copysign(1, item) < 0 else "nan"
    # The short form if it round-trips, else the full precision.
    short_digits, full_digits, float_type = (15, 17, np.float64) if dtype_info.bits == 64 else (6, 9, np.float32)
    short = f"{item:.{short_digits}g}"
    with np.errstate(over="ignore"):
        return short if float(float_type(short)) == item else f"{item:.{full_digits}g}"
