"""Keras variables, on any backend. They are sources and targets, and come back as bare tensors."""

from typing import Any

from tensorferry.frameworks.leaves import get_adapter
from tensorferry.frameworks.targets import StagedTarget, TensorTarget
from tensorferry.values.arrays import Array, Shape
from tensorferry.values.dtypes import DType


def is_composite(variable: Any) -> bool:
    return False


def to_host(variable: Any, may_copy: bool = True) -> Array:
    return get_adapter(value := variable.value).to_host(value, may_copy)


def borrow(variable: Any) -> Array:
    return get_adapter(value := variable.value).borrow(value)


def has_fixed_alignment(variable: Any) -> bool:
    return get_adapter(value := variable.value).has_fixed_alignment(value)


def get_dtype_and_shape(variable: Any) -> tuple[DType, Shape]:
    return get_adapter(value := variable.value).get_dtype_and_shape(value)


def make_target(variable: Any) -> TensorTarget:
    dtype, shape = get_dtype_and_shape(variable)
    return _VariableTarget(variable, dtype.numpy, shape)


class _VariableTarget(StagedTarget):
    def upload(self, staged: Array) -> None:
        self.tensor.assign(staged)
