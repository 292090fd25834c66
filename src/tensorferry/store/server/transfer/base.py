"""What a session needs from its transfer strategy."""

from collections.abc import Iterator, Sequence

from tensorferry.errors import Error, InvalidArgument, Lost
from tensorferry.memory.buffers import Buffer
from tensorferry.memory.ranges import StridedRange
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES
from tensorferry.store.protocol.messages import Reply, ReplyValue, Reserve
from tensorferry.store.server.contexts import ServerContext
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.storage.memory import StoredError, StoredValue
from tensorferry.store.server.transfer.holders import HolderReporter

# Frames that must precede a reply, in steps between which other replies may be sent.
type PartStream = Iterator[list[Buffer]]


class ServerTransfer:
    # Whether the client can split a value into several queue items.
    supports_joined_items = True

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._holders = HolderReporter(state)

    @property
    def upload_count(self) -> int:
        """How many values are arriving, or wait for the request that uses them."""
        return 0

    def attach_context(self, context: ServerContext) -> None:
        """Called before the `Welcome` is sent."""

    def receive_values(self, references: Sequence[bytes | int], context: ServerContext) -> list[StoredValue]:
        """The values of a request. One that could not be stored holds its error."""
        values = []
        for reference in references:
            try:
                if type(reference) is int:
                    values.append(self.take_large_value(reference, context))
                else:
                    values.append(self.store_bytes(reference))  # type: ignore[arg-type]
            except Error as error:
                values.append(self._store_error(error))
        return values

    def store_bytes(self, data: bytes) -> StoredValue:
        if len(data) >= INLINE_THRESHOLD_BYTES:
            raise InvalidArgument(f"an inline value must be under {INLINE_THRESHOLD_BYTES:,} bytes, not {len(data):,}")
        return self._state.memory.store_inline(data)

    def take_large_value(self, block_id: int, context: ServerContext) -> StoredValue:
        """A reservation belongs to the context, so a request that is sent again on any transport can name it."""
        if block_id not in context.pinned:
            raise Lost("the value did not arrive: the connection broke during its transfer")
        return context.pinned[block_id]

    def describe_large_value(
        self, value: StoredValue, block_id: int, context: ServerContext, split_header: bool
    ) -> tuple[ReplyValue, PartStream | None]:
        """What stands for `value` in a reply, and the frames that must precede that reply."""
        raise NotImplementedError

    def select_ranges(self, value: StoredValue, ranges: Sequence[StridedRange]) -> StoredValue:
        """What to send so that the client has `ranges` of `value`."""
        return value

    def reserve(self, request: Reserve, context: ServerContext) -> Reply:
        raise InvalidArgument("shared memory can be reserved only over the Unix socket")

    def cancel_uploads(self, request_id: int) -> None:
        """Drop the uploads of a request that is cancelled, or has been applied already."""

    def handle_slab_closed(self, slab_id: int) -> None:
        pass

    def close(self) -> None:
        pass

    def _allocate(self, size: int, header_size: int) -> StoredValue:
        """Memory for an incoming value. A failure is kept for the request that uses the value."""
        self._state.schedule_cleanup()
        try:
            if header_size > size:
                raise InvalidArgument(f"header_size={header_size:,} is over the value's size of {size:,} bytes")
            return self._state.memory.allocate(size, header_size)
        except Error as error:
            return self._store_error(error)

    def _store_error(self, error: Error) -> StoredValue:
        return self._state.memory.store_error(StoredError(self._holders.add_holders(error)))
