"""Recipes for PyTorch's pytree nodes, tensor subclasses, quantized tensors, sizes, dtypes and devices."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from tensorferry.errors import InvalidArgument
from tensorferry.frameworks.nodes import NodeRecipe, get_key, make_tensor_converter
from tensorferry.frameworks.torch import private
from tensorferry.values.recipes import Fields, FunctionRecipe, Recipe
from tensorferry.values.standard import validate_type

# These subclasses have a flatten protocol, but are distributed, ragged or without data. The adapter handles them.
_ADAPTER_MODULES = ("torch.distributed.", "torch.nested.", "torch._subclasses.")
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}

_to_torch = make_tensor_converter("torch")
_are_plain = frozenset({torch.Tensor}).issuperset


class _PytreeRecipe(NodeRecipe):
    protocol = "torch"

    def __init__(self, cls: Any, node: Any) -> None:
        super().__init__(cls, node.flatten_fn)
        self._node = node
        # A class that takes part in PyTorch's operators, such as TensorDict, holds only PyTorch's tensors.
        self._needs_torch = hasattr(cls, "__torch_function__")

    def flatten(self, instance: Any) -> tuple[Sequence[Any], Any]:
        children, context = self._node.flatten_fn(instance)
        return list(children), context

    def list_keys(self, instance: Any) -> Sequence[Any]:
        flatten_with_keys = self._node.flatten_with_keys_fn
        return [get_key(entry) for entry, _ in flatten_with_keys(instance)[0]] if flatten_with_keys else ()

    def unflatten(self, fields: Fields, context: Any) -> Any:
        children = [*fields.values()]
        if self._needs_torch and not _are_plain(map(type, children)):
            children = [*map(_to_torch, children)]
        return self._node.unflatten_fn(children, context)


class _SubclassRecipe(NodeRecipe):
    protocol = "__tensor_flatten__"

    def flatten(self, tensor: Any) -> tuple[Sequence[Any], Any]:
        names, context = tensor.__tensor_flatten__()
        return [getattr(tensor, name) for name in names], (context, tuple(tensor.shape), tensor.stride(), [*names])

    def list_keys(self, tensor: Any) -> Sequence[Any]:
        return tensor.__tensor_flatten__()[0]  # type: ignore[no-any-return]

    def unflatten(self, fields: Fields, context: Any) -> Any:
        inner_context, shape, strides, names = context
        tensors = {name: _to_torch(fields[name]) for name in names}
        return self.cls.__tensor_unflatten__(tensors, inner_context, torch.Size(shape), strides)


def _build_quantized(integers: Any, scale: Any, zero_point: Any, axis: Any) -> Any:
    integers = validate_type(_to_torch(integers), torch.Tensor)
    if axis is None:
        return private.make_per_tensor_quantized(integers, validate_type(scale, float), validate_type(zero_point, int))
    scale, zero_point = _to_torch(scale), _to_torch(zero_point)
    if not scale.shape == zero_point.shape == (integers.shape[axis],):
        raise InvalidArgument(f"a quantized tensor needs one scale and zero point for each index of axis {axis}")
    return private.make_per_channel_quantized(integers, scale, zero_point, axis)


# The adapter splits these, because their type is plain `Tensor`.
TENSOR_RECIPE = FunctionRecipe(
    torch.Tensor,
    "integers scale zero_point axis",
    tuple,
    _build_quantized,
    name="torch.quantized_tensor",
    is_opaque=True,
)

_RECIPES = {
    torch.Size: FunctionRecipe(
        torch.Size, "sizes", lambda size: ((*size,),), lambda sizes: torch.Size(validate_type(sizes, tuple))
    ),
    torch.dtype: FunctionRecipe(torch.dtype, "name", lambda dtype: (str(dtype),), _DTYPES.__getitem__),
    torch.device: FunctionRecipe(
        torch.device, "name", lambda device: (str(device),), lambda name: torch.device(validate_type(name, str))
    ),
}


def find_recipe(cls: type) -> Recipe | None:
    """The recipe for a class that is not a tensor, if PyTorch knows it."""
    if cls in _RECIPES:
        return _RECIPES[cls]
    node = private.find_pytree_node(cls)
    return node and _PytreeRecipe(cls, node)


def find_tensor_recipe(cls: type) -> Recipe | None:
    """The recipe for a tensor subclass, if it has the flatten protocol."""
    if any(base.__module__.startswith(_ADAPTER_MODULES) for base in cls.__mro__):
        return None
    return _SubclassRecipe(cls) if inspect.getattr_static(cls, "__tensor_unflatten__", None) else None
