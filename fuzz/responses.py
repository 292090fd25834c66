"""Fuzz targets for what TensorFlow and TensorFlow Serving send. Each may raise `tensorferry.Error` and nothing else."""

import numpy as np

from tensorferry import protos
from tensorferry.codec import decode_received, encode, wire
from tensorferry.serving import messages
from tensorferry.tf import Response, decode_example, decode_response, encode_example, encode_response
from tensorferry.values.composites import DEAD, Ragged
from tensorferry.values.identity import read_remote_tensor_handle, write_remote_tensor_handle

_serving = protos.load("serving")


def _as_received(data):
    return np.frombuffer(bytearray(data), np.uint8)


def fuzz_prediction(data):
    assert messages.locate_output(memoryview(data), 1 << 20) >= 0
    messages.read_prediction(_as_received(data), decode_received)


TARGETS = {
    "response": decode_response,
    "example": decode_example,
    "prediction": fuzz_prediction,
    "signatures": lambda data: repr(messages.read_signatures(_as_received(data))),
    "classification": lambda data: messages.read_classification(_as_received(data)),
    "regression": lambda data: messages.read_regression(_as_received(data)),
    "statuses": lambda data: messages.read_statuses(_as_received(data)),
    "remote_handle": read_remote_tensor_handle,
}

_VALUES = [np.float32([[1, 2]]), np.array([b"ab", b""], object), Ragged(np.int32([1, 2]), [0, 2])]
_SPEC = {"name": "m", "version": {"value": 3}}
_INFO = {"x": {"dtype": 1, "tensor_shape": {"dim": [{"size": -1}, {"size": 2}]}}}
_RAGGED_STATE = {"tuple_value": {"values": [{"tensor_shape_value": {}}, {"tensor_dtype_value": 1}]}}
_INFO["r"] = {"composite_tensor": {"type_spec": {"type_spec_class": 3, "type_state": _RAGGED_STATE}}}
_CLASSES = {"classes": [{"label": b"a", "score": 0.5}, {"label": b"b"}]}
_SIGNATURES = _serving.SignatureDefMap(signature_def={"s": {"inputs": _INFO, "outputs": _INFO}}).SerializeToString()
_STATUS = {"version": 1, "state": 50, "status": {"error_code": 5, "error_message": "gone"}}


def _encode_prediction(tensor):
    entry = wire.embed_field(1, [*wire.embed_field(1, [b"y"]), *wire.embed_field(2, [tensor])])
    return b"".join(entry) + _serving.PredictResponse(model_spec=_SPEC).SerializeToString()


SEEDS = {
    "response": [b"".join(encode_response(Response(value, False, 5, True, b"x"))) for value in [*_VALUES, DEAD]],
    "example": [encode_example({"i": [1, -1], "f": 0.5, "s": ["a", ""], "none": []})],
    "prediction": [*map(_encode_prediction, [*map(encode, _VALUES), bytes.fromhex("0801 120412020802 2a040000803f")])],
    "signatures": [
        _serving.GetModelMetadataResponse(
            model_spec=_SPEC, metadata={"signature_def": {"value": _SIGNATURES}}
        ).SerializeToString()
    ],
    "classification": [_serving.ClassificationResponse(result={"classifications": [_CLASSES] * 2}).SerializeToString()],
    "regression": [_serving.RegressionResponse(result={"regressions": [{"value": 1}]}).SerializeToString()],
    "statuses": [_serving.GetModelStatusResponse(model_version_status=[_STATUS]).SerializeToString()],
    "remote_handle": [write_remote_tensor_handle(7, 1, "/job:a/replica:0/task:0/device:CPU:0", 1)],
}
