"""Terminal tables and JSON output."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from tensorferry.values.text import escape_unprintable

# One long name must not pad every other row to its width.
_MAX_COLUMN_WIDTH = 72


def print_result(as_json: bool, result: Any, lines: Iterable[str], to_stderr: bool = False) -> None:
    """Print `result` as one line of JSON, or else `lines`."""
    if as_json:
        click.echo(json.dumps(result), err=to_stderr)
    else:
        click.echo("".join(f"{escape_unprintable(line)}\n" for line in lines), nl=False, err=to_stderr)


def format_table(alignments: str, rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Align `rows`. `alignments` has a `<` or `>` for each column."""
    cells = [[escape_unprintable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(
            f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, alignments, widths, strict=True)
        ).rstrip()


def format_size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count:.0f} B"


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds * 1e6:.0f} us"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
