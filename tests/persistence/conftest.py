import pytest

from tests.persistence.support import RestartableServer


@pytest.fixture
def server(tmp_path):
    with RestartableServer(tmp_path / "data") as server:
        yield server
