"""Peers for the TensorFlow clients: a real worker in its own process, and ports that are not gRPC servers."""

import contextlib
import http.server
import os
import socket
import subprocess
import sys
import threading

QUIET_ENVIRONMENT = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}

# Each line of input starts a worker on that port, in a fork that has TensorFlow imported already.
_FORK_SERVER = """
import os, sys, time
import tensorflow as tf

for line in sys.stdin:
    if os.fork() == 0:
        server = tf.distribute.Server({"worker": [f"127.0.0.1:{int(line)}"]}, protocol="grpc")
        print(os.getpid(), flush=True)
        parent = os.getppid()
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(0)
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class TensorFlowWorker(contextlib.AbstractContextManager):
    """A `tf.distribute.Server` at `address`. `start` makes more of them, which end with this one."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._fork_server = subprocess.Popen(
            [sys.executable, "-c", _FORK_SERVER], text=True, env=QUIET_ENVIRONMENT, **pipes
        )
        port = find_free_port()
        self.address, self.pid = f"127.0.0.1:{port}", self.start(port)

    def start(self, port):
        print(port, file=self._fork_server.stdin, flush=True)
        return int(self._fork_server.stdout.readline())

    def __exit__(self, *exception):
        self._fork_server.kill()
        self._fork_server.communicate()


@contextlib.contextmanager
def serve_http1():
    class Quiet(http.server.BaseHTTPRequestHandler):
        default_request_version = "HTTP/1.1"

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Quiet) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@contextlib.contextmanager
def listen_silently():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
