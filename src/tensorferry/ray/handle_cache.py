"""An LRU cache of handles, with a TTL."""

import threading
from collections import OrderedDict
from time import monotonic
from typing import NamedTuple

from tensorferry.store.cluster import Handle

# Each replica costs its owner a request at every sweep.
_MAX_ENTRIES = 1024


class _Entry(NamedTuple):
    handle: Handle
    size: int
    last_used: float


class HandleCache[K]:
    """Holds each handle until it has been unused for `ttl_seconds`, or newer ones need its part of `max_bytes`."""

    def __init__(self, max_bytes: int, ttl_seconds: float) -> None:
        self._max_bytes = max_bytes
        self._ttl_seconds = ttl_seconds
        self._entries: OrderedDict[K, _Entry] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def get_handles(self) -> dict[K, Handle]:
        with self._lock:
            return {key: entry.handle for key, entry in self._entries.items()}

    def get(self, key: K) -> Handle | None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._entries[key] = entry._replace(last_used=monotonic())
            return entry.handle if entry else None

    def add(self, key: K, handle: Handle, size: int) -> None:
        with self._lock:
            self.drop(key)
            self.evict_to_fit(size)
            self._entries[key] = _Entry(handle, size, monotonic())
            self._size += size

    def evict_to_fit(self, size: int) -> None:
        """A value over `max_bytes` evicts all others."""
        with self._lock:
            while self._entries and (self._size + size > self._max_bytes or len(self._entries) >= _MAX_ENTRIES):
                self.drop(next(iter(self._entries)))

    def drop(self, key: K) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._size -= entry.size
                entry.handle.release()

    def drop_expired(self) -> None:
        with self._lock:
            for key in [
                key for key, entry in self._entries.items() if monotonic() > entry.last_used + self._ttl_seconds
            ]:
                self.drop(key)
