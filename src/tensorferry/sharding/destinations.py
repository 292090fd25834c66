"""Plans for reads into the tensors of `out`, which may be shards."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from tensorferry import frameworks
from tensorferry.errors import Mismatch
from tensorferry.frameworks import TensorTarget, shards
from tensorferry.frameworks.destinations import Destination, LeafType
from tensorferry.frameworks.matching import match_keys
from tensorferry.frameworks.targets import StagedTarget
from tensorferry.frameworks.updates import ContainerUpdate
from tensorferry.memory.ranges import copy_arrays
from tensorferry.sharding.index import StoredBlob
from tensorferry.sharding.options import OutCastOption
from tensorferry.sharding.plans import ArrayRead, load_blob, plan_bytes, plan_tensor
from tensorferry.sharding.results import has_composites
from tensorferry.sharding.selection import TensorSlice, to_slice
from tensorferry.values import casts, dtypes, nests
from tensorferry.values.arrays import Array, Shape
from tensorferry.values.dtypes import DType
from tensorferry.values.kinds import CONSTANTS
from tensorferry.values.trees import Path, get_structure, list_leaves


class TargetWrite(NamedTuple):
    """A read, and the target that it fills. `cast_to` is None if the target has the stored dtype."""

    read: ArrayRead
    target: TensorTarget
    cast_to: DType | None
    # The caller's local tensor, for which `target` stands.
    tensor: Any

    @property
    def may_overflow(self) -> bool:
        return self.cast_to is not None and casts.may_overflow_cast(self.read.dtype, self.cast_to)

    @property
    def temporary_bytes(self) -> int:
        return self.read.size if self.cast_to or isinstance(self.target, StagedTarget) else 0

    def get_receive_array(self) -> Array:
        if self.cast_to:
            return self.read.allocate_array()
        if not isinstance(self.target, StagedTarget):
            self.target.commit()  # Autograd must notice the write even if the transfer breaks.
        return self.target.array

    def load_current(self) -> None:
        """Make the result of `get_receive_array` hold the target's contents, if there is no cast."""
        if not self.cast_to and isinstance(self.target, StagedTarget):
            copy_arrays([self.target.array], [frameworks.borrow_host(self.tensor)])

    def convert_array(self, array: Array) -> Array:
        return self.read.cast_array(array, self.cast_to) if self.cast_to else array

    def finish(self, array: Array) -> None:
        """Complete the write, given the filled result of `get_receive_array`."""
        if self.cast_to:
            self.target.write(self.convert_array(array))
        else:
            self.target.commit()


