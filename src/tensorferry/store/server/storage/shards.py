"""Sharded versions: the ranks' writes that are still incomplete, and the value that they make up."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tensorferry.errors import Error, InvalidArgument, Lost, Mismatch
from tensorferry.net.loop import Timer
from tensorferry.sharding import manifests
from tensorferry.sharding.manifests import Manifest, MergedLayout, ShardDescription
from tensorferry.store.server.storage.memory import MemoryManager, StoredError, StoredValue

# Processes that start this close together are one job, even if a fast one ends before the last has been forked.
_LAUNCH_SECONDS = 0.1

_log = logging.getLogger("tensorferry.server")


class ShardedValue(StoredValue):
    """Its own bytes are the manifest. Until every rank has written, `callbacks` is a list."""

    __slots__ = ("shards",)

    def __init__(self, memory: MemoryManager) -> None:
        super().__init__(memory)
        self.shards: list[StoredValue] = []
        self.callbacks = []

    def get_shard(self, rank: int) -> StoredValue:
        if rank >= len(self.shards):
            raise InvalidArgument(f"the value has {len(self.shards)} ranks, and so no rank {rank}")
        return self.shards[rank]

    def run_callbacks(self) -> None:
        callbacks, self.callbacks = self.callbacks, None
        for callback in callbacks or ():
            callback()


def count_stored_bytes(value: StoredValue) -> int:
    """The bytes that `value` holds on this server, with those of its shards."""
    return len(value.data) + (sum(len(shard.data) for shard in value.shards) if type(value) is ShardedValue else 0)


class Writer(Protocol):
    """A client that writes shards."""

    # When it ended its context itself. A killed client does not.
    closed_at: float | None

    @property
    def is_connected(self) -> bool: ...


@dataclass(slots=True)
class RankWrite:
    """One rank's write of a version. It is committed once it has a `shard`."""

    claim_id: int
    writer: Writer
    process_id: int
    process_started_at: float
    description: ShardDescription
    # Charges the description to the memory limit.
    stored_description: StoredValue
    # The indices, among its pieces, of those that it stores.
    piece_indices: Any = None
    shard: StoredValue | None = None
    offsets: Any = None
    location: bytes = b""


class ChargedLayout(MergedLayout):
    """It counts against the memory limit for as long as it exists."""

    def __init__(self, memory: MemoryManager) -> None:
        super().__init__()
        self._memory = memory
        self._reservations: list[StoredValue] = []

    def add_layout(self, rank: int, data: bytes) -> None:
        previous_size = self.estimate_size()
        super().add_layout(rank, data)
        self._reservations.append(self._memory.store_inline(b"", self.estimate_size() - previous_size))


@dataclass(slots=True)
class WriterGroup:
    """The ranks that wrote a name's last complete version."""

    layout: MergedLayout
    process_ids: list[int]


