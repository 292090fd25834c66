import cupy
import jax
import numpy as np
import pytest
import torch

import tensorferry as ferry
from tensorferry.values import dtypes
from tests.support import make_random_bytes


@pytest.mark.parametrize("name", [dtype_info.name for dtype_info in dtypes.ALL if dtype_info.in_jax])
def test_every_dtype_round_trips_through_jax_gpu(client, name):
    dtype_info = dtypes.BY_NAME[name]
    raw = make_random_bytes(96_000)
    array = (
        (raw & 1 if dtype_info.kind == "bool" or dtype_info.bits < 8 else raw).view(dtype_info.numpy).reshape(20, -1).T
    )
    with jax.enable_x64(True):
        placed = client.get(client.put(array), to="jax")
        assert placed.device.platform == "gpu" and np.asarray(placed).tobytes() == array.tobytes()
        assert client.get(client.put(jax.device_put(array))).tobytes() == array.tobytes()


def test_jax_keeps_its_own_copy_and_its_device():
    array = ferry.empty(1 << 24)
    array[:] = 1
    placed = ferry.convert(array, to="jax", device="cuda:0")
    array[:] = 2
    assert placed.device.platform == "gpu" and (placed == 1).all()
    assert ferry.convert(placed, to="jax", copy=True).device == placed.device
    assert ferry.convert(placed, to="jax", device="cpu").device.platform == "cpu"
    for value, to in ((placed, "numpy"), (array, "jax")):
        with pytest.raises(ferry.CopyRequired):
            ferry.convert(value, to=to, copy=False)


def test_torch_and_jax_exchange_gpu_tensors():
    tensor = torch.arange(200, device="cuda").bfloat16()
    doubled = ferry.convert(ferry.convert(tensor, to="jax") * 2, to="torch", device="cuda")
    assert torch.equal(doubled, tensor * 2)


def test_cupy_array_is_read_by_dlpack(client):
    array = np.arange(120_000, dtype=np.float32).reshape(300, 400)
    np.testing.assert_array_equal(client.get(client.put(cupy.asarray(array).T[::2])), array.T[::2])
    with pytest.raises(ferry.CopyRequired):
        ferry.copy_into(cupy.zeros(3), np.ones(3))
