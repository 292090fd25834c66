"""Plans for reads that return new tensors."""

import functools
from typing import Any, NamedTuple

import numpy as np

from tensorferry import frameworks
from tensorferry.codec import inspection
from tensorferry.codec.tensor_proto.tensors import OPAQUE_DTYPES
from tensorferry.errors import Error, InvalidArgument, Mismatch
from tensorferry.frameworks import Framework, shards
from tensorferry.frameworks.leaves import make_weak, stays_in_numpy
from tensorferry.frameworks.matching import format_paths
from tensorferry.sharding.index import StoredBlob, StoredTensor
from tensorferry.sharding.plans import ArrayRead, load_blob, plan_box, plan_bytes
from tensorferry.sharding.selection import TensorSlice, to_slice
from tensorferry.values import casts, dtypes, nests
from tensorferry.values.arrays import Array, Shape
from tensorferry.values.casts import CastOption
from tensorferry.values.kinds import COMPOSITES
from tensorferry.values.shards import Box, make_whole_box
from tensorferry.values.specs import Spec
from tensorferry.values.trees import Node, Path, format_path, get_structure, iterate_nodes, list_leaves, to_tree


class LeafPlan(NamedTuple):
    """The reads for one leaf of a result. A leaf with a JAX sharding has one for each of `boxes`."""

    path: Path
    leaf: Any
    device: Any
    boxes: list[Box]
    reads: list[ArrayRead]

    @property
    def size(self) -> int:
        return sum([read.size for read in self.reads])

    @property
    def key(self) -> Any:
        """The leaf's key if the value is a flat container, and otherwise its path."""
        return self.path[0] if len(self.path) == 1 else self.path

    @property
    def is_tensor(self) -> bool:
        is_strings = type(self.leaf) is StoredBlob and self.leaf.run.code == dtypes.STRING.code
        return is_strings or type(self.leaf) in (TensorSlice, np.ndarray)

    @property
    def identity(self) -> Any:
        """Equal for leaves that are one tensor in the result."""
        return (self.leaf, self.device) if type(self.leaf) is TensorSlice else id(self)


class ResultPlan:
    """How to read the leaves of `tree` and make tensors of the framework `to` of them."""

    def __init__(self, tree: Any, to: Framework, device: Any, cast: CastOption, writable: bool) -> None:
        self._tree, self._to, self._cast_map = tree, to, casts.parse_casts(cast)
        self._writable = writable or to == "torch"
        self._get_exporter = functools.cache(functools.partial(frameworks.get_exporter, to))
        self._get_exporter(None)
        devices = to_tree(device)
        self.leaves = [self._plan_leaf(path, to_slice(leaf), devices) for path, leaf in list_leaves(tree)]

    def build_leaves(self, plans: list[LeafPlan], arrays: list[Array]) -> list[Any]:
        """The leaves, given the filled array of each of their reads."""
        remaining = iter(arrays)
        return [self._build_leaf(plan, [next(remaining) for _ in plan.reads]) for plan in plans]

    def _build_leaf(self, plan: LeafPlan, arrays: list[Array]) -> Any:
        leaf = plan.leaf
        if type(leaf) is StoredBlob:
            leaf = load_blob(leaf, arrays[0], self._writable)
        try:
            if type(leaf) is not TensorSlice:
                return self._export_array(self._finalize_array(leaf), plan) if type(leaf) is np.ndarray else leaf
            arrays, stored_dtype = [*map(self._finalize_array, arrays)], leaf.tensor.dtype
            dtype = self._cast_map[stored_dtype].numpy if stored_dtype in self._cast_map else stored_dtype
            if shards.is_sharding(plan.device):
                by_box = dict(zip(plan.boxes, arrays, strict=True))
                result = shards.load_geometry("jax").assemble_array(plan.device, leaf.shape, dtype, by_box)
            else:
                result = self._export_array(arrays[0], plan)
            return make_weak(result) if leaf.tensor.is_weak and self._to == "jax" and dtype == stored_dtype else result
        except Error as error:
            raise nests.add_error_path(error, format_path(plan.path)) from error.__cause__

    def build_result(self, leaves: list[Any]) -> Any:
        joins = frameworks.get_native_joins(self._to) if has_composites(self._tree) else None
        return nests.rebuild(get_structure(self._tree), leaves, joins)

    def _plan_leaf(self, path: Path, leaf: Any, devices: Any) -> LeafPlan:
        if type(leaf) is StoredBlob:
            return LeafPlan(path, leaf, None, [], [plan_bytes(leaf.offset, leaf.run.size)])
        if type(leaf) not in (TensorSlice, np.ndarray):
            return LeafPlan(path, leaf, None, [], [])
        device = _find_device(devices, path)
        if type(leaf) is np.ndarray:
            return LeafPlan(path, leaf, device, [], [])
        boxes = [make_whole_box(leaf.shape)]
        if shards.is_sharding(device):
            try:
                if self._to != "jax":
                    raise InvalidArgument(f"a JAX sharding needs to='jax', not {self._to!r}")
                boxes = [*dict.fromkeys(shards.load_geometry("jax").compute_device_boxes(device, leaf.shape).values())]
            except InvalidArgument as error:
                raise nests.add_error_path(error, format_path(path)) from error.__cause__
        return LeafPlan(path, leaf, device, boxes, [plan_box(path, leaf, box) for box in boxes])

    def _finalize_array(self, array: Array) -> Array:
        array = casts.apply_casts(array, self._cast_map)
        if not self._writable:
            array.setflags(write=False)
        return array

    def _export_array(self, array: Array, plan: LeafPlan) -> Any:
        return array if plan.path and stays_in_numpy(array, self._to) else self._get_exporter(plan.device)(array)


def has_composites(tree: Any) -> bool:
    kinds = {node.kind for _, node in iterate_nodes(tree) if type(node) is Node}
    return not kinds.isdisjoint(COMPOSITES.values())


def rebuild_specs(tree: Any, specs: list[Any]) -> Any:
    return nests.rebuild(get_structure(tree), specs, inspection.SPEC_JOINS)


def get_leaf_spec(leaf: Any) -> Any:
    if type(leaf) is StoredTensor:
        return _get_dense_spec(leaf.dtype, leaf.tiling.shape)
    if type(leaf) is StoredBlob:
        return Spec(OPAQUE_DTYPES.get(leaf.run.code, "string"), leaf.run.shape)
    return inspection.spec([leaf])[0] if type(leaf) is not list else leaf.copy()


@functools.lru_cache(4096)
def _get_dense_spec(dtype: np.dtype[Any], shape: Shape) -> Spec:
    return Spec(dtypes.BY_NUMPY[dtype].name, shape)


def _find_device(devices: Any, path: Path) -> Any:
    """The device for the leaf at `path`. A device in place of a container applies to all of it."""
    for depth, key in enumerate(path):
        if type(devices) is not Node:
            break
        if key not in devices.children:
            raise Mismatch(f"device= lacks the key {format_paths([path[: depth + 1]])}")
        devices = devices.children[key]
    if type(devices) is Node:
        raise Mismatch(f"device= has a container for the tensor {format_paths([path]) or 'that is the whole value'}")
    return devices
