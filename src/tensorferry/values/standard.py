"""Recipes for the standard library's containers and values, and for dtypes."""

import collections
import pathlib
import types
from typing import Any

import numpy as np

from tensorferry.errors import InvalidArgument, Unsupported
from tensorferry.values.descriptions import format_dtype, parse_dtype
from tensorferry.values.imported import find_class, list_bases
from tensorferry.values.kinds import check_attributes, check_hashes
from tensorferry.values.recipes import FunctionRecipe, format_class_name

# The classes that can be values themselves, as a dtype or a factory is. A receiver may call them, so they are inert.
_DATA_TYPES = {bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset}
_DATA_TYPES |= {collections.OrderedDict, collections.Counter, collections.deque}
_DATA_BASES = {("numpy", "generic"), ("jax", "_ScalarMeta"), ("transformers", "CacheLayerMixin")}


def validate_type[T](value: Any, cls: type[T]) -> T:
    """A received field, if it has exactly the type that a constructor needs."""
    if type(value) is not cls:
        raise InvalidArgument(f"a field must be a {cls.__name__}, not a {type(value).__name__}")
    return value


def _is_data_type(cls: type) -> bool:
    return cls in _DATA_TYPES or not _DATA_BASES.isdisjoint(list_bases(cls) + list_bases(type(cls)))


def _read_type(cls: type) -> tuple[str]:
    if not _is_data_type(cls):
        raise Unsupported(f"the class {cls.__qualname__} is not a value, though its instances may be; pass its name")
    return (format_class_name(cls),)


def _build_type(name: Any) -> Any:
    cls, _ = find_class(validate_type(name, str))
    if cls is None or not _is_data_type(cls):
        raise InvalidArgument(f"{name!r:.200} is not a data type that this process has imported")
    return cls


def _read_items(mapping: Any) -> tuple[dict[Any, Any]]:
    check_attributes(mapping, "data")  # A `UserDict` has its items in `data`.
    return (dict(mapping),)


def _read_maps(chain: Any) -> tuple[list[Any]]:
    check_attributes(chain, "maps")
    return (chain.maps,)


def _write_items(out: Any, items: Any, default_factory: Any = None) -> None:
    contents = vars(out) if type(out) is types.SimpleNamespace else out
    contents.clear()
    contents.update(items)
    if type(out) is collections.defaultdict:
        out.default_factory = default_factory


def _make_mapping_recipe(cls: Any, read: Any = _read_items, write: Any = _write_items) -> FunctionRecipe:
    return FunctionRecipe(cls, "items", read, lambda items: cls(validate_type(items, dict)), write)


def _make_set_recipe(cls: Any, write: Any) -> FunctionRecipe:
    return FunctionRecipe(
        cls, "items", lambda items: ([*items],), lambda items: cls(check_hashes(validate_type(items, list))), write
    )


_PATH_TYPES = pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath

TYPE_RECIPE = FunctionRecipe(type, "name", _read_type, _build_type)
DTYPE_RECIPE = FunctionRecipe(np.dtype, "description", lambda dtype: (format_dtype(dtype),), parse_dtype)

RECIPES = (
    TYPE_RECIPE,
    DTYPE_RECIPE,
    FunctionRecipe(
        complex,
        "real imag",
        lambda number: (number.real, number.imag),
        lambda real, imag: complex(validate_type(real, float), validate_type(imag, float)),
    ),
    FunctionRecipe(
        range,
        "start stop step",
        lambda item: (item.start, item.stop, item.step),
        lambda *bounds: range(*[validate_type(bound, int) for bound in bounds]),
    ),
    *(FunctionRecipe(cls, "path", lambda path: (str(path),), cls) for cls in _PATH_TYPES),
    _make_set_recipe(set, _write_items),
    _make_set_recipe(frozenset, None),
    _make_mapping_recipe(collections.Counter),
    _make_mapping_recipe(collections.UserDict),
    _make_mapping_recipe(types.MappingProxyType, write=None),
    _make_mapping_recipe(types.SimpleNamespace, lambda namespace: _read_items(vars(namespace))),
    FunctionRecipe(
        collections.defaultdict,
        "items default_factory",
        lambda mapping: (dict(mapping), mapping.default_factory),
        lambda items, factory: collections.defaultdict(factory, validate_type(items, dict)),
        _write_items,
    ),
    FunctionRecipe(
        collections.ChainMap,
        "maps",
        _read_maps,
        lambda maps: collections.ChainMap(*validate_type(maps, list)),
        lambda out, maps: setattr(out, "maps", maps),
    ),
    FunctionRecipe(
        collections.deque,
        "items maxlen",
        lambda queue: ([*queue], queue.maxlen),
        lambda items, maxlen: collections.deque(validate_type(items, list), maxlen),
        collections.deque.__init__,
    ),
)
