"""The tickets of unpickled handles. Any client of a ticket's server drops it once its handles are gone."""

import contextlib
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence

from tensorferry.store.client import forks
from tensorferry.store.client.session import ClientSession
from tensorferry.store.protocol.messages import UpdateTickets

# Bounds the memory of a process that has no client of a server. Older tickets wait for `ticket_lifetime`.
_MAX_DROPPED_TICKETS = 1 << 20
# Keeps an `UpdateTickets` under `MAX_REQUEST_BYTES`.
_MAX_TICKETS_PER_MESSAGE = 20_000

# By server ID: each ticket to drop, with the guards of the forked children that inherited its handle.
_dropped: defaultdict[int, deque[tuple[bytes, Sequence[forks.ForkGuard]]]] = defaultdict(
    lambda: deque(maxlen=_MAX_DROPPED_TICKETS)
)


class HeldTicket:
    """Shared by the handles that were loaded from one pickle."""

    def __init__(self, server_id: int, data: bytes) -> None:
        # False once another process is responsible for the ticket.
        self.is_owned = True
        # Keeps open the client whose context owns the ticket on the server.
        self.client: object = None
        self._server_id = server_id
        self._data = data
        self._fork_count = forks.fork_count

    def __del__(self) -> None:
        # `forks` is None while the interpreter is finalized.
        if self.is_owned and forks:
            drop_ticket(self._server_id, self._data, forks.find_guards(self._fork_count))


_held: weakref.WeakValueDictionary[bytes, HeldTicket] = weakref.WeakValueDictionary()


def hold_ticket(server_id: int, data: bytes) -> HeldTicket:
    if (held := _held.get(data)) is None:
        held = _held[data] = HeldTicket(server_id, data)
    return held


def drop_ticket(server_id: int, data: bytes, guards: Sequence[forks.ForkGuard] = ()) -> None:
    """It does no I/O and takes no lock."""
    _dropped[server_id].append((data, guards))


def send_dropped_tickets(session: ClientSession) -> None:
    dropped = _dropped.get(session.context.server_id)
    if not dropped or session.connection.error:
        return
    forks.discard_finished_guards()
    ready = []
    with contextlib.suppress(IndexError):  # Another client's thread takes them too.
        for _ in range(min(len(dropped), _MAX_TICKETS_PER_MESSAGE)):
            data, guards = dropped.popleft()
            if not forks.guards.isdisjoint(guards):
                dropped.append((data, guards))
            elif data not in _held:
                ready.append(data)
    if ready and not session.send_one_way(UpdateTickets(0, [], ready)):
        dropped.extend((data, ()) for data in ready)


def _disown_after_fork() -> None:
    _dropped.clear()
    for held in _held.values():
        held.is_owned = False


os.register_at_fork(after_in_child=_disown_after_fork)
