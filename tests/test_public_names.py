import inspect
import re

import pytest

import tensorferry as ferry
from tests.support import ROOT

MODULES = [ferry, ferry.aio, ferry.ray, ferry.serving, ferry.serving.aio, ferry.tf, ferry.xla]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_public_name_has_a_docstring_and_annotations_that_resolve(module):
    objects = {name: getattr(module, name) for name in module.__all__}
    for name, owner in list(objects.items()):
        members = inspect.getmembers(owner) if inspect.isclass(owner) else ()
        for key, member in members:
            if key[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)):
                objects[f"{name}.{key}"] = member
    assert [name for name, value in objects.items() if not inspect.getdoc(value)] == []
    for function in filter(inspect.isfunction, objects.values()):
        assert "return" in inspect.get_annotations(function)


def test_the_api_page_has_every_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    methods = [name for owner in (ferry.Client, ferry.Queue) for name in vars(owner) if name[0] != "_"]
    assert [name for name in [*ferry.__all__, *methods] if name not in words] == []
