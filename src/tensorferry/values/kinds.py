"""Container kinds, with their split and join functions."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from tensorferry.errors import LimitExceeded, Unsupported
from tensorferry.values.composites import Composite, Dead, IndexedSlices, Ragged, Sparse
from tensorferry.values.packed_lists import LargePackedList, PackedList
from tensorferry.values.text import format_abridged
from tensorferry.values.variants import Opaque, OptionalValue, TensorList, Variants, Wrapped

# Python's scalar types. Subclasses are excluded, because they would lose their type.
SCALARS: Final = frozenset({type(None), bool, int, float, str, bytes, Dead})
# The leaf types that a nest's header holds whatever their value. A long `str` or `bytes` is a payload.
INLINE_TYPES: set[type] = {*SCALARS - {str, bytes}, PackedList}
# The leaf types that are not tensors inside a nest, and so belong to no framework.
CONSTANTS: set[type] = {*SCALARS, PackedList, LargePackedList, Opaque}
# The types known not to be containers. `find_kind` adds each framework's tensor types.
LEAF_TYPES: set[type] = {*CONSTANTS, np.ndarray}

# A dict takes quadratic time over keys of one hash. As -1 and -2 collide, a grid in 8 dimensions has this many.
_MAX_KEYS_PER_HASH = 256


def add_numpy_scalar(cls: type) -> None:
    """Make a NumPy scalar type a constant."""
    for types in (INLINE_TYPES, CONSTANTS, LEAF_TYPES):
        types.add(cls)


for _cls in {*np.sctypeDict.values(), np.record} - {np.object_}:
    if _cls.__module__ == "numpy":
        add_numpy_scalar(_cls)


def check_hashes[Keys: Collection[Any]](keys: Keys) -> Keys:
    """Received `keys`, unless a dict or set of them would take quadratic time to build."""
    # String hashes are salted, but a sender can choose those of numbers.
    is_large = len(keys) > _MAX_KEYS_PER_HASH and set(map(type, keys)) != {str}
    if is_large and max(Counter(map(hash, keys)).values()) > _MAX_KEYS_PER_HASH:
        raise LimitExceeded(f"more than {_MAX_KEYS_PER_HASH} keys of one dict have the same hash")
    return keys


@dataclass(frozen=True, eq=False, slots=True)
class ContainerKind:
    """One kind of container. Its `static` part (keys, a shape) is made of scalars and tuples."""

    number: int
    """Its number in the nest format."""
    name: str
    split: Callable[[Any], tuple[Any, Collection[Any]]]
    """A container's static part and its children."""
    join: Callable[[Any, Iterable[Any]], Any]
    """The container with that static part and those children."""
    format_label: Callable[[Any, int], str]
    """A child's path segment, given the static part and the child's index."""
    arity: int | None = None
    """How many children it has, if that is fixed."""
    static_length: int | None = None
    """How many items its static part has, if that is a tuple of fixed length."""


def _format_key(keys: Sequence[Any], index: int) -> str:
    return f"[{format_abridged(keys[index])}]" if index < len(keys) else "._metadata"


def _make_index_label(prefix: str = "") -> Callable[[Any, int], str]:
    return lambda _, index: f"{prefix}[{index}]"


def _make_field_label(*names: str) -> Callable[[Any, int], str]:
    return lambda _, index: f".{names[index]}"


class _MixedKeys(tuple[Any, ...]):
    """Keys that can equal keys of another type (1, 1.0, True). Unhashable, so that no cache confuses them."""

    __hash__ = None  # type: ignore[assignment]


_are_unambiguous = frozenset({str, int, bytes}).issuperset


def is_plain_tuple(item: Any) -> bool:
    """Whether `item` is a tuple, and not a subclass such as a named tuple."""
    return type(item) is tuple or type(item) is _MixedKeys


def _split_dict(mapping: Any) -> tuple[Any, Collection[Any]]:
    return tuple(mapping) if _are_unambiguous(map(type, mapping)) else _MixedKeys(mapping), mapping.values()


