"""Large values as parts on the connection itself."""

from collections.abc import Sequence

from tensorferry.errors import ProtocolError
from tensorferry.memory.cursor import Cursor
from tensorferry.memory.ranges import StridedRange, iterate_buffers, view_range
from tensorferry.store.protocol.constants import MAX_OUTPUTS
from tensorferry.store.protocol.framing import PART_BYTES, iterate_generated_parts, iterate_parts
from tensorferry.store.protocol.messages import Part, ReplyValue, StreamedValue
from tensorferry.store.server.contexts import ServerContext
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.storage.memory import StoredValue, check_table_capacity
from tensorferry.store.server.transfer.base import PartStream, ServerTransfer

# One for each of a client's threads or tasks.
MAX_UPLOADS = 65536


class _Upload:
    __slots__ = ("cursor", "received_bytes", "size", "value")

    def __init__(self, value: StoredValue, size: int) -> None:
        self.value = value
        self.cursor = Cursor([] if value.error else [value.view])
        self.size = size
        self.received_bytes = 0


class _RangeSelection(StoredValue):
    """Ranges of a large value, which are gathered only as they are sent."""

    __slots__ = ("views",)

    def __init__(self, value: StoredValue, ranges: Sequence[StridedRange]) -> None:
        super().__init__(value.memory, value.data)
        self.block = value.block
        self.views = [view_range(value.data, elements) for elements in ranges]


class StreamTransfer(ServerTransfer):
    def __init__(self, state: ServerState) -> None:
        super().__init__(state)
        self._uploads: dict[int, _Upload] = {}

    @property
    def upload_count(self) -> int:
        return len(self._uploads)

    def open_part(self, part: Part, payload_size: int) -> Cursor:
        upload = self._uploads.get(part.transfer_id)
        if upload is None:
            check_table_capacity(len(self._uploads), MAX_UPLOADS, "unfinished uploads from this client")
            upload = self._uploads[part.transfer_id] = _Upload(self._allocate(part.size, part.header_size), part.size)
        stop = part.offset + payload_size
        if part.offset != upload.received_bytes or stop > upload.size:
            raise ProtocolError("the parts of a value are out of order, or longer than the value")
        upload.value.prepare_write(part.offset, stop)
        upload.received_bytes = stop
        self._state.received_bytes += payload_size
        return upload.cursor

    def take_large_value(self, block_id: int, context: ServerContext) -> StoredValue:
        upload = self._uploads.pop(block_id, None)
        if upload and upload.received_bytes == upload.size:
            return upload.value
        return super().take_large_value(block_id, context)

    def select_ranges(self, value: StoredValue, ranges: Sequence[StridedRange]) -> StoredValue:
        return value if value.block is None else _RangeSelection(value, ranges)

    def describe_large_value(
        self, value: StoredValue, block_id: int, context: ServerContext, split_header: bool
    ) -> tuple[ReplyValue, PartStream | None]:
        def stream_parts() -> PartStream:
            if type(value) is _RangeSelection:
                size = sum(view.nbytes for view in value.views)
                buffers = (buffer for view in value.views for buffer in iterate_buffers(view, PART_BYTES))
                yield from iterate_generated_parts(block_id, buffers, size)
                self._state.sent_bytes += size
                return
            yield from iterate_parts(block_id, [value.view], len(value.data), value.header_size, split_header)
            self._state.sent_bytes += len(value.data)

        return StreamedValue(block_id), stream_parts()

    def cancel_uploads(self, request_id: int) -> None:
        for transfer_id in [key for key in self._uploads if request_id < key < request_id + MAX_OUTPUTS]:
            del self._uploads[transfer_id]

    def close(self) -> None:
        self._uploads.clear()
