"""Making and reading each framework's tensors with that framework alone, so that no test trusts the code it checks."""

import ctypes
import warnings

import jax
import numpy as np
import tensorflow as tf
import torch

from tensorferry.values import dtypes
from tensorferry.values.arrays import empty

FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow")
TYPES = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array, "tensorflow": tf.Tensor}


def has_dtype(framework, name):
    if framework == "torch":
        return isinstance(getattr(torch, name, None), torch.dtype)
    if framework == "jax":
        return hasattr(jax.numpy, name)
    return framework == "numpy" or hasattr(tf.dtypes, name) or hasattr(tf.dtypes.experimental, name)


def make_sample(name, shape=(64,), seed=0):
    """An aligned array of random bits, NaNs with payloads included."""
    dtype, random, array = dtypes.BY_NAME[name], np.random.default_rng(seed), empty(shape, name)
    if name == "string":
        array.flat = [random.bytes(index % 5) + b"\0" for index in range(array.size)]
    else:
        limit = 2 if name == "bool" else 2 ** min(dtype.bits, 8)
        array.reshape(-1).view(np.uint8)[:] = random.integers(0, limit, array.nbytes)
    return array


def make_native(framework, array):
    """A tensor of the framework with the bits of `array`, in memory of the framework's own."""
    dtype = dtypes.BY_NUMPY[array.dtype]
    if framework == "jax":
        return jax.numpy.array(array, copy=True).block_until_ready()
    if framework == "tensorflow":
        return tf.convert_to_tensor(array)
    if framework == "numpy":
        return array
    if dtype.quantized:
        with warnings.catch_warnings(action="ignore"):
            return torch._make_per_tensor_quantized_tensor(torch.tensor(array.view(dtype.plain)), 1.0, 0)
    tensor = torch.empty(array.shape, dtype=getattr(torch, dtype.name))
    ctypes.memmove(tensor.data_ptr(), array.tobytes(), array.nbytes)
    return tensor


def get_pointer(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.data_ptr()
    if isinstance(tensor, jax.Array):
        return tensor.unsafe_buffer_pointer()
    if isinstance(tensor, tf.Tensor):
        tensor = tf.reshape(tensor, [-1]).__array__()
    return tensor.ctypes.data


def read_content(tensor):
    """Its dtype's name, its shape, and its bytes or strings."""
    shape = tuple(tensor.shape)
    if isinstance(tensor, torch.Tensor):
        dense = tensor.contiguous()
        return str(tensor.dtype).removeprefix("torch."), shape, ctypes.string_at(dense.data_ptr(), dense.nbytes)
    array = tf.reshape(tensor, [-1]).numpy() if isinstance(tensor, tf.Tensor) else np.asarray(tensor)
    if array.dtype == object:
        return "string", shape, array.ravel().tolist()
    return (getattr(tensor.dtype, "names", None) or [tensor.dtype.name])[0], shape, array.tobytes()
