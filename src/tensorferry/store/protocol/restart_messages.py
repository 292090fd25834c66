"""The messages that concern a server's restarts. Their tags are 52 to 59 for requests, and 92 to 99 for replies."""

from tensorferry.store.protocol.messages import Name, Reply, Request, Size, Version, WaitTimeout


class Sync(Request, tag=52):
    """Replies once `version` of `name`, or a later one, is on disk. With no `name`, that holds for every name."""

    name: Name | None = None
    version: Version = 0
    # With no `name`: the server that acknowledged the client's first named put since its last `Sync`, or 0.
    server_id: int = 0
    timeout: WaitTimeout = None


class QueueEpoch(Reply, tag=92):
    """A notification with the `QueueSpec.epoch` that the queue of `request_id` is to be sent with from now on."""

    request_id: int
    epoch: Size


class Stopping(Reply, tag=93):
    """A notification that the run `epoch` is ending, and that a queue which is not in `queues` has nothing to lose."""

    epoch: Size
    # The IDs of this client's `QueueGet` requests, if their items are all that the queue has. Otherwise None.
    queues: dict[str, list[int] | None]
