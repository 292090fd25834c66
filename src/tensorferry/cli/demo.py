"""The demo: a publisher, a server and a subscriber that verifies every bit, in three processes."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import statistics
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import ml_dtypes
import numpy as np

from tensorferry import Client, Server, Shard, connect
from tensorferry.errors import Error, ProtocolError, Unavailable, Unsupported
from tensorferry.files import access, formats
from tensorferry.net import unix
from tensorferry.store.client import link_speed
from tensorferry.store.client.endpoint import TransportName
from tensorferry.values.arrays import Array, empty

# The median excludes the first transfer's page faults.
_TRANSFER_COUNT = 5
# As in a bfloat16 model after one AdamW step at a learning rate of 1e-6.
_CHANGED_FRACTION = 0.0025
_NAME = "weights"
_JOIN_TIMEOUT = 5.0


def run_demo(path: Path | None) -> dict[str, Any]:
    """Transfer a .safetensors file, or else random weights, over each transport, and report the median times.

    Then transfer them in shards and as a patch, and report the bytes that the subscriber moved.
    """
    weights, token = _load_weights(path), secrets.token_urlsafe(32)
    transports: list[TransportName] = ["tcp", "shm"] if unix.SUPPORTED else ["tcp"]
    with _spawn_child(_run_server, token) as server, _spawn_child(_run_subscriber, token, path) as subscriber:
        (address, server_pid), subscriber_pid = _receive_reply(server), _receive_reply(subscriber)
        return {
            "tensors": len(weights),
            "bytes": sum(array.nbytes for array in weights.values()),
            "dtypes": sorted({array.dtype.name for array in weights.values()}),
            "processes": {"publisher": os.getpid(), "server": server_pid, "subscriber": subscriber_pid},
            "trips": _TRANSFER_COUNT,
            "transports": [_run_publisher(weights, address, token, transport, subscriber) for transport in transports],
            "resharding": _publish_shards(weights, address, token, subscriber),
            "delta": _publish_delta(weights, address, token, subscriber),
        }


def check_bits(received: dict[str, Array], expected: dict[str, Array]) -> None:
    """Raise unless `received` is bitwise equal to `expected`. Comparing numbers would miss -0.0 and fail on NaN."""
    for key, array in expected.items():
        if not np.array_equal(_view_bytes(received[key]), _view_bytes(array)):
            raise ProtocolError(f"the tensor {key!r} arrived changed")


def _view_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _load_weights(path: Path | None) -> dict[str, Array]:
    if path is None:
        return _generate_weights()
    if formats.match_name(path) != "safetensors":
        raise Unsupported(f"the demo requires a .safetensors file, not {path}")
    return access.load_file(path)  # type: ignore[no-any-return]


def _generate_weights(width: int = 512, layer_count: int = 6, vocabulary_size: int = 16384) -> dict[str, Array]:
    """Random bits, NaNs included, in the shapes of a small transformer."""
    shapes: dict[str, tuple[int, ...]] = {"embedding": (vocabulary_size, width)}
    for layer in range(layer_count):
        for part, rows, columns in (("attention", 3, 1), ("projection", 1, 1), ("up", 4, 1), ("down", 1, 4)):
            shapes[f"layer.{layer}.{part}.weight"] = (rows * width, columns * width)
            shapes[f"layer.{layer}.{part}.bias"] = (rows * width,)
    rng, weights = np.random.default_rng(0), {}
    for key, shape in shapes.items():
        dtype = np.dtype(ml_dtypes.bfloat16 if key.endswith("weight") else np.float32)
        weights[key] = np.ndarray(shape, dtype, rng.bytes(int(np.prod(shape)) * dtype.itemsize))
    return weights


def _run_publisher(
    weights: dict[str, Array], address: str, token: str, transport: TransportName, subscriber: Connection
) -> dict[str, Any]:
    put_seconds, get_seconds = [], []
    with connect(address, token=token, transport=transport, label="publisher") as client:
        subscriber.send((_fetch_whole, address, transport))
        for _ in range(_TRANSFER_COUNT):
            _receive_reply(subscriber)
            start_time = perf_counter()
            client.put(weights, name=_NAME)
            put_seconds.append(perf_counter() - start_time)
            subscriber.send(None)
            get_seconds.append(_receive_reply(subscriber))
            client.delete(_NAME)
    return {
        "transport": transport,
        "put_seconds": statistics.median(put_seconds),
        "get_seconds": statistics.median(get_seconds),
    }


def _publish_shards(weights: dict[str, Array], address: str, token: str, subscriber: Connection) -> Any:
    with connect(address, token=token, label="publisher") as client:
        for rank in range(2):
            shards = {key: _take_half(array, 0, rank) for key, array in weights.items()}
            client.put(shards, name=_NAME, version=1, rank=rank, world_size=2)
        subscriber.send((_fetch_columns, address, "tcp"))
        result = _receive_reply(subscriber)
        client.delete(_NAME)
    return result


def _publish_delta(weights: dict[str, Array], address: str, token: str, subscriber: Connection) -> Any:
    with connect(address, token=token, label="publisher") as client:
        base = client.put(weights, name=_NAME, version=1)
        client.put(_change_weights(weights), name=_NAME, version=2)
        subscriber.send((_fetch_delta, address, "tcp"))
        result = _receive_reply(subscriber)
        base.release()
    return result


def _take_half(array: Array, axis: int, index: int) -> Array | Shard:
    """The first or second half along `axis`, or all of an array that cannot be split there."""
    if not array.ndim or not array.size or array.shape[axis] < 2:
        return array
    halves, offsets = np.array_split(array, 2, axis), [0] * array.ndim
    offsets[axis] = index * halves[0].shape[axis]
    return Shard(halves[index], offsets, array.shape)


def _change_weights(weights: dict[str, Array]) -> dict[str, Array]:
    """A copy with the last bit of random elements flipped, as after a small training step."""
    rng, changed = np.random.default_rng(1), {key: array.copy() for key, array in weights.items()}
    for array in changed.values():
        _view_bytes(array)[:: array.itemsize][rng.choice(array.size, int(array.size * _CHANGED_FRACTION), False)] ^= 1
    return changed


def _run_server(parent: Connection, token: str) -> None:
    with Server(token=token) as server:
        parent.send((server.address, os.getpid()))
        parent.recv()


def _run_subscriber(parent: Connection, token: str, path: Path | None) -> None:
    expected = _load_weights(path)
    parent.send(os.getpid())
    while True:
        fetch, address, transport = parent.recv()
        with connect(address, token=token, transport=transport, label="subscriber") as client:
            fetch(parent, client, expected)


def _fetch_whole(parent: Connection, client: Client, expected: dict[str, Array]) -> None:
    destinations = {key: empty(array.shape, array.dtype) for key, array in expected.items()}
    for _ in range(_TRANSFER_COUNT):
        _invert_bits(expected, destinations)
        parent.send(None)
        parent.recv()
        start_time = perf_counter()
        client.get(_NAME, out=destinations)
        seconds = perf_counter() - start_time
        client.flush()
        check_bits(destinations, expected)
        parent.send(seconds)


def _fetch_columns(parent: Connection, client: Client, expected: dict[str, Array]) -> None:
    def take_columns(weights: dict[str, Array]) -> tuple[dict[str, Array | Shard], dict[str, Array]]:
        halves = {key: _take_half(array, -1, 1) for key, array in weights.items()}
        return halves, {key: half.local if isinstance(half, Shard) else half for key, half in halves.items()}

    destinations = {key: empty(array.shape, array.dtype) for key, array in expected.items()}
    _invert_bits(expected, destinations)
    shards, columns = take_columns(destinations)
    client.get(_NAME, out=shards)
    check_bits(columns, take_columns(expected)[1])
    parent.send({"bytes_moved": client.bytes_moved})


def _fetch_delta(parent: Connection, client: Client, expected: dict[str, Array]) -> None:
    state = {key: array.copy() for key, array in expected.items()}
    base = client.lookup(_NAME, version=1)
    assert base.manager and base.manager.session
    # Loopback is too fast to gain from a patch, so the client is told that its link has 1 Gbit/s.
    link_speed.set_speed(base.manager.session.transfer, link_speed.DEFAULT_BYTES_PER_SECOND)
    client.get(_NAME, out=state, base=base)
    check_bits(state, _change_weights(expected))
    parent.send({"changed_fraction": _CHANGED_FRACTION, "bytes_moved": client.bytes_moved})


def _invert_bits(expected: dict[str, Array], destinations: dict[str, Array]) -> None:
    """Make every bit differ, so that `check_bits` detects any byte that `get` does not write."""
    for key, array in destinations.items():
        np.invert(_view_bytes(expected[key]), out=_view_bytes(array))


@contextlib.contextmanager
def _spawn_child(target: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Start a process that exits when its pipe closes, which includes the parent's death."""
    parent_end, child_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_run_child, args=(target, child_end, *arguments), daemon=True
    )
    # The terminal sends SIGINT to the whole process group. The child inherits SIG_IGN.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
        child_end.close()
    try:
        with parent_end:
            yield parent_end
    finally:
        process.join(_JOIN_TIMEOUT)


def _run_child(target: Callable[..., None], parent: Connection, *arguments: Any) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            target(parent, *arguments)
        except (Error, MemoryError) as error:
            parent.send(error)


def _receive_reply(child: Connection) -> Any:
    try:
        reply = child.recv()
    except EOFError, ConnectionError:
        raise Unavailable("one of the demo's processes died") from None
    if isinstance(reply, Exception):
        raise reply
    return reply
