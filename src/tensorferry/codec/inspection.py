"""Value metadata: `spec` and `describe`."""

from collections.abc import Iterable
from itertools import islice, repeat
from typing import Any

from tensorferry import frameworks
from tensorferry.codec import decoding
from tensorferry.codec.encoding import is_tensor_proto
from tensorferry.codec.nest import layouts, payloads
from tensorferry.codec.nest.layouts import Layout
from tensorferry.codec.tensor_proto import reader, tensors
from tensorferry.codec.tensor_proto.debug_strings import MAX_LENGTH, format_variant
from tensorferry.codec.tensor_proto.tensors import DecodeBudget
from tensorferry.errors import DecodeError, Error
from tensorferry.frameworks.leaves import to_root
from tensorferry.values import dtypes, nests, registry
from tensorferry.values.composites import Composite, IndexedSlices, Ragged, Sparse, validate_sizes
from tensorferry.values.kinds import COMPOSITES, CONSTANTS, DICT, KINDS, LIST, ORDERED_DICT, SCALARS, TUPLE
from tensorferry.values.specs import Spec
from tensorferry.values.text import escape_unprintable, format_abridged
from tensorferry.values.variants import Opaque, OptionalValue, TensorList, Variants, Wrapped

# A description fits a line or two of a log, whatever it describes.
_MAX_DESCRIPTION = 200
_MAX_SHOWN_ITEMS = 4
_MAX_SHOWN_LEVELS = 3
_BRACKETS = {DICT: ("{", "}"), ORDERED_DICT: ("{", "}"), LIST: ("[", "]"), TUPLE: ("(", ")")}

_SCALAR_VARIANT = Spec("variant", ())


def spec(value: Any) -> Any:
    """`value` with a `Spec` in place of each tensor. Bytes or a TensorProto message stand for the value they encode."""
    if isinstance(value, (bytes, bytearray, memoryview)) or is_tensor_proto(value):
        view = decoding.to_message_view(value).toreadonly()
        if (layout := layouts.locate(view, len(view))) is not None:
            return decoding.rebuild_nest(layout, _get_payload_specs(layout, view[len(layout.header) :]), SPEC_JOINS)
        tensor = tensors.open_tensor(view)
        if dtype_info := dtypes.BY_TF_ENUM.get(tensor.tf_enum):
            return Spec(dtype_info.name, tensor.shape)
        if tensor.shape:
            return Spec(tensors.OPAQUE_DTYPES[tensor.tf_enum], tensor.shape)
        value = reader.read(view, DecodeBudget(len(view)))
    leaves, structure = frameworks.flatten(to_root(value))
    return nests.rebuild(structure, nests.map_leaves(_get_leaf_spec, structure, leaves), SPEC_JOINS)


def _get_payload_specs(layout: Layout, region: memoryview) -> list[Any]:
    specs: list[Any] = []
    for run in layout.table.runs:
        if run.code in payloads.CONSTANT_CODES:
            specs += layouts.load(payloads.Table([run], run.count, len(region)), region)
        elif run.dtype is None:
            specs += [Spec(tensors.OPAQUE_DTYPES.get(run.code, "string"), run.shape)] * run.count
        else:
            specs += [Spec(dtypes.BY_NUMPY[run.dtype].name, run.shape)] * run.count
    return specs


def _get_leaf_spec(leaf: Any) -> Any:
    if type(leaf) in CONSTANTS:
        return Spec(leaf.dtype, leaf.shape) if type(leaf) is Opaque else leaf
    dtype_info, shape = frameworks.get_dtype_and_shape(leaf)
    return Spec(dtype_info.name, shape)


def _validate_components(parts: Iterable[Any], min_rank: int) -> list[Spec]:
    specs = list(parts)
    if not all(type(part) is Spec and len(part.shape) >= min_rank for part in specs):
        raise DecodeError("a composite's component is not a tensor of the rank that it needs")
    return specs


def _make_ragged_spec(static: Any, parts: Iterable[Any]) -> Spec:
    values, splits = _validate_components(parts, 1)
    length = None if static[0] is None else validate_sizes(static[:1], "uniform_row_length")[0]
    return Spec(values.dtype, ((splits.shape[0] or 1) - 1, length, *values.shape[1:]), "ragged")


def _make_slices_spec(static: Any, parts: Iterable[Any]) -> Spec:
    values, _ = _validate_components(parts, 1)
    shape = (None, *values.shape[1:]) if static[0] is None else validate_sizes(static[0], "a shape")
    return Spec(values.dtype, shape, "indexed_slices")


SPEC_JOINS: nests.Joins = {
    **{KINDS[cls]: lambda static, parts: _SCALAR_VARIANT for cls in (Composite, TensorList, OptionalValue, Wrapped)},
    KINDS[Ragged]: _make_ragged_spec,
    KINDS[Sparse]: lambda shape, parts: Spec(
        _validate_components(parts, 1)[1].dtype, validate_sizes(shape, "a shape"), "sparse"
    ),
    KINDS[IndexedSlices]: _make_slices_spec,
    KINDS[Variants]: lambda shape, items: Spec("variant", validate_sizes(shape, "a shape")),
    registry.CLASS: registry.join_specs,
}


def describe(value: Any) -> str:
    """One short line about any object. For a composite it is TensorFlow's DebugString."""
    try:
        if frameworks.is_composite(value):
            value = frameworks.to_composite(value)
        if type(value) in COMPOSITES:
            return _truncate(format_variant(frameworks.borrow_value(value)), MAX_LENGTH)
    except Error:
        pass
    return _truncate(_format_value(to_root(value), _MAX_SHOWN_LEVELS), _MAX_DESCRIPTION)


def _truncate(text: str, limit: int) -> str:
    # Names come from outside, and a description goes to terminals and logs.
    text = escape_unprintable(text[: limit + 1])
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _format_value(value: Any, levels: int) -> str:
    if type(value) in SCALARS:
        return format_abridged(value[:_MAX_DESCRIPTION] if isinstance(value, (str, bytes)) else value)
    if type(value) is Opaque:
        return f"{Spec(value.dtype, value.shape)} {value.type_name[:_MAX_DESCRIPTION]}".rstrip()
    if type(value) in CONSTANTS or type(value) is Spec:
        return format_abridged(value)
    kind = registry.find_kind(type(value))
    try:
        if kind is None or type(value) in (Ragged, Sparse, IndexedSlices):
            return repr(spec([value])[0])
        static, items = kind.split(value)
    except Error:
        return f"<{type(value).__qualname__}>"
    opening, closing = _BRACKETS.get(kind, (f"{kind.name}(", ")"))
    labels: Iterable[str] = repeat("")
    if kind is DICT or kind is ORDERED_DICT:
        # `split` also gives a state dict's `_metadata`, which is not shown.
        labels, items = (f"{format_abridged(key)}: " for key in static), value.values()
    elif kind is registry.CLASS:
        opening, labels = f"{static[0]}(", (f"{name}=" for name in registry.parse_static(static)[0])
    entries = islice(zip(labels, items, strict=False), _MAX_SHOWN_ITEMS if levels else 0)
    shown = [label + _format_value(item, levels - 1) for label, item in entries]
    if len(shown) < len(items):
        shown.append(f"... {len(items) - len(shown)} more" if shown else "...")
    return opening + ", ".join(shown) + closing
