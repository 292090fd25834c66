"""Small values as nested tuples of scalars: the keys that are objects, and the contexts of flatten protocols.

A container becomes `(its kind's number, its static part, *its children)`. A frozen value is part of a nest's
structure, so it can be hashed and cached. An unsupported object stays as it is, and only the encoder refuses it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from tensorferry.errors import DecodeError, LimitExceeded, Unsupported
from tensorferry.values.arrays import Array, clear_padding
from tensorferry.values.descriptions import format_dtype, parse_dtype
from tensorferry.values.dtypes import check_metadata
from tensorferry.values.kinds import CONSTANTS, DICT, KINDS, LIST, ORDERED_DICT, TUPLE, ContainerKind, check_hashes
from tensorferry.values.limits import MAX_DEPTH
from tensorferry.values.recipes import Recipe
from tensorferry.values.registry import CLASS, find_kind, parse_static

# In place of a kind's number: a scalar with its repr, so that 1, 1.0 and True differ; a name in `scope`; an instance
# of a class in `scope`; and a NumPy array.
_SCALAR, _REFERENCE, _INSTANCE, _ARRAY = 0, -1, -2, -3

_BY_NUMBER = {kind.number: kind for kind in (DICT, ORDERED_DICT, LIST, TUPLE, CLASS)}
_UNAMBIGUOUS = frozenset({type(None), str, int, bytes})

# What else a context may hold, by name: a function or class as itself, and the recipe for instances of a class.
type Scope = Mapping[str, Any]
_NO_SCOPE: Scope = MappingProxyType({})


def freeze(value: Any, scope: Scope = _NO_SCOPE, depth: int = MAX_DEPTH // 2) -> Any:
    """`value` as scalars and tuples."""
    cls = type(value)
    if cls in _UNAMBIGUOUS:
        return value
    if cls in CONSTANTS:
        return _SCALAR, repr(value), value
    if not depth:
        raise LimitExceeded(f"a key or context is nested more than {MAX_DEPTH // 2} deep, or contains itself")
    if callable(value) and scope.get(name := getattr(value, "__name__", "")) is value:
        return _REFERENCE, name
    split: Callable[[Any], tuple[Any, Any]]
    if (kind := KINDS.get(cls)) is None and isinstance(recipe := scope.get(cls.__name__), Recipe) and recipe.cls is cls:
        number, split = _INSTANCE, recipe.split
    elif (kind := kind or find_kind(cls)) and kind.number in _BY_NUMBER:
        number, split = kind.number, kind.split
    elif cls is np.ndarray:
        number, split = _ARRAY, _split_array
    else:
        return _Unfrozen(value) if isinstance(value, tuple) else value
    try:
        static, children = split(value)
    except Unsupported:
        return _Unfrozen(value)
    if _UNAMBIGUOUS.issuperset(map(type, children)):
        return number, static, *children
    items = [child if type(child) in _UNAMBIGUOUS else freeze(child, scope, depth - 1) for child in children]
    return number, static, *items


class _Unfrozen:
    """An unsupported object, which the encoder would otherwise freeze again or treat as a tuple."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)


def thaw(frozen: Any) -> Any:
    """The inverse of `freeze`. `frozen` may be received."""
    return compile_thaw(frozen, _NO_SCOPE)()


def compile_thaw(frozen: Any, scope: Scope) -> Callable[[], Any]:
    """Validate `frozen` once, and return a function that builds a new copy of its value on each call."""
    if type(frozen) is not tuple:
        return lambda: frozen.value if type(frozen) is _Unfrozen else frozen
    if len(frozen) < 2 or type(frozen[0]) is not int:
        raise DecodeError("a nest holds a malformed key or context")
    number, static, *children = frozen
    if number == _SCALAR and len(children) == 1:
        return lambda: children[0]
    if number == _REFERENCE and type(static) is str and callable(scope.get(static)):
        return lambda: scope[static]
    join = partial(_thaw_array, static) if number == _ARRAY else _find_join(number, static, len(children), scope)
    builders = [(i, compile_thaw(child, scope)) for i, child in enumerate(children) if type(child) not in _UNAMBIGUOUS]

    def build() -> Any:
        items = children.copy()
        for index, build_child in builders:
            items[index] = build_child()
        return join(items)

    return build if builders else partial(join, children)


def _find_join(number: int, static: Any, count: int, scope: Scope) -> Callable[[list[Any]], Any]:
    kind = CLASS if number == _INSTANCE else _BY_NUMBER.get(number)
    if kind is None or not is_valid_node(kind, static, count):
        raise DecodeError("a key or context is malformed, or names a function that its class does not use")
    if number != _INSTANCE:
        return partial(kind.join, static)
    recipe, (names, _) = scope.get(static[0].rpartition(".")[2]), parse_static(static)
    if not (isinstance(recipe, Recipe) and recipe.accepts(dict.fromkeys(names))):
        raise DecodeError("a context holds an instance of a class that its flatten function does not use")
    return lambda items: recipe.build(dict(zip(names, items, strict=True)))


def _split_array(array: Array) -> tuple[Any, list[Any]]:
    if array.dtype == object:
        check_metadata(array.dtype)
        return (None, array.shape), array.ravel().tolist()
    return (format_dtype(array.dtype), array.shape), [clear_padding(array).tobytes()]


def _thaw_array(static: Any, items: list[Any]) -> Array:
    try:
        description, shape = static
        if description is None:
            return np.fromiter(items, object, len(items)).reshape(shape)
        return np.frombuffer(bytearray(memoryview(*items)), parse_dtype(description)).reshape(shape)
    except TypeError, ValueError, OverflowError:
        raise DecodeError("a context holds a malformed array") from None


def is_valid_node(kind: ContainerKind, static: Any, count: int) -> bool:
    """Whether a received container of this kind can have that static part and that many children."""
    if kind is LIST or kind is TUPLE:
        return static is None
    if kind is CLASS:
        if type(static) is not tuple or not static or not isinstance(static[0], str):
            return False
        names, context = parse_static(static)
        is_valid_context = context is None or (len(context) == 2 and type(context[0]) is str and context[0] != "")
        return is_valid_context and {str}.issuperset(map(type, names)) and len({*names}) == len(names) == count
    if kind is DICT or kind is ORDERED_DICT:
        if not isinstance(static, tuple):
            return False
        has_metadata = kind is ORDERED_DICT and count == len(static) + 1
        try:
            return len(set(check_hashes(static))) == len(static) == count - has_metadata
        except LimitExceeded:
            raise
        except Exception:  # A key's own `__hash__` or `__eq__` may raise anything.
            return False
    # The other kinds check the rest when they are joined.
    static_fits = kind.static_length is None or (type(static) is tuple and len(static) == kind.static_length)
    return static_fits and kind.arity in (None, count)
