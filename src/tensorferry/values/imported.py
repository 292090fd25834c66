"""Finding a class by a received name, among the modules that are imported. No import and no `__getattr__` runs."""

import sys
import types
from collections.abc import Mapping
from typing import Any

from tensorferry.values.recipes import format_class_name

_MAX_NAME_PARTS = 32

# `vars` would run the `__getattribute__` of a lazy module, which imports it.
_get_module_namespace = vars(types.ModuleType)["__dict__"].__get__
_get_class_namespace = vars(type)["__dict__"].__get__


def find_class(name: str) -> tuple[Any, Mapping[str, Any]]:
    """The class that `format_class_name` calls `name`, or None; and the namespace that holds it."""
    parts = name.split(".", _MAX_NAME_PARTS)
    for length in range(len(parts) - 1, 0, -1):
        item: Any = sys.modules.get(".".join(parts[:length]))
        if not issubclass(type(item), types.ModuleType):
            continue
        namespace = _get_module_namespace(item)
        for part in parts[length:-1]:
            item = namespace.get(part)
            namespace = _get_class_namespace(item) if issubclass(type(item), type) else {}
        item = namespace.get(parts[-1])
        if issubclass(type(item), type) and format_class_name(item) == name:
            return item, namespace
    return None, {}


def list_bases(cls: type) -> list[tuple[str, str]]:
    """The top-level package and the name of `cls` and of each base. Comparing those imports nothing."""
    return [(str(base.__module__).partition(".")[0], base.__name__.rpartition(".")[2]) for base in cls.__mro__]
