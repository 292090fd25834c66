"""Operations on one tensor of any framework, dispatched to its adapter."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal, Protocol, cast

import numpy as np

from tensorferry.errors import InvalidArgument, MissingDependency, Unsupported
from tensorferry.frameworks import foreign_adapter, numpy_adapter
from tensorferry.frameworks.targets import TensorTarget
from tensorferry.values.arrays import Array, Shape, normalize, validate_strings
from tensorferry.values.dtypes import FIXED_WIDTH, STRING_KINDS, DType
from tensorferry.values.imported import list_bases
from tensorferry.values.kinds import CONSTANTS, SCALARS
from tensorferry.values.shards import Shard

type Framework = Literal["numpy", "torch", "jax", "tensorflow"]
FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow")


class Adapter(Protocol):
    """An adapter module. Only those that `to=` can name have the last three functions.

    `borrow` is `to_host` for use during one call. `has_fixed_alignment` tells whether the address of a tensor modulo
    64 is the same in every run, so that whether it can be shared is too.
    """

    __name__: str

    def is_composite(self, value: Any, /) -> bool: ...
    def to_host(self, value: Any, may_copy: bool = True, /) -> Array: ...
    def borrow(self, value: Any, /) -> Array: ...
    def has_fixed_alignment(self, value: Any, /) -> bool: ...
    def get_dtype_and_shape(self, value: Any, /) -> tuple[DType, Shape]: ...
    def make_target(self, value: Any, /) -> TensorTarget: ...
    def make_exporter(self, device: Any, may_copy: bool, /) -> Callable[[Array], Any]: ...
    def resolve_device(self, device: Any, /) -> Any: ...
    def get_device(self, value: Any, /) -> Any: ...


# The base classes of each adapter's values, as (top-level package, class name): naming them imports nothing.
_BASES = {
    ("numpy", "ndarray"): "numpy",
    ("numpy", "generic"): "numpy",
    ("torch", "Tensor"): "torch",
    ("jax", "Array"): "jax",
    ("jax", "Tracer"): "jax",
    ("tensorflow", "Tensor"): "tensorflow",
    ("tensorflow", "CompositeTensor"): "tensorflow",
    ("keras", "Variable"): "keras",
    ("scipy", "sparray"): "scipy",
    ("scipy", "spmatrix"): "scipy",
}
# The packages whose tensors are immutable, and the class that owns TensorFlow's memory in a NumPy view.
_IMMUTABLE_OWNERS = {"jax", "jaxlib", "tensorflow", "keras", "tensorflow_wrapper"}
# The adapter of each type that has been seen.
ADAPTERS: dict[type, Adapter] = {}
_BUILTIN_TYPES = SCALARS | {list, tuple, dict, Shard}
_ndarray = np.ndarray


@functools.cache
def load_adapter(name: str) -> Adapter:
    """The adapter of this name, imported on first use."""
    module = f"{name}.adapter" if name in FRAMEWORKS[1:] else f"{name}_adapter"
    try:
        return cast(Adapter, importlib.import_module(f"tensorferry.frameworks.{module}"))
    except ModuleNotFoundError as error:
        raise MissingDependency(f"to={name!r} needs {error.name}: pip install {name}") from error


def find_adapter(value: Any) -> Adapter | None:
    """The adapter for a tensor or a framework's composite; None for anything else."""
    cls = type(value)
    adapter = ADAPTERS.get(cls)
    if adapter is not None or cls in _BUILTIN_TYPES:
        return adapter
    if name := find_adapter_name(cls):
        return ADAPTERS.setdefault(cls, load_adapter(name))
    return load_adapter("foreign") if foreign_adapter.is_supported(value) else None


def find_adapter_name(cls: type) -> str | None:
    """The name of the adapter for a framework's class, if it is one."""
    return next(filter(None, map(_BASES.get, list_bases(cls))), None)


def get_adapter(value: Any) -> Adapter:
    """`find_adapter`, but raises `Unsupported` if there is none."""
    adapter = find_adapter(value)
    if adapter is None:
        raise Unsupported(f"an object of type {type(value).__qualname__} is not a tensor")
    return adapter


