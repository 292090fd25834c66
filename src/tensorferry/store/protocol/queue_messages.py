"""The messages of queue operations. Their tags are 20 to 39 for requests, and 100 to 119 for replies."""

from typing import Annotated

from msgspec import Meta, Struct, field

from tensorferry.store.protocol.constants import MAX_BATCH
from tensorferry.store.protocol.messages import ItemSizes, Name, Reply, Request, Size, ValueRequest, WaitTimeout


class QueueSpec(Struct, array_like=True, gc=False):
    """Each queue request creates this queue if there is none. A bound of 0 is no bound, and None accepts any."""

    name: Name
    maxsize: Size | None
    max_bytes: Size | None
    # The run of the server in which the client last learned of the queue's state. With 0, no loss is reported.
    epoch: Size = 0


class QueueOpen(Request, tag=20):
    queue: QueueSpec


class QueuePut(ValueRequest, tag=21):
    """Adds items as capacity appears."""

    has_side_effects = True

    queue: QueueSpec
    item_sizes: ItemSizes
    timeout: WaitTimeout = None
    # If not 0, the client can use `Credits` for items of up to this size.
    credit_bytes: Size = 0
    # The IDs of earlier requests, which are released first. That saves a `Release` for each put.
    released: list[int] = field(default_factory=list)


class QueueGet(Request, tag=22):
    """Waits for `min_count` items, then delivers at most `max_count`. Releasing `id` acknowledges them."""

    queue: QueueSpec
    max_count: Size
    timeout: WaitTimeout = None
    min_count: Annotated[int, Meta(ge=1, le=MAX_BATCH)] = 1
    # The IDs of earlier requests, which are released first.
    acknowledged: list[int] = field(default_factory=list)
    allows_read_ahead: bool = False


class QueueClose(Request, tag=23):
    caches_reply = True

    queue: QueueSpec


class QueueDelete(Request, tag=24):
    has_side_effects = caches_reply = True

    queue: QueueSpec


class QueueReject(Request, tag=25):
    """One-way. The items of these `QueueGet` requests go back, and their delivery counts as failed."""

    rejected: list[int]


class QueueInfo(Reply, tag=100):
    queue: QueueSpec
    item_count: Size


class Accepted(Reply, tag=101):
    accepted_count: Size


class Grant(Reply):
    """A notification that precedes the reply to `request_id`. A descriptor came with it or before it."""

    request_id: int


class Credits(Grant, tag=102):
    """Each datagram that is written to the descriptor, a socket, is an item of the queue."""

    item_count: Size
    max_item_bytes: Size


class ReadAhead(Grant, tag=103):
    """Each byte that is read from the descriptor, a pipe, delivers the next item and acknowledges the one before."""

    items: list[bytes]
