"""CUDA stream propagation to other threads."""

import sys
from collections.abc import Callable
from typing import Any


def bind_to_current_stream[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function` to run on the calling thread's CUDA device and stream.

    PyTorch keeps both for each thread. On another stream, a copy would overtake the kernels that make its source.
    """
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return function
    stream = cuda.current_stream()

    def run_on_stream(*arguments: Any) -> T:
        with cuda.device(stream.device), cuda.stream(stream):
            return function(*arguments)

    return run_on_stream