class PendingVersion:
    """A version that some rank has yet to write."""

    def __init__(self, value: ShardedValue, world_size: int, previous: WriterGroup | None) -> None:
        self.value = value
        self.world_size = world_size
        self.writes: dict[int, RankWrite] = {}
        self.committed_count = 0
        self._timer: Timer | None = None
        # The earliest `closed_at` among the writers, as of the last `drop_writes`.
        self._first_closed_at = math.inf
        self._previous = previous
        # While each rank sends the layout that it sent before, the merged layout is reused.
        self._reuses_layout = previous is not None and len(previous.process_ids) == world_size
        self._layout = previous.layout if previous and self._reuses_layout else ChargedLayout(value.memory)
        # False once a write is dropped or refused. The next claim merges again, so that many drops cost one merge.
        self._is_merged = True
        self._claimed_ids: set[int] = set()
        self._signatures: set[bytes] = set()
        self._merged_signature: dict[str, tuple[str, int]] = {}

    def claim(self, rank: int, world_size: int, write: RankWrite) -> None:
        """Add `write`, and set its `piece_indices`."""
        self._drop_replaced_writes(rank, write.process_id)
        self._drop_earlier_job(rank, write)
        try:
            self._add_write(rank, world_size, write)
        except Mismatch:
            # A restarted job may have another layout than the one whose writers are gone.
            if not self.drop_writes(lambda other: not other.writer.is_connected and not other.writer.closed_at):
                raise
            self._add_write(rank, world_size, write)

    def commit(self, write: RankWrite, shard: StoredValue, offsets: Any, location: bytes) -> None:
        if write.shard or len(offsets) != len(write.piece_indices):
            raise InvalidArgument("a claim takes one commit, with one offset for each claimed piece")
        write.shard, write.offsets, write.location = shard, offsets, location
        self.committed_count += 1

    def drop_writes(self, should_drop: Callable[[RankWrite], bool]) -> bool:
        """Returns whether it dropped any."""
        count = len(self.writes)
        self.writes = {rank: write for rank, write in self.writes.items() if not should_drop(write)}
        self._first_closed_at = min(
            (write.writer.closed_at or math.inf for write in self.writes.values()), default=math.inf
        )
        if len(self.writes) != count:
            self.committed_count = sum(write.shard is not None for write in self.writes.values())
            self._is_merged = False
        return len(self.writes) != count

    def assemble(self) -> WriterGroup:
        """Give `value` its manifest and shards, once every rank has committed."""
        if not self._is_merged:
            self._merge_again()
        geometry, order = self._layout.get_geometry()
        writes = [self.writes[rank] for rank in range(self.world_size)]
        placements = np.full((self._layout.piece_count, 2), -1, manifests.INDEX_DTYPE)
        for rank, write in enumerate(writes):
            piece_ids = np.array(self._layout.piece_ids[rank], np.int64)[write.piece_indices]
            placements[piece_ids, 0], placements[piece_ids, 1] = rank, write.offsets
        if (placements < 0).any():
            raise Lost("a replicated tensor was lost with the rank that stored it: write a new version")
        skeletons = [*dict.fromkeys(write.description.skeleton for write in writes)]
        manifest = Manifest(geometry, placements[order].tobytes(), skeletons, [write.location for write in writes])
        data = manifests.encode_record(manifest)
        self.value.set_result(self.value.memory.store_copy([data], len(data), len(data)))
        self.value.shards = [write.shard for write in writes if write.shard]
        return WriterGroup(self._layout, [write.process_id for write in writes])

    def set_timer(self, timer: Timer | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = timer

    def close(self, error: Error | None = None) -> None:
        """Release the writes. Handles to the version get its value, or else `error`."""
        self.set_timer(None)
        self.writes = {}
        if error:
            self.value.error, self.value.shards = StoredError(error), []
        self.value.run_callbacks()

    def collect_stats(self) -> dict[str, Any]:
        shards = {rank: write.shard for rank, write in self.writes.items() if write.shard}
        return {
            "world_size": self.world_size,
            "missing_ranks": [rank for rank in range(self.world_size) if rank not in shards],
            "bytes": sum(len(shard.data) for shard in shards.values()),
        }

    def _drop_replaced_writes(self, rank: int, process_id: int) -> None:
        """If `rank` has a new process, the job was restarted, and what its ended processes wrote must not be used."""
        old_write, old_ids = self.writes.get(rank), set[int]()
        if old_write:
            if old_write.process_id != process_id:
                old_ids = {write.process_id for write in self.writes.values()}
            self.drop_writes(lambda write: write is old_write)
        previous_ids = self._previous.process_ids if self._previous else []
        if previous_ids and previous_ids[rank : rank + 1] != [process_id]:
            old_ids.update(previous_ids)
        if old_ids := old_ids - {process_id}:
            self.drop_writes(lambda write: write.process_id in old_ids and not write.writer.is_connected)

    def _drop_earlier_job(self, rank: int, new_write: RankWrite) -> None:
        """The ranks of one job run at the same time, so a writer that closed before this process started is not one."""
        started_at = new_write.process_started_at

        def is_earlier(write: RankWrite) -> bool:
            ended_at = max(write.writer.closed_at or math.inf, write.process_started_at + _LAUNCH_SECONDS)
            return ended_at < started_at and write.process_id != new_write.process_id

        if self._first_closed_at < started_at and self.drop_writes(is_earlier):
            _log.warning(
                "dropped the shards of writers that closed before the process of rank %d started: if they are one job, "
                "give them the same TENSORFERRY_JOB_ID",
                rank,
            )

    def _add_write(self, rank: int, world_size: int, write: RankWrite) -> None:
        if world_size != self.world_size:
            if self.writes:
                raise Mismatch(
                    f"rank {next(iter(self.writes))} has world_size={self.world_size}, "
                    f"but rank {rank} has world_size={world_size}"
                )
            self.world_size, self._is_merged = world_size, False
        try:
            if not self._is_merged or (self._reuses_layout and self._layout.layouts[rank] != write.description.layout):
                self._merge_again()
            self._merge_description(rank, write.description)
        except Error:
            # The layout may be inconsistent, or hold more memory than it has reserved.
            self._layout, self._is_merged = ChargedLayout(self.value.memory), False
            raise
        piece_ids, claimed_ids = self._layout.piece_ids[rank], self._claimed_ids
        unclaimed = [index for index, piece_id in enumerate(piece_ids) if piece_id not in claimed_ids]
        write.piece_indices = np.array(unclaimed, manifests.INDEX_DTYPE)
        claimed_ids.update(piece_ids)
        self.writes[rank] = write

    def _merge_description(self, rank: int, description: ShardDescription) -> None:
        if not self._reuses_layout:
            self._layout.add_layout(rank, description.layout)
        if description.signature not in self._signatures:
            manifests.merge_signature(self._merged_signature, rank, description.signature)
            self._signatures.add(description.signature)

    def _merge_again(self) -> None:
        self._layout, self._reuses_layout, self._is_merged = ChargedLayout(self.value.memory), False, True
        self._claimed_ids, self._signatures, self._merged_signature = set(), set(), {}
        for rank, write in self.writes.items():
            self._merge_description(rank, write.description)
            self._claimed_ids.update(map(self._layout.piece_ids[rank].__getitem__, write.piece_indices.tolist()))
