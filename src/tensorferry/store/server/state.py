"""Everything that a server holds, and its periodic cleanup."""

import hmac
import logging
import os
import secrets
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, Protocol

from tensorferry.errors import Error, Full
from tensorferry.memory import system
from tensorferry.memory.pool import IDLE_SECONDS
from tensorferry.memory.shared import MappingGuard
from tensorferry.net.loop import EventLoop
from tensorferry.net.unix import is_process_dead
from tensorferry.store.protocol.messages import Values
from tensorferry.store.server.contexts import CachedReply, ServerContext
from tensorferry.store.server.functions import FunctionRunner
from tensorferry.store.server.storage.latencies import LatencyHistogram
from tensorferry.store.server.storage.memory import MemoryManager, StoredValue, check_table_capacity
from tensorferry.store.server.storage.names import NameTable
from tensorferry.store.server.storage.patches import PatchCache
from tensorferry.store.server.storage.persistence.directory import DataDirectory
from tensorferry.store.server.storage.persistence.loader import Loader
from tensorferry.store.server.storage.persistence.saver import Saver
from tensorferry.store.server.storage.queues import QueueTable
from tensorferry.store.server.storage.tickets import TicketTable

# Both are kept outside the memory limit. A client needs one of each.
MAX_CONTEXTS = MAX_SESSIONS = 1 << 16
# Records are handles, pinned blocks, cached replies, waiting requests and uploads. There may be twice as many as the
# smallest values that would fill the server.
BYTES_PER_RECORD = 128
MIN_RECORD_LIMIT = 1 << 18
_CLEANUP_INTERVAL_SECONDS = 0.5
_MAX_PROCESS_POLL_SECONDS = 0.1
# Returning this much to the system takes up to a millisecond. Requests are served between steps.
_TRIM_STEP_BYTES = 1 << 23

_log = logging.getLogger("tensorferry.server")


class ActiveSession(Protocol):
    context: ServerContext

    @property
    def is_transferring(self) -> bool: ...
    @property
    def record_count(self) -> int: ...
    def abort(self, error: Error) -> None: ...
    def handle_slab_closed(self, slab_id: int) -> None: ...
    def prepare_shutdown(self) -> None: ...


