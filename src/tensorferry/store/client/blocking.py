"""The blocking client."""

from typing import Any, Literal, Self, overload

from tensorferry.net.backends import BLOCKING, make_blocking_iterator, make_blocking_method, run_blocking
from tensorferry.net.tls import TLS
from tensorferry.store.client.core import ClientCore
from tensorferry.store.client.endpoint import Endpoint, TransportName
from tensorferry.store.client.handles import Handle
from tensorferry.store.client.manager import RECONNECT_SECONDS, ConnectionManager
from tensorferry.store.client.queues import Queue
from tensorferry.store.client.shards import ShardRouter

_Core = ClientCore[Handle]


class Client:
    """A connection to a server, from `connect`. Threads may share it, and it survives `fork`."""

    def __init__(self, manager: ConnectionManager, shard_router: ShardRouter | None = None) -> None:
        self._core = ClientCore(manager, BLOCKING, Handle, shard_router)

    put = make_blocking_method(_Core.put)
    get = make_blocking_method(_Core.get)
    get_spec = make_blocking_method(_Core.get_spec)
    iter_tensors = make_blocking_iterator(_Core.iter_tensors)
    wait = make_blocking_method(_Core.wait)
    lookup = make_blocking_method(_Core.lookup)
    empty = make_blocking_method(_Core.empty)
    handle_from = make_blocking_method(_Core.handle_from)
    names = make_blocking_method(_Core.names)
    delete = make_blocking_method(_Core.delete)
    stats = make_blocking_method(_Core.stats)
    flush = make_blocking_method(_Core.flush)
    close = make_blocking_method(_Core.close)

    @overload
    def call(self, name: str, /, *args: Any, outputs: Literal[1] = 1, **options: Any) -> Handle: ...
    @overload
    def call(self, name: str, /, *args: Any, outputs: int, **options: Any) -> Any: ...
    def call(self, name: str, /, *args: Any, outputs: int = 1, **options: Any) -> Any:
        return run_blocking(self._core.call(name, *args, outputs=outputs, **options))

    def queue(self, name: str, *, maxsize: int | None = None, max_bytes: int | None = None) -> Queue:
        return Queue(run_blocking(self._core.queue(name, maxsize=maxsize, max_bytes=max_bytes)))

    call.__doc__, queue.__doc__ = ClientCore.call.__doc__, ClientCore.queue.__doc__

    @property
    def address(self) -> str:
        """The server's address."""
        return self._core.address

    @property
    def transport(self) -> Literal["shm", "tcp"]:
        """How values travel now."""
        return self._core.transport

    @property
    def bytes_moved(self) -> int:
        """How many bytes have crossed the present connection's socket. Another thread may read it to show progress."""
        return self._core.bytes_moved

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self.close(flush=error_type is None)

    def __repr__(self) -> str:
        return f"<tensorferry.Client of {self.address} over {self.transport}>"


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    transport: TransportName = "auto",
    label: str | None = None,
    tls: TLS | bool | None = None,
    reconnect: float = RECONNECT_SECONDS,
) -> Client:
    """Connect to a server.

    address: `HOST:PORT`. By default `TENSORFERRY_ADDRESS`, or else 127.0.0.1:7311.
    token: by default `TENSORFERRY_TOKEN`, or else the one that this user's server on this host generated.
    transport: "auto" shares memory on one Linux host under one user, and uses TCP elsewhere.
    label: how `stats` names this client.
    tls: `True` verifies the server against the system's authorities; a `TLS` names other files.
    reconnect: seconds for which a call tries to resume a broken connection before it raises `Unavailable`.
    """
    manager = ConnectionManager(Endpoint(address, token, transport, label, tls), reconnect)
    manager.connect()
    return Client(manager)
