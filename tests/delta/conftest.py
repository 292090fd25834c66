from tests.store.conftest import client, connect, server, transport  # noqa: F401
