import pytest


@pytest.fixture(autouse=True, scope="session")
def isolate_state_directory(tmp_path_factory):
    """`tensorferry serve` on a fixed port must not write to the user's own state directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
