"""`demo` and `bench`."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np

import tensorferry as ferry
from tensorferry.cli import progress
from tensorferry.cli.options import Connect, connection_options, json_option, parse_seconds, parse_size
from tensorferry.cli.output import format_count, format_duration, format_size, format_table, print_result

_TRANSPORT_LABELS = {"tcp": "TCP", "shm": "shared memory"}
_MIN_SAMPLES = 3


@click.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@json_option
def demo(file: Path | None, as_json: bool) -> None:
    """Transfer weights between processes, and verify every bit.

    A publisher, a server and a subscriber each run in a separate process. The weights are those of FILE, a
    .safetensors file, or else random.
    """
    from tensorferry.cli.demo import run_demo

    with progress.show_spinner("transferring"):
        summary = run_demo(file)
    total_bytes, dtypes = summary["bytes"], ", ".join(summary["dtypes"])
    rows = [
        (_TRANSPORT_LABELS[result["transport"]], *_format_speeds(total_bytes, result))
        for result in summary["transports"]
    ]
    tensor_count = format_count(summary["tensors"], "tensor")
    delta = summary["delta"]
    resharded_size, delta_size = format_size(summary["resharding"]["bytes_moved"]), format_size(delta["bytes_moved"])
    lines = [
        f"{file or 'random weights'}: {tensor_count}, {format_size(total_bytes)}, {dtypes}",
        " -> ".join(f"{role} (pid {pid})" for role, pid in summary["processes"].items()),
        "",
        *format_table("<>>", [("", "publish", "fetch into own arrays"), *rows]),
        "",
        f"Resharding: two ranks wrote rows, and a reader of half the columns moved {resharded_size}.",
        f"Delta: {delta['changed_fraction']:.2%} of the elements changed, and a reader with base= moved {delta_size}.",
        "",
        f"Every bit arrived unchanged on each trip. Times are the median of {summary['trips']} trips.",
    ]
    print_result(as_json, summary, lines)


@click.command()
@click.option(
    "--size",
    "sizes",
    type=parse_size,
    metavar="SIZE",
    multiple=True,
    default=["4KiB", "1MiB", "64MiB"],
    help="A tensor size to time. Repeat it for several.",
)
@click.option("--seconds", "duration", type=parse_seconds, default=1.0, help="How long to spend on each size.")
@connection_options
@json_option
def bench(connect: Connect, sizes: tuple[int, ...], duration: float, as_json: bool) -> None:
    """Measure latency and throughput to a server."""
    with connect() as client, progress.show_spinner("measuring"):
        results = [_measure_throughput(client, count, duration) for count in sizes]
        address, transport = client.address, client.transport
    rows = [
        (format_size(size), *_format_speeds(size, result), format_duration(result["round_trip_seconds"]))
        for size, result in zip(sizes, results, strict=True)
    ]
    table = format_table(">>>>", [("size", "put", "get", "round trip"), *rows])
    lines = [f"{address} over {_TRANSPORT_LABELS[transport]}", *table]
    print_result(as_json, {"address": address, "transport": transport, "results": results}, lines)


def _format_speeds(size: int, result: dict[str, Any]) -> list[str]:
    durations = result["put_seconds"], result["get_seconds"]
    return [f"{format_duration(seconds)} ({format_size(size / seconds)}/s)" for seconds in durations]


def _measure_throughput(client: ferry.Client, size: int, seconds: float) -> dict[str, Any]:
    """Median seconds to store `size` bytes, to fetch them into an array, and to do both. Nothing stays stored."""
    sent = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    received = ~sent
    put = _measure_median(lambda: client.put(sent).wait(), seconds / 3)
    handle = client.put(sent)
    get = _measure_median(lambda: client.get(handle, out=received), seconds / 3)
    handle.release()
    round_trip = _measure_median(lambda: client.get(client.put(sent), out=received), seconds / 3)
    if not np.array_equal(sent, received):
        raise ferry.ProtocolError(f"{client.address} returned bytes that differ from those sent")
    return {"bytes": size, "put_seconds": put, "get_seconds": get, "round_trip_seconds": round_trip}


def _measure_median(action: Callable[[], object], seconds: float) -> float:
    action()
    samples: list[float] = []
    deadline = perf_counter() + seconds
    while (start_time := perf_counter()) < deadline or len(samples) < _MIN_SAMPLES:
        action()
        samples.append(perf_counter() - start_time)
    return float(np.median(samples))
