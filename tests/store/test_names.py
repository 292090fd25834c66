from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry as ferry


def test_versions_rise(client):
    assert [client.put(0, name="w").version, client.put(1, name="w", version=7).version] == [1, 7]
    assert client.put(2, name="w").version == 8
    with pytest.raises(ferry.StaleVersion, match="not above the stored version 8"):
        client.put(3, name="w", version=8)
    assert (client.get("w"), client.lookup("w").version) == (2, 8)


def test_an_unknown_name_is_a_key_error(client):
    for verb in (client.get, client.lookup, client.delete):
        with pytest.raises(KeyError, match="no value is named 'absent'"):
            verb("absent")


@pytest.mark.parametrize("name", ["", 3, "x" * 5000, "\ud800"])
def test_a_bad_name_is_refused(client, name):
    with pytest.raises(ferry.InvalidArgument):
        client.put(1, name=name)


def test_names_outlive_their_client_and_handles_their_name(client, connect):
    with connect() as publisher:
        publisher.put("old", name="b")
        publisher.put("other", name="a\né")
    held = client.lookup("b")
    assert client.names() == ["a\né", "b"]
    client.delete("b")
    assert client.names() == ["a\né"]
    assert client.get(held) == "old"


def test_lookup_waits_for_a_newer_value_and_blocks_nothing(client):
    first = client.put("first", name="w")
    with pytest.raises(TimeoutError, match="above 1"):
        client.lookup("w", newer_than=first, timeout=0.05)
    with ThreadPoolExecutor() as threads:
        newer = threads.submit(client.lookup, "w", newer_than=1)
        appeared = threads.submit(client.lookup, "later", timeout=20)
        assert client.get("w") == "first"
        client.put("second", name="w")
        client.put("here", name="later")
        assert [client.get(newer.result()), client.get(appeared.result())] == ["second", "here"]


def test_a_name_created_again_is_newer_than_any_old_handle(client):
    old = client.put("old", name="w", version=50)
    client.delete("w")
    client.put("new", name="w")
    assert client.get(client.lookup("w", newer_than=old, timeout=0)) == "new"


def test_a_reader_never_sees_a_torn_value(client, connect):
    def publish():
        for step in range(1, 60):
            writer.put({"a": np.full(300_000, step), "b": np.full(9, step)}, name="w", version=step)

    writer, latest = connect(), None
    with ThreadPoolExecutor() as threads:
        publishing = threads.submit(publish)
        while latest is None or latest.version < 59:
            latest = client.lookup("w", newer_than=latest, timeout=20)
            value = client.get(latest)
            assert (value["a"] == latest.version).all()
            assert (value["b"] == latest.version).all()
        publishing.result()
