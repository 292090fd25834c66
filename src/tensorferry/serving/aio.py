"""The asyncio client: the same methods, awaited."""

from collections.abc import Generator, Iterable
from typing import Any, Self

from tensorferry.grpc.headers import Metadata
from tensorferry.net.asyncio_backend import ASYNCIO
from tensorferry.net.tls import TLS
from tensorferry.serving.core import ClientCore
from tensorferry.serving.replicas import Replicas

__all__ = ["Client", "connect"]


class Client(ClientCore):
    """Calls TensorFlow Serving. Tasks may share one."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


def connect(
    addresses: str | Iterable[str],
    *,
    tls: TLS | bool | None = None,
    retries: int = 2,
    timeout: float | None = None,
    metadata: Metadata | None = None,
) -> Client:
    """`tensorferry.serving.connect` for asyncio. Use the result as it is, with `await`, or with `async with`."""
    return Client(Replicas(ASYNCIO, addresses, tls, retries), timeout, metadata)
