"""The blocking client."""

from collections.abc import Iterable
from typing import Self

from tensorferry.grpc.headers import Metadata
from tensorferry.net.backends import BLOCKING, make_blocking_method
from tensorferry.net.tls import TLS
from tensorferry.serving.core import ClientCore
from tensorferry.serving.replicas import Replicas


class Client:
    """Calls TensorFlow Serving. Threads may share one."""

    def __init__(self, core: ClientCore) -> None:
        self._core = core

    predict = make_blocking_method(ClientCore.predict)
    classify = make_blocking_method(ClientCore.classify)
    regress = make_blocking_method(ClientCore.regress)
    signatures = make_blocking_method(ClientCore.signatures)
    signature = make_blocking_method(ClientCore.signature)
    status = make_blocking_method(ClientCore.status)
    reload_config = make_blocking_method(ClientCore.reload_config)
    close = make_blocking_method(ClientCore.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(
    addresses: str | Iterable[str],
    *,
    tls: TLS | bool | None = None,
    retries: int = 2,
    timeout: float | None = None,
    metadata: Metadata | None = None,
) -> Client:
    """A client for one server, or for replicas in round-robin order. It connects on first use.

    A call that fails with UNAVAILABLE is made up to `retries` more times. `timeout` is the default for each call, and
    `metadata` goes with all of them. `tls=True` trusts the system's authorities.
    """
    return Client(ClientCore(Replicas(BLOCKING, addresses, tls, retries), timeout, metadata))
