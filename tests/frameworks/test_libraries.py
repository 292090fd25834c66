"""The real objects of training libraries: each comes back whole, or is refused."""

import contextlib
import dataclasses
import os
import subprocess
import sys

import flax
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pandas as pd
import pint
import pyarrow as pa
import pytest
import tensordict
import tensorflow as tf
import tokenizers
import torch
import transformers
from flax import nnx
from torchao import quantization
from transformers.modeling_outputs import CausalLMOutputWithPast

import tensorferry as ferry
from tensorferry import codec
from tests.codec.support import scatter_value
from tests.frameworks.natives import get_pointer, read_content

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(scope="module")
def client():
    with ferry.Server() as server, ferry.connect(server.address) as client:
        yield client


@pytest.fixture(params=["codec", "convert", "store", "queue"])
def transfer(request):
    if request.param == "codec":
        return lambda value, to: ferry.decode(ferry.encode(value), to=to)
    if request.param == "convert":
        return lambda value, to: ferry.convert(value, to, copy=True)
    client = request.getfixturevalue("client")
    if request.param == "store":
        return lambda value, to: client.get(client.put(value), to=to)

    def transfer_by_queue(value, to):
        queue = client.queue("values")
        queue.put(value)
        return queue.get(to=to, timeout=10)

    return transfer_by_queue


def assert_same_jax_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(one) == jax.typeof(other) and np.all(one == other)


@flax.struct.dataclass
class Cache:
    keys: object
    size: object = flax.struct.field(pytree_node=False, default=1)


@jax.tree_util.register_pytree_node_class
class Tagged:
    def __init__(self, value, tag):
        self.value, self.tag = value, tag

    def tree_flatten(self):
        return (self.value,), self.tag

    @classmethod
    def tree_unflatten(cls, tag, children):
        return cls(*children, tag)


def test_jax_training_state_round_trips(transfer):
    parameters = {"dense": {"w": jnp.ones((2, 3), jnp.bfloat16)}, "b": jnp.zeros(3)}
    optimizers = [
        optax.adamw(1e-3),
        optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9),
        optax.MultiSteps(optax.adafactor(1e-3), 2),
        optax.multi_transform({"a": optax.adam(1.0), "b": optax.set_to_zero()}, {"dense": "a", "b": "b"}),
    ]
    value = [
        [optimizer.init(parameters) for optimizer in optimizers],
        nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(1)))),
        flax.core.freeze(parameters),
        Cache(jnp.ones(2), (jnp.bfloat16, 1.5, None)),
        (jax.random.key(0), jax.random.split(jax.random.key(1, impl="rbg"))),
        (jnp.asarray(0.5), jnp.full((2, 2), 3), jnp.float32(0.5)),
    ]
    result = transfer(value, "jax")
    assert_same_jax_tree(result, value)
    assert (result[-1][0] * parameters["dense"]["w"]).dtype == jnp.bfloat16


def test_contexts_that_compare_equal_keep_their_types():
    for tag in (1, True, 1.0, (0.0,), (-0.0,), {1: 2}, {True: 2}, np.float32(1), np.eye(2), jax.P("x", None)):
        assert repr(ferry.decode(ferry.encode(Tagged(np.ones(1), tag))).tag) == repr(tag)


def test_function_in_a_context_converts_and_is_refused_by_encode():
    value = {"state": Cache(np.ones(2, "f4"), np.sin)}
    assert ferry.convert(value, "jax")["state"].size is np.sin
    with pytest.raises(ferry.Unsupported, match=r"\['state'\].*static attribute.*sin"):
        ferry.encode(value)


@tensordict.tensorclass
class Transition:
    reward: torch.Tensor
    label: str


def make_tensordict(number=1):
    entries = {"obs": torch.full((2, 3), number), "next": {"done": torch.full((2,), number > 0)}, "task": "walk"}
    return tensordict.TensorDict(entries, [2], names=["time"], device="cpu")


@pytest.mark.parametrize("to", ["torch", "numpy"])
def test_tensordict_round_trips_with_torch_tensors(transfer, to):
    prompts = tensordict.TensorDict({"text": tensordict.NonTensorStack("a", "b"), "x": torch.ones(2)}, [2])
    lazy = tensordict.lazy_stack([make_tensordict(), make_tensordict(2)])
    value = [
        make_tensordict(),
        tensordict.TensorDict({}, [4]),
        lazy,
        Transition(torch.ones(2), "a", batch_size=[2]),
        prompts,
    ]
    result = transfer(value, to)
    for actual, expected in zip(result, value, strict=True):
        assert (type(actual), repr(actual)) == (type(expected), repr(expected))
        assert (actual == expected).all()
    assert (result[0].names, result[0]["task"], result[3].label) == (["time"], "walk", "a")
    assert list(result[4]["text"]) == ["a", "b"]


