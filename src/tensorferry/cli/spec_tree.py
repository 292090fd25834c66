"""A value's spec as a tree of plain data: dtypes, shapes and sizes."""

from collections.abc import Iterator
from typing import Any

from tensorferry import codec
from tensorferry.files.flat_dicts import DeferredTensor, compute_nbytes
from tensorferry.values.kinds import KINDS
from tensorferry.values.registry import CLASS, Unregistered
from tensorferry.values.specs import Spec

# Always `type` and `bytes`; `dtype` and `shape` for a tensor, `children` for a container, `value` for a scalar.
type Node = dict[str, Any]


def build_tree(spec: Any) -> Node:
    """Convert the result of `ferry.spec`. `bytes` is None where dtype and shape do not determine it."""
    if type(spec) is DeferredTensor:
        spec = spec.spec
    if type(spec) is Spec:
        return {"type": spec.kind, "dtype": spec.dtype, "shape": list(spec.shape), "bytes": compute_nbytes(spec)}
    if type(spec) is Unregistered:
        name, items = spec.name, [(f".{field}", item) for field, item in spec.fields.items()]
    elif kind := KINDS.get(type(spec)):
        static, parts = kind.split(spec)
        name = static[0] if kind is CLASS else kind.name
        items = [(kind.format_label(static, index), part) for index, part in enumerate(parts)]
    else:
        return {"type": type(spec).__name__, "value": codec.describe(spec), "bytes": None}
    children = [{"key": key, **build_tree(item)} for key, item in items]
    return {"type": name, "bytes": sum(child["bytes"] or 0 for child in children), "children": children}


def walk_tree(node: Node, depth: int = 0) -> Iterator[tuple[int, Node]]:
    """Yield `(depth, node)` in pre-order."""
    yield depth, node
    for child in node.get("children", ()):
        yield from walk_tree(child, depth + 1)
