"""What the server keeps for one client, across its connections."""

from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import NamedTuple

from tensorferry.errors import Lost
from tensorferry.memory.shared import MappingGuard
from tensorferry.net.loop import Timer
from tensorferry.store.protocol.constants import MAX_OUTPUTS
from tensorferry.store.protocol.messages import Reply
from tensorferry.store.server.storage.memory import StoredError, StoredValue
from tensorferry.store.server.storage.queues import Delivery

# `flush` raises only the first of them.
_MAX_UNREPORTED_ERRORS = 1000


class CachedReply(NamedTuple):
    """The reply to a request that must not be applied twice, kept until the client releases it."""

    reply: Reply
    values: Sequence[StoredValue] = ()
    # Releasing the request acknowledges these queue items. Cancelling it returns them.
    delivery: Delivery | None = None


class ServerContext:
    def __init__(self, context_id: int, label: str) -> None:
        self.id = context_id
        self.label = label
        self.created_at = monotonic()
        self.handles: dict[int, StoredValue] = {}
        # Values whose shared memory the client may have mapped.
        self.pinned: dict[int, StoredValue] = {}
        self.cached_replies: dict[int, CachedReply] = {}
        # How many one-way requests have been applied.
        self.applied_count = 0
        self.errors: dict[StoredError, None] = {}
        # The first output of each call that may still be running.
        self.running: dict[StoredValue, None] = {}
        # Called when the context ends, in order.
        self.end_callbacks: dict[object, Callable[[], None]] = {}
        self.mapping_guard: MappingGuard | None = None
        # While a session serves the context, `fence` closes that session. Afterwards `lease` ends the context.
        self.fence: Callable[[], None] | None = None
        self.lease: Timer | None = None

    @property
    def record_count(self) -> int:
        return len(self.handles) + len(self.pinned) + len(self.cached_replies)

    def get_value(self, handle: int) -> StoredValue:
        try:
            return self.handles[handle]
        except KeyError:
            pair = divmod(handle, MAX_OUTPUTS)
            raise Lost(f"handle {pair} was released, or its lease ran out, or the server restarted") from None

    def release(self, ids: Iterable[int]) -> None:
        for released_id in ids:
            self.handles.pop(released_id, None)
            self.pinned.pop(released_id, None)
            if released_id in self.cached_replies and (delivery := self.cached_replies.pop(released_id).delivery):
                delivery.acknowledge()

    def cancel(self, request_id: int) -> None:
        """Release what a request created, because its caller will not read the reply."""
        cached = self.cached_replies.get(request_id)
        self.requeue_deliveries((request_id,), has_failed=False)
        self.release(range(request_id, request_id + 1 + (len(cached.values) if cached else 1)))

    def list_deliveries(self) -> list[int]:
        """The IDs of the requests whose queue items have not been acknowledged, in the order of their replies."""
        return [request_id for request_id, cached in self.cached_replies.items() if cached.delivery]

    def requeue_deliveries(self, request_ids: Sequence[int], has_failed: bool) -> None:
        # The latest first, so that the items keep their order.
        for request_id in reversed(request_ids):
            if (cached := self.cached_replies.get(request_id)) and cached.delivery:
                del self.cached_replies[request_id]
                cached.delivery.requeue(has_failed)

    def record_error(self, error: StoredError) -> None:
        """Keep an error for `flush`, unless a handle reports it first. Any thread may call this."""
        if len(self.errors) >= _MAX_UNREPORTED_ERRORS:
            for recorded in list(self.errors):
                if recorded.reported:
                    self.errors.pop(recorded, None)
        if len(self.errors) < _MAX_UNREPORTED_ERRORS:
            self.errors[error] = None