def test_tensordict_keeps_jagged_and_object_entries():
    rows = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    data = ferry.encode(tensordict.TensorDict({"rows": rows, "ids": np.array(["a", {"b": 1}], object)}, [2]))
    for _ in range(2):
        result = ferry.decode(data)
        assert [*map(len, result["rows"].unbind())] == [2, 3] and result["ids"].tolist() == ["a", {"b": 1}]
        result["ids"][1].clear()


def test_jax_dtypes_without_a_cast_keep_their_dtype():
    for name in ("int1", "uint1", "float6_e2m3fn", "float6_e3m2fn"):
        array = np.array([0, 1, 1], np.uint8).view(name)
        result = ferry.decode(ferry.encode(jax.device_put(array)))
        assert (result.dtype, result.tobytes()) == (array.dtype, array.tobytes())
        assert ferry.convert(result, "jax").dtype == array.dtype
    assert ferry.convert(jnp.zeros(2, jnp.int1)).dtype == jnp.int1


def test_out_fills_a_tensordict_in_any_key_order(client):
    out = tensordict.TensorDict({"b": torch.zeros(2, 99999), "a": torch.zeros(2)}, [2], device="cpu")
    handle = client.put(
        {"batch": tensordict.TensorDict({"a": torch.ones(2), "b": torch.ones(2, 99999)}, [2]), "step": 2}
    )
    with pytest.raises(ferry.Mismatch, match="static attributes"):
        client.get(handle, out={"batch": tensordict.TensorDict(dict(out), []), "step": 1})
    client.get(handle, out=(state := {"batch": out, "step": 1}))
    assert (out == 1).all() and state["step"] == 2


def test_spec_of_a_pytree_node_has_its_fields():
    spec = ferry.spec(ferry.encode(make_tensordict()))
    assert spec == ferry.spec(make_tensordict())
    assert spec.fields["obs"] == ferry.Spec("int64", (2, 3))


@pytest.mark.parametrize("name", ["_register_td_node", "system", "eval", "torch", "_PytreeBatchSize"])
def test_context_cannot_name_a_function_that_flatten_does_not_use(name):
    def replace(item):
        return tuple(map(replace, item)) if type(item) is tuple else name if item == "_tensordict_constructor" else item

    spec = ferry.spec(tensordict.TensorDict({}, []))
    assert type(ferry.decode(ferry.encode(spec))) is tensordict.TensorDict
    with pytest.raises(ferry.DecodeError, match="names a function"):
        ferry.decode(ferry.encode(dataclasses.replace(spec, context=replace(spec.context))))


@pytest.mark.parametrize("to", ["torch", "numpy"])
def test_hugging_face_containers_round_trip(transfer, to):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    batch = transformers.PreTrainedTokenizerFast(tokenizer_object=words)(["a b"], return_tensors="pt")
    cache = transformers.DynamicCache()
    cache.update(torch.ones(1, 2, 3, 4), torch.zeros(1, 2, 3, 4), 0)
    value = [
        batch,
        CausalLMOutputWithPast(logits=torch.ones(2, 3), past_key_values=cache),
        transformers.BatchFeature({"x": [1]}),
    ]
    result = transfer(value, to)
    assert [*map(type, result)] == [*map(type, value)]
    assert (result[0].input_ids.tolist(), result[0].word_ids(), result[2]["x"]) == ([[0, 1]], [0, 1], [1])
    assert read_content(result[1].logits) == read_content(result[1][0]) == read_content(value[1].logits)
    assert read_content(result[1].past_key_values.layers[0].keys) == read_content(cache.layers[0].keys)


def test_torch_training_state_round_trips(transfer):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(2))], np.float64(0.1))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3, 9])
    value = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict(), "labels": np.array(["a"])}
    result = transfer({**value, "top": torch.ones(3).max(0)}, "torch")
    assert repr(result.pop("top")) == repr(torch.ones(3).max(0))
    assert repr(result) == repr(value)


def make_torchao_layer(config, seed):
    torch.manual_seed(seed)
    quantization.quantize_(layer := torch.nn.Linear(32, 32), config())
    return layer


@pytest.mark.parametrize(
    "config",
    [
        quantization.Int8DynamicActivationInt8WeightConfig,
        quantization.Float8WeightOnlyConfig,
        quantization.IntxWeightOnlyConfig,
    ],
)
def test_torchao_weights_load_and_fill_another_model(config):
    source, loaded, filled = (make_torchao_layer(config, seed) for seed in range(3))
    loaded.load_state_dict(ferry.decode(ferry.encode(source.state_dict()), to="torch"), assign=True)
    scatter_value(source.state_dict(), filled.state_dict())
    inputs = torch.randn(2, 32)
    assert torch.equal(loaded(inputs), source(inputs)) and torch.equal(filled(inputs), source(inputs))
    assert type(ferry.decode(ferry.encode(source.weight))) is type(source.weight)


