"""A mock of TensorFlow Serving, and nginx to put in front of it.

The mock has the real gRPC stubs, and runs SavedModels in a `Session` by tensor name, as the real server does. Its
checks and statuses follow predict_util.cc, classifier.cc, regressor.cc, get_model_status_impl.cc and server_core.cc.
"""

import contextlib
import shutil
import socket
import subprocess
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import grpc
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.ops.composite_tensor_ops import composite_tensor_to_variants
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from tests.tf.peers import find_free_port

_TYPED_FIELDS = {"float32": "float_val", "float64": "double_val", "int32": "int_val", "int64": "int64_val"}
_TYPED_FIELDS |= {"string": "string_val", "bool": "bool_val"}
Code = grpc.StatusCode


class SavedModel:
    """Version 1 takes float32 and version 2 float64. Each multiplies by its number."""

    def __init__(self, directory, version):
        module = tf.Module()
        module.scale = tf.Variable(version, dtype=tf.float32 if version == 1 else tf.float64)

        @tf.function(input_signature=[tf.TensorSpec([None, 2], module.scale.dtype, "x")], autograph=False)
        def scale(x):
            return {"y": x * module.scale, "best": tf.argmax(x, 1)}

        @tf.function(
            input_signature=[tf.TensorSpec(None, tf.string, "text"), tf.TensorSpec([], tf.int32, "n")], autograph=False
        )
        def clip(text, n):
            return {"start": tf.strings.substr(text, 0, n)}

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False)
        def parse(examples):
            return tf.io.parse_example(examples, {"age": tf.io.FixedLenFeature([], tf.int64)})

        signatures = {"serving_default": scale, "clip": clip, "parse": parse}
        tf.saved_model.save(module, directory, signatures | (_make_extra_signatures() if version == 1 else {}))
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        with self._session.graph.as_default():
            self.signature_defs = tf.compat.v1.saved_model.load(self._session, ["serve"], str(directory)).signature_def
            # Python cannot fetch a variant, so each named output is also serialized in the graph.
            infos = (info for signature in self.signature_defs.values() for info in signature.outputs.values())
            self._serialized = {
                info.name: tf.io.serialize_tensor(self._session.graph.get_tensor_by_name(info.name))
                for info in infos
                if info.dtype == tf.variant
            }

    def run(self, feeds, fetches, context):
        """The outputs, each an array or a variant's serialized TensorProto."""
        if "" in (*feeds, *fetches):
            context.abort(
                Code.INVALID_ARGUMENT, "Tensor :0, specified in either feed_devices or fetch_devices was not found"
            )
        try:
            return self._session.run([self._serialized.get(name, name) for name in fetches], feeds)
        except tf.errors.OpError as error:
            context.abort(next(code for code in Code if code.value[0] == error.error_code), error.message[:200])


def _make_extra_signatures():
    def trace(function, *specs):
        return tf.function(function, input_signature=specs, autograph=False)

    def parse_ages(examples):
        return tf.cast(tf.io.parse_example(examples, {"age": tf.io.FixedLenFeature([1], tf.int64)})["age"], tf.float32)

    def classify(inputs):
        scores = tf.concat([parse_ages(inputs), -parse_ages(inputs)], 1)
        return {"scores": scores, "classes": tf.broadcast_to([b"old", b"young"], tf.shape(scores))}

    def double(rows, sparse):
        outputs = {"rows": rows * 2, "sparse": sparse.with_values(sparse.values * 2)}
        return {name: composite_tensor_to_variants(value) for name, value in outputs.items()}

    offset, examples = tf.constant(10.0), tf.TensorSpec([None], tf.string, "inputs")
    ragged, sparse = tf.RaggedTensorSpec([None, None, None], tf.float32), tf.SparseTensorSpec([None, 3], tf.int64)
    return {
        "classify": trace(classify, examples),
        "regress": trace(lambda inputs: {"outputs": parse_ages(inputs) / 2}, examples),
        "shift": trace(
            lambda x, by=offset: {"y": x + by}, tf.TensorSpec([None], name="x"), tf.TensorSpec([], name="by")
        ),
        "double": trace(double, ragged, sparse),
        "native": trace(lambda rows: {"rows": rows, "sparse": rows.to_sparse(), "sum": tf.reduce_sum(rows)}, ragged),
    }


