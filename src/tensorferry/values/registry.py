"""Classes as values. A received name selects only a class that is registered, or imported and safe to rebuild."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tensorferry.concurrency.locks import Lock
from tensorferry.errors import Error, InvalidArgument, Mismatch, Unsupported
from tensorferry.values import recipes, standard
from tensorferry.values.imported import find_class
from tensorferry.values.kinds import CLASS_NUMBER, KINDS, LEAF_TYPES, SCALARS, ContainerKind, add_numpy_scalar
from tensorferry.values.recipes import ClassName, Recipe, format_class_name
from tensorferry.values.specs import Spec
from tensorferry.values.text import format_abridged


@dataclasses.dataclass
class Unregistered:
    """An instance of a class that this process cannot rebuild. It encodes as that class again."""

    name: str
    fields: dict[str, Any]
    context: Any = dataclasses.field(default=None, repr=False)
    """For a class with a flatten protocol: the protocol's name and its encoded context."""

    def __hash__(self) -> int:
        """An enum or a frozen dataclass may be a key."""
        return hash((self.name, *self.fields.values()))


# The `frameworks` package fills these two. A classifier gives None for a class that it does not know, and False for
# a tensor type. A loader gives the recipe for a name that no class has, if its framework is imported.
CLASSIFIERS: list[Callable[[type], Recipe | ContainerKind | bool | None]] = []
LOADERS: dict[str, Callable[[], Recipe | None]] = {}

_by_class: dict[type, Recipe] = {}
_registered: dict[str, Recipe] = {}
_standard: dict[str, Recipe] = {recipe.name: recipe for recipe in standard.RECIPES}
# The latest class of each name that this process has used. One defined in a function is in no module.
_recent: dict[str, Recipe] = {}
# The module namespace and the attribute under which each name was found.
_imported: dict[str, tuple[Mapping[str, Any], str, Recipe]] = {}
_lock = Lock()


def register[Class: type](
    cls: Class,
    *,
    name: str | None = None,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
) -> Class:
    """Let instances of `cls` travel under `name` (by default its module and name), and return `cls`.

    A dataclass or named tuple travels as its fields. Any other class gives `encode`, which turns an instance into a
    value, and `decode`, which turns that value back. Sender and receiver both register the class. A new definition
    of a registered class, as from a notebook cell that runs again, replaces it.
    """
    if not isinstance(cls, type):
        raise InvalidArgument(f"register takes a class, not {type(cls).__name__}")
    name = format_class_name(cls) if name is None else name
    if type(name) is not str or not name:
        raise InvalidArgument("a registered name is a string that is not empty")
    recipe = _make_registered_recipe(cls, name, encode, decode)
    recipe.is_registered = True
    with _lock:
        if (existing := _registered.get(name)) and format_class_name(existing.cls) != format_class_name(cls):
            raise InvalidArgument(f"the name {name!r} is already registered, for {existing.cls!r}")
        if (existing := _by_class.get(cls)) and existing.is_registered and existing.name != name:
            raise InvalidArgument(f"{cls!r} is already registered, as {existing.name!r}")
        if (cls in KINDS and cls not in _by_class) or cls in SCALARS or cls is np.ndarray:
            raise InvalidArgument(f"{cls!r} is already a value")
        _registered[name] = _by_class[cls] = recipe
        KINDS[cls] = CLASS
        LEAF_TYPES.discard(cls)
    return cls


def _make_registered_recipe(
    cls: Any, name: str, encode: Callable[[Any], Any] | None, decode: Callable[[Any], Any] | None
) -> Recipe:
    if encode and decode:
        return recipes.FunctionRecipe(cls, "state", lambda item: (encode(item),), decode, name=name, is_opaque=True)
    if encode or decode:
        raise InvalidArgument("give both encode and decode, or neither")
    if recipes.is_named_tuple(cls):
        return recipes.NamedTupleRecipe(cls, name)
    if not recipes.is_dataclass(cls):
        raise Unsupported(f"{cls!r} is neither a dataclass nor a named tuple: give encode= and decode= functions")
    return recipes.DataclassRecipe(cls, name)


