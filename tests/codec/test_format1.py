"""Bytes of nest format 1 must always decode."""

from pathlib import Path

import pytest

import tensorferry as ferry
from tensorferry.codec.nest import layouts
from tests.codec.format1.samples import make_samples
from tests.codec.support import assert_same

FILES = {path.stem: path.read_bytes() for path in Path(__file__).with_name("format1").glob("*.pb")}


@pytest.mark.parametrize(("name", "expected"), make_samples().items(), ids=make_samples())
def test_released_file_decodes_to_its_value(name, expected):
    assert_same(ferry.decode(FILES[name]), expected)
    assert_same(ferry.spec(FILES[name]), ferry.spec([expected])[0])


def test_released_files_cover_every_container_kind():
    numbers = set()
    for data in FILES.values():
        pending = [layouts.locate(memoryview(data), len(data)).tree.structure]
        for kind, _, children in filter(None, pending):
            numbers.add(kind.number)
            pending += children if isinstance(children, tuple) else ()
    assert numbers == {*range(1, 14)}
