"""What a session needs from its transfer strategy."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from tensorferry import codec
from tensorferry.errors import Error
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.net.backends import IOBackend
from tensorferry.store.client.context import ClientContext
from tensorferry.store.client.pending import Output, PendingRequest, RangeRequest
from tensorferry.store.client.transfer.mappings import SlabFile
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES, MAX_BATCH_BYTES
from tensorferry.store.protocol.messages import Reply, ReplyValue, ValueRequest

# The buffers of each `Part` frame that precedes a request.
type Uploads = Iterator[list[Buffer]]


class Reservation(NamedTuple):
    """A block of shared memory to write a value into, or the error with which the server refused it."""

    id: int
    context: ClientContext
    data: Bytes | Error
    slab: SlabFile | None = None
    offset: int = 0


class OutOfBandValue(NamedTuple):
    """A value that does not travel inline: its index in the request, and the reservation that holds it already."""

    position: int
    encoded: codec.EncodedValue
    reservation: Reservation | None = None


class StagedValues(NamedTuple):
    """Keep it until the request has been sent, because a dropped reservation is released."""

    uploads: Uploads | None = None
    # Part frames that borrow nothing from the caller, so that the resend log can keep them.
    owned_parts: Sequence[Buffer] = ()
    reservations: Sequence[Reservation] = ()


class RequestChannel(Protocol):
    context: ClientContext

    def submit(self, pending: PendingRequest) -> None: ...

    async def wait_for_reply(
        self, backend: IOBackend, pending: PendingRequest, deadline: float, server_keeps_time: bool
    ) -> None: ...


def attach_values(request: ValueRequest, values: Sequence[codec.EncodedValue]) -> list[OutOfBandValue]:
    """Put the small values into `request`, and return the others."""
    out_of_band, inline_bytes = [], 0
    for encoded in values:
        if encoded.size < INLINE_THRESHOLD_BYTES and inline_bytes <= MAX_BATCH_BYTES:
            inline_bytes += encoded.size
            request.values.append(b"".join(encoded.frames))
        else:
            out_of_band.append(OutOfBandValue(len(request.values), encoded))
            request.values.append(0)
    return out_of_band


class ClientTransfer:
    name: Literal["shm", "tcp"]

    async def stage_values(
        self,
        backend: IOBackend,
        request: ValueRequest,
        values: Sequence[OutOfBandValue],
        deadline: float,
        is_one_way: bool,
    ) -> StagedValues | None:
        """Prepare `values` for sending, and put their IDs into `request`. None if the connection broke."""
        raise NotImplementedError

    async def reserve(self, backend: IOBackend, size: int, header_size: int, deadline: float) -> Reservation | None:
        """None if the strategy shares no memory, or the connection broke."""
        return None

    def read_value(self, pending: PendingRequest, reference: ReplyValue, private: bool) -> bytes | Bytes:
        raise NotImplementedError

    def read_into(self, pending: PendingRequest, reference: ReplyValue, output: Output) -> Any:
        raise NotImplementedError

    def read_ranges(self, pending: RangeRequest, reference: ReplyValue) -> None:
        pending.copy_from_value(self.read_value(pending, reference, False))

    def attach_context(self, context: ClientContext) -> None:
        """Called when the `Welcome` arrives."""

    def handle_notification(self, message: Reply) -> None:
        """Called with each message that the server sends unasked."""

    def release_unused(self) -> None:
        """Drop what is held on the server only to speed up a later request."""
