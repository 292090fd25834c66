"""The interface on which a cluster layer is built: a client that can name and copy values across servers."""

import contextlib
import functools
from time import monotonic
from typing import Any, Self

from tensorferry import codec
from tensorferry.concurrency.deadlines import NO_DEADLINE
from tensorferry.errors import Closed, Error, InvalidArgument, Timeout, Unavailable
from tensorferry.memory.buffers import Bytes
from tensorferry.net.backends import BLOCKING, IOBackend, run_blocking
from tensorferry.sharding.index import UNSHARDED
from tensorferry.store.client.blocking import Client
from tensorferry.store.client.context import generate_request_id
from tensorferry.store.client.endpoint import Endpoint, TransportName
from tensorferry.store.client.exits import has_process_failed
from tensorferry.store.client.handles import BaseHandle, Handle, HandleState, restore_handle
from tensorferry.store.client.keepalive import stop_keepalive_threads
from tensorferry.store.client.manager import RECONNECT_SECONDS, ConnectionManager
from tensorferry.store.client.parts import PartReader
from tensorferry.store.client.patches import fetch_bytes
from tensorferry.store.client.pending import PendingRequest
from tensorferry.store.client.queues import Queue
from tensorferry.store.client.ranges import RangeSource
from tensorferry.store.client.shards import ShardRouter
from tensorferry.store.client.tickets import drop_ticket, hold_ticket
from tensorferry.store.client.transfer.base import OutOfBandValue, Reservation
from tensorferry.store.protocol import messages
from tensorferry.store.protocol.constants import FAILED_QUEUE_SUFFIX, INLINE_THRESHOLD_BYTES
from tensorferry.store.protocol.errors import ErrorInfo, build_error, describe_error
from tensorferry.store.protocol.messages import TicketTerms, ValueInfo

__all__ = [
    "FAILED_QUEUE_SUFFIX",
    "INLINE_THRESHOLD_BYTES",
    "RECONNECT_SECONDS",
    "UNSHARDED",
    "BaseHandle",
    "Client",
    "ConnectionManager",
    "Endpoint",
    "Handle",
    "HandleState",
    "InlineHandle",
    "PeerClient",
    "Queue",
    "RangeSource",
    "Reservation",
    "ShardRouter",
    "TicketTerms",
    "TransportName",
    "close_all_clients",
    "deserialize_error",
    "drop_ticket",
    "get_object_id",
    "hold_ticket",
    "restore_handle",
    "serialize_error",
]


def close_all_clients() -> None:
    """At exit: end every context of this process now, for an exit hook that runs before the clients' own."""
    stop_keepalive_threads(not has_process_failed())


def serialize_error(error: Error) -> tuple[str, str]:
    """`error` as a value that a server's function can return."""
    info = describe_error(error)
    return info.kind, info.message


def deserialize_error(serialized: Any) -> Error:
    return build_error(ErrorInfo(*serialized))


