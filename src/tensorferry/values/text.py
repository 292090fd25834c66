"""Users' keys, names and scalars as text that is safe in a message, a log or a terminal."""

import reprlib
from typing import Any

_abridger = reprlib.Repr()
_abridger.maxstring = _abridger.maxother = 200


def format_abridged(constant: Any) -> str:
    """The repr of a key or scalar, truncated if it is long."""
    try:
        return _abridger.repr(constant)
    except ValueError:  # Python refuses to print an int of thousands of digits.
        return "<a long number>"


def escape_unprintable(text: str) -> str:
    """`text` on one line, with escapes for whatever a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