def check_attributes(container: Any, *allowed: str) -> None:
    """Refuse a standard container on which an attribute was set, because only its items are sent."""
    if names := [name for name in getattr(container, "__dict__", ()) if name not in allowed and name[:2] != "__"]:
        cls = type(container).__name__
        raise Unsupported(f"this {cls} would lose its attributes {format_abridged(names)}; store them as items")


def _split_ordered(mapping: Any) -> tuple[Any, Collection[Any]]:
    # A torch state dict keeps its modules' versions in this attribute. It is one child more than there are keys.
    metadata = getattr(mapping, "_metadata", None)
    if type(mapping) is OrderedDict:
        check_attributes(mapping, "_metadata")
    keys, values = _split_dict(mapping)
    return keys, [*values] if metadata is None else [*values, metadata]


def _join_ordered(keys: Sequence[Any], children: Iterable[Any]) -> Any:
    children = iter(children)
    mapping: Any = OrderedDict(zip(keys, children, strict=False))
    for metadata in children:
        mapping._metadata = metadata
    return mapping


DICT = ContainerKind(1, "dict", _split_dict, lambda keys, items: dict(zip(keys, items)), _format_key)  # noqa: B905
ORDERED_DICT = ContainerKind(2, "OrderedDict", _split_ordered, _join_ordered, _format_key)
LIST = ContainerKind(3, "list", lambda items: (None, items), lambda _, items: list(items), _make_index_label())
TUPLE = ContainerKind(4, "tuple", lambda items: (None, items), lambda _, items: tuple(items), _make_index_label())

# The number of every class with a recipe. Its name is in the static part.
CLASS_NUMBER = 5

COMPOSITES: dict[type, ContainerKind] = {
    Ragged: ContainerKind(
        6,
        "Ragged",
        lambda ragged: ((ragged.uniform_row_length, ragged.as_variant), (ragged.values, ragged.row_splits)),
        lambda static, parts: Ragged(*parts, uniform_row_length=static[0], as_variant=bool(static[1])),
        _make_field_label("values", "row_splits"),
        arity=2,
        static_length=2,
    ),
    Sparse: ContainerKind(
        7,
        "Sparse",
        lambda sparse: (sparse.shape, (sparse.indices, sparse.values)),
        lambda shape, parts: Sparse(*[*parts, shape]),
        _make_field_label("indices", "values"),
        arity=2,
    ),
    IndexedSlices: ContainerKind(
        8,
        "IndexedSlices",
        lambda slices: ((slices.shape, slices.shape_dtype), (slices.values, slices.indices)),
        lambda static, parts: IndexedSlices(*[*parts, static[0]], shape_dtype=static[1]),
        _make_field_label("values", "indices"),
        arity=2,
        static_length=2,
    ),
    Composite: ContainerKind(
        9,
        "Composite",
        lambda composite: (composite.spec, composite.components),
        lambda spec, parts: Composite(spec, tuple(parts)),
        _make_index_label(".components"),
    ),
}

_VARIANTS: dict[type, ContainerKind] = {
    Variants: ContainerKind(
        10,
        "Variants",
        lambda variants: (variants.shape, variants.items),
        lambda shape, items: Variants(shape, list(items)),
        _make_index_label(".items"),
    ),
    TensorList: ContainerKind(
        11,
        "TensorList",
        lambda tensors: ((tensors.dtype, tensors.element_shape, tensors.max_size), tensors.elements),
        lambda static, elements: TensorList(list(elements), *static),
        _make_index_label(".elements"),
        static_length=3,
    ),
    OptionalValue: ContainerKind(
        12,
        "OptionalValue",
        lambda optional: (optional.components is not None, optional.components or ()),
        lambda has_value, parts: OptionalValue(tuple(parts) if has_value else None),
        _make_index_label(".components"),
    ),
    Wrapped: ContainerKind(
        13,
        "Wrapped",
        lambda wrapped: (wrapped.type_name, (wrapped.tensor,)),
        lambda type_name, parts: Wrapped(*[*parts, type_name]),
        _make_field_label("tensor"),
        arity=1,
    ),
}

# Every type that is a container. `register` and `find_kind` add to it.
KINDS = {dict: DICT, OrderedDict: ORDERED_DICT, list: LIST, tuple: TUPLE} | COMPOSITES | _VARIANTS
