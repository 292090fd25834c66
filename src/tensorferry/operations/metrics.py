"""Prometheus metrics. No label contains client input, so cardinality is fixed."""

import contextlib
from collections.abc import Iterator
from itertools import accumulate

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorferry import Server
from tensorferry.errors import Closed, Unavailable
from tensorferry.net.address import Address
from tensorferry.operations import count_held_bytes
from tensorferry.store.protocol.errors import ERROR_TYPES


class ServerCollector(Collector):
    """Reads `server.stats()` at each scrape. Register it to add a server to a program's own metrics."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def collect(self) -> Iterator[Metric]:
        """Yield the current metrics, or none once the server has stopped."""
        try:
            stats = self._server.stats()
        except Closed:
            return
        clients, queues = stats["clients"], stats["queues"].values()
        connected = sum(client["connected"] for client in clients)
        yield _make_gauge("uptime_seconds", "Time since the server started.", stats["uptime"])
        yield _make_gauge("memory_limit_bytes", "The memory limit.", stats["limit"])
        states = {state: stats[state] for state in ("used", "pooled", "retired")}
        yield _make_labeled_gauge("memory_bytes", "Memory that counts towards the limit.", "state", states)
        holders = {
            "clients": sum(client["bytes"] for client in clients),
            "names": sum(map(count_held_bytes, stats["names"].values())),
            "queues": sum(map(count_held_bytes, queues)),
            "tickets": stats["tickets"]["bytes"],
            "orphans": stats["orphaned"],
        }
        yield _make_labeled_gauge("held_bytes", "Sizes of values, counted once for each holder.", "holder", holders)
        client_counts = {"connected": connected, "disconnected": len(clients) - connected}
        yield _make_labeled_gauge(
            "clients", "Clients, with those whose lease is still running.", "state", client_counts
        )
        yield _make_gauge("handles", "Handles that clients hold.", sum(client["handles"] for client in clients))
        yield _make_gauge("names", "Named values.", len(stats["names"]))
        yield _make_gauge("tickets", "Pickled handles that nobody has adopted.", stats["tickets"]["count"])
        yield _make_gauge("queues", "Queues.", len(queues))
        yield _make_gauge("queue_items", "Items in all queues.", sum(queue["items"] for queue in queues))
        unacknowledged_count = sum(queue["unacknowledged"] for queue in queues)
        yield _make_gauge("queue_unacknowledged_items", "Items that consumers hold.", unacknowledged_count)
        for outcome, documentation in (
            ("redelivered", "Items that went back to their queue after a failed delivery."),
            ("failed", "Items that moved to <name>.failed after too many failed deliveries."),
        ):
            yield CounterMetricFamily(f"tensorferry_queue_{outcome}_items", documentation, stats[f"items_{outcome}"])
        waiting = {role: sum(queue[f"{role}s_waiting"] for queue in queues) for role in ("producer", "consumer")}
        yield _make_labeled_gauge("queue_waiters", "Calls that wait on a queue.", "role", waiting)
        yield CounterMetricFamily("tensorferry_requests", "Requests served.", stats["requests"])
        errors = CounterMetricFamily("tensorferry_errors", "Requests and connections that failed.", labels=["kind"])
        for kind in ERROR_TYPES:
            errors.add_metric([kind], stats["errors"].get(kind, 0))
        yield errors
        latency = stats["latency"]
        buckets = [*zip([*map(str, latency["bounds"]), "+Inf"], accumulate(latency["counts"]), strict=True)]
        yield HistogramMetricFamily(
            "tensorferry_request_duration_seconds", "Time to handle a sample of requests.", buckets, latency["sum"]
        )
        if directory := stats["data_directory"]:
            yield _make_gauge("unsaved_names", "Names that are not on disk yet.", directory["unsaved_names"])
            yield _make_gauge("data_directory_failing", "1 while writes to disk fail.", bool(directory["error"]))
        for direction in ("received", "sent"):
            documentation = f"Bytes of values of 64 KiB and more {direction} over TCP."
            yield CounterMetricFamily(f"tensorferry_{direction}_bytes", documentation, stats[f"bytes_{direction}"])


def _make_gauge(name: str, documentation: str, value: float) -> Metric:
    return GaugeMetricFamily(f"tensorferry_{name}", documentation, value)


def _make_labeled_gauge(name: str, documentation: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(f"tensorferry_{name}", documentation, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


@contextlib.contextmanager
def serve_metrics(server: Server, listen: str) -> Iterator[Address]:
    """Serve metrics on `HOST:PORT`, or on loopback if `listen` is only a port. Yields the bound address."""
    address = Address.parse(f"127.0.0.1:{listen}" if listen.isdigit() else listen)
    registry = prometheus_client.CollectorRegistry()
    registry.register(ServerCollector(server))
    prometheus_client.ProcessCollector(registry=registry)
    try:
        http, _ = prometheus_client.start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise Unavailable(f"cannot serve metrics on {address}: {error.strerror}") from error
    with http:
        try:
            yield Address(*http.socket.getsockname()[:2])
        finally:
            http.shutdown()
