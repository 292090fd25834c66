import pytest

from tensorferry import serving
from tests.serving.servers import ModelServer, SavedModel


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {version: SavedModel(tmp_path_factory.mktemp("model"), version) for version in (1, 2)}


@pytest.fixture
def server(models):
    with ModelServer({1: models[1]}) as server:
        yield server


@pytest.fixture
def client(server):
    with serving.connect(server.address, timeout=30) as client:
        yield client
