"""A server that runs until SIGTERM or SIGINT."""

import contextlib
import logging
import resource
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any

from tensorferry import Server
from tensorferry.memory import system

# Linux's default fs.nr_open, used if the hard limit is infinite. Each connection and each slab takes a descriptor.
_MAX_DESCRIPTORS = 1 << 20
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_log = logging.getLogger("tensorferry.server")


def serve(on_ready: Callable[[str, str | None], None], metrics: str | None, grace: float, **settings: Any) -> None:
    """Run `Server(**settings)` until SIGTERM or SIGINT. `on_ready` gets its address and the metrics address."""
    _raise_descriptor_limit()
    system.share_heap()
    with _capture_stop_signals() as wait_for_signal, Server(**settings) as server, contextlib.ExitStack() as stack:
        metrics_address = None
        if metrics is not None:
            from tensorferry.operations.metrics import serve_metrics

            metrics_address = str(stack.enter_context(serve_metrics(server, metrics)))
            _log.info("metrics are at http://%s/metrics", metrics_address)
        on_ready(server.address, metrics_address)
        _log.info("stopping on %s", wait_for_signal().name)
        server.close(grace)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    requested = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, requested), hard))
    except (OSError, ValueError) as error:
        _log.warning("the limit of %d open files could not be raised: %s", soft, error)


@contextlib.contextmanager
def _capture_stop_signals() -> Iterator[Callable[[], signal.Signals]]:
    """Yield a function that waits for a stop signal. Later ones are ignored: supervisors often send two."""

    def wait_for_signal() -> signal.Signals:
        while (number := reader.recv(1)[0]) not in _STOP_SIGNALS:
            pass
        return signal.Signals(number)

    # The wakeup fd reaches this thread whichever thread receives the signal.
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous_fd = signal.set_wakeup_fd(writer.fileno())
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        try:
            yield wait_for_signal
        finally:
            signal.set_wakeup_fd(previous_fd)
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
