"""NumPy dtypes as JSON text, for those that have no number in the nest format."""

import functools
import json
import re
from typing import Any

import numpy as np

from tensorferry.errors import DecodeError, Unsupported
from tensorferry.values import dtypes
from tensorferry.values.text import format_abridged

# NumPy's type strings, without objects, whose bytes are pointers, and without long doubles.
_is_type_string = re.compile(
    r"[<>|]([biu][1248]|f[248]|c8|c16|[SUV]\d{1,9}|[Mm]8(\[([1-9]\d{0,8})?[a-zA-Z]+\])?)"
).fullmatch


@functools.cache
def _get_long_doubles() -> dict[str, np.dtype[Any]]:
    # x86 and ARM both call theirs "<f16", with different bits, so the name includes the size of the mantissa.
    mantissa_bits = np.finfo(np.longdouble).nmant
    return {f"{name}{mantissa_bits}": np.dtype(name) for name in ("longdouble", "clongdouble")}


def format_dtype(dtype: np.dtype[Any]) -> str:
    """The text from which `parse_dtype` makes an equal dtype."""
    dtypes.check_metadata(dtype)
    return _format_json(dtype)


@functools.lru_cache(maxsize=256)
def _format_json(dtype: np.dtype[Any]) -> str:
    try:
        text = json.dumps(_to_json(dtype), separators=(",", ":"))
        if parse_dtype(text) == dtype:
            return text
    except DecodeError, TypeError:
        pass
    raise Unsupported(f"dtype {dtype} cannot be encoded; convert it with `astype`")


def _to_json(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [_to_json(dtype.base), dtype.shape]
    if dtype.isbuiltin == 2 or dtype in dtypes.FIXED_WIDTH:
        return dtypes.from_numpy(dtype).name
    if dtype.names is None:
        return next((name for name, known in _get_long_doubles().items() if known == dtype), dtype.str)
    fields: list[Any] = [dtype.fields[name] for name in dtype.names]  # type: ignore[index]
    return {
        "names": dtype.names,
        "formats": [_to_json(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
    }


def parse_dtype(text: str) -> np.dtype[Any]:
    """The fixed-width dtype that received `text` describes."""
    try:
        dtype = _from_json(json.loads(text))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise DecodeError(f"cannot read the dtype {format_abridged(text)}: {format_abridged(error)}") from None
    if dtype.subdtype or not dtype.itemsize:
        raise DecodeError(f"{format_abridged(text)} is not the dtype of an array")
    return dtype


def _from_json(item: Any) -> np.dtype[Any]:
    if type(item) is list:
        base, shape = item
        return np.dtype((_from_json(base), tuple(shape)))
    if type(item) is dict:
        layout = {key: item[key] for key in ("names", "offsets", "titles", "itemsize")}
        return np.dtype({**layout, "formats": [*map(_from_json, item["formats"])]})  # type: ignore[call-overload, no-any-return]
    if item in dtypes.BY_NAME and dtypes.BY_NAME[item].itemsize:
        return dtypes.BY_NAME[item].numpy
    if _is_type_string(item):
        return np.dtype(item)  # type: ignore[no-any-return]
    if item not in _get_long_doubles():
        raise ValueError("it is unknown, or a long double of another platform")
    return _get_long_doubles()[item]