class DestinationPlan:
    """How to fill `out` from the leaves of `tree`. The constructor checks every target.

    Fill an array for each of `guarded_reads` and call `write_guarded`, then perform `writes`, then `write_scalars`.
    The guarded leaves are those whose contents can be refused, such as tied targets of tensors that are not tied.
    """

    def __init__(self, tree: Any, out: Any, subset: bool, cast: OutCastOption) -> None:
        self._casts_to_out = isinstance(cast, str) and cast == "out"
        self._cast_map = {} if self._casts_to_out else casts.parse_casts(cast)  # type: ignore[arg-type]
        tree = match_keys(tree, out, subset)
        paths_and_leaves = list_leaves(tree)
        self._values = [to_slice(leaf) for _, leaf in paths_and_leaves]
        self._structure, self._dict_structure = get_structure(tree), get_structure(tree, as_dicts=True)
        self._has_composites = has_composites(tree)
        stored_types = [*map(_get_leaf_type, self._values)]
        self._update = ContainerUpdate(self._structure, out, stored_types)
        paths = [path for path, _ in paths_and_leaves]
        self._leaves: list[_LocalLeaf] = nests.map_leaves(
            self._plan_leaf, self._structure, paths, self._values, stored_types, self._update.leaves
        )
        whole = self._make_destination(range(len(self._leaves)))
        aliased = {*whole.aliased}
        self._guarded: dict[int, ArrayRead] = {}
        self._guarded_indices: set[int] = set()
        writes: dict[Any, TargetWrite] = {}
        for index, (leaf, value, target) in enumerate(zip(self._leaves, self._values, whole.targets, strict=True)):
            is_streamed = type(value) is TensorSlice and not self._has_composites and index not in aliased
            if is_streamed and target and leaf.read and not target.may_refuse:
                cast_to = None if target.dtype == leaf.read.dtype else dtypes.BY_NUMPY[target.dtype]
                # Tied targets are written once.
                write = TargetWrite(leaf.read, target, cast_to, leaf.tensor)
                writes.setdefault((leaf.source, target.get_span()), write)
                continue
            if leaf.read:
                self._guarded[index] = leaf.read
            if target:
                self._guarded_indices.add(index)
        self.writes = [*writes.values()]
        self.guarded_reads = [*self._guarded.values()]

    def write_guarded(self, arrays: list[Array]) -> None:
        """Nothing is written if it raises."""
        values = self._values
        for index, array in zip(self._guarded, arrays, strict=True):
            values[index] = load_blob(values[index], array, False) if type(values[index]) is StoredBlob else array
        for index in self._guarded_indices:
            if (leaf := self._leaves[index]).read and leaf.leaf_type and type(values[index]) is np.ndarray:
                values[index] = leaf.read.cast_array(values[index], dtypes.BY_NUMPY[leaf.leaf_type[0]])
        self._update.check(values)
        if self._has_composites:
            nests.rebuild(self._structure, values)  # Raises for invalid indices.
        if self._guarded_indices:
            self._make_destination(self._guarded_indices).write(values)

    def write_scalars(self) -> Any:
        """Returns `out`, or its replacement if it is immutable and its scalars have changed."""
        return self._update.apply(self._values)

    def _plan_leaf(self, path: Path, value: Any, stored_type: LeafType, out: Any) -> _LocalLeaf:
        read = plan_bytes(value.offset, value.run.size) if type(value) is StoredBlob else None
        if type(value) is not TensorSlice or type(out) in CONSTANTS:
            return _LocalLeaf(out, stored_type, id(value), read)
        part = shards.list_local_parts(out)[0]
        stored_dtype = dtypes.BY_NUMPY[value.tensor.dtype]
        target_dtype, local_shape = frameworks.get_dtype_and_shape(part.tensor)
        dtype_info = target_dtype if self._casts_to_out else self._cast_map.get(stored_dtype.numpy, stored_dtype)
        if (target_dtype.numpy, part.global_shape) != (dtype_info.numpy, value.shape):
            target_type = f"{target_dtype}{list(part.global_shape)}"
            raise Mismatch(f"the target is {target_type}, but the value is {dtype_info}{list(value.shape)}")
        read = plan_tensor(path, value, tuple(local_shape), part.chunks)
        if dtype_info is not stored_dtype:
            read.cast_array(np.empty(0, read.dtype), dtype_info)  # Raises if there is no such cast.
        source = value, dtype_info.numpy, tuple(part.chunks)
        return _LocalLeaf(part.tensor, (dtype_info.numpy, read.shape), source, read)

    def _make_destination(self, indices: Collection[int]) -> Destination:
        """The local tensors of the leaves at `indices`, under their paths."""
        leaves = [leaf if index in indices else _ABSENT for index, leaf in enumerate(self._leaves)]
        source_ids: dict[Any, int] = {}
        return Destination(
            nests.rebuild(self._dict_structure, [leaf.tensor for leaf in leaves]),
            self._dict_structure,
            [leaf.leaf_type for leaf in leaves],
            [source_ids.setdefault(leaf.source, len(source_ids)) for leaf in leaves],
        )


class _LocalLeaf(NamedTuple):
    tensor: Any
    leaf_type: LeafType
    # Equal for leaves that are known to get equal contents.
    source: Any
    read: ArrayRead | None


_ABSENT = _LocalLeaf(None, None, None, None)


def _get_leaf_type(value: Any) -> tuple[np.dtype[Any], Shape] | None:
    if type(value) is TensorSlice:
        return value.tensor.dtype, value.shape
    if type(value) is StoredBlob:
        return (dtypes.STRING.numpy, value.run.shape) if value.run.code == dtypes.STRING.code else None
    return (dtypes.BY_NUMPY[value.dtype].numpy, value.shape) if type(value) is np.ndarray else None
