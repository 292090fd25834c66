"""The part of a `Full` error that says what holds the server's memory."""

import heapq
from collections.abc import Iterator
from time import monotonic

from tensorferry.errors import Error, Full
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.storage.shards import count_stored_bytes

_MAX_LISTED_HOLDERS = 5
# A description visits every record, so it is reused for this multiple of the time that it took.
_REUSE_FACTOR = 20


class HolderReporter:
    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._description = ""
        self._expires_at = 0.0

    def add_holders(self, error: Error) -> Error:
        """`error`, with the largest holders appended if it is `Full`."""
        if not isinstance(error, Full):
            return error
        if (started_at := monotonic()) >= self._expires_at:
            largest = heapq.nlargest(_MAX_LISTED_HOLDERS, _iterate_holders(self._state))
            self._description = ", ".join(f"{holder} ({size:,} bytes)" for size, holder in largest if size)
            self._expires_at = started_at + _REUSE_FACTOR * (monotonic() - started_at)
        return Full(f"{error}; the largest holders are {self._description}") if self._description else error


def _iterate_holders(state: ServerState) -> Iterator[tuple[int, str]]:
    tables = [("pickled handles", state.tickets.list_values())]
    tables.append(
        ("views of clients that have closed", [value for values in state.orphans.values() for value in values])
    )
    for context in state.contexts.values():
        client = f"{'client' if context.fence else 'disconnected client'} {context.label!r}"
        tables.append((f"handles of {client}", [*context.handles.values()]))
        tables.append((f"views of {client}", [*context.pinned.values()]))
    for holder, values in tables:
        yield sum(map(count_stored_bytes, set(values))), holder
    for name, stats in state.names.collect_stats().items():
        yield sum(version["bytes"] for version in [stats, *stats.get("incomplete", ())]), f"name {name!r}"
    for name, queue in state.queues.items():
        yield queue.collect_stats()["bytes"], f"queue {name!r}"