def is_tensor(value: Any) -> bool:
    """Whether `value` is a dense tensor, which `to_host` takes. Python's own scalars are not."""
    adapter = find_adapter(value)
    return adapter is not None and not adapter.is_composite(value)


def is_composite(value: Any) -> bool:
    """Whether `value` is a framework's own ragged, sparse or other composite tensor."""
    adapter = find_adapter(value)
    return adapter is not None and adapter.is_composite(value)


def to_host(leaf: Any, may_copy: bool = True) -> Array:
    """A dense tensor as an array with any strides and strings as `bytes`, sharing its memory where possible.

    The array is writable only if its owner allows writes. Without `may_copy`, a needed copy raises `CopyRequired`.
    """
    return normalize((ADAPTERS.get(type(leaf)) or get_adapter(leaf)).to_host(leaf, may_copy), may_copy)


def borrow_host(leaf: Any) -> Array:
    """`to_host` for use during one call: it leaves a PyTorch storage resizable."""
    return normalize(get_adapter(leaf).borrow(leaf))


def to_root(value: Any) -> Any:
    """`value`, or a NumPy scalar as an array: it is a constant only inside a nest."""
    return numpy_adapter.to_host(value) if isinstance(value, np.generic) else value


def leaf_to_host(leaf: Any) -> Any:
    """A constant as it is, or a tensor as an array in which text stays text.

    The array is valid only until its source is resized, which `to_host` prevents permanently.
    """
    cls = type(leaf)
    if cls in CONSTANTS or (cls is _ndarray and leaf.dtype in FIXED_WIDTH and not leaf.dtype.metadata):
        return leaf
    array = (ADAPTERS.get(cls) or get_leaf_adapter(leaf)).borrow(leaf)
    return validate_strings(array) if array.dtype.hasobject else array


def get_leaf_adapter(leaf: Any) -> Adapter:
    """`get_adapter` for a leaf of a nest, which could also have been a container or a scalar."""
    adapter = find_adapter(leaf)
    if adapter is None:
        raise Unsupported(
            f"an object of type {type(leaf).__qualname__} is not a value: it is not a tensor, scalar, standard "
            "container, dataclass or pytree node. Convert it, or register its class"
        )
    return adapter


def is_immutable(leaf: Any) -> bool:
    """Whether a tensor's memory is JAX's or TensorFlow's, which share it freely because nothing can write to it."""
    while isinstance(leaf, (np.ndarray, memoryview)):
        leaf = leaf.base if isinstance(leaf, np.ndarray) else leaf.obj
    return any(package in _IMMUTABLE_OWNERS or name in _IMMUTABLE_OWNERS for package, name in list_bases(type(leaf)))


def get_dtype_and_shape(leaf: Any) -> tuple[DType, Shape]:
    """The dtype and shape that `to_host` would give, without touching data."""
    return get_adapter(leaf).get_dtype_and_shape(leaf)


def make_target(leaf: Any) -> TensorTarget:
    """A write target for a tensor. Immutable, read-only and self-overlapping tensors are refused."""
    return (ADAPTERS.get(type(leaf)) or get_adapter(leaf)).make_target(leaf)


def stays_in_numpy(array: Array, to: str) -> bool:
    """Whether an array inside a nest holds strings, times or records that the framework `to` has no dtype for."""
    dtype = array.dtype
    if dtype.kind in STRING_KINDS:
        return to != "tensorflow"
    return dtype.kind in "MmV" and dtype not in FIXED_WIDTH


def make_weak(value: Any) -> Any:
    """A JAX array with a weak type, as JAX gives a Python scalar."""
    return importlib.import_module("tensorferry.frameworks.jax.private").make_weak(value)


def get_exporter(to: str = "numpy", device: Any = None, may_copy: bool = True) -> Callable[[Array], Any]:
    """A function from an array, as `to_host` gives them, to a tensor of the framework `to` on `device`.

    It shares the array where the framework can, but copies a read-only one for PyTorch. Without `may_copy` it shares
    even that, and raises `CopyRequired` for what it cannot share.
    """
    if to not in FRAMEWORKS:
        raise InvalidArgument(f"to= is one of {', '.join(map(repr, FRAMEWORKS))}; found {to!r:.80}")
    return load_adapter(to).make_exporter(device, may_copy)
