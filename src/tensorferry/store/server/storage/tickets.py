"""A ticket keeps a value alive while its pickled handle travels."""

import secrets
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from tensorferry.net.loop import EventLoop, Timer
from tensorferry.store.protocol.messages import TicketTerms
from tensorferry.store.server.storage.memory import StoredValue, check_table_capacity

# Pickled handles in transit at once.
MAX_TICKETS = 1 << 21
_ID_BYTES = 12

# The functions that are called when a context ends.
type EndCallbacks = dict[object, Callable[[], None]]


@dataclass(slots=True)
class _Ticket:
    """It has either an `owner` or a `timer`."""

    value: StoredValue
    terms: TicketTerms
    awaits_reader: bool
    owner: EndCallbacks | None = None
    timer: Timer | None = None


class TicketTable:
    """A ticket is the value's object ID followed by a random suffix, which identifies this one reference."""

    def __init__(self, loop: EventLoop, lifetime: float) -> None:
        self.unclaimed: dict[bytes, _Ticket] = {}
        self._loop = loop
        self._lifetime = lifetime
        self._values: weakref.WeakValueDictionary[bytes, StoredValue] = weakref.WeakValueDictionary()
        self._object_ids: weakref.WeakKeyDictionary[StoredValue, bytes] = weakref.WeakKeyDictionary()

    def get_object_id(self, value: StoredValue) -> bytes:
        object_id = self._object_ids.setdefault(value, secrets.token_bytes(_ID_BYTES))
        self._values[object_id] = value
        return object_id

    def issue(self, value: StoredValue, terms: TicketTerms, owner: EndCallbacks | None) -> bytes:
        check_table_capacity(len(self.unclaimed), MAX_TICKETS, "unclaimed tickets")
        ticket = self.get_object_id(value) + secrets.token_bytes(_ID_BYTES)
        self.unclaimed[ticket] = _Ticket(value, terms, terms.awaits_reader)
        self.set_owner(ticket, owner)
        return ticket

    def find_value(self, ticket: bytes) -> StoredValue | None:
        """The value of a ticket or an object ID, if anything still holds it."""
        return self._values.get(ticket[:_ID_BYTES])

    def claim(self, ticket: bytes) -> StoredValue | None:
        """As `find_value`. It consumes a ticket that is not reusable."""
        value, record = self.find_value(ticket), self.unclaimed.get(ticket)
        if record and record.terms.is_reusable:
            record.awaits_reader = False
            self.set_owner(ticket, record.owner)
        else:
            self.remove(ticket)
        return value

    def set_owner(self, ticket: bytes, owner: EndCallbacks | None) -> None:
        """Keep a ticket until `owner` ends. With no owner, start its timer again."""
        if record := self.unclaimed.get(ticket):
            _detach_ticket(ticket, record)
            record.owner = owner
            if owner is None:
                delay = self._lifetime if record.awaits_reader else min(record.terms.grace_seconds, self._lifetime)
                record.timer = self._loop.call_later(delay, lambda: self.remove(ticket))
            else:
                owner[ticket] = lambda: self.set_owner(ticket, None)

    def remove(self, ticket: bytes) -> None:
        if record := self.unclaimed.pop(ticket, None):
            _detach_ticket(ticket, record)

    def list_values(self) -> list[StoredValue]:
        return [record.value for record in self.unclaimed.values()]


def _detach_ticket(ticket: bytes, record: _Ticket) -> None:
    if record.owner is not None:
        record.owner.pop(ticket, None)
    if record.timer:
        record.timer.cancel()
    record.owner = record.timer = None
