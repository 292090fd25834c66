"""Every use of PyTorch's private API."""

from typing import Any

from tensorferry.frameworks.private_names import import_private

# The public `indices()` and `values()` require a coalesced tensor.
get_sparse_indices = import_private("torch:Tensor._indices")
get_sparse_values = import_private("torch:Tensor._values")
make_empty_quantized = import_private("torch:_empty_affine_quantized")
make_per_tensor_quantized = import_private("torch:_make_per_tensor_quantized_tensor")
make_per_channel_quantized = import_private("torch:_make_per_channel_quantized_tensor")
get_root_mesh = import_private("torch.distributed.device_mesh:DeviceMesh._get_root_mesh")

collate = import_private("torch.utils.data._utils.collate:collate")
collate_tensors = import_private("torch.utils.data._utils.collate:collate_tensor_fn")
collate_functions = import_private("torch.utils.data._utils.collate:default_collate_fn_map")
# A DataLoader raises it in place of a batch.
wrap_current_exception = import_private("torch._utils:ExceptionWrapper")

_pytree_nodes = import_private("torch.utils._pytree:SUPPORTED_NODES")
_pytree_constants = import_private("torch.utils._pytree:CONSTANT_NODES")


def find_pytree_node(cls: type) -> Any:
    """The pytree registry's entry for `cls`, or None. A constant's entry is unusable: its context is the instance."""
    try:
        return None if cls in _pytree_constants else _pytree_nodes.get(cls)
    except TypeError, AttributeError:
        return None


def compute_local_shape_and_chunks(*arguments: Any) -> Any:
    """It is imported on use, because `torch.distributed.tensor` is slow to import."""
    return import_private("torch.distributed.tensor._utils:compute_local_shape_and_chunks")(*arguments)