def test_quantized_tensors_round_trip(transfer):
    values, scales = torch.randn(2, 3), torch.tensor([0.1, 0.2])
    for tensor in (
        torch.quantize_per_tensor(values, 0.1, 3, torch.quint8).T,
        torch.quantize_per_channel(values, scales, torch.tensor([0, 1]), 0, torch.qint8),
        torch.quantize_per_channel(values, scales, torch.tensor([0.5, 1]), 0, torch.quint8),
    ):
        for result in (transfer(tensor, "numpy"), transfer([tensor], "torch")[0]):
            assert (result.dtype, result.qscheme()) == (tensor.dtype, tensor.qscheme())
            assert torch.equal(result.dequantize(), tensor.dequantize())
        with pytest.raises(ferry.InvalidArgument):
            ferry.copy_into(result, tensor)


def test_sending_and_filling_leave_torch_storage_resizable(client):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    model = torch.ao.quantization.prepare_qat(model)
    state = model.state_dict(keep_vars=True)
    client.get(client.put(state), out=state)
    ferry.convert(state, copy=True)
    for tensor in state.values():
        ferry.encode(tensor)
        assert tensor.untyped_storage().resizable()
    assert model(torch.ones(2, 4)).shape == (2, 4)


def make_composites_with_components():
    values, offsets, indices = torch.ones(3), torch.tensor([0, 2, 3]), torch.tensor([[0, 1, 2]])
    coo, rows = torch.eye(3).to_sparse(), torch.eye(3).to_sparse(1)
    csr, nested = torch.eye(3).to_sparse_csr(), torch.nested.nested_tensor([torch.ones(2), torch.ones(1)])
    subclass_offsets = torch.nn.Parameter(offsets.clone(), requires_grad=False)
    return [
        (coo, [coo.indices(), coo.values()]),
        (rows, [rows.indices(), rows.values()]),
        (csr, [csr.crow_indices(), csr.col_indices(), csr.values()]),
        (nested, [nested.values()]),
        (torch.nested.nested_tensor_from_jagged(values, offsets), [values, offsets]),
        (ferry.Ragged(values, subclass_offsets), [values, subclass_offsets]),
        (ferry.Sparse(indices.T, values, (3,)), [indices, values]),
        (ferry.TensorList([values], "float32"), [values]),
    ]


def test_sending_composites_leaves_torch_storage_resizable(client):
    for composite, components in make_composites_with_components():
        for value in (composite, {"a": composite}):
            client.get(client.put(value))
            ferry.describe(value)
            ferry.spec(value)
            ferry.convert(value, copy=True)
        codec.encode_tensor(composite)
        with contextlib.suppress(ferry.InvalidArgument):  # Indices cannot have this dtype.
            ferry.encode([composite], cast={"int64": "int16"})
        assert all(component.untyped_storage().resizable() for component in components), type(composite)


def test_frames_keep_a_replaced_storage_alive():
    tensor = torch.ones(1 << 20)
    frames = ferry.encode_frames(tensor)
    tensor.data = torch.zeros(1)
    assert ferry.decode(b"".join(frames)).all()


@pytest.mark.parametrize(
    "make", [jnp.ones, tf.ones, lambda n: np.asarray(jnp.ones(n)), lambda n: np.asarray(tf.ones(n))]
)
def test_immutable_array_under_two_keys_gives_two_torch_tensors(transfer, make):
    array = make(500)
    result = transfer({"online": array, "target": array}, "torch")
    result["online"] += 1
    assert result["target"].tolist() == [1] * 500


def test_variables_are_tied_only_to_themselves():
    first, second = (tf.Variable(initial) for initial in [tf.ones(500)] * 2)
    result = ferry.decode(ferry.encode([first, second, first]), to="torch")
    assert result[0] is result[2] is not result[1]


