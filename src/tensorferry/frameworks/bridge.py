"""`convert`: whole values, from any framework to any other."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry.errors import CopyRequired, InvalidArgument
from tensorferry.frameworks import composites
from tensorferry.frameworks.leaves import (
    ADAPTERS,
    Adapter,
    Framework,
    get_exporter,
    get_leaf_adapter,
    load_adapter,
    make_weak,
    stays_in_numpy,
    to_root,
)
from tensorferry.values import casts, nests
from tensorferry.values.arrays import Array, copy_array, is_shareable, validate_strings
from tensorferry.values.casts import CastOption, Casts
from tensorferry.values.dtypes import FIXED_WIDTH
from tensorferry.values.kinds import CONSTANTS, LEAF_TYPES
from tensorferry.values.registry import find_kind


def convert(
    value: Any, to: Framework = "numpy", *, copy: bool | None = None, device: Any = None, cast: CastOption = None
) -> Any:
    """`value` with each tensor in it as one of the framework `to`.

    With `copy=None` a result shares its source's memory where it can, so a write to one shows in the other; but memory
    that is read-only, JAX's or TensorFlow's is copied for PyTorch, and JAX and TensorFlow share a NumPy array only
    if it is from `empty`. `copy=True` always copies. `copy=False` shares or raises `CopyRequired`, and promises that
    the caller will not write into what was not writable.

    `device` is where the tensors go. `cast={"int64": "int32"}` changes dtypes: it rounds floats, and raises `CastError`
    on overflow.
    """
    if copy is not None and not isinstance(copy, (bool, np.bool_)):
        raise InvalidArgument(f"copy= is None, True or False; found {copy!r:.80}")
    if device is None and cast is None and type(to) is str:
        conversion = _get_default_conversion(to, copy)
    else:
        conversion = _Conversion(to, copy, device, casts.parse_casts(cast))
    return conversion.convert_value(value)


def export_decoded(value: Any, to: Framework, device: Any) -> Any:
    """`convert` for arrays that nothing else will write to, so that JAX and TensorFlow may share them."""
    conversion = _Conversion(to, None, device, {})
    conversion.checks_alignment = False
    return conversion.convert_value(value)


class _Conversion:
    """The options of one call of `convert`."""

    __slots__ = ("adapter", "casts", "checks_alignment", "device", "export", "may_copy", "must_copy", "to")

    def __init__(self, to: Framework, copy: bool | None, device: Any, cast_map: Casts) -> None:
        self.to, self.device, self.casts = to, device, cast_map
        self.must_copy = bool(copy)
        self.may_copy = copy is None or self.must_copy
        self.export = get_exporter(to, device, self.may_copy)
        # JAX and TensorFlow share aligned memory, which an ordinary array has by chance in some runs.
        self.checks_alignment = copy is None and to in ("jax", "tensorflow")
        # NumPy's own arrays still need normalizing, so they never pass untouched.
        self.adapter = None if to == "numpy" else load_adapter(to)

    def convert_value(self, value: Any) -> Any:
        if type(value) not in LEAF_TYPES and find_kind(type(value)):
            return self.convert_nest(value)
        return self.convert_leaf(to_root(value) if type(value) in CONSTANTS else value, is_nested=False)

    def convert_nest(self, value: Any) -> Any:
        leaves, structure = nests.flatten(value)
        return nests.rebuild(
            structure, nests.map_leaves(self.convert_leaf, structure, leaves), composites.get_native_joins(self.to)
        )

    def convert_leaf(self, leaf: Any, is_nested: bool = True) -> Any:
        if type(leaf) in CONSTANTS:
            return leaf
        adapter = ADAPTERS.get(type(leaf)) or get_leaf_adapter(leaf)
        if adapter is self.adapter and self._can_pass_through(adapter, leaf):
            return leaf
        if adapter.is_composite(leaf):
            return self.convert_nest(composites.to_composite(leaf, self.may_copy))
        array = adapter.borrow(leaf) if self.must_copy else adapter.to_host(leaf, self.may_copy)
        if is_cast := self.casts and array.dtype in self.casts:
            if not self.may_copy:
                raise CopyRequired("a cast makes a copy")
            array = casts.apply_casts(array, self.casts)
        elif self.must_copy or (
            self.checks_alignment and not adapter.has_fixed_alignment(leaf) and is_shareable(array)
        ):
            array = copy_array(array)
        if array.dtype not in FIXED_WIDTH and stays_in_numpy(array, self.to):
            validate_strings(array)
            if is_nested:
                return array
        if adapter is not self.adapter:
            return self.export(array)
        result = self._get_exporter_for(adapter, leaf)(array)
        return make_weak(result) if getattr(leaf, "weak_type", False) and not is_cast else result

    def _can_pass_through(self, adapter: Adapter, leaf: Any) -> bool:
        """Whether a tensor of the target framework needs no copy, cast or transfer."""
        if self.must_copy:
            return False
        if self.casts and (adapter.is_composite(leaf) or adapter.get_dtype_and_shape(leaf)[0].numpy in self.casts):
            return False
        return self.device is None or bool(adapter.get_device(leaf) == adapter.resolve_device(self.device))

    def _get_exporter_for(self, adapter: Adapter, leaf: Any) -> Callable[[Array], Any]:
        """A copy within one framework stays on its source's device."""
        return adapter.make_exporter(adapter.get_device(leaf), self.may_copy) if self.device is None else self.export


@functools.cache
def _get_default_conversion(to: Framework, copy: bool | None) -> _Conversion:
    return _Conversion(to, copy, None, {})
