"""docs/limits.md against the constants that each test package's `limits.py` names."""

import pkgutil
import re

from tests.support import ROOT

UNITS = {"": 1, "s": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| ([\d,]+) ?(\w*) \|[^|]+\|$", re.MULTILINE)
TEXT = (ROOT / "docs/limits.md").read_text()
CONSTANTS = {
    row: name
    for path in ROOT.glob("tests/*/limits.py")
    for row, name in pkgutil.resolve_name(f"tests.{path.parent.name}.limits:CONSTANTS").items()
}
# These only divide work into chunks, and refuse nothing.
NOT_LIMITS = {"MAX_BUFFERS", "MAX_WINDOW", "MAX_STREAM_ID", "MAX_FRAME_SIZE", "MAX_BATCH_BYTES"}


def test_every_row_states_its_constant():
    rows = ROW.findall(TEXT)
    assert len(rows) == TEXT.count("\n| ") - 1
    documented = {(area, what): int(number.replace(",", "")) * UNITS[unit] for area, what, number, unit in rows}
    assert {row: pkgutil.resolve_name(f"tensorferry.{name}") for row, name in CONSTANTS.items()} == documented


def test_every_public_maximum_has_a_row():
    package = ROOT / "src/tensorferry"
    found = {
        ".".join([*path.relative_to(package).with_suffix("").parts, name])
        for path in package.rglob("*.py")
        for name in re.findall(r"\b(MAX_\w+) = ", path.read_text())
        if name not in NOT_LIMITS
    }
    assert not found - set(CONSTANTS.values())
