import pytest

from tensorferry import tf as ferry_tf
from tests.tf.peers import TensorFlowWorker


@pytest.fixture(scope="session")
def tensorflow_worker():
    with TensorFlowWorker() as process:
        yield process


@pytest.fixture
def worker(tensorflow_worker):
    with ferry_tf.connect(tensorflow_worker.address, timeout=30) as connection:
        yield connection
