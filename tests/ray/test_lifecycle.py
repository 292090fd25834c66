"""Nodes that come and go, servers that die, and starting and stopping."""

import re
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import ray

import tensorferry as ferry
from tensorferry.net.address import Address
from tensorferry.ray.membership import SUPERVISOR_NAME, Membership
from tests.ray.clusters import on_node
from tests.ray.support import MIB, ClientActor, count_used_mib, kill_actor_process, run_in_actor, stop_servers
from tests.support import ROOT, make_random_bytes, run_python, wait_until


def test_node_added_after_start_gets_server_and_its_death_raises_lost(cluster, client, actors):
    def produce(client):
        client.put(make_random_bytes(MIB), name="doomed")
        client.queue("doomed").put(1)
        client.put({"there": np.ones(3)}, name="stages", version=1, rank=1, world_size=2)
        return client.put(make_random_bytes(MIB, 1)), client.put(make_random_bytes(MIB, 2))

    kept = client.put(make_random_bytes(MIB, 3), name="kept")
    client.put({"here": np.ones(2)}, name="stages", version=1, rank=0, world_size=2)
    kill_actor_process(SUPERVISOR_NAME)
    node = cluster.add_node(object_store_memory=80 * MIB)
    actor = on_node(ray.remote(ClientActor), node.node_id).remote()
    read, unread = run_in_actor(actor, produce)
    assert run_in_actor(actor, lambda client: client.get("kept").sum()) == make_random_bytes(MIB, 3).sum()
    view, queue = client.get(read), client.queue("doomed")
    assert queue.get() == 1
    blocked = actors[0].run.remote(lambda client: client.queue("doomed").get())
    wait_until(lambda: client.cluster_stats()[node.node_id]["queues"]["doomed"]["consumers_waiting"])

    cluster.remove_node(node, allow_graceful=False)
    for lost in (lambda: ray.get(blocked, timeout=60), queue.get, lambda: client.lookup("doomed"), read.wait):
        with pytest.raises(ferry.Lost):
            lost()
    for source in (read, unread, "doomed", "stages"):
        with pytest.raises(ferry.Lost):
            client.get(source)
    assert np.array_equal(view, make_random_bytes(MIB, 1))
    assert client.get("stages", select=["here"])["here"].tolist() == [1, 1]
    # The dead node had a replica, and would have been the next source.
    assert (
        run_in_actor(actors[1], lambda client, handle: client.get(handle).sum(), kept)
        == make_random_bytes(MIB, 3).sum()
    )
    assert client.put("again", name="doomed").version == 2
    assert client.queue("doomed").size() == 0
    for name in ("doomed", "kept", "stages"):
        client.delete(name)
    del view, kept
    # The node may have died while it held a handle, which lasts for the lease of 30 seconds.
    wait_until(lambda: count_used_mib(client) == 0, 50)


def test_killed_server_restarts_and_its_clients_reconnect(client, actors, nodes):
    old, remote_handle = (
        client.put(make_random_bytes(MIB), name="before"),
        run_in_actor(actors[0], lambda client: client.put("theirs")),
    )
    run_in_actor(actors[0], lambda client: client.queue("elsewhere").put("item"))
    kill_actor_process(nodes[0])
    with pytest.raises(ferry.Lost):
        client.get(old)
    with pytest.raises(ferry.Lost):
        run_in_actor(actors[0], lambda client, handle: client.get(handle), old)
    assert client.names() == [] and client.get(remote_handle) == "theirs"
    assert client.queue("elsewhere").get(timeout=0) == "item"
    client.put(make_random_bytes(MIB, 1), name="before")
    newer = run_in_actor(actors[0], lambda client, old: client.get(client.lookup("before", newer_than=old)).sum(), old)
    assert newer == make_random_bytes(MIB, 1).sum()
    client.delete("before")


def test_server_retires_when_empty_and_unused_and_starts_again_on_use(client, actors, nodes):
    def list_actor_names():
        return {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}

    stop_servers(actors)
    ferry.ray.start()
    try:
        assert list_actor_names() == {SUPERVISOR_NAME, nodes[0]}
        run_in_actor(actors[0], lambda client: client.put("kept", name="kept").version)
        ray.get(actors[0].disconnect.remote())
        assert run_in_actor(actors[1], lambda client: client.get("kept")) == "kept"
        ray.get(actors[1].disconnect.remote())
        wait_until(lambda: nodes[2] not in list_actor_names(), 30)
        assert run_in_actor(actors[1], lambda client: client.get("kept")) == "kept"
    finally:
        stop_servers(actors)


def test_another_host_needs_tls_or_plaintext(cluster, client):
    node = cluster.add_node(node_ip_address="127.0.0.2", object_store_memory=80 * MIB)
    try:
        with pytest.raises(ferry.InvalidArgument, match="plaintext=True"):
            ferry.ray.start()
        with pytest.raises(ferry.InvalidArgument, match="plaintext=True"):
            Membership(node.node_id).get_server_info(node.node_id)
    finally:
        cluster.remove_node(node)
        wait_until(lambda: sum(node_info["Alive"] for node_info in ray.nodes()) == 3)


def test_stop_closes_servers_and_next_start_has_tls_and_new_token(cluster, client, actors, tmp_path):
    handle, tokens = client.put(make_random_bytes(MIB)), [Membership().cluster_state.token]
    view = client.get(handle)
    with pytest.raises(ferry.Unauthenticated):
        ferry.connect(client.address)
    membership = Membership()
    addresses = [Address.parse(membership.get_server_info(node).address) for node in membership.list_serving_nodes()]
    ferry.ray.stop()
    for address in addresses:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
    ferry.ray.stop()
    wait_until(lambda: not ray.util.list_named_actors(all_namespaces=True))
    for stopped in (ferry.ray.connect, lambda: client.get(handle)):
        with pytest.raises(ferry.Unavailable, match=r"stopped|not running"):
            stopped()
    assert np.array_equal(view, make_random_bytes(MIB))
    ray.get([actor.disconnect.remote() for actor in actors])

    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    tls = ferry.TLS(cert=cert, key=key, ca=cert, server_name="cluster.test")
    with pytest.raises(ferry.InvalidArgument, match="cannot load"):
        ferry.ray.start(tls=tls)
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=cluster.test -addext subjectAltName=DNS:cluster.test"
    subprocess.run([*command.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    ferry.ray.start(tls=tls)
    try:
        tokens.append(Membership().cluster_state.token)
        with ferry.ray.connect() as secure:
            secure.put(make_random_bytes(MIB), name="secret")
            assert run_in_actor(actors[0], lambda client: client.get("secret").sum()) == make_random_bytes(MIB).sum()
            with pytest.raises(ferry.Error):
                ferry.connect(secure.address, token=tokens[1])
    finally:
        stop_servers(actors)
    logs = [path.read_bytes() for path in Path(cluster.head_node.get_logs_dir_path()).rglob("*") if path.is_file()]
    assert tokens[0] != tokens[1] and logs
    assert not any(token.encode() in log for token in tokens for log in logs)


def test_documented_example_runs(actors):
    stop_servers(actors)
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    exec(example, namespace := {"__name__": "__main__"})
    assert namespace["step"] == 2


def test_without_ray_the_error_names_the_extra():
    program = """
import sys, tensorferry as ferry
sys.modules["ray"] = None
try:
    ferry.ray
except ferry.MissingDependency as error:
    print(error)
"""
    assert "pip install ray" in run_python(program)
