"""Recipes: how the instances of a class are read as named fields, and built from them."""

import annotationlib
import dataclasses
import enum
import inspect
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tensorferry.errors import InvalidArgument, Unsupported

type Fields = dict[str, Any]


class ClassName(str):
    """A class's name in a structure made by this process. Two classes can share a name, so it carries its recipe."""

    recipe: Recipe


def format_class_name(cls: type) -> str:
    """The module and qualified name. A spawned process calls the main module `__mp_main__`."""
    return f"{'__main__' if cls.__module__ == '__mp_main__' else cls.__module__}.{cls.__qualname__}"


class Recipe:
    """The fields of a class, and the functions that read, build and overwrite an instance."""

    protocol = ""
    """The name of the flatten protocol, if the class also has a context."""
    is_registered = False
    is_opaque = False
    """Whether the class's own code reads and builds it. Its fields may then be copies, and cannot be assigned."""
    is_immutable = False
    write: Callable[[Any, Fields], None] | None = None
    """Replace the contents of an instance, if it is mutable."""

    def __init__(self, cls: Any, name: str | None = None, field_names: Iterable[str] = ()) -> None:
        self.cls = cls
        self.name = ClassName(name or format_class_name(cls))
        self.name.recipe = self
        self.field_names = tuple(field_names)
        self.static = (self.name, *self.field_names)

    def split(self, instance: Any) -> tuple[tuple[Any, ...], Collection[Any]]:
        """The static part (the name, the field names and any context) and the field values."""
        raise NotImplementedError

    def accepts(self, fields: Fields) -> bool:
        """Whether received fields are those of this class."""
        return fields.keys() == set(self.field_names)

    def build(self, fields: Fields, context: Any = None) -> Any:
        """An instance with fields that `accepts` has passed."""
        raise NotImplementedError

    def build_spec(self, fields: Fields) -> Any:
        """`build` for fields that hold a `Spec` in place of each tensor. Never called if `is_opaque`."""
        return self.build(fields)


class FunctionRecipe(Recipe):
    """A class with fixed fields. `build` and `write` take their values as positional arguments."""

    def __init__(
        self,
        cls: Any,
        field_names: str,
        read: Callable[[Any], Collection[Any]],
        build: Callable[..., Any],
        write: Callable[..., None] | None = None,
        *,
        name: str | None = None,
        is_opaque: bool = False,
    ) -> None:
        super().__init__(cls, name, field_names.split())
        self._read, self._build, self.is_opaque = read, build, is_opaque
        if write:
            self.write = lambda out, fields: write(out, *map(fields.get, self.field_names))

    def split(self, instance: Any) -> tuple[tuple[Any, ...], Collection[Any]]:
        return self.static, self._read(instance)

    def build(self, fields: Fields, context: Any = None) -> Any:
        return self._build(*map(fields.get, self.field_names))


class NamedTupleRecipe(Recipe):
    """A named tuple. Its `__new__` does not run."""

    def __init__(self, cls: Any, name: str | None = None) -> None:
        super().__init__(cls, name, cls._fields)

    def split(self, instance: Any) -> tuple[tuple[Any, ...], Collection[Any]]:
        if self.cls.__dictoffset__ and vars(instance) and not self.is_registered:
            raise Unsupported(
                f"this {self.name} has attributes besides its fields; register it with encode= and decode="
            )
        return self.static, tuple.__getitem__(instance, slice(None))

    def build(self, fields: Fields, context: Any = None) -> Any:
        return tuple.__new__(self.cls, map(fields.get, self.field_names))


class EnumRecipe(Recipe):
    """A member of an enum, by name, or a combination of flags, by value."""

    def __init__(self, cls: Any) -> None:
        self._is_flag = issubclass(cls, enum.Flag)
        super().__init__(cls, None, ["value" if self._is_flag else "name"])

    def split(self, instance: Any) -> tuple[tuple[Any, ...], Collection[Any]]:
        return self.static, (instance._value_ if self._is_flag else instance._name_,)

    def build(self, fields: Fields, context: Any = None) -> Any:
        if not self._is_flag:
            return self.cls.__members__[fields["name"]]
        member = self.cls._value2member_map_.get(fields["value"])
        # Calling the class would run a `_missing_` that it overrides.
        return vars(enum.Flag)["_missing_"].__func__(self.cls, fields["value"]) if member is None else member


