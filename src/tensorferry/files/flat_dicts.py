"""Flat dicts of dense tensors, which safetensors, .npz and model directories hold."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorferry import codec, frameworks
from tensorferry.errors import Error, Unsupported
from tensorferry.values import dtypes, nests
from tensorferry.values.arrays import Array
from tensorferry.values.composites import Ragged
from tensorferry.values.kinds import COMPOSITES, KINDS
from tensorferry.values.specs import Spec
from tensorferry.values.text import format_abridged

# The safetensors header's entry for text annotations, and their key in a state dict's `_metadata`.
TEXT_METADATA_KEY = "__metadata__"


class DeferredTensor:
    """A dense tensor that `fetch` returns once. The flat formats fetch these one at a time, in dict order."""

    def __init__(self, spec: Spec, fetch: Callable[[], Array]) -> None:
        self.spec, self.fetch = spec, fetch


def get_metadata(value: Any) -> dict[str, Any]:
    """A state dict's `_metadata`, which `load_state_dict` and `out=` do not match against tensors."""
    metadata = getattr(value, "_metadata", None)
    return metadata if isinstance(metadata, dict) else {}


def attach_metadata(tensors: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """`tensors` as a state dict with the entries of `metadata` that are not empty, or as it is if there is none."""
    if not (metadata := {key: entry for key, entry in metadata.items() if entry}):
        return tensors
    state_dict = OrderedDict(tensors)
    vars(state_dict)["_metadata"] = metadata
    return state_dict


def validate_flat_dict(value: Any) -> None:
    message = (
        "the format holds a flat dict of dense tensors with string keys, not {}; flatten=True (--flatten) makes one"
        " from a nested value, and a .pb file holds any value"
    )
    if not isinstance(value, dict):
        raise Unsupported(message.format(_describe_value(value)))
    for key, item in value.items():
        if type(key) is not str or not (type(item) is DeferredTensor or frameworks.is_tensor(item)):
            raise Unsupported(message.format(_describe_value({key: item})))


def _describe_value(value: Any) -> str:
    leaves, structure = nests.flatten(value)
    if DeferredTensor in map(type, leaves):
        value = nests.rebuild(structure, [leaf.spec if type(leaf) is DeferredTensor else leaf for leaf in leaves])
    return codec.describe(value)


def get_tensor_spec(tensor: Any) -> Spec:
    if type(tensor) is DeferredTensor:
        return tensor.spec
    dtype_info, shape = frameworks.get_dtype_and_shape(tensor)
    return Spec(dtype_info.name, shape)


def compute_nbytes(spec: Spec) -> int | None:
    """None where the dtype and the shape do not determine the size."""
    if spec.kind != "dense" or not (itemsize := _get_itemsize(spec.dtype)):
        return None
    return itemsize * math.prod(size or 0 for size in spec.shape)


def _get_itemsize(dtype_name: str) -> int:
    """0 for strings, variants and resources. The name of a structured dtype is a Python literal."""
    if dtype_name in dtypes.BY_NAME:
        return dtypes.BY_NAME[dtype_name].itemsize
    import ast

    try:
        return dtypes.resolve(ast.literal_eval(dtype_name) if dtype_name[0] in "[{" else dtype_name).itemsize
    except ValueError, SyntaxError:
        return 0


def to_numpy(tensor: Any) -> Array:
    """A tensor of any framework as a NumPy array. A NumPy array keeps its dtype, byte order included."""
    if type(tensor) is DeferredTensor:
        return tensor.fetch()
    if type(tensor) is not np.ndarray:
        return np.asarray(frameworks.borrow_value(tensor))
    dtypes.check_metadata(tensor.dtype)
    return tensor


def map_flat_dict[T](function: Callable[[str, Any], T], value: Any) -> dict[str, T]:
    """`function(key, tensor)` for each item of a flat dict, in order. An error gains the key."""
    validate_flat_dict(value)
    results = {}
    for key, tensor in value.items():
        try:
            results[key] = function(key, tensor)
        except Error as error:
            raise nests.add_error_path(error, f"[{format_abridged(key)}]") from error.__cause__
    return results


def flatten_value(value: Any, text_as_metadata: bool) -> Any:
    """A nested value as a flat dict whose keys are the paths, joined with dots. Python's scalars become 0-d arrays.

    With `text_as_metadata`, str and None go to the text metadata, because safetensors has no dtype for them.
    """
    nests.flatten(value)  # Raises LimitExceeded for a cycle.
    flat: dict[str, Any] = {}
    for path, leaf in _iterate_leaves(value, ()):
        if not path:
            return value
        if (key := ".".join(path)) in flat:
            raise Unsupported(f"two paths flatten to the key {format_abridged(key)}")
        flat[key] = leaf
    metadata = get_metadata(value)
    text = dict(metadata.get(TEXT_METADATA_KEY, ()))
    for key, leaf in list(flat.items()):
        if text_as_metadata and (leaf is None or type(leaf) is str):
            text[key] = str(flat.pop(key))
        elif isinstance(leaf, (int, float, complex, str, bytes)):
            flat[key] = np.array(leaf, object if isinstance(leaf, bytes) else None)
    return attach_metadata(flat, metadata | {TEXT_METADATA_KEY: text})


def _iterate_leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    kind = KINDS.get(type(value))
    # The other composites have a static part, such as a shape, that their components alone would lose.
    if kind is None or (type(value) in COMPOSITES and type(value) is not Ragged):
        yield path, value
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from _iterate_leaves(child, (*path, str(key)))
    else:
        static, children = kind.split(value)
        for index, child in enumerate(children):
            label = kind.format_label(static, index).replace("[", ".").strip(".]")
            yield from _iterate_leaves(child, (*path, label))
