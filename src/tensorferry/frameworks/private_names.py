"""Imports of a framework's private names, which any release may move."""

import pkgutil
from typing import Any, NoReturn

from tensorferry.errors import Unsupported


def import_private(path: str) -> Any:
    """The object at "module:name". If it is missing, a function that raises `Unsupported`, which is a `TypeError`."""

    def raise_missing(*arguments: Any, **options: Any) -> NoReturn:
        raise Unsupported(f"this feature needs {path}, which the installed release lacks; upgrade tensorferry")

    try:
        return pkgutil.resolve_name(path)
    except ImportError, AttributeError:
        return raise_missing
