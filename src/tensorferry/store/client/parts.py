"""Reading the parts of one stored value that a plan names."""

from collections.abc import AsyncIterator, Sequence
from itertools import compress
from time import monotonic
from typing import Any

from tensorferry import codec
from tensorferry.delta.matching import BoxMatch, list_gaps, match_boxes
from tensorferry.errors import Error, FunctionError, InvalidArgument, Lost, NotFound, PartialWrite, Timeout
from tensorferry.memory.ranges import StridedRange, copy_arrays, make_byte_range, view_range
from tensorferry.net.backends import BLOCKING, IOBackend
from tensorferry.sharding import index, plans, results
from tensorferry.sharding.destinations import DestinationPlan, TargetWrite
from tensorferry.sharding.index import UNSHARDED
from tensorferry.sharding.manifests import Manifest, decode_record
from tensorferry.sharding.options import ReadOptions
from tensorferry.sharding.plans import ArrayRead
from tensorferry.sharding.results import LeafPlan, ResultPlan
from tensorferry.sharding.selection import apply_rename, apply_selection
from tensorferry.store.client import link_speed
from tensorferry.store.client.context import generate_request_id
from tensorferry.store.client.handles import BaseHandle
from tensorferry.store.client.manager import ConnectionManager
from tensorferry.store.client.offloading import select_backend_for_size, select_backend_for_value
from tensorferry.store.client.patches import FALLBACK_ERRORS, patch_blocks, plan_blocks
from tensorferry.store.client.ranges import RangeSource, read_ranges
from tensorferry.store.client.shards import ShardRouter
from tensorferry.store.protocol import messages
from tensorferry.values.arrays import Array
from tensorferry.values.trees import list_leaves, to_tree

# A header of this size has about a hundred leaves, whose plan blocks an event loop for under a millisecond.
_MAX_INLINE_HEADER_BYTES = 1 << 12
# Enough for a value and its base, twice.
_MAX_CACHED_INDICES = 4

# A value's tree, and the location of each of its shards.
type _Index = tuple[Any, list[bytes]]
# By object ID, so that reading a value one tensor at a time does not take quadratic time.
_indices: dict[bytes, _Index] = {}


