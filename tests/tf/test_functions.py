"""Functions on a real tf.distribute.Server."""

import numpy as np
import pytest
import tensorflow as tf

from tensorferry import errors
from tensorferry import tf as ferry_tf

X = np.float32([[1, 2], [3, 4]])


def trace(function, input_count=1):
    return tf.function(function, autograph=False).get_concrete_function(*[tf.TensorSpec(None)] * input_count)


def test_concrete_function_runs_on_handles_and_keeps_output_structure(worker):
    def compute(x, y):
        return {"z": x @ y, "a": [None, tf.argmax(x), tf.RaggedTensor.from_row_splits(tf.reshape(x, [-1]), [0, 1, 4])]}

    result = worker.call(trace(compute, 2), worker.put(X), y=X)
    none, best, (values, splits) = result["a"]
    assert (none, best.dtype, result["z"].shape) == (None, "int64", (2, 2))
    assert worker.get(worker.call("Neg", result["z"])).tolist() == (-X @ X).tolist()
    assert (worker.get(values).tolist(), worker.get(splits).tolist()) == ([1, 2, 3, 4], [0, 1, 4])


def test_function_with_control_flow_and_nested_calls_runs_in_every_form(worker, tensorflow_worker):
    double = tf.function(lambda x: x * 2, autograph=False)
    concrete = trace(lambda x: tf.while_loop(lambda x: tf.reduce_sum(x) < 50, lambda x: [double(x)], [x])[0])
    assert worker.get(worker.call(concrete, X)).tolist() == (X * 8).tolist()
    library = concrete.graph.as_graph_def().library
    for definition in (concrete.function_def, concrete.function_def.SerializeToString()):
        with ferry_tf.connect(tensorflow_worker.address, timeout=30) as other:
            assert other.get(other.call(definition, 7, library=library)) == 56


def test_function_is_registered_once_and_again_in_new_context(worker):
    concrete = trace(lambda x: x + 1)
    assert worker.get(worker.call(concrete, worker.call(concrete, 1))) == 3
    assert len(worker._context._registrations) == 1
    worker._context.close()
    assert worker.get(worker.call(concrete, 1)) == 2


def test_captured_tensor_is_sent_and_captured_variable_needs_handle(worker):
    weights, variable = tf.constant(X), tf.Variable(0.0)
    assert worker.get(worker.call(trace(lambda x: x * weights), 2)).tolist() == (2 * X).tolist()
    accumulate = trace(lambda x: variable.assign_add(x).read_value())
    with pytest.raises(errors.Unsupported, match="captures variables"):
        worker.call(accumulate, 1)
    remote = worker.call("VarHandleOp", dtype="float32", shape=[], shared_name=f"total{worker.context_id}")
    worker.call("AssignVariableOp", remote, 10.0)
    assert [worker.get(worker.call(accumulate, 1, remote)) for _ in range(2)] == [11, 12]
    assert variable.numpy() == 0


def test_invalid_function_call_names_cause(worker):
    concrete = trace(lambda x: x @ x)
    redefined = type(concrete.function_def).FromString(trace(lambda x: -x).function_def.SerializeToString())
    redefined.signature.name = concrete.function_def.signature.name
    for function, inputs, text in [
        (concrete, [], "takes 1 inputs"),
        (concrete, [np.int32(1)], "it is int32, and float32 is needed"),
        (concrete, [X[:1]], "incompatible"),
        (redefined, [X], "differ"),
        (tf.function(abs), [X], "get_concrete_function"),
        (b"", [], "no signature"),
        (b"\xff", [], "not a valid FunctionDef"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=text):
            worker.call(function, *inputs)
    assert worker.get(worker.call(concrete, X)).tolist() == (X @ X).tolist()
