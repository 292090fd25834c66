import asyncio

import numpy as np
import pytest
import torch

import tensorferry as ferry
from tensorferry.values import dtypes
from tests.support import make_random_bytes

DTYPES = [dtype_info.name for dtype_info in dtypes.ALL if dtype_info.in_torch and not dtype_info.quantized]
LAYOUTS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[1::2, 3:],
    "scalar": lambda x: x[2, 5],
    "empty": lambda x: x[:0],
}


def make_random_bits(name, shape=(300, 400)):
    """An array of any bit patterns that the dtype allows, and the same on the GPU, made without tensorferry."""
    dtype_info = dtypes.BY_NAME[name]
    raw = make_random_bytes(np.prod(shape) * dtype_info.itemsize).reshape(shape[0], -1)
    if dtype_info.kind == "bool" or dtype_info.bits < 8:
        raw &= 1
    return raw.view(dtype_info.numpy), torch.from_numpy(raw).cuda().view(getattr(torch, name))


def get_bits(tensor):
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).cpu().numpy()
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    start = tensor.storage_offset() * tensor.itemsize if tensor.numel() else 0
    return np.ndarray(tensor.shape, f"V{tensor.itemsize}", whole, start, strides).tobytes()


def make_model():
    layers = torch.nn.Sequential(torch.nn.Embedding(500, 96), torch.nn.BatchNorm1d(96), torch.nn.Linear(96, 500))
    layers[2].weight = layers[0].weight
    return layers.cuda().bfloat16()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_and_layout_uploads_and_downloads(name, layout):
    array, tensor = (LAYOUTS[layout](each) for each in make_random_bits(name))
    down = ferry.convert(tensor)
    assert (down.dtype, down.shape, down.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert ferry.encode(tensor) == ferry.encode(array)
    up = ferry.convert(array, to="torch", device="cuda")
    assert (up.is_cuda, up.dtype, up.shape, get_bits(up)) == (True, tensor.dtype, tensor.shape, array.tobytes())
    target = LAYOUTS[layout](torch.zeros(300, 400 * tensor.itemsize, dtype=torch.uint8).cuda().view(tensor.dtype))
    ferry.copy_into(target, array)
    assert get_bits(target) == array.tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", [lambda x: x.conj(), lambda x: x.conj().imag], ids=["conjugate", "negation"])
def test_lazy_views_are_read_and_written_as_their_values(client, view, layout):
    array = np.arange(1, 240_001, dtype=np.float32).view(np.complex64).reshape(300, 400)
    source = torch.from_numpy(array).cuda()
    expected = np.asarray(LAYOUTS[layout](view(array)))
    handle = client.put(LAYOUTS[layout](view(source)))
    np.testing.assert_array_equal(client.get(handle), expected)
    target = torch.zeros_like(source)
    client.get(handle, out=LAYOUTS[layout](view(target)))
    np.testing.assert_array_equal(LAYOUTS[layout](view(target.cpu().numpy())), expected)


def test_broadcast_is_read_and_written_only_with_values_that_agree():
    repeated = torch.arange(4, device="cuda").expand(3, 4)
    assert ferry.convert(repeated).tolist() == [[0, 1, 2, 3]] * 3
    with pytest.raises(ferry.InvalidArgument, match="overlap"):
        ferry.copy_into(repeated, np.arange(12).reshape(3, 4))
    assert not ferry.copy_into(repeated, np.zeros((3, 4), np.int64)).any()


@pytest.mark.parametrize(
    "name", [dtype_info.name for dtype_info in dtypes.ALL if dtype_info.in_torch and dtype_info.quantized]
)
def test_quantized_tensors_upload_and_download(name):
    numbers = torch.arange(12.0).reshape(3, 4)
    tensor = torch.quantize_per_tensor(numbers.cuda(), 1.0, 0, getattr(torch, name))
    down = ferry.convert(tensor.T)
    assert down[name].tolist() == numbers.T.tolist()
    assert ferry.convert(down, to="torch", device="cuda").dequantize().tolist() == numbers.T.tolist()
    ferry.copy_into(tensor, down.reshape(3, 4))
    assert tensor.dequantize().tolist() == numbers.T.reshape(3, 4).tolist()
    scaled = torch.quantize_per_tensor(numbers.cuda(), 0.5, 0, getattr(torch, name))
    assert ferry.convert(scaled).dequantize().tolist() == numbers.tolist()
    scaled = torch.quantize_per_tensor(numbers.cuda(), 0.5, 0, getattr(torch, name))
    with pytest.raises(ferry.Unsupported, match="scale"):
        ferry.copy_into({"first": (first := torch.zeros(1)), "scaled": scaled}, {"first": first + 1, "scaled": tensor})
    assert not first.any()


def test_staging_is_pinned_and_nothing_is_shared():
    tensor = torch.arange(1000.0, device="cuda", requires_grad=True)
    assert torch.from_numpy(ferry.convert(tensor)).is_pinned()
    assert ferry.convert(tensor, to="torch") is tensor
    copy = ferry.convert(tensor, to="torch", copy=True)
    assert copy.is_cuda and copy.data_ptr() != tensor.data_ptr() and torch.equal(copy, tensor)
    with pytest.raises(ferry.CopyRequired):
        ferry.convert(tensor, copy=False)
    with pytest.raises(ferry.CopyRequired):
        ferry.convert(np.ones(3), to="torch", device="cuda", copy=False)


@pytest.mark.parametrize("stream", [torch.cuda.current_stream, torch.cuda.Stream])
def test_copy_waits_for_work_on_current_stream(client, stream):
    with torch.cuda.stream(stream()):
        tensor = torch.zeros(1 << 22, device="cuda")
        torch.cuda._sleep(200_000_000)
        handle = client.put(tensor.add_(7))
        torch.cuda._sleep(200_000_000)
        client.get(handle, out=tensor.fill_(1))
        assert (tensor == 7).all()


@pytest.mark.parametrize("stream", [torch.cuda.current_stream, torch.cuda.Stream])
def test_async_calls_use_callers_stream(server, stream):
    async def main():
        async with ferry.aio.connect(server.address) as client:
            with torch.cuda.stream(stream()):
                tensor = torch.zeros(1 << 22, device="cuda")
                torch.cuda._sleep(200_000_000)
                handle = await client.put(tensor.add_(7))
                assert (await client.get(handle) == 7).all()
                torch.cuda._sleep(200_000_000)
                await client.get(handle, out=tensor.fill_(1))
                assert (tensor == 7).all()

    asyncio.run(main())


def test_get_out_loads_cuda_weights(client):
    source, target = make_model(), make_model()
    handle = client.put(source.state_dict())
    assert len(ferry.encode(source.state_dict())) < 1.1 * source[0].weight.nbytes, "tied weights travel once"
    version = target[0].weight._version
    client.get(handle, out=target.state_dict())
    assert target[0].weight._version > version
    for state in (target.state_dict(), client.get(handle, to="torch", device="cuda")):
        torch.testing.assert_close(state, source.state_dict(), rtol=0, atol=0)


def test_refused_out_is_untouched(client):
    out = {"a": torch.zeros(100_000, device="cuda"), "b": torch.zeros(3, device="cuda")}
    with pytest.raises(ferry.Mismatch):
        client.get(client.put({"a": np.ones(100_000, np.float32), "b": np.ones(4, np.float32)}), out=out)
    tied = {"a": out["a"], "b": out["a"].detach()}
    with pytest.raises(ferry.Mismatch):
        client.get(client.put({"a": np.ones(100_000, np.float32), "b": np.full(100_000, 2, np.float32)}), out=tied)
    assert not out["a"].any()


def test_queues_and_casts_take_gpu_tensors(client):
    queue = client.queue(f"gpu-{client.transport}")
    items = [torch.full((size,), size, device="cuda") for size in (5, 5, 5, 70_000)]
    queue.put_many(items, cast={"int64": "int32"})
    back = queue.get_many(4, to="torch", device="cuda:0")
    torch.testing.assert_close(back, [item.int() for item in items])


def test_sparse_and_jagged_tensors_round_trip(client):
    dense = torch.tensor([[0, 1.5, 0], [2, 0, 3]], device="cuda")
    for sparse in (dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse(1)):
        back = client.get(client.put(sparse), to="torch", device="cuda")
        assert back.is_cuda and torch.equal(back.to_dense(), dense)
    jagged = torch.nested.nested_tensor([dense, dense[:1]], layout=torch.jagged)
    for value in (jagged, {"in a nest": jagged}):
        back = client.get(client.put(value), to="torch", device="cuda")
        back = back["in a nest"] if isinstance(back, dict) else back
        torch.testing.assert_close((back.values(), back.offsets()), (jagged.values(), jagged.offsets()))


def test_default_device_does_not_affect_results():
    with torch.device("cuda"):
        for name in ("float32", "bfloat16"):
            assert ferry.decode(ferry.encode(make_random_bits(name)[0]), to="torch").is_cpu


def test_tensor_over_4_gib_round_trips(client):
    tensor = torch.arange((1 << 29) + 5, device="cuda")
    out = torch.zeros_like(tensor)
    client.get(client.put(tensor), out=out)
    assert torch.equal(out, tensor)