class StateRecipe(Recipe):
    """A class whose instances are just their attributes. They are read and set directly, so none of its code runs."""

    def __init__(self, cls: Any) -> None:
        declared = dataclasses.fields(cls) if is_dataclass(cls) else ()
        super().__init__(cls, None, [field.name for field in declared])
        self._slots = find_slots(cls)
        attributes = {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}
        # A field behind a property is stored under another name.
        properties = {name for name, item in attributes.items() if inspect.isdatadescriptor(item)} - self._slots.keys()
        self._required = {field.name for field in declared if field.init and cls.__dataclass_params__.init} - properties
        self._methods = {name for name, item in attributes.items() if inspect.isfunction(item)} - {*self.field_names}
        if not is_frozen(cls):
            self.write = self._set_state

    def split(self, instance: Any) -> tuple[tuple[Any, ...], Collection[Any]]:
        state = read_state(instance, self._slots)
        return (self.name, *state), state.values()

    def accepts(self, fields: Fields) -> bool:
        names = fields.keys()
        is_storable = bool(self.cls.__dictoffset__) or names <= self._slots.keys()
        return is_storable and names >= self._required and self._methods.isdisjoint(names)

    def build(self, fields: Fields, context: Any = None) -> Any:
        instance = object.__new__(self.cls)
        self._set_state(instance, fields)
        return instance

    def _set_state(self, instance: Any, fields: Fields) -> None:
        for name, value in fields.items():
            if name in self._slots:
                self._slots[name].__set__(instance, value)
            elif name.startswith("__"):
                raise InvalidArgument(f"{self.name} cannot have a field whose name starts with two underscores")
            else:
                object.__getattribute__(instance, "__dict__")[name] = value


class DataclassRecipe(Recipe):
    """A registered dataclass: only its fields travel, and its `__post_init__` runs on arrival."""

    def __init__(self, cls: Any, name: str) -> None:
        super().__init__(cls, name, [field.name for field in dataclasses.fields(cls)])
        # An annotation may name what is not defined yet, such as this very class.
        self._arguments = inspect.signature(cls, annotation_format=annotationlib.Format.FORWARDREF).parameters.keys()
        # __post_init__ may check the fields or derive attributes from them. It cannot run if it needs an InitVar.
        self._runs_init = hasattr(cls, "__post_init__") and self._arguments <= set(self.field_names)
        if not is_frozen(cls):
            self.write = _set_fields

    def split(self, instance: Any) -> tuple[tuple[Any, ...], Collection[Any]]:
        return self.static, [getattr(instance, name) for name in self.field_names]

    def build(self, fields: Fields, context: Any = None) -> Any:
        if not self._runs_init:
            return self.build_spec(fields)
        # The sender's __post_init__ has processed the fields already, so its second result is overwritten.
        return _set_fields(self.cls(**{name: fields[name] for name in self._arguments}), fields)

    def build_spec(self, fields: Fields) -> Any:
        return _set_fields(self.cls.__new__(self.cls), fields)


def _set_fields(instance: Any, fields: Fields) -> Any:
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def is_dataclass(cls: type) -> bool:
    """`dataclasses.is_dataclass`, without running a metaclass's `__getattr__`."""
    return inspect.getattr_static(cls, "__dataclass_fields__", None) is not None


def is_frozen(cls: Any) -> bool:
    """Whether `cls` is a frozen dataclass."""
    return is_dataclass(cls) and cls.__dataclass_params__.frozen


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and type(inspect.getattr_static(cls, "_fields", None)) is tuple


def has_only_attributes(cls: type) -> bool:
    """Whether `StateRecipe` fits `cls`: it has no state in a built-in base, and no finalizer."""
    if inspect.getattr_static(cls, "__del__", None) is not None:
        return False
    try:
        object.__new__(cls)
    except TypeError:
        return False
    return True


def find_slots(cls: type) -> dict[str, Any]:
    """The descriptor of each slot that `cls` and its bases declare."""
    bases = [base for base in reversed(cls.__mro__) if "__slots__" in vars(base)]
    return {
        name: item for base in bases for name, item in vars(base).items() if type(item) is types.MemberDescriptorType
    }


def read_state(instance: Any, slots: dict[str, Any]) -> Fields:
    """The attributes stored in `instance`, except Python's own, such as `__orig_class__`."""
    state = {}
    for name, slot in slots.items():
        try:
            state[name] = slot.__get__(instance)
        except AttributeError:
            continue
    if type(instance).__dictoffset__:
        state.update(item for item in vars(instance).items() if not item[0].startswith("__"))
    return state
