"""Making a batch of samples as PyTorch's `default_collate` does, in the caller's memory.

In a DataLoader's worker, PyTorch stacks into fresh shared memory, which costs several times the copy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from tensorferry.frameworks.torch import private
from tensorferry.memory.buffers import Bytes

type Allocate = Callable[[int, int], Bytes]


def collate_samples(samples: Any, allocate: Allocate) -> Any:
    """The result of `default_collate`, including types that the user has registered with it."""
    stack = functools.partial(_stack_tensors, allocate)
    try:
        functions = dict(private.collate_functions)
        if functions[torch.Tensor] is private.collate_tensors:
            functions[torch.Tensor] = stack
        return private.collate(samples, collate_fn_map=functions)
    except TypeError:  # The private API has changed, or a sample is invalid and raises again.
        return default_collate(samples)


def _stack_tensors(allocate: Allocate, tensors: Sequence[Any], *, collate_fn_map: Any) -> Any:
    first = tensors[0]
    if not all(_is_plain(tensor) and tensor.dtype is first.dtype for tensor in tensors) or not first.nbytes:
        return private.collate_tensors(tensors, collate_fn_map=collate_fn_map)
    memory = torch.from_numpy(allocate(first.nbytes * len(tensors), 0))
    return torch.stack(tensors, out=memory.view(first.dtype).view(len(tensors), *first.shape))


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and not (tensor.requires_grad or tensor.is_quantized)
