"""The client's side of credits and read-ahead. `server.storage.grants` explains them."""

import os

from tensorferry.net.connection import Connection
from tensorferry.net.unix import OwnedDescriptor
from tensorferry.store.client.pending import PendingRequest
from tensorferry.store.protocol import queue_messages


class CreditWriter:
    """Thread-safe."""

    def __init__(self, message: queue_messages.Credits, descriptor: OwnedDescriptor, connection: Connection) -> None:
        self._credits = iter(range(1, message.item_count + 1))
        self._max_item_bytes = message.max_item_bytes
        self._descriptor = descriptor
        self._connection = connection

    def write_item(self, data: bytes) -> bool:
        """Returns whether the server has the item. Otherwise it has no part of it."""
        if len(data) > self._max_item_bytes or self._connection.error or not next(self._credits, 0):
            return False
        try:
            os.write(self._descriptor.number, data)
        except OSError:
            return False
        return True


class ReadAheadBuffer:
    """For one thread."""

    def __init__(self, message: queue_messages.ReadAhead, descriptor: OwnedDescriptor, connection: Connection) -> None:
        self.request_id = message.request_id
        self._items = iter(message.items)
        self._descriptor = descriptor
        self._connection = connection

    def claim_item(self, claimed: bytearray) -> bytes | None:
        """The next item, unless the server has revoked it.

        The system call itself sets `claimed[0]`, so the caller can tell after `KeyboardInterrupt` whether it took one.
        """
        if self._connection.error or not os.readinto(self._descriptor.number, claimed):
            return None
        return next(self._items)


class PendingQueueRequest(PendingRequest):
    """A request whose reply may be preceded by a grant."""

    credits: CreditWriter | None = None
    read_ahead: ReadAheadBuffer | None = None

    def attach_grant(self, message: queue_messages.Grant, descriptor: OwnedDescriptor, connection: Connection) -> None:
        if type(message) is queue_messages.Credits:
            self.credits = CreditWriter(message, descriptor, connection)
        elif type(message) is queue_messages.ReadAhead:
            self.read_ahead = ReadAheadBuffer(message, descriptor, connection)
