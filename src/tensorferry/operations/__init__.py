"""Running a server: its settings, the daemon and its metrics."""

from typing import Any


def count_held_bytes(entry: dict[str, Any]) -> int:
    """The bytes of a name in `stats` with its incomplete versions, or of a queue with its unacknowledged items."""
    incomplete_bytes = sum(version["bytes"] for version in entry.get("incomplete", ()))
    return int(entry["bytes"] + entry.get("unacknowledged_bytes", 0) + incomplete_bytes)
