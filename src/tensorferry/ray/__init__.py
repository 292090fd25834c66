"""A server on each node of a Ray cluster, and a client whose handles, names and queues work on all of them."""

from tensorferry.errors import MissingDependency

try:
    from tensorferry.ray.client import ClusterClient, connect
    from tensorferry.ray.lifecycle import start, stop
except ModuleNotFoundError as error:
    raise MissingDependency(f"tensorferry.ray needs {error.name}: pip install ray") from error

__all__ = ["ClusterClient", "connect", "start", "stop"]
