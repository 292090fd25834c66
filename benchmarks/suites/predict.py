"""Predict against `make_tensor_proto`, grpcio and `make_ndarray`

The server is grpcio in another process. It runs no model and parses nothing: it answers each request with a prepared
reply of the same size, in `float_val` as TensorFlow Serving does, so that the time is mostly the client's.
"""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from benchmarks.harness import compare
from tensorferry import protos, serving
from tensorferry.codec import wire

# The floats in each direction, a power of two, and the ratio to reach.
SIZES = {"4 KiB": (1 << 10, 1.3), "1 MiB": (1 << 18, 1.5), "16 MiB": (1 << 22, 2), "64 MiB": (1 << 24, 2)}
UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


def serve():
    messages = protos.load("serving")
    signatures = messages.SignatureDefMap(signature_def={"serving_default": {"inputs": {"x": {"dtype": 1}}}})
    metadata = messages.GetModelMetadataResponse(metadata={"signature_def": {"value": signatures.SerializeToString()}})

    @functools.cache
    def encode_reply(count):
        header = protos.load("tensor").TensorProto(dtype=1, tensor_shape={"dim": [{"size": count}]})
        tensor = [header.SerializeToString(), *wire.embed_field(5, [np.arange(count, dtype=np.float32).tobytes()])]
        spec = messages.PredictResponse(model_spec={"name": "m", "version": {"value": 1}}).SerializeToString()
        return b"".join([*wire.embed_field(1, [*wire.embed_field(1, [b"y"]), *wire.embed_field(2, tensor)]), spec])

    methods = {
        "Predict": lambda request, context: encode_reply(1 << (len(request) // 4).bit_length() - 1),
        "GetModelMetadata": lambda request, context: metadata.SerializeToString(),
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    service = grpc.method_handlers_generic_handler("tensorflow.serving.PredictionService", handlers)
    server = grpc.server(ThreadPoolExecutor(1), [service], options=UNLIMITED)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    sys.stdin.read()


def run():
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        address = server.stdout.readline().strip()
        with serving.connect(address) as client, grpc.insecure_channel(address, UNLIMITED) as channel:
            stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)

            def predict_with_ours(x):
                return client.predict("m", {"x": x}, timeout=60)["y"]

            def predict_with_grpcio(x):
                request = predict_pb2.PredictRequest()
                request.model_spec.name = "m"
                request.inputs["x"].CopyFrom(tf.make_tensor_proto(x))
                return tf.make_ndarray(stub.Predict(request, timeout=60).outputs["y"])

            for label, (count, target) in SIZES.items():
                x = np.arange(count, dtype=np.float32)
                assert np.array_equal(predict_with_ours(x), x) and np.array_equal(predict_with_grpcio(x), x)
                peers = {"TensorFlow + grpcio": functools.partial(predict_with_grpcio, x)}
                yield compare(
                    f"Predict, {label} each way",
                    functools.partial(predict_with_ours, x),
                    peers,
                    target=target,
                    seconds=0.2,
                )


if __name__ == "__main__":
    serve()
