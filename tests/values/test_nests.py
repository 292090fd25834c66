import pytest

import tensorferry as ferry
from tensorferry.values import nests, pairing
from tensorferry.values.composites import Ragged

VALUE = {"layer.3": [1, (2, {})], 4: Ragged([7], [0, 1]), "end": None}
PATHS = ["['layer.3'][0]", "['layer.3'][1][0]", "[4].values", "[4].row_splits", "['end']"]


def test_format_leaf_path_names_each_leaf():
    leaves, structure = nests.flatten(VALUE)
    assert [nests.format_leaf_path(structure, index) for index in range(len(leaves))] == PATHS


def test_error_gains_the_path_of_its_leaf():
    def refuse_two(leaf):
        if leaf == 2:
            raise ferry.CastError("no")

    leaves, structure = nests.flatten(VALUE)
    with pytest.raises(ferry.CastError, match=r"^at \['layer.3'\]\[1\]\[0\]: no$"):
        nests.map_leaves(refuse_two, structure, leaves)


def test_align_returns_targets_in_value_order():
    _, structure = nests.flatten({"a": 1, "b": [2]})
    assert pairing.align(structure, {"b": ("B",), "a": "A"}) == ["A", "B"]


def test_flatten_counts_repeated_containers_toward_limit():
    value = [0] * 4097
    with pytest.raises(ferry.LimitExceeded):
        nests.flatten([value] * 4097)
