"""Recipes for JAX's pytree nodes and random keys."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import tree_util

from tensorferry.errors import Unsupported
from tensorferry.frameworks.nodes import NodeRecipe, get_key, make_tensor_converter
from tensorferry.values.recipes import Fields, FunctionRecipe, Recipe
from tensorferry.values.standard import validate_type

_to_jax = make_tensor_converter("jax")
_LEAF = tree_util.tree_structure(0)


class _PytreeRecipe(NodeRecipe):
    protocol = "jax"

    def flatten(self, instance: Any) -> tuple[Sequence[Any], Any]:
        children, context = tree_util.flatten_one_level(instance)
        return list(children), context

    def list_keys(self, instance: Any) -> Sequence[Any]:
        return [get_key(entry) for entry, _ in tree_util.flatten_one_level_with_keys(instance)[0]]

    def unflatten(self, fields: Fields, context: Any) -> Any:
        make_tree = tree_util.PyTreeDef.from_node_data_and_children
        tree = make_tree(tree_util.default_registry, (self.cls, context), [_LEAF] * len(fields))
        return tree.unflatten(fields.values())


def _read_key(key: Any) -> tuple[Any, Any]:
    return jax.random.key_data(key), jax.random.key_impl(key)


def _build_key(data: Any, implementation: Any) -> Any:
    return jax.random.wrap_key_data(_to_jax(data), impl=validate_type(implementation, str))


TENSOR_RECIPE = FunctionRecipe(jax.Array, "data impl", _read_key, _build_key, name="jax.random.key", is_opaque=True)


def _read_partition_spec(spec: Any) -> tuple[Any, ...]:
    fields = tuple(spec.partitions), spec.unreduced, spec.reduced
    if _build_partition_spec(*fields) != spec:
        raise Unsupported(f"{spec} has options besides its partitions and its reduced and unreduced axes")
    return fields


def _build_partition_spec(partitions: Any, unreduced: Any, reduced: Any) -> Any:
    unreduced, reduced = validate_type(unreduced, frozenset), validate_type(reduced, frozenset)
    return jax.P(*validate_type(partitions, tuple), unreduced=unreduced, reduced=reduced)


def find_recipe(cls: type) -> Recipe | None:
    """The recipe for a class that is not an array, if it is a pytree node or a partition spec."""
    if cls is jax.P:
        return FunctionRecipe(cls, "partitions unreduced reduced", _read_partition_spec, _build_partition_spec)
    return _PytreeRecipe(cls) if tree_util.is_tree_node(cls) else None


def find_tensor_recipe(cls: type) -> Recipe | None:
    """The recipe for an array type, if it is that of random keys."""
    return TENSOR_RECIPE if cls.__name__ == "PRNGKeyArray" else None