@pytest.mark.parametrize("to", ["jax", "tensorflow"])
def test_default_convert_never_shares_memory_that_is_aligned_by_chance(to):
    block = np.zeros(100, "f4")
    aligned = block[-block.ctypes.data % 64 // 4 :]
    for source in (aligned, torch.from_numpy(aligned), memoryview(aligned)):
        assert (
            get_pointer(ferry.convert(source, to))
            != get_pointer(aligned)
            == get_pointer(ferry.convert(source, to, copy=False))
        )
    for source in (ferry.empty((4, 16))[1:], torch.ones(16)):
        assert get_pointer(ferry.convert(source, to)) == get_pointer(ferry.convert(source, to)) == get_pointer(source)


KERAS_PROGRAM = """
import keras, numpy as np, tensorferry as ferry
from keras.layers import BatchNormalization, Dense
source, target = (keras.Sequential([keras.Input((3,)), Dense(2), BatchNormalization()]) for _ in range(2))
assert [array.shape for array in ferry.convert(source.weights)] == [spec.shape for spec in ferry.spec(source.weights)]
ferry.copy_into(target.weights, ferry.decode(ferry.encode(source.weights)))
assert all(map(np.array_equal, target.get_weights(), source.get_weights()))
"""


def test_keras_variables_are_sources_and_targets_on_every_backend():
    assert keras.backend.backend() == "tensorflow"
    exec(KERAS_PROGRAM, {})
    for backend in ("jax", "torch"):
        # Keras would import TensorFlow too, which takes seconds.
        program = "import sys; sys.modules['tensorflow'] = None" + KERAS_PROGRAM
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"KERAS_BACKEND": backend}, check=True)


def test_loaded_saved_model_variables_are_sources_and_targets(tmp_path):
    module = tf.Module()
    module.weights, module.by_name, module.pair = [tf.Variable([1.0])], {"a": tf.Variable([2.0])}, (tf.Variable(3),)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert ferry.decode(ferry.encode(module.pair)) == (3,)
    state = [loaded.weights, loaded.by_name, loaded.pair]
    assert ferry.decode(ferry.encode(state)) == [[1], {"a": 2}, [3]]
    ferry.copy_into(state, [[np.float32([4])], {"a": np.float32([5])}, (np.array(6, "i4"),)])
    assert ferry.convert(state) == [[4], {"a": 5}, [6]]


class Boxes(torch.Tensor):
    pass


class Measured(np.ndarray):
    pass


class Audio:
    def __init__(self, samples, **attributes):
        vars(self).update(samples=samples, shape=samples.shape, **attributes)

    def __array__(self, dtype=None, copy=None):
        return self.samples


def with_attribute(value):
    value.unit = "m"
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (pa.array([2**60 + 1, None, 5]), "nulls"),
        (pa.chunked_array([[1.0], [None]]), "nulls"),
        (pa.array([1, 2]).dictionary_encode(), "categories"),
        (pa.array([1], pa.timestamp("s", "UTC")), "UTC"),
        (pa.table({"a": [1]}), "columns"),
        (pa.record_batch({"a": [1]}), "columns"),
        (pd.DataFrame({"a": [1]}), "attributes"),
        (pd.Series([1], ["a"]), "attributes"),
        (pd.Index([1], name="id"), "attributes"),
        (pd.array([1, None]), "_mask"),
        (pd.array([1, None], "int64[pyarrow]"), "lose"),
        (pd.Categorical([1, 2]), "category"),
        (pd.date_range("2020", periods=2, tz="UTC").array, "lose"),
        (pint.Quantity(np.ones(2), "m"), "_units"),
        (with_attribute(torch.ones(2).as_subclass(Boxes)), "unit"),
        (with_attribute(np.ones(2).view(Measured)), "unit"),
        (Audio(np.ones(2), rate=16000), "rate"),
    ],
    ids=lambda item: item if isinstance(item, str) else type(item).__name__,
)
def test_object_with_more_than_its_elements_is_refused(value, cause):
    for function in (ferry.encode, ferry.convert, ferry.spec):
        with pytest.raises(ferry.Unsupported, match=rf"\['x'\].*{cause}"):
            function({"x": value})
    with pytest.raises(ferry.Unsupported, match=cause):
        ferry.encode(value)


def test_wrapper_with_only_its_elements_comes_back_bare():
    for value in (
        *(Audio(np.ones(2)), torch.ones(2).as_subclass(Boxes), np.ones(2).view(Measured), np.matrix([1, 1])),
        *(torch.nn.Buffer(torch.ones(2)), pa.chunked_array([[1], [1]]), pa.array([1, 1, None])[:2]),
    ):
        assert ferry.decode(ferry.encode(value)).ravel().tolist() == [1, 1]


def test_out_refuses_a_producer_that_exports_copies():
    class Copying:
        def __dlpack__(self, **options):
            return np.zeros(2).__dlpack__(**options)

        def __dlpack_device__(self):
            return 1, 0

    with pytest.raises(ferry.CopyRequired, match="exports a copy"):
        ferry.copy_into(Copying(), np.ones(2))


@pytest.mark.parametrize(
    "make",
    [lambda: torch.zeros(3).expand(2, 3), lambda: np.lib.stride_tricks.as_strided(np.zeros(3, "f4"), (2, 3), (0, 4))],
)
def test_out_writes_a_broadcast_target_whose_values_agree(make):
    assert scatter_value(np.float32([[1, 2, 3]] * 2), make()).tolist() == [[1, 2, 3]] * 2