def find_kind(cls: type) -> ContainerKind | None:
    """The container kind of a type's instances, or None if they are leaves."""
    if cls in LEAF_TYPES:
        return None
    if cls not in KINDS:
        result = _classify(cls)
        if isinstance(result, Recipe):
            with _lock:
                _recent[result.name] = _by_class.setdefault(cls, result)
                KINDS[cls] = CLASS
        elif isinstance(result, ContainerKind):
            KINDS[cls] = result
        elif result is False:
            LEAF_TYPES.add(cls)
    return KINDS.get(cls)


def _classify(cls: type) -> Recipe | ContainerKind | bool | None:
    name = format_class_name(cls)
    if name in _standard and _standard[name].cls is cls:
        return _standard[name]
    if issubclass(cls, type):
        return standard.TYPE_RECIPE
    if issubclass(cls, np.dtype):
        return standard.DTYPE_RECIPE
    if issubclass(cls, enum.Enum):
        return recipes.EnumRecipe(cls)
    if recipes.is_named_tuple(cls):
        return recipes.NamedTupleRecipe(cls)
    if issubclass(cls, np.generic) and cls.__module__ == "ml_dtypes":
        add_numpy_scalar(cls)
        return False
    for classify in CLASSIFIERS:
        if (result := classify(cls)) is not None:
            return result
    # Our own classes check their fields or hold resources, so a sender must not fill them in.
    is_internal = name.startswith("tensorferry.") and cls is not Spec
    if recipes.is_dataclass(cls) and not is_internal and recipes.has_only_attributes(cls):
        return recipes.StateRecipe(cls)
    return None


def get_recipe(instance: Any) -> Recipe | None:
    """The recipe of an instance whose kind is `CLASS`. None for an `Unregistered`."""
    return _by_class.get(type(instance))


def _find_recipe(name: str) -> Recipe | None:
    if type(name) is ClassName:
        return name.recipe
    if recipe := _registered.get(name) or _standard.get(name):
        return recipe
    if (cached := _imported.get(name)) and cached[0].get(cached[1]) is cached[2].cls:
        return cached[2]
    if name in LOADERS:
        return LOADERS[name]()
    cls, namespace = find_class(name)
    if cls is None:
        return _recent.get(name)
    if find_kind(cls) is not CLASS or (recipe := _by_class.get(cls)) is None or recipe.name != name:
        return None
    _imported[name] = namespace, name.rpartition(".")[2], recipe
    return recipe


def _split(instance: Any) -> tuple[Any, Collection[Any]]:
    if type(instance) is not Unregistered:
        return _by_class[type(instance)].split(instance)
    context = () if instance.context is None else (instance.context,)
    return (instance.name, *instance.fields, *context), instance.fields.values()


def parse_static(static: tuple[Any, ...]) -> tuple[tuple[str, ...], Any]:
    """The field names in a class's static part, and its protocol and context, or None."""
    return (static[1:-1], static[-1]) if type(static[-1]) is tuple else (static[1:], None)


def _join(static: tuple[Any, ...], children: Iterable[Any], is_spec: bool = False) -> Any:
    names, context = parse_static(static)
    name, fields = static[0], dict(zip(names, children, strict=True))
    recipe = _find_recipe(name)
    if recipe is None or (is_spec and recipe.is_opaque):
        return Unregistered(str(name), fields, context)
    is_local = type(name) is ClassName
    if not is_local and not (recipe.protocol == (context[0] if context else "") and recipe.accepts(fields)):
        if is_spec or not recipe.is_registered:
            return Unregistered(name, fields, context)
        raise Mismatch(f"{name} has the fields {recipe.field_names} here, but {format_abridged(names)} in the value")
    try:
        return recipe.build_spec(fields) if is_spec else recipe.build(fields, context and context[1])
    except Error:
        raise
    except Exception as error:
        raise InvalidArgument(f"{name} could not be rebuilt: {type(error).__name__}: {error!s:.400}") from error


def join_specs(static: tuple[Any, ...], children: Iterable[Any]) -> Any:
    """Like joining a class, but none of its code runs, because the children are not real tensors."""
    return _join(static, children, is_spec=True)


def _format_field(static: tuple[str, ...], index: int) -> str:
    field = static[index + 1]
    return f".{field[:200]}" if field.isidentifier() else f".{format_abridged(field)}"


# The static part of an instance is its class's name, its field names, and for some classes (protocol, context).
CLASS = ContainerKind(CLASS_NUMBER, "class", _split, _join, _format_field)
KINDS[Unregistered] = CLASS
