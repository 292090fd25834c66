"""One adapter per framework, and functions that accept any framework's tensors."""

from tensorferry.frameworks.bridge import convert
from tensorferry.frameworks.composites import borrow_value, flatten, get_native_joins, to_composite
from tensorferry.frameworks.destinations import copy_into
from tensorferry.frameworks.leaves import (
    FRAMEWORKS,
    Framework,
    borrow_host,
    get_dtype_and_shape,
    get_exporter,
    is_composite,
    is_tensor,
    make_target,
    to_host,
)
from tensorferry.frameworks.objects import install_classifiers
from tensorferry.frameworks.targets import TensorTarget
from tensorferry.frameworks.threads import bind_to_current_stream

__all__ = [
    "FRAMEWORKS",
    "Framework",
    "TensorTarget",
    "bind_to_current_stream",
    "borrow_host",
    "borrow_value",
    "convert",
    "copy_into",
    "flatten",
    "get_dtype_and_shape",
    "get_exporter",
    "get_native_joins",
    "is_composite",
    "is_tensor",
    "make_target",
    "to_composite",
    "to_host",
]

install_classifiers()
