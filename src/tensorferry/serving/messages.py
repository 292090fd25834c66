"""TensorFlow Serving's requests and replies."""

import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import Message

from tensorferry import protos
from tensorferry.codec import wire
from tensorferry.codec.tensor_proto.composites import SPEC_CLASSES
from tensorferry.errors import DecodeError, Error, InvalidArgument, Status, make_status_error
from tensorferry.files.tfrecord import serialize_record
from tensorferry.memory.buffers import Buffer, Bytes
from tensorferry.tf import replies
from tensorferry.tf.examples import encode_example
from tensorferry.tf.tensors import add_context, get_dtype_name
from tensorferry.values.casts import CastOption

DEFAULT_SIGNATURE = "serving_default"

# Fields that we frame: PredictRequest.inputs, PredictResponse.outputs, and those of a map's entry.
_INPUTS, _OUTPUTS = 2, 1
_KEY, _VALUE = 1, 2

_messages = protos.load("serving")
_STATES = {number: name for name, number in _messages.GetModelStatusResponse.State.items()}

locate_output = replies.make_payload_locator(3)


class Prediction(dict[str, Any]):
    """A model's outputs by name, with the `model`, `version` and `signature` that made them."""

    model: str = ""
    version: int | None = None
    signature: str = ""


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A size that may vary is None, and so is a shape of unknown rank.

    `composite` is None for a dense tensor, and otherwise a name such as "ragged" or "sparse".
    """

    dtype: str | None
    shape: tuple[int | None, ...] | None
    composite: str | None = None
    has_default: bool = False

    def __repr__(self) -> str:
        sizes = "..." if self.shape is None else ",".join("?" if size is None else str(size) for size in self.shape)
        words = self.has_default and "optional", self.composite, self.dtype and f"{self.dtype}[{sizes}]"
        return " ".join(word for word in words if word) or "unknown"


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs of one signature of one version of a model."""

    name: str
    version: int | None
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    method_name: str


@dataclass(frozen=True)
class ModelStatus:
    """One version's `state`: START, LOADING, AVAILABLE, UNLOADING, END or UNKNOWN; and why, if it failed to load."""

    version: int
    state: str
    code: Status = Status.OK
    message: str = ""


def make_model_spec(model: str, version: int | None, label: str | None, signature: str | None = None) -> Any:
    """A ModelSpec."""
    if version is not None and label is not None:
        raise InvalidArgument("give a version or a label, not both")
    try:
        version_field = None if version is None else {"value": operator.index(version)}
        spec = _messages.ModelSpec(name=model, version=version_field, version_label=label, signature_name=signature)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"model, label and signature are text, and version is an integer: {error}") from None
    if not spec.name:
        raise InvalidArgument("the model's name is empty")
    return spec


def encode_predict_request(
    spec: Any, inputs: Mapping[str, list[Buffer]], outputs: Iterable[str] | None
) -> list[Buffer]:
    """A PredictRequest that borrows the frames of each input's TensorProto."""
    try:
        frames = [_messages.PredictRequest(model_spec=spec, output_filter=outputs).SerializeToString()]
        for name, tensor in inputs.items():
            frames += wire.embed_field(_INPUTS, [_encode_key(name), *wire.embed_field(_VALUE, tensor)])
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"inputs and outputs are named by text: {error}") from None
    return wire.coalesce_frames(frames)


@functools.lru_cache(1024)
def _encode_key(name: str) -> bytes:
    return b"".join(wire.embed_field(_KEY, [str.encode(name)]))


def read_prediction(reply: Bytes, decode: Callable[[Any], Any]) -> Prediction:
    """A PredictResponse, with `decode` applied to a view of each TensorProto."""
    entries, others = replies.split_field(reply, _OUTPUTS)
    prediction = _make_prediction(wire.parse_message(_messages.PredictResponse, others).model_spec)
    for entry in entries:
        tensors, key = replies.split_field(entry, _VALUE)
        name = wire.parse_message(_messages.PredictResponse.Output, key).key
        try:
            prediction[name] = decode(replies.merge_occurrences(tensors))
        except Error as error:
            raise error.add_context(f"output {name!r:.80}") from None
    return prediction


def _make_prediction(spec: Any, **outputs: Any) -> Prediction:
    prediction = Prediction(outputs)
    prediction.model, prediction.version = spec.name, _read_version(spec)
    prediction.signature = spec.signature_name or DEFAULT_SIGNATURE
    return prediction


def encode_examples_request(spec: Any, examples: Any, context: Any, cast: CastOption) -> list[Buffer]:
    """A ClassificationRequest or RegressionRequest."""

    def serialize_example(example: Any, subject: str) -> bytes:
        with add_context(subject):
            return encode_example(example, cast=cast) if isinstance(example, Mapping) else serialize_record(example)

    if isinstance(examples, Mapping | bytes | bytearray | memoryview | str) or not isinstance(examples, Iterable):
        examples = [examples]
    records = [serialize_example(example, f"example {index}") for index, example in enumerate(examples)]
    if context is None:
        fields: Any = {"example_list": {"examples": records}}
    else:
        fields = {"example_list_with_context": {"examples": records, "context": serialize_example(context, "context")}}
    return [_messages.ExamplesRequest(model_spec=spec, input=fields).SerializeToString()]


