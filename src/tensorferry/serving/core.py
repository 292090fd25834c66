"""The TensorFlow Serving operations, shared by the blocking and asyncio clients."""

from collections.abc import Iterable, Iterator
from typing import Any, TypedDict, Unpack

from tensorferry.codec import decode_received
from tensorferry.concurrency.deadlines import compute_deadline
from tensorferry.errors import Error, InvalidArgument, Status, make_status_error
from tensorferry.frameworks import Framework, get_exporter
from tensorferry.grpc import headers
from tensorferry.grpc.headers import Fields, Metadata
from tensorferry.memory.buffers import Bytes
from tensorferry.serving import messages
from tensorferry.serving.inputs import encode_inputs
from tensorferry.serving.messages import DEFAULT_SIGNATURE, ModelStatus, Prediction, Signature
from tensorferry.serving.replicas import Replicas
from tensorferry.values.casts import CastOption

_PREDICT = "/tensorflow.serving.PredictionService/Predict"
_CLASSIFY = "/tensorflow.serving.PredictionService/Classify"
_REGRESS = "/tensorflow.serving.PredictionService/Regress"
_RELOAD = "/tensorflow.serving.ModelService/HandleReloadConfigRequest"
_METADATA = "/tensorflow.serving.PredictionService/GetModelMetadata"
_STATUS = "/tensorflow.serving.ModelService/GetModelStatus"

# Entries of a client's signature cache, which is cleared when it is full.
_MAX_SIGNATURES = 4096
# The statuses of GetModelMetadata from a server or proxy that offers only Predict.
_NO_METADATA = (Status.UNIMPLEMENTED, Status.PERMISSION_DENIED)


class ExampleOptions(TypedDict, total=False):
    """The keywords of `classify` and `regress`."""

    context: Any
    version: int | None
    label: str | None
    signature: str | None
    timeout: float | None
    metadata: Metadata | None
    cast: CastOption


