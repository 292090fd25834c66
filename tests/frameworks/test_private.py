"""A framework release that moves a private name costs speed or one feature."""

import ast
import contextlib
import importlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.data import default_collate

import tensorferry as ferry
from tensorferry.frameworks.torch.batches import collate_samples
from tensorferry.memory.buffers import allocate
from tests.frameworks.natives import TYPES, make_native, make_sample, read_content

PACKAGE = Path(ferry.frameworks.__file__).parent
PRIVATE_PATHS = [
    (file.parent.name, path)
    for file in sorted(PACKAGE.glob("*/private.py"))
    for path in re.findall(r'import_private\("(.+)"\)', file.read_text())
]


@contextlib.contextmanager
def hide_private_name(framework, path):
    """Import `private.py` as if the framework had moved `path`. The framework's own code still finds it."""
    private = importlib.import_module(f"tensorferry.frameworks.{framework}.private")
    resolve_name = importlib.import_module("pkgutil").resolve_name
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pkgutil.resolve_name", lambda name: resolve_name(f"{name}_moved" if name == path else name))
        importlib.reload(private)
    try:
        yield
    finally:
        importlib.reload(private)


@pytest.mark.parametrize(("framework", "path"), PRIVATE_PATHS)
def test_dense_conversion_works_without_private_name(framework, path):
    with hide_private_name(framework, path):
        for name in ("float32", "bfloat16", "bool"):
            array = make_sample(name, (4, 6))
            result = ferry.decode(ferry.encode({"x": make_native(framework, array)}), to=framework)["x"]
            assert isinstance(result, TYPES[framework])
            assert read_content(result) == read_content(ferry.convert(result)) == read_content(array)
        samples = [torch.ones(2), torch.zeros(2)]
        assert torch.equal(collate_samples(samples, allocate), default_collate(samples))


def test_jax_shares_memory_without_private_device_put():
    array = make_sample("int32")
    with hide_private_name("jax", "jax._src.interpreters.pxla:batched_device_put"):
        result = ferry.convert(array, "jax", copy=False, device="cpu")
    assert (result.unsafe_buffer_pointer(), result.device) == (array.ctypes.data, jax.devices()[0])


def test_feature_without_private_name_raises_with_that_name():
    with hide_private_name("torch", "torch:Tensor._values"), pytest.raises(ferry.Unsupported, match=r"Tensor\._values"):
        ferry.encode(torch.eye(2).to_sparse())
    with hide_private_name("tensorflow", "tensorflow.python.framework.ops:EagerTensor"):
        with pytest.raises(ferry.CopyRequired, match="EagerTensor"):
            ferry.convert(make_sample("int32"), "tensorflow", copy=False)
        assert ferry.copy_into(tf.Variable([0.0]), np.ones(1, "f4")).numpy() == 1


def test_private_names_appear_only_in_private_modules():
    assert {framework for framework, _ in PRIVATE_PATHS} == {"jax", "tensorflow", "torch"}
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"[. ]_[a-z]|tensorflow\.(python|core)", ast.unparse(node)), file
            elif isinstance(node, ast.Attribute) and file.name != "private.py":
                assert not re.match(r"_[a-zA-Z]", node.attr) or ast.unparse(node.value) == "self", (file, node.attr)