class PartReader:
    """Reads from the value of one handle, and so from one version. `deadline` applies to all that it reads."""

    def __init__(
        self, manager: ConnectionManager, backend: IOBackend, router: ShardRouter, handle: BaseHandle, deadline: float
    ) -> None:
        self.deadline = deadline
        self._backend = backend
        # The backend for work that takes time in proportion to the leaves.
        self._planner = backend
        self._router = router
        self._source = RangeSource(manager, handle, UNSHARDED)
        self._locations: list[bytes] = []
        self._remote_shards: dict[int, RangeSource] = {}
        # While `out` is patched: the reader of its base, and the boxes that both values have.
        self._base: PartReader | None = None
        self._matches: list[BoxMatch] = []

    async def fetch_base_tree(self) -> Any:
        """The tree of a base, or None if that is gone, failed, incomplete or not indexed by a header."""
        try:
            return await self.fetch_tree(may_decode=False, may_wait=False)
        except (*FALLBACK_ERRORS, FunctionError, NotFound, Timeout):
            return None

    async def fetch_tree(self, may_decode: bool = True, may_wait: bool = True) -> Any:
        """The value's containers and scalars, with a stored leaf for each payload."""
        backend, (manager, handle, _) = self._backend, self._source
        request = messages.Inspect(generate_request_id(), await handle.resolve_id(manager, backend, self.deadline))
        info, _ = await manager.fetch_reply(
            backend, request, messages.ValueInfo, self.deadline if may_wait else monotonic()
        )
        header_size = info.header_size or info.size
        self._planner = BLOCKING if header_size <= _MAX_INLINE_HEADER_BYTES else backend
        if not (indexed := _indices.get(info.object_id)):
            header = await self._fetch_bytes(header_size)
            indexed = await self._planner.offload(_index_value, header.tobytes(), info)
        if indexed:
            tree, self._locations = indexed
            return tree
        if not may_decode:
            return None
        # A string or variant TensorProto has no header that locates its contents.
        data = header if len(header) == info.size else await self._fetch_bytes(info.size)
        return to_tree(await backend.offload(codec.decode_received, data, "numpy", None, None, True))

    async def fetch_spec(self) -> Any:
        tree = await self.fetch_tree()
        leaves = [leaf for _, leaf in list_leaves(tree)]
        blobs = {leaf.offset: leaf for leaf in leaves if index.is_stored_constant(leaf)}
        arrays = await self.fetch_arrays([plans.plan_bytes(offset, blob.run.size) for offset, blob in blobs.items()])
        scalars = {
            offset: plans.load_blob(blobs[offset], data, False) for offset, data in zip(blobs, arrays, strict=True)
        }
        specs = [
            scalars[leaf.offset] if index.is_stored_constant(leaf) else results.get_leaf_spec(leaf) for leaf in leaves
        ]
        return results.rebuild_specs(tree, specs)

    async def fetch_value(self, options: ReadOptions, base: BaseHandle | None = None) -> Any:
        tree = await self.fetch_tree()
        plan = await self._planner.offload(_make_plan, options, tree)
        if base is not None:
            await self._open_base(base, tree)
        if isinstance(plan, ResultPlan):
            return await self.fetch_result(plan)
        return await self.fill_destination(plan, select_backend_for_value(self._backend, options.out))

    async def iterate_tensors(self, options: ReadOptions) -> AsyncIterator[tuple[Any, Any]]:
        tree = await self.fetch_tree()
        plan = await self._planner.offload(_make_plan, options, tree)
        assert isinstance(plan, ResultPlan)
        async for leaf, tensor in self.iterate_leaves(plan, [leaf for leaf in plan.leaves if leaf.is_tensor]):
            yield leaf.key, tensor
            del tensor

    async def fetch_result(self, plan: ResultPlan) -> Any:
        identities = [leaf.identity for leaf in plan.leaves]
        distinct = dict(zip(identities, plan.leaves, strict=True))
        values = [value async for _, value in self.iterate_leaves(plan, [*distinct.values()])]
        by_identity = dict(zip(distinct, values, strict=True))
        return await self._planner.offload(plan.build_result, [by_identity[identity] for identity in identities])

    async def iterate_leaves(self, plan: ResultPlan, leaves: Sequence[LeafPlan]) -> AsyncIterator[tuple[LeafPlan, Any]]:
        """Each of `leaves` with its value. It holds one batch at a time."""
        for batch in plans.iterate_batches(leaves, [leaf.size for leaf in leaves]):
            reads = [read for leaf in batch for read in leaf.reads]
            builder = self._select_backend(sum([read.size for read in reads]))
            values = await builder.offload(plan.build_leaves, batch, await self.fetch_arrays(reads))
            values.reverse()
            for leaf in batch:
                yield leaf, values.pop()

    async def fill_destination(self, plan: DestinationPlan, backend: IOBackend) -> Any:
        """Whatever can be refused is read and checked before the first target is written."""
        for batch in _batch_writes([write for write in plan.writes if write.may_overflow]):
            await backend.offload(_check_casts, batch, await self.fetch_arrays([write.read for write in batch]))
        await backend.offload(plan.write_guarded, await self.fetch_arrays(plan.guarded_reads))
        try:
            for batch in _batch_writes(plan.writes):
                await self._write_batch(batch, backend)
        except Error as error:
            raise PartialWrite(f"`out` holds a mix of old and new values: {error}") from error
        return await backend.offload(plan.write_scalars)

    async def fetch_arrays(self, reads: Sequence[ArrayRead]) -> list[Array]:
        arrays = [read.allocate_array() for read in reads]
        await self.fill_arrays(reads, arrays)
        return arrays

    async def fill_arrays(self, reads: Sequence[ArrayRead], arrays: Sequence[Array]) -> None:
        for rank, ranges in plans.group_by_rank(reads, arrays).items():
            await read_ranges(self._backend, await self._open_source(rank), ranges, self.deadline)

    async def copy_value(self, data: Array, base: BaseHandle, base_data: bytes | Array) -> None:
        """Fill `data` with all the bytes of an unsharded value, given those of `base`."""
        await self._open_base(base, await self.fetch_tree(may_decode=False))
        reads, bases = [], []
        for match in self._matches:
            elements = StridedRange(match.offset, match.itemsize, (match.size // match.itemsize,), (match.itemsize,))
            reads.append((elements, view_range(data, elements)))
            bases.append(view_range(base_data, elements._replace(offset=match.base_offset)))
        await self._backend.offload(copy_arrays, [array for _, array in reads], bases)
        gaps = list_gaps([(match.offset, match.size) for match in self._matches], len(data))
        await self._patch_ranges(
            UNSHARDED, reads + [(make_byte_range(start, size), data[start:][:size]) for start, size in gaps]
        )

    async def _open_base(self, handle: BaseHandle, tree: Any) -> None:
        if any(self._locations) or link_speed.find_change_limit(self._source.manager.session) is not None:
            self._base = PartReader(self._source.manager, self._backend, self._router, handle, self.deadline)
            self._matches = await self._backend.offload(match_boxes, tree, await self._base.fetch_base_tree())

    async def _write_batch(self, writes: list[TargetWrite], backend: IOBackend) -> None:
        arrays = await backend.offload(lambda: [write.get_receive_array() for write in writes])
        reads = [write.read for write in writes]
        if self._matches:
            await backend.offload(_load_targets, writes)
            # A target of another dtype does not hold the base's bytes.
            is_patched = [not write.cast_to for write in writes]
            groups = plans.group_by_rank([*compress(reads, is_patched)], [*compress(arrays, is_patched)])
            for rank, ranges in groups.items():
                await self._patch_ranges(rank, ranges)
        is_whole = [bool(write.cast_to or not self._matches) for write in writes]
        await self.fill_arrays([*compress(reads, is_whole)], [*compress(arrays, is_whole)])
        await backend.offload(_finish_writes, writes, arrays)

    async def _patch_ranges(self, rank: int, reads: list[tuple[StridedRange, Array]]) -> None:
        """As `read_ranges`, for arrays that should hold the base."""
        source = await self._open_source(rank)
        blocks_by_rank, remaining = await self._backend.offload(plan_blocks, self._matches, rank, reads)
        for base_rank, blocks in blocks_by_rank.items():
            assert self._base is not None
            try:
                base = await self._base._open_source(base_rank)
            except Lost:
                remaining += [block[:2] for block in blocks]
            else:
                remaining += await patch_blocks(self._backend, source, base, blocks, self.deadline)
        await read_ranges(self._backend, source, remaining, self.deadline)

    def _select_backend(self, size: int) -> IOBackend:
        return select_backend_for_size(self._backend, size) if self._planner is BLOCKING else self._backend

    async def _fetch_bytes(self, size: int) -> Array:
        return (await self.fetch_arrays([plans.plan_bytes(0, size)]))[0]

    async def _open_source(self, rank: int) -> RangeSource:
        if rank == UNSHARDED or not self._locations[rank]:
            return self._source._replace(rank=rank)
        if rank not in self._remote_shards:
            self._remote_shards[rank] = await self._router.open_shard(self._locations[rank], self.deadline)
        return self._remote_shards[rank]


def _index_value(header: bytes, info: messages.ValueInfo) -> _Index | None:
    if info.is_sharded:
        manifest = decode_record(header, Manifest)
        indexed = index.index_manifest(manifest), manifest.locations
    elif found := index.index_header(header, info.size):
        indexed = found[0], []
    else:
        return None
    for object_id in [*_indices][: 1 - _MAX_CACHED_INDICES]:
        _indices.pop(object_id, None)
    return _indices.setdefault(info.object_id, indexed)


def _batch_writes(writes: list[TargetWrite]) -> list[list[TargetWrite]]:
    return [*plans.iterate_batches(writes, [write.temporary_bytes for write in writes])]


def _check_casts(writes: list[TargetWrite], arrays: list[Array]) -> None:
    for write, array in zip(writes, arrays, strict=True):
        write.convert_array(array)


def _load_targets(writes: list[TargetWrite]) -> None:
    for write in writes:
        write.load_current()


def _finish_writes(writes: list[TargetWrite], arrays: list[Array]) -> None:
    for write, array in zip(writes, arrays, strict=True):
        write.finish(array)


def _make_plan(options: ReadOptions, tree: Any) -> ResultPlan | DestinationPlan:
    tree = apply_rename(apply_selection(tree, options.select), options.rename)
    if options.out is not None:
        return DestinationPlan(tree, options.out, options.subset, options.cast)
    if options.subset or (isinstance(options.cast, str) and options.cast == "out"):
        raise InvalidArgument(f"{'subset=True' if options.subset else "cast='out'"} needs out=")
    return ResultPlan(tree, options.to, options.device, options.cast, options.writable)