class ModelServer(contextlib.AbstractContextManager):
    """Serves `versions` of the model "m". A Predict first takes one of `faults`: a status or seconds to sleep."""

    def __init__(self, versions, port=0, credentials=None, compression=None, socket_path=None):
        self.versions = dict(versions)
        self.labels, self.config = {"stable": 1}, None
        self.faults = deque()
        self.predictions, self.metadata_calls = [], 0
        self.has_metadata = True
        self._server = grpc.server(
            ThreadPoolExecutor(8), options=[("grpc.max_receive_message_length", -1)], compression=compression
        )
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, self._server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(self, self._server)
        listen = f"unix:{socket_path}" if socket_path else f"127.0.0.1:{port}"
        self.port = (
            self._server.add_secure_port(listen, credentials) if credentials else self._server.add_insecure_port(listen)
        )
        self.address = listen if socket_path else f"127.0.0.1:{self.port}"
        self._server.start()

    def __exit__(self, *exception):
        self.stop()

    def __getattr__(self, method):
        return lambda request, context: context.abort(grpc.StatusCode.UNIMPLEMENTED, method)

    def stop(self):
        self._server.stop(0).wait()

    def _find_model(self, spec, context):
        version = spec.version.value if spec.HasField("version") else max(self.versions)
        if spec.version_label:
            if spec.name != "m" or spec.version_label not in self.labels:
                context.abort(Code.INVALID_ARGUMENT, f"Unrecognized servable version label: {spec.version_label}")
            version = self.labels[spec.version_label]
        if spec.name != "m" or version not in self.versions:
            context.abort(grpc.StatusCode.NOT_FOUND, f"Servable not found for request: {spec.name}")
        return self.versions[version], {"name": "m", "version": {"value": version}}

    def Predict(self, request, context):
        self.predictions.append((request, context.invocation_metadata(), context.time_remaining()))
        fault = self.faults.popleft() if self.faults else 0
        if isinstance(fault, grpc.StatusCode):
            context.abort(fault, "the model server is not ready")
        time.sleep(fault)
        model, spec = self._find_model(request.model_spec, context)
        name = request.model_spec.signature_name or "serving_default"
        if name not in model.signature_defs:
            context.abort(Code.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.')
        signature = model.signature_defs[name]
        inputs = {**signature.defaults, **request.inputs}
        actual = {key: tensor.dtype for key, tensor in inputs.items()}
        if actual != (expected := {key: info.dtype for key, info in signature.inputs.items()}):
            context.abort(Code.INVALID_ARGUMENT, f"expects {expected} but {actual} is provided")
        keys = list(request.output_filter or signature.outputs)
        if len(set(keys) & set(signature.outputs)) != len(keys):
            context.abort(Code.INVALID_ARGUMENT, "output tensor alias not found in signature, or duplicate")
        feeds = {
            signature.inputs[key].name: tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype).numpy()
            for key, tensor in inputs.items()
        }
        response = predict_pb2.PredictResponse(model_spec={**spec, "signature_name": name})
        for key, value in zip(
            keys, model.run(feeds, [signature.outputs[key].name for key in keys], context), strict=True
        ):
            dtype, proto = tf.as_dtype(signature.outputs[key].dtype), response.outputs[key]
            if dtype == tf.variant:
                proto.CopyFrom(tensor_pb2.TensorProto.FromString(value))
                continue
            tensor = tf.constant(value, dtype)
            proto.dtype = dtype.as_datatype_enum
            proto.tensor_shape.CopyFrom(tensor.shape.as_proto())
            getattr(proto, _TYPED_FIELDS[dtype.name]).extend(tf.reshape(tensor, [-1]).numpy().tolist())
        return response

    def _run_examples(self, request, context, keys):
        model, spec = self._find_model(request.model_spec, context)
        name = request.model_spec.signature_name or "serving_default"
        if name not in model.signature_defs:
            context.abort(Code.INVALID_ARGUMENT, f"No signature was found with the name: {name}")
        signature = model.signature_defs[name]
        if list(signature.inputs) != ["inputs"] or set(signature.outputs) != set(keys):
            context.abort(Code.INVALID_ARGUMENT, "No classification or regression inputs found in SignatureDef")
        shared = request.input.example_list_with_context
        examples = [example.SerializeToString() for example in request.input.example_list.examples]
        examples += [shared.context.SerializeToString() + example.SerializeToString() for example in shared.examples]
        if not examples:
            context.abort(Code.INVALID_ARGUMENT, "Input is empty.")
        feeds = {signature.inputs["inputs"].name: tf.constant(examples).numpy()}
        outputs = model.run(feeds, [signature.outputs[key].name for key in keys], context)
        return outputs, {**spec, "signature_name": request.model_spec.signature_name}

    def Classify(self, request, context):
        (classes, scores), spec = self._run_examples(request, context, ["classes", "scores"])
        response = classification_pb2.ClassificationResponse(model_spec=spec)
        for row in zip(classes, scores, strict=True):
            items = [{"label": label, "score": score} for label, score in zip(*row, strict=True)]
            response.result.classifications.add(classes=items)
        return response

    def Regress(self, request, context):
        (outputs,), spec = self._run_examples(request, context, ["outputs"])
        regressions = [{"value": value} for value in outputs.flat]
        return regression_pb2.RegressionResponse(model_spec=spec, result={"regressions": regressions})

    def HandleReloadConfigRequest(self, request, context):
        if not request.config.HasField("model_config_list"):
            context.abort(Code.INVALID_ARGUMENT, "Only ModelConfigList is currently supported")
        for model in request.config.model_config_list.config:
            if not (model.model_platform and model.base_path.startswith("/")):
                context.abort(Code.INVALID_ARGUMENT, f"Expected model {model.name} to have an absolute path or URI")
            if not set(model.version_labels.values()) <= self.versions.keys():
                context.abort(Code.FAILED_PRECONDITION, "Request to assign label to a version that is not available")
            self.labels = dict(model.version_labels)
        self.config = request.config
        return model_management_pb2.ReloadConfigResponse(status={})

    def GetModelMetadata(self, request, context):
        self.metadata_calls += 1
        if not self.has_metadata or request.metadata_field != ["signature_def"]:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "no metadata")
        model, spec = self._find_model(request.model_spec, context)
        response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=spec)
        response.metadata["signature_def"].Pack(
            get_model_metadata_pb2.SignatureDefMap(signature_def=model.signature_defs)
        )
        return response

    def GetModelStatus(self, request, context):
        statuses = [{"version": version, "state": "AVAILABLE"} for version in self.versions]
        statuses.append({"version": 9, "state": "END", "status": {"error_code": 5, "error_message": "no variables"}})
        spec = request.model_spec
        # The real server ignores `version_label` here.
        if spec.HasField("version"):
            statuses = [status for status in statuses if status["version"] == spec.version.value]
        if spec.name != "m" or not statuses:
            context.abort(Code.NOT_FOUND, f"Could not find any versions of model {spec.name}")
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=statuses)


@contextlib.contextmanager
def run_nginx(directory, upstream, certificate=None):
    """A proxy that sends GOAWAY after every five calls. With `certificate` it serves TLS, for models.test only."""
    port = find_free_port()
    temporary = "".join(
        f"{kind}_temp_path {directory};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    listen, tls = f"listen 127.0.0.1:{port} http2;", ""
    if certificate:
        listen = f"listen 127.0.0.1:{port} ssl http2;"
        tls = f"ssl_certificate {certificate}; ssl_certificate_key {certificate}; server {{ {listen} return 404; }}"
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {directory}/pid; events {{}}
        http {{
            access_log off; client_max_body_size 8m; keepalive_requests 5; {temporary} {tls}
            server {{ {listen} server_name models.test; location / {{ grpc_pass grpc://{upstream}; }} }}
        }}""")
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with subprocess.Popen([program, "-e", directory / "errors", "-c", directory / "nginx.conf"]) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.01)
            assert process.poll() is None, (directory / "errors").read_text()
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()