class ClientCore:
    def __init__(self, replicas: Replicas, timeout: float | None, metadata: Metadata | None) -> None:
        compute_deadline(timeout)
        self._replicas, self._timeout = replicas, timeout
        self._metadata = headers.encode_metadata(metadata)
        self._signatures: dict[bytes, Signature | None] = {}

    async def predict(
        self,
        model: str,
        inputs: Any,
        *,
        version: int | None = None,
        label: str | None = None,
        signature: str | None = None,
        outputs: str | Iterable[str] | None = None,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        to: Framework = "numpy",
        device: Any = None,
        cast: CastOption = None,
        writable: bool = False,
    ) -> Prediction:
        """Run a model on a dict of inputs, or on its only required input, and return all of its outputs or those named.

        Python's lists, scalars and strings take the signature's dtype. So does a tensor of another dtype, if no value
        changes or `cast` allows it; `cast` also applies to outputs. `timeout` covers all retries.
        """
        deadline, fields = self._resolve_call_options(timeout, metadata)
        spec = messages.make_model_spec(model, version, label, signature)
        requested = (
            [outputs] if isinstance(outputs, str) else list(outputs) if isinstance(outputs, Iterator) else outputs
        )
        get_exporter(to, device)
        key = spec.SerializeToString()
        is_cached = key in self._signatures
        definition = self._signatures.get(key) if is_cached else await self._cache_signature(spec, deadline, fields)
        while True:
            try:
                request = messages.encode_predict_request(spec, encode_inputs(inputs, definition, cast), requested)
                reply = await self._replicas.call(_PREDICT, request, deadline, fields, messages.locate_output)
                break
            except InvalidArgument as error:
                # A new model version may have other inputs, so refetch a cached signature and retry once.
                previous = definition
                if is_cached:
                    is_cached, definition = False, await self._cache_signature(spec, deadline, fields)
                if (definition and definition.inputs) == (previous and previous.inputs):
                    _explain_composites(error, definition, requested)
                    raise
        return messages.read_prediction(reply, lambda tensor: decode_received(tensor, to, device, cast, writable))

    async def classify(self, model: str, examples: Any, **options: Unpack[ExampleOptions]) -> Prediction:
        """Run a classification signature. The result has `classes` and `scores`, with one row for each example.

        An example is a dict of features, or a tf.train.Example or its bytes. `context` has features that all share.
        `version`, `label`, `signature`, `timeout`, `metadata` and `cast` are as in `predict`.
        """
        return messages.read_classification(await self._send_examples(_CLASSIFY, model, examples, **options))

    async def regress(self, model: str, examples: Any, **options: Unpack[ExampleOptions]) -> Prediction:
        """`classify` for a regression signature. The result has `outputs`, with one value for each example."""
        return messages.read_regression(await self._send_examples(_REGRESS, model, examples, **options))

    async def signatures(
        self,
        model: str,
        *,
        version: int | None = None,
        label: str | None = None,
        timeout: float | None = None,
        metadata: Metadata | None = None,
    ) -> dict[str, Signature]:
        """Every signature of one version of a model, by name."""
        options, spec = self._resolve_call_options(timeout, metadata), messages.make_model_spec(model, version, label)
        return messages.read_signatures(await self._fetch_metadata(spec, *options))

    async def signature(
        self,
        model: str,
        signature: str | None = None,
        *,
        version: int | None = None,
        label: str | None = None,
        timeout: float | None = None,
        metadata: Metadata | None = None,
    ) -> Signature:
        """The dtypes and shapes of a signature's inputs and outputs, as the server has them now."""
        signatures = await self.signatures(model, version=version, label=label, timeout=timeout, metadata=metadata)
        return _select_signature(signatures, messages.make_model_spec(model, None, None, signature), Status.NOT_FOUND)

    async def status(
        self,
        model: str,
        *,
        version: int | None = None,
        label: str | None = None,
        timeout: float | None = None,
        metadata: Metadata | None = None,
    ) -> list[ModelStatus]:
        """The state of each version of a model on one replica, newest first."""
        options, spec = self._resolve_call_options(timeout, metadata), messages.make_model_spec(model, version, label)
        if label is not None:
            # GetModelStatus ignores a label, and GetModelMetadata resolves it.
            spec = messages.read_resolved_spec(await self._fetch_metadata(spec, *options))
        request = messages.encode_status_request(spec)
        return messages.read_statuses(await self._replicas.call(_STATUS, request, *options))

    async def reload_config(
        self, config: Any, *, timeout: float | None = None, metadata: Metadata | None = None
    ) -> None:
        """Replace the list of models on every replica. Models that `config` omits are unloaded.

        `config` is a ModelServerConfig, its text format, or a dict from each model's name to its base path or to the
        fields of its ModelConfig. If some replicas fail, the others are still updated, and the first error is raised.
        """
        options, request = self._resolve_call_options(timeout, metadata), messages.encode_reload_request(config)
        failures: list[Error] = []
        for replica in self._replicas.all:
            try:
                messages.check_reload_reply(await self._replicas.call(_RELOAD, request, *options, only=replica))
            except Error as error:
                failures.append(error.add_context(f"reloading {replica.channel.address}"))
        if failures:
            failures[0].args = ("; ".join(map(str, failures)),)
            raise failures[0]

    async def close(self) -> None:
        """Close the connections. Calls in progress, and later ones, raise `Closed`."""
        self._replicas.close()

    def _resolve_call_options(self, timeout: float | None, metadata: Metadata | None) -> tuple[float, Fields]:
        deadline = compute_deadline(self._timeout if timeout is None else timeout)
        if not metadata:
            return deadline, self._metadata
        call_fields = headers.encode_metadata(metadata)
        overridden_keys = {key for key, _ in call_fields}
        return deadline, [field for field in self._metadata if field[0] not in overridden_keys] + call_fields

    async def _send_examples(
        self,
        path: str,
        model: str,
        examples: Any,
        *,
        context: Any = None,
        version: int | None = None,
        label: str | None = None,
        signature: str | None = None,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        cast: CastOption = None,
    ) -> Bytes:
        options = self._resolve_call_options(timeout, metadata)
        spec = messages.make_model_spec(model, version, label, signature)
        request = messages.encode_examples_request(spec, examples, context, cast)
        return await self._replicas.call(path, request, *options)

    async def _fetch_metadata(self, spec: Any, deadline: float, fields: Fields) -> Bytes:
        return await self._replicas.call(_METADATA, messages.encode_metadata_request(spec), deadline, fields)

    async def _cache_signature(self, spec: Any, deadline: float, fields: Fields) -> Signature | None:
        try:
            signatures = messages.read_signatures(await self._fetch_metadata(spec, deadline, fields))
            # The status with which the server itself rejects a Predict call for a missing signature.
            signature = _select_signature(signatures, spec, Status.FAILED_PRECONDITION)
        except Error as error:
            if error.code not in _NO_METADATA:
                raise
            signature = None
        if len(self._signatures) >= _MAX_SIGNATURES:
            self._signatures.clear()
        self._signatures[spec.SerializeToString()] = signature
        return signature


def _select_signature(signatures: dict[str, Signature], spec: Any, code_if_missing: Status) -> Signature:
    name = spec.signature_name or DEFAULT_SIGNATURE
    if name not in signatures:
        available = ", ".join(map(repr, signatures)) or "none"
        raise make_status_error(code_if_missing, f"model {spec.name!r} has no signature {name!r}; it has {available}")
    return signatures[name]


def _explain_composites(error: Error, signature: Signature | None, requested: Any) -> None:
    """The server feeds and fetches by tensor name, which the TensorInfo of a composite lacks."""
    if signature and isinstance(requested, Iterable | None):
        outputs = [item for item in signature.outputs.items() if not requested or item[0] in requested]
        if names := [name for name, info in (*signature.inputs.items(), *outputs) if info.composite]:
            error.args = (
                f"{error} (TensorFlow Serving cannot feed or fetch the composites {names}: "
                "export them as variants or dense components, or omit them with outputs=)",
            )
