"""Classes with a flatten protocol: pytree nodes, and tensor subclasses. Each gives its children and a context."""

import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tensorferry.errors import Error, InvalidArgument, LimitExceeded, Unsupported
from tensorferry.frameworks.bridge import convert
from tensorferry.frameworks.leaves import find_adapter_name
from tensorferry.values import recipes
from tensorferry.values.frozen import Scope, compile_thaw, freeze
from tensorferry.values.kinds import COMPOSITES
from tensorferry.values.recipes import Fields, Recipe

_MAX_CACHED_CONTEXTS = 64


class NodeRecipe(Recipe):
    """Subclasses implement `flatten`, `list_keys` and `unflatten`."""

    is_opaque = True

    def __init__(self, cls: Any, flatten_function: Any = None) -> None:
        super().__init__(cls)
        self.is_immutable = recipes.is_frozen(cls) or issubclass(cls, tuple)
        self._scope = {**_collect_scope(flatten_function), cls.__name__: cls}
        self._statics: dict[Any, tuple[Any, ...]] = {}
        self._builders: dict[int, tuple[Any, Callable[[], Any]]] = {}

    def flatten(self, instance: Any) -> tuple[Sequence[Any], Any]:
        """The children and the context."""
        raise NotImplementedError

    def list_keys(self, instance: Any) -> Sequence[Any]:
        """A key or attribute name for each child, if the protocol has them."""
        raise NotImplementedError

    def unflatten(self, fields: Fields, context: Any) -> Any:
        raise NotImplementedError

    def split(self, instance: Any) -> tuple[tuple[Any, ...], Collection[Any]]:
        try:
            children, context = self.flatten(instance)
            frozen = freeze(context, self._scope)
        except Error:
            raise
        except RecursionError:
            raise LimitExceeded(f"the context of a {self.name} contains itself") from None
        except Exception as error:  # another library's code
            raise Unsupported(f"cannot flatten this {self.name}: {error}") from error
        key = frozen, len(children)
        try:
            static = self._statics.get(key)
        except TypeError, ValueError:  # The context holds a tensor, or keys that are not hashed.
            return self._make_static(instance, *key), children
        return static or _insert(self._statics, key, self._make_static(instance, *key)), children

    def _make_static(self, instance: Any, frozen: Any, count: int) -> tuple[Any, ...]:
        names = [*map(str, self.list_keys(instance))]
        return self.name, *(names if len({*names}) == count else map(str, range(count))), (self.protocol, frozen)

    def accepts(self, fields: Fields) -> bool:
        return True

    def build(self, fields: Fields, context: Any = None) -> Any:
        # A cached structure gives the same object each time. The entry keeps it alive, so its `id` stays unique.
        if (entry := self._builders.get(id(context))) is None:
            entry = _insert(self._builders, id(context), (context, compile_thaw(context, self._scope)))
        instance = self.unflatten(fields, entry[1]())
        if instance is None:
            raise InvalidArgument(f"{self.name} could not be rebuilt: its unflatten function returned None")
        return instance


def _insert[Value](cache: dict[Any, Value], key: Any, value: Value) -> Value:
    if len(cache) >= _MAX_CACHED_CONTEXTS:
        cache.clear()
    cache[key] = value
    return value


def get_key(entry: Any) -> Any:
    """The key, attribute name or index in an entry of a PyTorch or JAX key path."""
    return next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), entry)


def make_tensor_converter(framework: Any) -> Callable[[Any], Any]:
    """A function that gives a tensor or composite as one of `framework`, and any other object as it is."""
    is_foreign: Any = functools.cache(lambda cls: cls in COMPOSITES or find_adapter_name(cls) not in (None, framework))
    return lambda item: convert([item], framework)[0] if is_foreign(type(item)) else item


def _collect_scope(flatten_function: Any) -> Scope:
    """The functions and helper classes of its own module that a flatten function names, directly or through those.

    A context can hold no others, so received bytes cannot choose which code the unflatten function calls.
    """
    scope: dict[str, Any] = {}
    pending = [flatten_function] if type(flatten_function) is types.FunctionType else []
    for function in pending:
        for name in function.__code__.co_names:
            item: Any = function.__globals__.get(name)
            if type(item) not in (types.FunctionType, type) or item.__module__ != function.__module__:
                continue
            if item.__name__ in scope:
                continue
            if type(item) is types.FunctionType:
                scope[item.__name__] = item
                pending.append(item)
            elif recipes.has_only_attributes(item):
                scope[item.__name__] = recipes.StateRecipe(item)
    return scope
