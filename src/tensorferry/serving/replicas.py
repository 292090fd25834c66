"""Round-robin load balancing over replicas, with retries on UNAVAILABLE."""

import itertools
from collections.abc import Iterable, Sequence
from time import monotonic

from tensorferry.concurrency.deadlines import iterate_backoff
from tensorferry.errors import InvalidArgument, Timeout, Unavailable
from tensorferry.grpc.channel import Channel, ConnectFailed, Locator
from tensorferry.grpc.headers import Fields
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.net import dialing
from tensorferry.net.address import parse_target
from tensorferry.net.backends import IOBackend
from tensorferry.net.tls import TLS
from tensorferry.validation import validate_integer

DEFAULT_PORT = 8500

# The delay before a call retries a replica. It doubles each time.
_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
# How long a failed replica is skipped while another is healthy. It doubles with each consecutive failure.
_INITIAL_COOLDOWN_SECONDS = 0.5
_MAX_COOLDOWN_SECONDS = 30.0
# Enough for the handshakes across a continent.
_MIN_CONNECT_TIMEOUT_SECONDS = 0.25


class _Replica:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.cooldown = 0.0
        self.cooldown_end = 0.0

    def record_failure(self) -> None:
        now = monotonic()
        # Calls that fail together are one failure.
        if now >= self.cooldown_end:
            self.cooldown = min(max(2 * self.cooldown, _INITIAL_COOLDOWN_SECONDS), _MAX_COOLDOWN_SECONDS)
            self.cooldown_end = now + self.cooldown


class Replicas:
    """Each replica's name is resolved again whenever its connection is made again."""

    def __init__(
        self, backend: IOBackend, addresses: str | Iterable[str], tls: TLS | bool | None, retries: int
    ) -> None:
        texts = addresses.split(",") if isinstance(addresses, str) else addresses
        if not isinstance(texts, Iterable) or not (targets := [parse_target(text, DEFAULT_PORT) for text in texts]):
            raise InvalidArgument(f"give an address such as 'host:8500', or a list of them, not {addresses!r:.80}")
        self.all = [_Replica(Channel(address, tls)) for address in targets]
        self._backend = backend
        self._retries = validate_integer(retries, "retries")
        self._call_counter = itertools.count()

    async def call(
        self,
        path: str,
        request: Sequence[Buffer],
        deadline: float,
        metadata: Fields,
        locator: Locator | None = None,
        only: _Replica | None = None,
    ) -> Bytes:
        """One unary call. Failing over from an unreachable replica to an untried one does not count as a retry."""
        retries, backoff = self._retries, iterate_backoff(deadline, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        candidates = untried = [only] if only else self.all
        failures: dict[_Replica, Unavailable] = {}
        while True:
            replica, start_time = self._select_replica(untried or candidates), monotonic()
            # Connecting may use half of the remaining time, if another is left to try.
            connect_deadline = (
                max((start_time + deadline) / 2, start_time + _MIN_CONNECT_TIMEOUT_SECONDS)
                if len(untried) > 1
                else deadline
            )
            try:
                reply = await replica.channel.call_unary(
                    self._backend, path, request, deadline, metadata, locator, connect_deadline
                )
            except Timeout:
                if not replica.channel.connected:
                    replica.record_failure()
                raise
            except Unavailable as error:
                failures[replica] = failure = error
            else:
                replica.cooldown = replica.cooldown_end = 0.0
                return reply
            replica.record_failure()
            connect_failed = isinstance(failure, ConnectFailed)
            untried = [other for other in untried if other is not replica]
            if connect_failed and monotonic() - start_time >= dialing.CONNECT_TIMEOUT_SECONDS:
                # The replica is unresponsive, and another attempt would take as long.
                candidates = [other for other in candidates if other is not replica]
            if not (connect_failed and untried):
                retries -= 1
            if retries < 0 or not candidates:
                raise Unavailable(_format_failures(failures)) from failure
            if not untried:
                await self._backend.sleep(next(backoff, 0))
            if monotonic() >= deadline:
                raise Timeout(f"the deadline passed between retries: {_format_failures(failures)}") from failure

    def close(self) -> None:
        for replica in self.all:
            replica.channel.close()

    def _select_replica(self, candidates: list[_Replica]) -> _Replica:
        now = monotonic()
        healthy = [replica for replica in candidates if replica.cooldown_end <= now] or candidates
        return healthy[next(self._call_counter) % len(healthy)]


def _format_failures(failures: dict[_Replica, Unavailable]) -> str:
    """Each replica's last failure, with its address."""
    causes = ((str(replica.channel.address), str(error)) for replica, error in failures.items())
    return "; ".join(cause if address in cause else f"{address}: {cause}" for address, cause in causes)