def get_object_id(ticket: bytes) -> bytes:
    """The first half of a ticket. Adopting it does not count as reading the ticket."""
    return ticket[: len(ticket) // 2]


class InlineHandle(Handle):
    """A handle that contains its small value. Each client that uses it stores a copy on its own server."""

    def __init__(self, context_id: int, handle_id: int, data: bytes) -> None:
        super().__init__(None, handle_id)
        self.context_id, self.data = context_id, data

    async def resolve_id(self, manager: ConnectionManager, backend: IOBackend, deadline: float = NO_DEADLINE) -> int:
        context = (await manager.get_session(backend, deadline)).context
        if not (self._adopted and context in self._adopted):
            copy = BaseHandle(manager, generate_request_id())
            copy.bind(await manager.send_one_way(backend, messages.Put(copy.id, [self.data])))
            # Another thread may have stored a copy meanwhile, and be using that ID.
            self._adopted = copies = {} if self._adopted is None else self._adopted
            return copies.setdefault(context, copy).id
        return self._adopted[context].id

    def wait(self, timeout: float | None = None) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return InlineHandle, (self.context_id, self.id, self.data)


class PeerClient(Client):
    """The client of one server of a cluster. It connects on first use.

    An object ID names a value on its server for as long as anything holds the value, and holds nothing itself.
    """

    def __init__(self, manager: ConnectionManager) -> None:
        self.manager = manager
        super().__init__(manager)

    def fetch_server_id(self) -> int:
        """Connect if necessary, and return what `handle.server_id` is for this server's values."""
        return self.manager.connect().context.server_id

    def flush_if_connected(self) -> None:
        """The `flush` that precedes closing. It does not wait for a server that is gone."""
        if (session := self.manager.session) and not session.connection.error:
            self.manager.reconnect_seconds = 0
            with contextlib.suppress(Unavailable, Timeout, Closed):
                self.flush()

    def is_creator_of(self, handle: BaseHandle) -> bool:
        return handle.manager is self.manager

    def inspect_value(self, handle: BaseHandle, deadline: float = NO_DEADLINE) -> ValueInfo:
        """The `object_id`, `size` and `header_size` of a value on this server, once it is stored."""
        request = messages.Inspect(
            generate_request_id(), run_blocking(handle.resolve_id(self.manager, BLOCKING, deadline))
        )
        return run_blocking(self.manager.fetch_reply(BLOCKING, request, ValueInfo, deadline))[0]

    def make_inline_handle(self, handle: Handle) -> InlineHandle | None:
        """None unless the value is small and stored by now. A version needs its own handle, for `lookup(version=)`."""
        with contextlib.suppress(Error):
            if handle.version is None and self.inspect_value(handle, monotonic()).size < INLINE_THRESHOLD_BYTES:
                request = messages.Get(generate_request_id(), run_blocking(handle.resolve_id(self.manager, BLOCKING)))
                data = run_blocking(fetch_bytes(self.manager, BLOCKING, request, NO_DEADLINE))
                return InlineHandle(handle.context_id, handle.id, bytes(data))
        return None

    def adopt_object(self, object_id: bytes, deadline: float = NO_DEADLINE) -> Handle:
        handle = Handle(self.manager, generate_request_id())
        request = messages.Adopt(handle.id, object_id)
        return handle.bind(run_blocking(self.manager.fetch_reply(BLOCKING, request, messages.Ack, deadline))[1])

    def reserve_memory(self, size: int, header_size: int) -> Reservation | None:
        """Shared memory for `copy_from`, or None if this client shares none with its server."""
        return run_blocking(self.manager.reserve(BLOCKING, size, header_size))

    def copy_from(
        self,
        source: PeerClient,
        handle: Handle,
        size: int,
        header_size: int,
        reservation: Reservation | None,
        bases: tuple[Handle, Handle] | None = None,
    ) -> Handle:
        """Store a copy of a value of `source`'s server. Its bytes go from the socket straight into `reservation`.

        With `bases`, an earlier value's handles on that server and on this one, only a patch may need to travel.
        """
        block = reservation.data if reservation and not isinstance(reservation.data, Error) else None
        data: bytes | Bytes
        if bases and block is not None:
            data, request = block, messages.Get(generate_request_id(), bases[1].id)
            base_data = run_blocking(fetch_bytes(self.manager, BLOCKING, request, NO_DEADLINE))
            reader = PartReader(source.manager, BLOCKING, ShardRouter(source.manager), handle, NO_DEADLINE)
            run_blocking(reader.copy_value(block, bases[0], base_data))
        else:
            pending = PendingRequest(messages.Get(generate_request_id(), handle.id))
            if block is not None:
                pending.allocate = functools.partial(_check_size, block)
            run_blocking(source.manager.send_request(BLOCKING, pending))
            data = _check_size(pending.transfer.read_value(pending, pending.get_value(), False), size, header_size)
        copy = Handle(self.manager, generate_request_id())
        value = OutOfBandValue(0, codec.EncodedValue([memoryview(data)], size, header_size), reservation)
        return copy.bind(run_blocking(self.manager.send_one_way(BLOCKING, messages.Put(copy.id, [0]), [value]))).wait()


def _check_size[T: (bytes | Bytes, Bytes)](data: T, size: int, header_size: int) -> T:
    if size != len(data):
        raise InvalidArgument(f"the value has {size:,} bytes at one end and {len(data):,} at the other")
    return data
