"""Parsers for the server's settings."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from tensorferry.errors import InvalidArgument
from tensorferry.net.address import Address
from tensorferry.store.protocol.constants import DEFAULT_PORT

_SIZE_PATTERN = re.compile(r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*(?:([kmgt])(i?)(b?)|b|bytes?)?")


def parse_size(text: str) -> int:
    """Parse a byte count. `8G`, `8Gi` and `8GiB` count in powers of 1,024, and `8GB` in powers of 1,000."""
    if match := _SIZE_PATTERN.fullmatch(text.strip().lower()):
        number, prefix, binary, byte = match.groups()
        unit = (1000 if byte and not binary else 1024) ** ("kmgt".index(prefix) + 1) if prefix else 1
        if (prefix or "." not in number) and (size := int(Fraction(number) * unit)):
            return size
    raise InvalidArgument(f"{text!r} is not a size above 0: write one such as 8G, 1.5GiB, 512 MB or 1048576")


def get_default_data_directory(listen: str) -> Path | None:
    """The directory of the server on this port, in the user's state directory. Port 0 has none."""
    address = Address.parse(listen, DEFAULT_PORT)
    if not address.port:
        return None
    # The XDG specification has a relative path ignored.
    state_home = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state_home.is_absolute():
        state_home = Path(os.path.expanduser("~/.local/state"))
    return state_home / "tensorferry" / str(address.port)


def import_functions(reference: str) -> Mapping[str, Callable[..., Any]]:
    """Import the dict that `pkg.module:TABLE` names. The module may be in the working directory."""
    sys.path.insert(0, os.getcwd())
    try:
        table = pkgutil.resolve_name(reference)
    except Exception as error:
        raise InvalidArgument(f"cannot load the functions {reference}: {type(error).__name__}: {error}") from error
    if not isinstance(table, Mapping):
        raise InvalidArgument(f"{reference} is a {type(table).__name__}: name a dict of functions as pkg.module:TABLE")
    return table
