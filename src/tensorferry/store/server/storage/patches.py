"""Patches that further readers may ask for."""

import threading
import weakref
from typing import NamedTuple

from tensorferry.net.loop import EventLoop
from tensorferry.store.server.storage.memory import StoredValue

_TTL_SECONDS = 60.0
_MAX_MEMORY_FRACTION = 1 / 16
_MAX_ENTRIES = 4096


class _Entry(NamedTuple):
    patch: StoredValue
    # Their callbacks drop the entry, on any thread, before the `id` of its value or base can be reused.
    references: list[weakref.ref[StoredValue]]


class PatchCache:
    """A patch is dropped with its value or its base, after a TTL, or when newer ones need its memory."""

    def __init__(self, loop: EventLoop, memory_limit: int) -> None:
        # Each computation uses several cores, so only one runs at a time.
        self.compute_lock = threading.Lock()
        self._loop = loop
        self._max_bytes = memory_limit * _MAX_MEMORY_FRACTION
        self._entries: dict[tuple[int, int, bytes], _Entry] = {}

    def find_patch(self, value: StoredValue, base: StoredValue, digest: bytes) -> StoredValue | None:
        """The patch of the blocks with `digest`, which may be incomplete. None if it is absent or has failed."""
        entry = self._entries.get((id(value), id(base), digest))
        return entry.patch if entry and not entry.patch.error else None

    def add_patch(self, value: StoredValue, base: StoredValue, digest: bytes, patch: StoredValue) -> None:
        key, entries = (id(value), id(base), digest), self._entries

        def drop_entry(*_: object) -> None:
            entries.pop(key, None)

        size = 0
        for count, (older_key, entry) in enumerate(reversed(entries.copy().items()), 1):
            size += len(entry.patch.data)
            if size > self._max_bytes or count >= _MAX_ENTRIES:
                entries.pop(older_key, None)
        entries[key] = _Entry(patch, [weakref.ref(value, drop_entry), weakref.ref(base, drop_entry)])
        self._loop.call_later(_TTL_SECONDS, drop_entry)
