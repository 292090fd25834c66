"""Large values in the server's shared memory."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorferry import codec
from tensorferry.errors import Error, ProtocolError
from tensorferry.memory import copying, pages
from tensorferry.memory.arena import PAGE
from tensorferry.memory.buffers import Bytes
from tensorferry.net.backends import IOBackend
from tensorferry.net.unix import FdReceivingTransport
from tensorferry.store.client.context import ClientContext, generate_request_id
from tensorferry.store.client.offloading import select_backend_for_size
from tensorferry.store.client.pending import Output, PendingRequest
from tensorferry.store.client.references import ReferenceTracker
from tensorferry.store.client.transfer.base import (
    ClientTransfer,
    OutOfBandValue,
    RequestChannel,
    Reservation,
    StagedValues,
)
from tensorferry.store.client.transfer.mappings import SlabFile, map_file, open_slab_file
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.errors import build_error
from tensorferry.store.protocol.messages import Reply, ReplyValue, SharedBlock, ValueRequest

# Above this size, the round trip that preallocation saves is negligible beside the copy.
_MAX_PREALLOCATED_BYTES = 1 << 24
# Below this size, a copy is cheaper than creating and touching a copy-on-write mapping.
_COPY_ON_WRITE_THRESHOLD_BYTES = 1 << 21


class SharedMemoryTransfer(ClientTransfer):
    """After two reservations of one size it preallocates a third, so that the next `put` waits for no reply."""

    name = "shm"

    def __init__(self, session: RequestChannel, transport: FdReceivingTransport, references: ReferenceTracker) -> None:
        self.preallocated: dict[tuple[int, int], PendingRequest] = {}
        self._session = session
        self._transport = transport
        self._references = references
        self._slabs: dict[int, SlabFile] = {}
        self._last_size = 0

    def attach_context(self, context: ClientContext) -> None:
        descriptor = self._take_descriptor()
        try:
            context.mapping_guard = context.mapping_guard or map_file(descriptor, PAGE, writable=True)
        finally:
            os.close(descriptor)

    def handle_notification(self, message: Reply) -> None:
        if type(message) is messages.SlabOpened:
            server_id = self._session.context.server_id
            self._slabs[message.slab_id] = open_slab_file(server_id, message.slab_id, self._take_descriptor())
        elif type(message) is messages.SlabClosed:
            self._slabs.pop(message.slab_id, None)

    def release_unused(self) -> None:
        self.preallocated.clear()

    async def stage_values(
        self,
        backend: IOBackend,
        request: ValueRequest,
        values: Sequence[OutOfBandValue],
        deadline: float,
        is_one_way: bool,
    ) -> StagedValues | None:
        reservations = []
        for position, encoded, reservation in values:
            if reservation is None or reservation.context is not self._session.context:
                reservation = await self.reserve(backend, encoded.size, encoded.header_size, deadline)
                if reservation is None:
                    return None
                if not isinstance(reservation.data, Error):
                    copier = select_backend_for_size(backend, encoded.size)
                    await copier.offload(copying.gather, reservation.data.data, encoded.frames)
            reservations.append(reservation)
            request.values[position] = reservation.id
        return StagedValues(reservations=reservations)

    async def reserve(self, backend: IOBackend, size: int, header_size: int, deadline: float) -> Reservation | None:
        pending = self.preallocated.pop((size, header_size), None)
        self.preallocated.clear()
        reservation = await self._wait_for_reservation(backend, pending, size, deadline) if pending else None
        if reservation is None or isinstance(reservation.data, Error):
            pending = self._request_reservation(size, header_size, False)
            reservation = await self._wait_for_reservation(backend, pending, size, deadline)
        if reservation and self._last_size == size <= _MAX_PREALLOCATED_BYTES:
            self.preallocated[size, header_size] = self._request_reservation(size, header_size, True)
        self._last_size = size
        return reservation

    def read_value(self, pending: PendingRequest, reference: ReplyValue, private: bool) -> bytes | Bytes:
        if type(reference) is bytes:
            return reference
        if type(reference) is not SharedBlock:
            raise ProtocolError("the server sent parts over the Unix socket")
        return self._map_block(reference, False, private and reference.size >= _COPY_ON_WRITE_THRESHOLD_BYTES)

    def read_into(self, pending: PendingRequest, reference: ReplyValue, output: Output) -> Any:
        data = self.read_value(pending, reference, False)
        if type(reference) is SharedBlock and reference.header_size < reference.size:
            scatter = output.plan_scatter(bytes(data[: reference.header_size]), reference.size)
            copying.scatter(memoryview(data)[reference.header_size :], scatter.buffers)
            return scatter.finish()
        return codec.decode_into(output.out, data, output.cast)

    def _request_reservation(self, size: int, header_size: int, is_preallocation: bool) -> PendingRequest:
        """The block is released if the result is dropped before the block is mapped."""
        pending = PendingRequest(messages.Reserve(generate_request_id(), size, header_size, is_preallocation))
        self._references.track(pending, pending.request.id, is_inheritable=False)
        self._session.submit(pending)
        return pending

    async def _wait_for_reservation(
        self, backend: IOBackend, pending: PendingRequest, size: int, deadline: float
    ) -> Reservation | None:
        if not pending.done:
            await self._session.wait_for_reply(backend, pending, deadline, True)
            if not pending.done:
                return None
        pin_id, context = pending.request.id, self._session.context
        if type(pending.reply) is messages.Failure:
            # The server keeps the error for the request that names this reservation.
            self._references.track(error := build_error(pending.reply.error), pin_id)
            return Reservation(pin_id, context, error)
        reply = pending.get_reply(messages.Reserved)
        if reply.block.pin_id != pin_id or reply.block.size != size:
            raise ProtocolError("the server reserved another block than was requested")
        data = self._map_block(reply.block, True, False)
        if reply.unpopulated and size >= pages.HUGE_PAGE:
            await backend.offload(pages.request_huge_pages, data, 0, size)
        return Reservation(pin_id, context, data, self._slabs[reply.block.slab_id], reply.block.offset)

    def _map_block(self, block: SharedBlock, writable: bool, private: bool) -> Bytes:
        """The block stays pinned until the last view of the result is gone."""
        slab = self._slabs.get(block.slab_id)
        if slab is None:
            raise ProtocolError("the server sent a block in a slab that it had not passed")
        mapped = slab.map_block(block.offset, block.size, self._session.context.mapping_guard, writable, private)
        self._references.track(mapped, block.pin_id)
        return np.asarray(mapped)

    def _take_descriptor(self) -> int:
        if not self._transport.descriptors:
            raise ProtocolError("the server announced shared memory without passing its descriptor")
        return self._transport.descriptors.popleft()
