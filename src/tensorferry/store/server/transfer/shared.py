"""Large values in shared memory, whose descriptors pass over the Unix socket."""

from collections.abc import Callable, Sequence

from tensorferry.errors import Full, Unavailable
from tensorferry.memory.ranges import StridedRange
from tensorferry.memory.shared import MappingGuard
from tensorferry.net.unix import FdSendingTransport
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.messages import Reply, ReplyValue, SharedBlock
from tensorferry.store.server.contexts import ServerContext
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.storage.memory import StoredValue
from tensorferry.store.server.transfer.stream import StreamTransfer


class SharedMemoryTransfer(StreamTransfer):
    """It also accepts parts, which a client replays if its previous connection was over TCP."""

    def __init__(self, state: ServerState, transport: FdSendingTransport, notify: Callable[[Reply], None]) -> None:
        super().__init__(state)
        self._transport = transport
        self._notify = notify
        self._sent_slab_ids: set[int] = set()

    def attach_context(self, context: ServerContext) -> None:
        try:
            context.mapping_guard = context.mapping_guard or MappingGuard()
        except OSError as error:
            raise Unavailable(f"the server cannot share memory: {error}") from error
        self._transport.files.append(context.mapping_guard)

    def describe_large_value(
        self, value: StoredValue, block_id: int, context: ServerContext, split_header: bool
    ) -> tuple[ReplyValue, None]:
        return self._pin_block(value, block_id, context), None

    def select_ranges(self, value: StoredValue, ranges: Sequence[StridedRange]) -> StoredValue:
        """The client maps the block, and touches only the pages of its ranges."""
        return value

    def reserve(self, request: messages.Reserve, context: ServerContext) -> Reply:
        memory = self._state.memory
        if request.is_preallocation and memory.committed_bytes + request.size > memory.limit // 2:
            raise Full(
                f"cannot preallocate {request.size:,} bytes: {memory.committed_bytes:,} are in use, "
                f"and preallocation stops at half of memory_limit={memory.limit:,}"
            )
        value = context.pinned[request.id] = self._allocate(request.size, request.header_size)
        if value.error:
            return messages.Failure(value.error.info)
        assert value.block is not None
        return messages.Reserved(self._pin_block(value, request.id, context), value.block.unpopulated)

    def handle_slab_closed(self, slab_id: int) -> None:
        if slab_id in self._sent_slab_ids:
            self._sent_slab_ids.remove(slab_id)
            self._notify(messages.SlabClosed(slab_id))

    def close(self) -> None:
        super().close()
        self._sent_slab_ids.clear()
        self._transport.files.clear()
        # It is a method of the session, and so makes a cycle.
        self._notify = lambda message: None

    def _pin_block(self, value: StoredValue, pin_id: int, context: ServerContext) -> SharedBlock:
        block = value.block
        assert block is not None
        context.pinned[pin_id] = value
        if block.slab not in self._sent_slab_ids:
            self._sent_slab_ids.add(block.slab)
            self._transport.files.append(self._state.memory.arena.slabs[block.slab].file)  # type: ignore[attr-defined]
            self._notify(messages.SlabOpened(block.slab))
        return SharedBlock(pin_id, block.slab, block.offset + value.block_offset, len(value.data), value.header_size)
