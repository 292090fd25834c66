"""Named values and their versions."""

import secrets
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorferry.errors import Error, Lost, NotFound, StaleVersion
from tensorferry.store.server.storage.memory import StoredValue, check_table_capacity
from tensorferry.store.server.storage.shards import PendingVersion, WriterGroup, count_stored_bytes
from tensorferry.store.server.storage.waits import Waitlist, retry_all
from tensorferry.validation import INT64_MAX

# Names are kept outside the memory limit. This is one for each tensor of a thousand large models.
MAX_NAMES = 1 << 20


class NamedValue(NamedTuple):
    value: StoredValue
    version: int
    generation: int
    # Set for a sharded value.
    writer_group: WriterGroup | None = None


class LostName(NamedTuple):
    """The last version of a name, whose value did not survive a restart."""

    version: int
    generation: int

    def make_error(self, name: str) -> Lost:
        return Lost(
            f"version {self.version} of {name!r} is lost: the server ended before it had saved it, or its file is "
            "damaged; put the value again"
        )


class NameTable:
    def __init__(self) -> None:
        self.entries: dict[str, NamedValue] = {}
        self.lost: dict[str, LostName] = {}
        # Called with a name that was published or deleted, before any client learns of that.
        self.on_changed: Callable[[str], None] = lambda name: None
        # By name and version.
        self.pending: dict[str, dict[int, PendingVersion]] = {}
        # By generation and version: the replaced values that something still holds.
        self._replaced: weakref.WeakValueDictionary[tuple[int, int], StoredValue] = weakref.WeakValueDictionary()
        # Each list is kept alive by the requests in it.
        self._waitlists: weakref.WeakValueDictionary[str, Waitlist] = weakref.WeakValueDictionary()

    def get_entry(self, name: str) -> NamedValue:
        try:
            return self.entries[name]
        except KeyError:
            if name in self.lost:
                raise self.lost[name].make_error(name) from None
            raise NotFound(f"no value is named {name!r}") from None

    def find_version(self, name: str, version: int) -> NamedValue | None:
        """That version of `name`, or None if it is yet to be published."""
        entry = self.entries.get(name)
        if entry is None or version > entry.version:
            return None
        if version == entry.version:
            return entry
        if (value := self._replaced.get((entry.generation, version))) is None:
            raise StaleVersion(f"nothing holds version {version} of {name!r}, whose latest version is {entry.version}")
        return NamedValue(value, version, entry.generation)

    def check_version(self, name: str, version: int) -> None:
        """Raise unless `version` of `name` can be published."""
        previous = self.entries.get(name) or self.lost.get(name)
        if previous is None:
            check_table_capacity(len(self.entries) + len(self.lost), MAX_NAMES, "names")
        elif version <= previous.version:
            raise StaleVersion(f"version {version} of {name!r} is not above the stored version {previous.version}")

    def publish(
        self, name: str, value: StoredValue, version: int | None, writer_group: WriterGroup | None = None
    ) -> NamedValue:
        previous = self.entries.get(name) or self.lost.get(name)
        if version is None:
            version = min(previous.version + 1, INT64_MAX) if previous else 1
        self.check_version(name, version)
        generation = previous.generation if previous else secrets.randbits(64) | 1
        if type(previous) is NamedValue:
            self._replaced[generation, previous.version] = previous.value
        self.entries[name] = entry = NamedValue(value, version, generation, writer_group)
        self.lost.pop(name, None)
        self.on_changed(name)
        for older, pending in [*self.pending.get(name, {}).items()]:
            if older <= version:
                error = StaleVersion(f"version {version} of {name!r} was published before all ranks wrote {older}")
                self.close_pending(name, older, None if pending.value is value else error)
        if waitlist := self._waitlists.get(name):
            retry_all(waitlist)
        return entry

    def find_pending(self, name: str, version: int) -> PendingVersion | None:
        return self.pending.get(name, {}).get(version)

    def close_pending(self, name: str, version: int, error: Error | None) -> None:
        pending = self.pending[name].pop(version)
        if not self.pending[name]:
            del self.pending[name]
        pending.close(error)

    def delete(self, name: str) -> None:
        if name not in self.pending and name not in self.lost:
            self.get_entry(name)
        if self.entries.pop(name, None) or self.lost.pop(name, None):
            self.on_changed(name)
        for version in [*self.pending.get(name, ())]:
            self.close_pending(
                name, version, NotFound(f"{name!r} was deleted before all ranks wrote version {version}")
            )

    def collect_stats(self) -> dict[str, Any]:
        """A name that has only incomplete versions has the version None."""
        stats: dict[str, Any] = {
            name: {"version": entry.version, "bytes": count_stored_bytes(entry.value)}
            for name, entry in self.entries.items()
        }
        stats |= {name: {"version": lost.version, "bytes": 0, "lost": True} for name, lost in self.lost.items()}
        for name, versions in self.pending.items():
            stats.setdefault(name, {"version": None, "bytes": 0})["incomplete"] = [
                {"version": version, **versions[version].collect_stats()} for version in sorted(versions)
            ]
        return dict(sorted(stats.items()))

    def get_waitlist(self, name: str) -> Waitlist:
        return self._waitlists.setdefault(name, OrderedDict())
