"""A request that waits for its reply, and the large values that arrive for it."""

from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

import numpy as np

from tensorferry import codec
from tensorferry.errors import Error, ProtocolError
from tensorferry.memory import pool
from tensorferry.memory.buffers import Bytes
from tensorferry.memory.cursor import Cursor
from tensorferry.memory.ranges import copy_arrays, view_range
from tensorferry.net.driver import Waiter
from tensorferry.store.client import link_speed
from tensorferry.store.protocol.errors import build_error
from tensorferry.store.protocol.messages import Failure, Part, Reply, ReplyValue, Request, Values
from tensorferry.store.protocol.shard_messages import ReadRanges
from tensorferry.values.arrays import Array, view_bytes
from tensorferry.values.casts import CastOption

# Larger than the address space of any process.
_MAX_VALUE_BYTES = 1 << 47


class Output:
    """The `out=` of a `get`."""

    def __init__(self, out: Any, cast: CastOption) -> None:
        self.out = out
        self.cast = cast
        # Whether bytes may have reached the caller's tensors.
        self.written = False

    def plan_scatter(self, header: bytes, size: int) -> codec.Scatter:
        scatter = codec.Scatter(header, size, self.out, self.cast)
        self.written |= scatter.in_place
        return scatter


class Download:
    """A value that arrives as parts. With an `output`, `data` holds only its header, and the rest is scattered."""

    def __init__(self, size: int, data: Bytes, output: Output | None) -> None:
        self.size = size
        self.data = data
        self.cursor = Cursor([data.data])
        self.received_bytes = 0
        self.start_time = monotonic()
        self.scatter: codec.Scatter | None = None
        self._output = output

    def open_part(self, offset: int, payload_size: int) -> Cursor:
        stop = offset + payload_size
        if offset != self.received_bytes or stop > self.size or offset < len(self.data) < stop:
            raise ProtocolError("the server sent the parts of a value out of order, or its header and payload in one")
        if self._output and offset == len(self.data):
            self.scatter = self._output.plan_scatter(self.data.tobytes(), self.size)
            self.cursor = Cursor(self.scatter.buffers)
        self.received_bytes = stop
        return self.cursor


class ValueReader(Protocol):
    def read_value(self, pending: PendingRequest, reference: ReplyValue, private: bool) -> bytes | Bytes:
        """The bytes of one of a reply's values. With `private`, the caller may write those of a large one."""

    def read_into(self, pending: PendingRequest, reference: ReplyValue, output: Output) -> Any:
        """Complete a `get(out=)`, and return its result."""

    def read_ranges(self, pending: RangeRequest, reference: ReplyValue) -> None:
        """Complete the targets of a ranged read."""


class PendingRequest(Waiter):
    reply: Reply | None = None
    # The strategy of the session that received `reply`.
    transfer: ValueReader
    # Why the values that arrive for it cannot be accepted.
    error: Error | None = None
    # Whether the request has been written to any connection.
    sent = False
    output: Output | None = None
    allocate: Callable[[int, int], Bytes] = staticmethod(pool.allocate_pooled)
    # By transfer ID.
    downloads: dict[int, Download] | None = None

    def __init__(self, request: Request) -> None:
        self.request = request

    def get_reply[R: Reply](self, reply_type: type[R]) -> R:
        """The reply, or its failure raised."""
        reply = self.reply
        if type(reply) is reply_type:
            return reply
        if type(reply) is Failure:
            raise build_error(reply.error)
        raise ProtocolError(f"the server answered {type(self.request).__name__} with {type(reply).__name__}")

    def get_value(self) -> ReplyValue:
        """What stands for the one value of the reply to a `Get`."""
        values = self.get_reply(Values).values
        if len(values) != 1:
            raise ProtocolError(f"the server answered a get with {len(values)} values")
        return values[0]

    def open_part(self, part: Part, payload_size: int) -> Cursor:
        if self.downloads is None:
            self.downloads = {}
        download = self.downloads.get(part.transfer_id)
        if download is None:
            if not part.header_size <= part.size < _MAX_VALUE_BYTES:
                raise ProtocolError(f"the server announced {part.size:,} bytes with a header of {part.header_size:,}")
            data = self.allocate(part.header_size, 0) if self.output else self.allocate(part.size, part.header_size)
            download = self.downloads[part.transfer_id] = Download(part.size, data, self.output)
        return download.open_part(part.offset, payload_size)

    def get_download(self, transfer_id: int) -> Download:
        download = self.downloads.get(transfer_id) if self.downloads else None
        if download is None or download.received_bytes != download.size:
            raise ProtocolError("the server replied with a value that it had not sent completely")
        link_speed.record_transfer(self.transfer, download.size, download.start_time)
        return download

    def discard_downloads(self) -> None:
        """Write no more of what arrives."""
        for download in (self.downloads or {}).values():
            download.cursor.detach()
        self.downloads = None


class RangeRequest(PendingRequest):
    """A `ReadRanges`, with the array that each range fills."""

    def __init__(self, request: ReadRanges, targets: list[Array]) -> None:
        super().__init__(request)
        self.size = sum(target.nbytes for target in targets)
        self._ranges = request.ranges
        self._targets = targets
        # By index, a contiguous array to receive into for each target that is not contiguous.
        self._scratch: dict[int, Array] = {}

    def open_part(self, part: Part, payload_size: int) -> Cursor:
        if part.size != self.size:
            raise ProtocolError(f"the server sent {part.size:,} bytes for ranges of {self.size:,}")
        if self.downloads is None:
            self._scratch = {
                index: np.ndarray(target.shape, target.dtype, pool.allocate_pooled(target.nbytes, 0))
                for index, target in enumerate(self._targets)
                if not target.flags.c_contiguous
            }
            download = Download(self.size, np.empty(0, np.uint8), None)
            download.cursor = Cursor([view_bytes(self._scratch.get(*item)) for item in enumerate(self._targets)])
            self.downloads = {self.request.id + 1: download}
        if part.transfer_id not in self.downloads:
            raise ProtocolError("the server answered a ranged read with several values")
        return super().open_part(part, payload_size)

    def copy_from_scratch(self) -> None:
        """Complete the targets after all parts have arrived."""
        copy_arrays([self._targets[index] for index in self._scratch], [*self._scratch.values()])

    def copy_from_value(self, data: bytes | Bytes) -> None:
        """Fill the targets from all the bytes of the source."""
        copy_arrays(self._targets, [view_range(data, elements) for elements in self._ranges])
