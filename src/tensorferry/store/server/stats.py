"""The report of what holds a server's memory."""

from collections.abc import Iterable
from time import monotonic
from typing import Any

from tensorferry.store.server.state import ServerState
from tensorferry.store.server.storage.memory import StoredValue
from tensorferry.store.server.storage.shards import count_stored_bytes


def collect_stats(state: ServerState) -> dict[str, Any]:
    state.queues.revoke_grants()
    state.reclaim_memory()
    memory, arena, now = state.memory, state.memory.arena, monotonic()
    return {
        "uptime": now - state.created_at,
        "limit": memory.limit,
        "used": memory.heap_bytes + arena.live,
        "pooled": arena.pooled,
        "retired": arena.retired,
        "orphaned": _count_bytes(value for values in state.orphans.values() for value in values),
        "requests": state.request_count,
        "errors": dict(state.error_counts),
        "latency": state.latencies.collect_stats(),
        "data_directory": state.saver and state.saver.collect_stats(),
        "bytes_received": state.received_bytes,
        "bytes_sent": state.sent_bytes,
        "items_redelivered": state.queues.redelivered_count,
        "items_failed": state.queues.failed_count,
        "clients": [
            {
                "label": context.label,
                "age": now - context.created_at,
                "connected": context.fence is not None,
                "shares_memory": context.mapping_guard is not None,
                "handles": len(context.handles),
                "views": len(context.pinned),
                "bytes": _count_bytes([*context.handles.values(), *context.pinned.values()]),
            }
            for context in state.contexts.values()
        ],
        "names": state.names.collect_stats(),
        "queues": {name: queue.collect_stats() for name, queue in sorted(state.queues.items())},
        "tickets": {
            "count": len(state.tickets.unclaimed),
            "bytes": _count_bytes(state.tickets.list_values()),
        },
        "functions": sorted(state.runner.functions),
    }


def _count_bytes(values: Iterable[StoredValue]) -> int:
    return sum(map(count_stored_bytes, set(values)))
