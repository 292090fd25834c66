"""Requests that compare a value with a base, or build one from it. The work runs off the event loop."""

import functools
from collections.abc import Callable, Iterable

import msgspec
import numpy as np

from tensorferry.delta import patches
from tensorferry.delta.matching import list_gaps
from tensorferry.errors import Full, InvalidArgument
from tensorferry.memory.buffers import Buffer
from tensorferry.memory.cursor import Cursor
from tensorferry.memory.ranges import view_range
from tensorferry.store.protocol import delta_messages, messages
from tensorferry.store.protocol.errors import build_error
from tensorferry.store.server.handlers.shards import get_range_source
from tensorferry.store.server.handlers.values import wait_for_result
from tensorferry.store.server.session import Handler, Session
from tensorferry.store.server.state import ServerState
from tensorferry.store.server.storage.memory import MemoryManager, StoredValue
from tensorferry.values.arrays import MAX_RANK

# Roughly what Python spends on one row of an assembly's table, with its views.
_BYTES_PER_COPY = 1024


def handle_read_patch(session: Session, request: delta_messages.ReadPatch) -> None:
    state = session.state
    value = get_range_source(session, request.handle, request.rank)
    base = get_range_source(session, request.base, request.base_rank)
    if any(len(elements.shape) > MAX_RANK for elements, _ in request.blocks):
        raise InvalidArgument(f"a block of a patch has at most {MAX_RANK} axes")
    sizes = [elements.size for elements, _ in request.blocks]
    if max(sizes, default=0) > patches.BLOCK_BYTES or sum(sizes) > delta_messages.PATCH_REQUEST_BYTES:
        raise InvalidArgument(
            f"a patch has blocks of at most {patches.BLOCK_BYTES:,} bytes, "
            f"and {delta_messages.PATCH_REQUEST_BYTES:,} bytes in all"
        )

    def compute_patch() -> StoredValue:
        reserve = functools.partial(state.memory.store_inline, b"")
        blocks = [view_range(value.data, elements) for elements, _ in request.blocks]
        bases = [view_range(base.data, elements._replace(offset=offset)) for elements, offset in request.blocks]
        data = patches.encode_patch(bases, blocks, request.min_bytes_per_change, reserve)
        _reservation = reserve(len(data))
        return state.memory.store_copy([data], len(data), 0)

    # Readers on links of different speeds share the patch of the first.
    digest = patches.compute_checksum([msgspec.msgpack.encode(request.blocks)])
    if (patch := state.patches.find_patch(value, base, digest)) is None:
        state.patches.add_patch(value, base, digest, patch := _start_computation(state, compute_patch))
    _send_when_complete(session, request, patch)


def handle_read_checksums(session: Session, request: delta_messages.ReadChecksums) -> None:
    value, memory = get_range_source(session, request.handle, request.rank), session.state.memory
    _check_spans(request.spans, len(value.data))

    def compute_checksums() -> StoredValue:
        blocks = [[value.view[offset : offset + size]] for offset, size in request.spans]
        return memory.store_inline(b"".join(patches.compute_checksums(blocks)))

    _send_when_complete(session, request, _start_computation(session.state, compute_checksums))


def handle_assemble(session: Session, request: delta_messages.Assemble) -> None:
    values = session.transfer.receive_values(request.values, session.context)
    base = get_range_source(session, request.base, request.base_rank)
    if len(values) != 2:
        raise InvalidArgument(f"an assembly takes two values, not {len(values)}")
    for value in values:
        if value.error:
            raise build_error(value.error.info)
    assemble = functools.partial(_assemble_value, session.state.memory, request, base, *values)
    assembled = _start_computation(session.state, assemble)

    def send_reply() -> None:
        session.context.pinned[request.id] = assembled
        session.send_reply(request.id, messages.Ack())

    _call_when_complete(session, request, assembled, send_reply)


def _assemble_value(
    memory: MemoryManager,
    request: delta_messages.Assemble,
    base: StoredValue,
    table: StoredValue,
    gap_bytes: StoredValue,
) -> StoredValue:
    if len(table.data) % 24 or request.header_size > request.size:
        raise InvalidArgument("an assembly needs three int64 for each copy, and a header_size of at most its size")
    _reservation = memory.store_inline(b"", len(table.data) // 24 * _BYTES_PER_COPY)
    copies = np.frombuffer(table.view, "<i8").reshape(-1, 3).tolist()
    _check_spans([(offset, size) for offset, size, _ in copies], request.size)
    if sum(size for _, size, _ in copies) + len(gap_bytes.data) != request.size:
        raise InvalidArgument(f"the copies and the other bytes do not add up to size={request.size:,}")
    spans: dict[int, list[Buffer]] = {}
    for offset, size, base_offset in copies:
        _check_spans([(base_offset, size)], len(base.data))
        spans[offset] = [base.view[base_offset : base_offset + size]]
    cursor = Cursor([gap_bytes.view])
    for offset, size in list_gaps([(offset, size) for offset, size, _ in copies], request.size):
        spans[offset] = cursor.take(size)
    buffers = [buffer for offset in sorted(spans) for buffer in spans[offset]]
    return memory.store_copy(buffers, request.size, request.header_size)


def _check_spans(spans: Iterable[tuple[int, int]], total_size: int) -> None:
    position = 0
    for offset, size in spans:
        if not position <= offset < offset + size <= total_size:
            raise InvalidArgument(
                f"the span of {size:,} bytes at {offset:,} is empty, out of order or outside {total_size:,} bytes"
            )
        position = offset + size


def _start_computation(state: ServerState, compute: Callable[[], StoredValue]) -> StoredValue:
    def compute_exclusively() -> StoredValue:
        try:
            with state.patches.compute_lock:
                return compute()
        except MemoryError as error:
            raise error if isinstance(error, Full) else Full("the system refused the server memory") from None

    state.schedule_cleanup()
    return state.runner.compute_value(compute_exclusively)


def _send_when_complete(session: Session, request: messages.Request, value: StoredValue) -> None:
    _call_when_complete(session, request, value, lambda: session.send_reply(request.id, messages.Values([]), (value,)))


def _call_when_complete(
    session: Session, request: messages.Request, value: StoredValue, send_reply: Callable[[], None]
) -> None:
    def finish(*_: object) -> None:
        if value.error:
            raise build_error(value.error.info)
        send_reply()

    session.wait(request, None, "a comparison with the base", finish)
    wait_for_result(session, request, value)


HANDLERS: dict[type, Handler] = {
    delta_messages.ReadPatch: handle_read_patch,
    delta_messages.ReadChecksums: handle_read_checksums,
    delta_messages.Assemble: handle_assemble,
}
