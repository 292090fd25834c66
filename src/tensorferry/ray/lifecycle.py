"""Starting and stopping the servers of a cluster."""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import ray

from tensorferry.errors import InvalidArgument, Unavailable
from tensorferry.net.tls import TLS
from tensorferry.ray.membership import (
    SUPERVISOR_NAME,
    Membership,
    Settings,
    find_supervisor,
    list_live_nodes,
)
from tensorferry.ray.references import DEFAULT_LINGER_SECONDS
from tensorferry.ray.supervisor import TLS_REQUIRED_MESSAGE, Supervisor, get_or_create_actor
from tensorferry.store.cluster import close_all_clients
from tensorferry.store.service import validate_functions
from tensorferry.validation import validate_duration, validate_integer

# Ray gives this resource to the head node alone.
_HEAD_RESOURCE = "node:__internal_head__"


def start(
    *,
    tls: TLS | None = None,
    plaintext: bool = False,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    memory_limit: int | None = None,
    linger: float = DEFAULT_LINGER_SECONDS,
    data_directory: str | os.PathLike[str] | None = None,
) -> None:
    """Have Ray keep a server on the head node, and on each other node while it is in use, until `stop`.

    tls: files at the same paths on every node, which uses them as a server and as a client.
    plaintext: allow traffic between hosts without TLS. With neither, the servers listen on loopback.
    functions: what clients may `call`, by name.
    memory_limit: bytes, for each server. By default half of its node's memory.
    linger: seconds for which a value outlives its last read, if Ray's count of its references ended with a process.
    data_directory: a path on the head node. Its server then holds all named values and queues, and saves them there.

    Calling it again with the same settings changes nothing.
    """
    functions = validate_functions(functions)
    if memory_limit is not None:
        memory_limit = validate_integer(memory_limit, "memory_limit", 1)
    linger = validate_duration(linger, "linger")
    if data_directory is not None:
        if not (isinstance(data_directory, (str, os.PathLike)) and data_directory):
            raise InvalidArgument(f"data_directory must be a path, not {data_directory!r}")
        # The server's process has another working directory.
        data_directory = os.path.abspath(os.path.expanduser(data_directory))
    settings = Settings(tls, plaintext, memory_limit, linger, data_directory, functions, secrets.token_urlsafe(32))
    if not ray.is_initialized():
        ray.init()
    nodes = list_live_nodes()
    if not (tls or plaintext) and len({node["NodeManagerAddress"] for node in nodes.values()}) > 1:
        raise InvalidArgument(TLS_REQUIRED_MESSAGE)
    head_node = next(node for node, node_info in nodes.items() if _HEAD_RESOURCE in node_info["Resources"])
    supervisor = get_or_create_actor(Supervisor, SUPERVISOR_NAME, head_node, head_node, settings)
    running_settings = ray.get(supervisor.get_settings.remote())
    if running_settings != settings or running_settings.functions.keys() != settings.functions.keys():
        raise InvalidArgument("tensorferry runs on this Ray cluster with other settings: call ferry.ray.stop() first")
    try:
        Membership().get_server_info(head_node)
    except BaseException:
        if running_settings.token == settings.token:
            stop()
        raise
    if data_directory is not None:
        _register_shutdown_hook()


def stop() -> None:
    """End the servers, after saving names and queues to the data directory, if there is one.

    Arrays that clients have received stay valid.
    """
    with contextlib.suppress(Unavailable):
        supervisor = find_supervisor()
        ray.get(supervisor.shut_down.remote())
        ray.kill(supervisor)


@functools.cache
def _register_shutdown_hook() -> None:
    """A driver that started its own cluster kills the servers in `ray.shutdown`, also at exit, so `stop` runs first."""
    # Ray has no public hook, and gives a process one second to end.
    worker = ray._private.worker
    disconnect = worker.disconnect

    def stop_and_disconnect(exiting_interpreter: bool = False) -> None:
        try:
            if worker._global_node and worker._global_node.is_head():
                if exiting_interpreter:
                    # This acknowledges the queue items that the driver holds.
                    close_all_clients()
                with contextlib.suppress(ray.exceptions.RayError):
                    stop()
        finally:
            disconnect(exiting_interpreter)

    worker.disconnect = stop_and_disconnect
