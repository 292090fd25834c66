"""Matching a call's arguments to an op's signature, to find the attrs that a worker cannot."""

import contextlib
import difflib
import functools
import gzip
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorferry import protos
from tensorferry.errors import InvalidArgument, Mismatch, Unsupported
from tensorferry.tf import attrs
from tensorferry.tf.handles import Handle
from tensorferry.tf.tensors import add_context, as_tensor, get_dtype_name, get_dtype_number, is_untyped
from tensorferry.values import dtypes

_messages = protos.load("op")


@functools.cache
def load_op_table() -> dict[str, Any]:
    """The OpDef of each op that TensorFlow registers. scripts/op_table.py writes the file."""
    serialized = gzip.decompress(Path(__file__).with_name("ops.binpb.gz").read_bytes())
    return {op.name: op for op in _messages.OpList.FromString(serialized).op}


def suggest_op_names(name: str) -> str:
    """A sentence that names ops like a misspelled one, or nothing."""
    by_lower_case = {known.lower(): known for known in load_op_table()}
    similar = [by_lower_case[match] for match in difflib.get_close_matches(name[:100].lower(), by_lower_case, 3, 0.8)]
    return f" Did you mean {' or '.join(similar)}?" if similar else ""


class OpCall:
    """One call of an op: `inputs` are handles and tensors, in the op's order, and `attrs` are AttrValues.

    `named` holds attrs and inputs that the signature must have; `unchecked` holds attrs that it may lack. `op_def` is
    None for an op that the table lacks.
    """

    def __init__(
        self,
        op_def: Any,
        positional: Sequence[Any],
        named: dict[str, Any],
        unchecked: Mapping[str, Any],
        outputs: int | None,
    ) -> None:
        self.attrs: dict[str, Any] = {}
        self._op: Any = op_def
        self._declared = {attr.name: attr for attr in self._op.attr} if self._op else {}
        if self._op is None:
            self._set_attrs({**named, **unchecked})
            self._bind_without_op_def(positional)
            return
        if any(arg.is_ref for arg in (*self._op.input_arg, *self._op.output_arg)):
            raise Unsupported("it works on reference variables, which a worker does not run eagerly")
        groups = self._group_inputs(positional, named)
        for attr in named.keys() - self._declared.keys():
            raise InvalidArgument(f"it has no attr {attr!r}; it has {', '.join(self._declared) or 'none'}")
        self._set_attrs({**named, **unchecked})
        self._bind_inputs(groups)
        self._complete_attrs(outputs)

    @property
    def returns_list(self) -> bool:
        """Whether the number of outputs depends on an attr."""
        return self._op is not None and any(map(_is_list, self._op.output_arg))

    def get_output_dtypes(self, count: int) -> list[int]:
        """The DataType of each of the `count` outputs that the worker made, or 0 where the op table lacks it."""
        numbers: list[int] = []
        for arg in self._op.output_arg if self._op else ():
            if arg.type_list_attr:
                numbers += self._get_attr(arg.type_list_attr).list.type
            else:
                repeats = min(self._get_attr(arg.number_attr).i, count + 1) if arg.number_attr else 1
                numbers += [arg.type or self._get_attr(arg.type_attr).type] * repeats
        return numbers if len(numbers) == count else [0] * count

    def _get_attr(self, attr: str) -> Any:
        return self.attrs[attr] if attr in self.attrs else self._declared[attr].default_value

    def _set_attrs(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            with add_context(f"attr {name!r}"):
                if not (isinstance(name, str) and name.isascii()):
                    raise InvalidArgument("its name must be ASCII text")
                declared = self._declared.get(name)
                self.attrs[name] = attrs.make_attr(declared.type if declared else attrs.infer_attr_type(value), value)

    def _bind_without_op_def(self, positional: Sequence[Any]) -> None:
        """Most ops call their first input's dtype `T` and a list's length `N`. Workers ignore unknown attrs."""
        flattened = (item for value in positional for item in (value if _contains_handles(value) else [value]))
        self.inputs = [value if isinstance(value, Handle) else as_tensor(value) for value in flattened]
        if self.inputs:
            self.attrs.setdefault("T", _messages.AttrValue(type=_get_dtype_number(self.inputs[0])))
            self.attrs.setdefault("N", _messages.AttrValue(i=len(self.inputs)))

    def _group_inputs(self, positional: Sequence[Any], named: dict[str, Any]) -> list[list[Any]]:
        """The values for each of the op's inputs. An op's only list may be spread among the other arguments."""
        args = self._op.input_arg
        keywords = {arg.name: named.pop(arg.name) for arg in args if arg.name in named}
        remaining, values = [arg for arg in args if arg.name not in keywords], list(positional)
        lists = [index for index, arg in enumerate(remaining) if _is_list(arg)]
        if len(lists) == 1 and len(values) >= len(remaining):
            index, extra_count = lists[0], len(values) - len(remaining)
            if extra_count or not isinstance(values[index], (list, tuple)):
                values[index : index + extra_count + 1] = [values[index : index + extra_count + 1]]
        if len(values) != len(remaining):
            names = ", ".join(arg.name for arg in args)
            raise InvalidArgument(f"it takes {len(args)} inputs ({names}), not {len(values) + len(keywords)}")
        keywords.update(zip((arg.name for arg in remaining), values, strict=True))
        for arg in args:
            if _is_list(arg) and not isinstance(keywords[arg.name], (list, tuple)):
                raise InvalidArgument(f"input {arg.name!r} is a list of tensors")
        return [list(keywords[arg.name]) if _is_list(arg) else [keywords[arg.name]] for arg in args]

    def _bind_inputs(self, groups: list[list[Any]]) -> None:
        args = self._op.input_arg
        slots = [(arg, group, index) for arg, group in zip(args, groups, strict=True) for index in range(len(group))]
        # Python's scalars come last, so that they take the dtype of the tensors beside them.
        for arg, group, index in sorted(slots, key=lambda slot: is_untyped(slot[1][slot[2]])):
            with add_context(f"input {arg.name!r}"):
                expected = self._get_expected_dtype(arg, index)
                if not isinstance(group[index], Handle):
                    group[index] = self._as_tensor(group[index], arg, expected)
                actual = _get_dtype_number(group[index])
                if expected and actual != expected:
                    raise Mismatch(f"it is {get_dtype_name(actual)}, and {get_dtype_name(expected)} is needed")
                if arg.type_attr:
                    self.attrs[arg.type_attr] = _messages.AttrValue(type=actual)
        for arg, group in zip(args, groups, strict=True):
            if arg.number_attr:
                self._infer_attr(arg, arg.number_attr, _messages.AttrValue(i=len(group)))
            elif arg.type_list_attr:
                self._infer_attr(
                    arg, arg.type_list_attr, _messages.AttrValue(list={"type": map(_get_dtype_number, group)})
                )
        self.inputs = [value for group in groups for value in group]

    def _get_expected_dtype(self, arg: Any, index: int) -> int:
        """The DataType that an input must have, according to the attrs known so far; or 0."""
        if arg.type_list_attr in self.attrs:
            dtype_numbers = self.attrs[arg.type_list_attr].list.type
            return int(dtype_numbers[index]) if index < len(dtype_numbers) else 0
        return int(self.attrs[arg.type_attr].type if arg.type_attr in self.attrs else arg.type)

    def _as_tensor(self, value: Any, arg: Any, expected: int) -> Any:
        if not expected and arg.type_attr and is_untyped(value):
            # As in TensorFlow, an attr's default is only preferred.
            with contextlib.suppress(InvalidArgument):
                return as_tensor(value, dtypes.BY_TF_ENUM.get(self._get_attr(arg.type_attr).type))
        return as_tensor(value, dtypes.BY_TF_ENUM.get(expected))

    def _infer_attr(self, arg: Any, attr: str, value: Any) -> None:
        if self.attrs.setdefault(attr, value) != value:
            raise Mismatch(f"the list {arg.name!r} does not agree with attr {attr!r}")

    def _complete_attrs(self, outputs: int | None) -> None:
        missing = [a for a in self._op.attr if a.name not in self.attrs and not a.HasField("default_value")]
        results = self._op.output_arg
        if outputs is not None and len(results) == 1:
            for attr in [attr for attr in missing if attr.name == results[0].number_attr]:
                self._set_attrs({attr.name: outputs})
                missing.remove(attr)
        if missing:
            raise InvalidArgument(f"it needs {', '.join(f'the attr {a.name}= ({a.type})' for a in missing)}")


def _is_list(arg: Any) -> bool:
    return bool(arg.number_attr or arg.type_list_attr)


def _contains_handles(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(item, Handle) for item in value)


def _get_dtype_number(value: Any) -> int:
    return value.get_dtype_number() if isinstance(value, Handle) else get_dtype_number(value)