class ServerState:
    def __init__(
        self,
        loop: EventLoop,
        memory_limit: int,
        functions: Mapping[str, Callable[..., Any]],
        lease: float,
        ticket_lifetime: float,
    ) -> None:
        self.loop = loop
        self.server_id = secrets.randbits(64)
        self.lease = lease
        self.local_socket = ""
        self.stopping = False
        self.read_token = b""
        self.saver: Saver | None = None
        self.memory = MemoryManager(memory_limit)
        self.names = NameTable()
        self.queues = QueueTable(loop)
        self.patches = PatchCache(loop, memory_limit)
        self.tickets = TicketTable(loop, ticket_lifetime)
        self.runner = FunctionRunner(functions, self.memory)
        self.contexts: dict[int, ServerContext] = {}
        self.read_only_contexts: weakref.WeakSet[ServerContext] = weakref.WeakSet()
        # Contexts of an earlier run. They have only the queue items that their clients held.
        self._restored_contexts: dict[int, ServerContext] = {}
        self.sessions: set[ActiveSession] = set()
        # The pinned blocks of ended contexts, which some process may still map.
        self.orphans: dict[MappingGuard, list[StoredValue]] = {}
        self.request_count = self.received_bytes = self.sent_bytes = 0
        self.error_counts: Counter[str] = Counter()
        self.latencies = LatencyHistogram()
        self.created_at = self._last_decay_time = monotonic()
        self._cleanup_scheduled = False
        self._excess_bytes = 0
        self.memory.arena.on_slab_closed = lambda slab_id: loop.call_soon_threadsafe(
            lambda: self._announce_slab_closed(slab_id)
        )

    def open_data_directory(self, path: str | os.PathLike[str]) -> None:
        """Load the names and queues in `path`, and save them there from now on. Call this before the loop runs."""
        directory = DataDirectory(path)
        try:
            (loader := Loader(directory, self.memory, self.names, self.queues)).load_directory()
            self.saver = Saver(self.loop, directory, self.names, self.queues)
        except BaseException:
            directory.close()
            raise
        for context_id, deliveries in loader.deliveries.items():
            context = self._restored_contexts[context_id] = ServerContext(context_id, "from before the restart")
            for request_id, delivery in deliveries.items():
                reply = Values([], [size for run in delivery.runs for size in run.item_sizes])
                values = [run.get_contents() for run in delivery.runs]
                context.cached_replies[request_id] = CachedReply(reply, values, delivery)
            self.start_lease(context)
        self.schedule_cleanup()
        _log.info("loaded %d names and %d queues from %s", len(self.names.entries), len(self.queues), directory.path)

    def inherit_deliveries(self, context: ServerContext, previous_id: int) -> None:
        """Give `context` the queue items that its client held in the context `previous_id` of an earlier run."""
        if previous := self._restored_contexts.pop(previous_id, None):
            for request_id, cached in previous.cached_replies.items():
                context.cached_replies[request_id] = cached
                if cached.delivery and self.queues.get(cached.delivery.queue.name) is cached.delivery.queue:
                    cached.delivery.queue.mark_modified()
            previous.cached_replies.clear()
            self.end_context(previous)

    def is_read_token(self, token: bytes) -> bool:
        return bool(self.read_token) and hmac.compare_digest(self.read_token, token)

    def begin_shutdown(self) -> None:
        """From now on no queue gains an item from a client."""
        self.stopping = self.queues.is_stopping = True
        self.queues.revoke_grants()
        for session in list(self.sessions):
            session.prepare_shutdown()

    def add_session(self, session: ActiveSession) -> None:
        check_table_capacity(len(self.sessions), MAX_SESSIONS, "sessions")
        self.sessions.add(session)

    def create_context(self, context_id: int, label: str) -> ServerContext:
        check_table_capacity(len(self.contexts), MAX_CONTEXTS, "clients")
        return self.contexts.setdefault(context_id, ServerContext(context_id, label))

    def start_lease(self, context: ServerContext) -> None:
        def expire() -> None:
            _log.info("the lease of client %r ran out", context.label)
            self.end_context(context)

        context.fence = None
        context.lease = self.loop.call_later(self.lease, expire)

    def watch_process(self, context: ServerContext, process_id: int) -> None:
        """During the lease that has just started, return the context's queue items as soon as its process is dead."""
        lease = context.lease

        def check_process(delay: float) -> None:
            if context.lease is not lease or context.fence:
                return
            if is_process_dead(process_id):
                context.requeue_deliveries(context.list_deliveries(), has_failed=True)
            else:
                self.loop.call_later(delay, lambda: check_process(min(2 * delay, _MAX_PROCESS_POLL_SECONDS)))

        if context.list_deliveries():
            check_process(0.001)

    def end_context(self, context: ServerContext) -> None:
        if self.contexts.get(context.id) is context:
            del self.contexts[context.id]
        if context.mapping_guard and context.pinned:
            self.orphans[context.mapping_guard] = list(context.pinned.values())
        if context.lease:
            context.lease.cancel()
        context.requeue_deliveries(context.list_deliveries(), has_failed=not self.stopping)
        for callback in list(context.end_callbacks.values()):
            callback()
        context.mapping_guard = context.fence = context.lease = None
        for table in (context.handles, context.pinned, context.cached_replies, context.end_callbacks):
            table.clear()
        self.schedule_cleanup()

    def enforce_record_limit(self) -> None:
        """If there are too many records, end the context that has the most."""
        counts = {context: context.record_count for context in self.contexts.values()}
        counts.update((session.context, session.record_count) for session in self.sessions)
        limit = max(self.memory.limit // BYTES_PER_RECORD, MIN_RECORD_LIMIT)
        if sum(counts.values()) > limit:
            largest = max(counts, key=counts.__getitem__)
            _log.warning("ended the context of client %r, which held %d records", largest.label, counts[largest])
            error = Full(f"the server keeps at most {limit:,} handles and requests, and this client had the most")
            for session in [session for session in self.sessions if session.context is largest]:
                session.abort(error)
            self.end_context(largest)

    def schedule_cleanup(self) -> None:
        """Cleanup repeats only while the server has slabs, so an empty server never wakes."""
        if not self._cleanup_scheduled:
            self._cleanup_scheduled = True
            self.loop.call_later(_CLEANUP_INTERVAL_SECONDS, self._clean_up)

    def reclaim_memory(self) -> int:
        """Returns the bytes by which the pool exceeds its bound."""
        for guard in [guard for guard in self.orphans if not guard.is_mapped()]:
            del self.orphans[guard]
        return self.memory.reclaim()

    def close(self) -> None:
        """Release everything. Clients' views keep their own slabs alive."""
        self.runner.close()
        self.queues.revoke_grants()
        contexts = [*self.contexts.values(), *self._restored_contexts.values()]
        if saver := self.saver:
            self.saver = None
            saver.close(
                {
                    cached.delivery: (context.id, request_id)
                    for context in contexts
                    for request_id, cached in context.cached_replies.items()
                    if cached.delivery
                }
            )
        for context in contexts:
            self.end_context(context)
        # Releasing the pages of a block that a process still maps would zero them under its reader.
        for values in self.orphans.values():
            for value in values:
                if value.block is not None:
                    value.block.retired = True
        for table in (self.orphans, self.names.entries, self.names.pending, self.queues, self.tickets.unclaimed):
            table.clear()
        self.memory.reclaim()
        self.memory.trim_pool(self.memory.limit)

    def _clean_up(self) -> None:
        arena = self.memory.arena
        had_slabs = bool(arena.slabs)
        self._excess_bytes = max(self._excess_bytes, self.reclaim_memory())
        if monotonic() > self._last_decay_time + IDLE_SECONDS:
            self._last_decay_time = monotonic()
            self._excess_bytes = max(self._excess_bytes, arena.measure_unused())
        if self._excess_bytes > 0:
            self.memory.trim_pool(min(self._excess_bytes, _TRIM_STEP_BYTES))
            self._excess_bytes = min(self._excess_bytes - _TRIM_STEP_BYTES, arena.pooled)
        if had_slabs and not arena.slabs:
            system.trim_heap()
        has_running_calls = any(context.running for context in self.contexts.values())
        self._cleanup_scheduled = bool(arena.slabs or self.orphans or has_running_calls)
        if self._cleanup_scheduled:
            self.loop.call_later(0.001 if self._excess_bytes > 0 else _CLEANUP_INTERVAL_SECONDS, self._clean_up)

    def _announce_slab_closed(self, slab_id: int) -> None:
        for session in self.sessions:
            session.handle_slab_closed(slab_id)