def read_classification(reply: Bytes) -> Prediction:
    response = wire.parse_message(_messages.ClassificationResponse, reply.data)
    rows = [row.classes for row in response.result.classifications]
    if len(set(map(len, rows))) > 1:
        raise DecodeError("the examples of a ClassificationResponse have different numbers of classes")
    classes = np.array([[item.label for item in row] for row in rows], object)
    scores = np.array([[item.score for item in row] for row in rows], np.float32)
    return _make_prediction(response.model_spec, classes=classes, scores=scores)


def read_regression(reply: Bytes) -> Prediction:
    response = wire.parse_message(_messages.RegressionResponse, reply.data)
    values = np.array([item.value for item in response.result.regressions], np.float32)
    return _make_prediction(response.model_spec, outputs=values)


def encode_reload_request(config: Any) -> list[Buffer]:
    """A ReloadConfigRequest, from a ModelServerConfig, its text format, or a dict of models."""
    try:
        if isinstance(config, str):
            config = text_format.Parse(config.removeprefix("\ufeff"), _messages.ModelServerConfig())
        elif isinstance(config, Mapping):
            models = [_make_model_config(name, model) for name, model in config.items()]
            config = _messages.ModelServerConfig(model_config_list={"config": models})
    except (TypeError, ValueError, text_format.ParseError) as error:
        raise InvalidArgument(f"config is not a valid ModelServerConfig: {error}") from None
    if not isinstance(config, Message) or config.DESCRIPTOR.name != "ModelServerConfig":
        raise InvalidArgument(
            f"config is a dict of models, a ModelServerConfig or its text, not {type(config).__name__}"
        )
    return [_messages.ReloadConfigRequest(config=config.SerializeToString()).SerializeToString()]


def _make_model_config(name: str, model: Any) -> dict[str, Any]:
    fields = model if isinstance(model, Mapping) else {"base_path": model}
    return {"model_platform": "tensorflow", **fields, "name": name, "base_path": os.fspath(fields.get("base_path", ""))}


def check_reload_reply(reply: Bytes) -> None:
    status = wire.parse_message(_messages.ReloadConfigResponse, reply.data).status
    if status.error_code:
        raise make_status_error(status.error_code, status.error_message)


def encode_metadata_request(spec: Any) -> list[Buffer]:
    """A GetModelMetadataRequest for the signatures."""
    return [_messages.GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"]).SerializeToString()]


def read_signatures(reply: Bytes) -> dict[str, Signature]:
    """The signatures of a GetModelMetadataResponse."""
    response = wire.parse_message(_messages.GetModelMetadataResponse, reply.data)
    if "signature_def" not in response.metadata:
        raise DecodeError("the model's metadata has no signature_def")
    signatures = wire.parse_message(_messages.SignatureDefMap, response.metadata["signature_def"].value).signature_def
    version = _read_version(response.model_spec)
    return {
        name: Signature(
            name,
            version,
            {key: _read_tensor_info(info, key in signature.defaults) for key, info in sorted(signature.inputs.items())},
            {key: _read_tensor_info(info) for key, info in sorted(signature.outputs.items())},
            signature.method_name,
        )
        for name, signature in sorted(signatures.items())
        # TensorFlow stores its initializers as signatures.
        if not name.startswith("__saved_model_")
    }


def read_resolved_spec(reply: Bytes) -> Any:
    """The ModelSpec of a GetModelMetadataResponse, which has a version in place of a label."""
    return wire.parse_message(_messages.GetModelMetadataResponse, reply.data).model_spec


def _read_version(spec: Any) -> int | None:
    return spec.version.value if spec.HasField("version") else None


def _read_tensor_info(info: Any, has_default: bool = False) -> TensorInfo:
    if not info.HasField("composite_tensor"):
        composite = "sparse" if info.HasField("coo_sparse") else None
        return TensorInfo(get_dtype_name(info.dtype), _read_shape(info.tensor_shape), composite, has_default)
    spec = info.composite_tensor.type_spec
    composite = SPEC_CLASSES.get(spec.type_spec_class, "unknown").lower().removesuffix("_spec").removesuffix("_tensor")
    # The state of a ragged, sparse or IndexedSlices spec starts with its shape and dtype.
    state = spec.type_state.tuple_value.values
    if len(state) < 2 or not state[0].HasField("tensor_shape_value"):
        return TensorInfo(None, None, composite, has_default)
    dtype, shape = get_dtype_name(state[1].tensor_dtype_value), _read_shape(state[0].tensor_shape_value)
    return TensorInfo(dtype, shape, composite, has_default)


def _read_shape(shape: Any) -> tuple[int | None, ...] | None:
    return None if shape.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in shape.dim)


def encode_status_request(spec: Any) -> list[Buffer]:
    """A GetModelStatusRequest."""
    return [_messages.GetModelStatusRequest(model_spec=spec).SerializeToString()]


def read_statuses(reply: Bytes) -> list[ModelStatus]:
    """Every version in a GetModelStatusResponse, newest first."""
    entries = wire.parse_message(_messages.GetModelStatusResponse, reply.data).model_version_status
    return [
        ModelStatus(
            entry.version,
            _STATES.get(entry.state, "UNKNOWN"),
            Status(entry.status.error_code) if 0 <= entry.status.error_code < len(Status) else Status.UNKNOWN,
            entry.status.error_message,
        )
        for entry in sorted(entries, key=lambda entry: -entry.version)
    ]
