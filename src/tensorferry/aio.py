"""The asyncio client: the operations of the blocking one, awaited."""

from collections.abc import Callable, Generator
from typing import Any, Self

from tensorferry.frameworks import bind_to_current_stream
from tensorferry.net.asyncio_backend import AsyncioBackend
from tensorferry.net.tls import TLS
from tensorferry.store.client.core import ClientCore
from tensorferry.store.client.endpoint import Endpoint, TransportName
from tensorferry.store.client.handles import BaseHandle
from tensorferry.store.client.manager import RECONNECT_SECONDS, ConnectionManager
from tensorferry.store.client.queues import AsyncQueue as Queue

__all__ = ["Client", "Handle", "Queue", "connect"]


class _StreamPreservingBackend(AsyncioBackend):
    async def offload[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await super().offload(bind_to_current_stream(function), *arguments)


_BACKEND = _StreamPreservingBackend()


class Handle(BaseHandle):
    """A `tensorferry.Handle` of the asyncio client."""

    async def wait(self, timeout: float | None = None) -> Self:
        """Wait until the value is stored, or raise why it is not."""
        await self._wait(_BACKEND, timeout)
        return self


class Client(ClientCore[Handle]):
    """A connection to a server, from `connect`. Tasks may share it. Cancelling a call leaves it usable."""

    async def __aenter__(self) -> Self:
        await self._manager.get_session(_BACKEND)
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        await self.close(flush=error_type is None)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    transport: TransportName = "auto",
    label: str | None = None,
    tls: TLS | bool | None = None,
    reconnect: float = RECONNECT_SECONDS,
) -> Client:
    """Connect to a server, in `async with` or by `await`. The arguments are those of `tensorferry.connect`."""
    return Client(ConnectionManager(Endpoint(address, token, transport, label, tls), reconnect), _BACKEND, Handle)
