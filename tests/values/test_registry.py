import dataclasses
import fractions
from typing import NamedTuple

import numpy as np
import pytest
import torch

import tensorferry as ferry
from tensorferry import codec
from tensorferry.values.registry import Unregistered, register
from tensorferry.values.specs import Spec


@register
@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    observation: object
    reward: float = 0.0


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Scaled:
    amount: int

    def __post_init__(self):
        self.amount *= 10
        self.derived = "present"


register(Pair, name="tests.Pair")
register(Scaled, name="tests.Scaled")
register(
    fractions.Fraction,
    name="tests.Fraction",
    encode=fractions.Fraction.as_integer_ratio,
    decode=lambda ratio: fractions.Fraction(*ratio),
)


def test_registered_classes_round_trip():
    result = codec.decode(codec.encode([Pair(Step(np.ones(2), 1.5), fractions.Fraction(1, 3))]), to="torch")[0]
    assert (type(result), type(result.left), result.left.reward) == (Pair, Step, 1.5)
    assert isinstance(result.left.observation, torch.Tensor)
    assert result.right == fractions.Fraction(1, 3)


def test_class_may_name_itself_in_its_annotations():
    @register
    @dataclasses.dataclass
    class Chain:
        rest: Chain | None

    assert codec.decode(codec.encode(Chain(Chain(None)))) == Chain(Chain(None))


def test_post_init_runs_but_does_not_change_a_field_twice():
    result = codec.decode(codec.encode(Scaled(2)))
    assert (result.amount, result.derived) == (20, "present")


def test_registered_class_supports_spec_describe_and_out():
    step = Step(np.ones(2))
    assert codec.spec(codec.encode(step)) == Step(Spec("float64", (2,)))
    assert codec.describe(Pair(np.ones(2), 1)) == "tests.Pair(left=float64[2], right=1)"
    out = Step(np.zeros(2))
    assert codec.decode_into(out, codec.encode(step)) is out
    assert out.observation.all()
    with pytest.raises(ferry.Mismatch, match=r"\.observation"):
        codec.decode_into(Step(np.zeros(3)), codec.encode(step))


def test_unknown_class_passes_through_and_nothing_is_imported():
    data = codec.encode(Pair(1, 2)).replace(b"tests.Pair", b"os.system_")
    value = codec.decode(data)
    assert value == Unregistered("os.system_", {"left": 1, "right": 2})
    assert codec.encode(value) == data


def test_changed_or_failing_class_raises_ferry_error():
    with pytest.raises(ferry.Mismatch, match="fields"):
        codec.decode(codec.encode(Unregistered("tests.Pair", {"left": 1})))
    with pytest.raises(ferry.DecodeError, match=r"\[0\].*ZeroDivisionError"):
        codec.decode(codec.encode([Unregistered("tests.Fraction", {"state": (1, 0)})]))


def test_register_refuses_duplicates_and_unsupported_classes():
    register(Pair, name="tests.Pair")
    with pytest.raises(ferry.InvalidArgument, match="already registered"):
        register(Pair, name="tests.Other")
    with pytest.raises(ferry.InvalidArgument, match="already registered"):
        register(dataclasses.make_dataclass("Other", ["a"]), name="tests.Pair")
    with pytest.raises(ferry.InvalidArgument, match="already a value"):
        register(dict, encode=list, decode=dict)
    with pytest.raises(ferry.Unsupported, match="encode="):
        register(set)
