"""Large values as parts on the connection itself."""

from collections.abc import Sequence
from itertools import chain
from time import monotonic
from typing import Any

from tensorferry import codec
from tensorferry.errors import ProtocolError
from tensorferry.memory import copying, pool
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.net.backends import IOBackend
from tensorferry.store.client.context import ClientContext
from tensorferry.store.client.pending import Download, Output, PendingRequest, RangeRequest
from tensorferry.store.client.transfer.base import ClientTransfer, OutOfBandValue, StagedValues
from tensorferry.store.protocol.framing import iterate_parts
from tensorferry.store.protocol.messages import ReplyValue, StreamedValue, ValueRequest

# After a broken connection, a request can be sent again only while its values are unchanged. So the client either
# keeps a copy and returns at once, or waits for the server's reply. It copies if that takes less than a round trip.
_COPY_BYTES_PER_SECOND = 1.5e9
_MIN_COPY_LIMIT_BYTES, _MAX_COPY_LIMIT_BYTES = (1 << 19) + (1 << 12), 1 << 23


class StreamTransfer(ClientTransfer):
    name = "tcp"

    def __init__(self) -> None:
        self._created_at = monotonic()
        self._copy_limit_bytes: float = _MIN_COPY_LIMIT_BYTES

    def attach_context(self, context: ClientContext) -> None:
        """The handshake has taken one round trip."""
        bytes_per_round_trip = (monotonic() - self._created_at) * _COPY_BYTES_PER_SECOND
        self._copy_limit_bytes = min(max(bytes_per_round_trip, _MIN_COPY_LIMIT_BYTES), _MAX_COPY_LIMIT_BYTES)

    async def stage_values(
        self,
        backend: IOBackend,
        request: ValueRequest,
        values: Sequence[OutOfBandValue],
        deadline: float,
        is_one_way: bool,
    ) -> StagedValues:
        should_copy = is_one_way and sum([value.encoded.size for value in values]) <= self._copy_limit_bytes
        streams = []
        for position, encoded, _ in values:
            request.values[position] = transfer_id = request.id + 1 + position
            buffers = [_copy_value(encoded)] if should_copy else encoded.frames
            streams.append(iterate_parts(transfer_id, buffers, encoded.size, encoded.header_size))
        uploads = chain.from_iterable(streams)
        return StagedValues(owned_parts=[*chain.from_iterable(uploads)]) if should_copy else StagedValues(uploads)

    def read_value(self, pending: PendingRequest, reference: ReplyValue, private: bool) -> bytes | Bytes:
        return reference if type(reference) is bytes else _get_download(pending, reference).data

    def read_into(self, pending: PendingRequest, reference: ReplyValue, output: Output) -> Any:
        if type(reference) is not bytes and (scatter := _get_download(pending, reference).scatter):
            return scatter.finish()
        return codec.decode_into(output.out, self.read_value(pending, reference, False), output.cast)

    def read_ranges(self, pending: RangeRequest, reference: ReplyValue) -> None:
        if type(reference) is bytes:
            return pending.copy_from_value(reference)
        _get_download(pending, reference)
        pending.copy_from_scratch()


def _copy_value(encoded: codec.EncodedValue) -> Buffer:
    copy = pool.allocate_pooled(encoded.size, encoded.header_size).data
    copying.gather(copy, encoded.frames)
    return copy


def _get_download(pending: PendingRequest, reference: ReplyValue) -> Download:
    if type(reference) is not StreamedValue:
        raise ProtocolError("the server offered shared memory over TCP")
    return pending.get_download(reference.transfer_id)
