"""The classes of frameworks and their libraries that are containers, or tensor types. No library is imported."""

import functools
import importlib
import sys
from typing import Any

from tensorferry.frameworks import foreign_adapter
from tensorferry.frameworks.leaves import find_adapter_name
from tensorferry.values import recipes, registry
from tensorferry.values.imported import list_bases
from tensorferry.values.kinds import DICT, LIST, ORDERED_DICT, TUPLE, ContainerKind
from tensorferry.values.recipes import FunctionRecipe, Recipe
from tensorferry.values.standard import validate_type

# Containers that only track the variables in them. They come back bare.
_TRACKING_WRAPPERS = {
    ("tensorflow", "ListWrapper"): LIST,
    ("tensorflow", "_TupleWrapper"): TUPLE,
    ("tensorflow", "_DictWrapper"): DICT,
    ("keras", "TrackedList"): LIST,
    ("keras", "TrackedDict"): DICT,
    ("keras", "TrackedOrderedDict"): ORDERED_DICT,
}

# The bases of the containers that are in no pytree registry, and whose attributes are all their state.
_PLAIN_CONTAINERS = {
    ("argparse", "Namespace"),
    *(("transformers", name) for name in ("BatchEncoding", "BatchFeature", "Cache", "CacheLayerMixin")),
}


def _load_objects(framework: str) -> Any:
    """The `objects` module for a framework, if this process has imported that framework."""
    return sys.modules.get(framework) and importlib.import_module(f"tensorferry.frameworks.{framework}.objects")


def _classify(cls: type) -> Recipe | ContainerKind | bool | None:
    bases = list_bases(cls)
    if bases[0] in _TRACKING_WRAPPERS:
        return _TRACKING_WRAPPERS[bases[0]]
    if (adapter_name := find_adapter_name(cls)) is not None:
        is_special = adapter_name in ("torch", "jax") and (objects := _load_objects(adapter_name))
        return (is_special and objects.find_tensor_recipe(cls)) or False
    for framework in ("torch", "jax"):
        if (objects := _load_objects(framework)) and (recipe := objects.find_recipe(cls)):
            return recipe  # type: ignore[no-any-return]
    if not _PLAIN_CONTAINERS.isdisjoint(bases) and recipes.has_only_attributes(cls):
        return recipes.StateRecipe(cls)
    if bases[0] == ("tokenizers", "Encoding"):  # inside a BatchEncoding; its state is JSON
        return FunctionRecipe(cls, "json", lambda item: (item.__getstate__(),), functools.partial(_build_encoding, cls))
    if bases[0] == ("tensordict", "NonTensorStack"):  # a child of a TensorDict, but in no pytree registry
        read, build = lambda stack: ([*stack.tensordicts], stack.stack_dim), functools.partial(_build_stack, cls)
        return FunctionRecipe(cls, "items stack_dim", read, build, is_opaque=True)
    return False if foreign_adapter.has_protocol(cls) and not recipes.is_dataclass(cls) else None


def _build_stack(cls: Any, items: Any, stack_dim: Any) -> Any:
    return cls(*validate_type(items, list), stack_dim=stack_dim)


def _build_encoding(cls: Any, state: Any) -> Any:
    encoding = cls()
    encoding.__setstate__(validate_type(state, bytes))
    return encoding


def _load_tensor_recipe(framework: str) -> Recipe | None:
    return objects.TENSOR_RECIPE if (objects := _load_objects(framework)) else None


def install_classifiers() -> None:
    """Let `nests.flatten` and `nests.rebuild` know these classes."""
    registry.CLASSIFIERS.append(_classify)
    registry.LOADERS["torch.quantized_tensor"] = functools.partial(_load_tensor_recipe, "torch")
    registry.LOADERS["jax.random.key"] = functools.partial(_load_tensor_recipe, "jax")
