"""The Kubernetes example of docs/server.md, with directories in place of its volumes."""

import re

import grpc
import numpy as np
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorferry as ferry
from tests.cli.support import ServeProcess, capture_stdout
from tests.support import ROOT


def make_service_variables(service):
    """What the kubelet sets in each pod for a Service. Here the names share the prefix of tensorferry's settings."""
    prefix, host, port = service["metadata"]["name"].upper(), "127.0.0.1", service["spec"]["ports"][0]["port"]
    url, link = f"tcp://{host}:{port}", f"PORT_{port}_TCP"
    variables = {"SERVICE_HOST": host, "SERVICE_PORT": port, "PORT": url, link: url}
    variables |= {f"{link}_PROTO": "tcp", f"{link}_PORT": port, f"{link}_ADDR": host}
    return {f"{prefix}_{name}": value for name, value in variables.items()}


def test_example_command_passes_probe_and_keeps_names_across_restart(tmp_path):
    (manifest,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/server.md").read_text(), re.S)
    service, stateful_set = yaml.safe_load_all(manifest)
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    port, variables = container["readinessProbe"]["grpc"]["port"], make_service_variables(service)
    assert service["spec"]["ports"] == [{"port": port}]
    assert container["command"][:3] == ["tensorferry", "serve", f"--listen=0.0.0.0:{port}"]
    mounts = {mount["name"]: tmp_path / mount["mountPath"].lstrip("/") for mount in container["volumeMounts"]}
    arguments = [argument.replace("=/", f"={tmp_path}/") for argument in container["command"][3:]]
    # A new ext4 volume has this directory, and a secret's keys are symbolic links.
    (mounts["data"] / "lost+found").mkdir(parents=True)
    (mounts["tokens"] / "..data").mkdir(parents=True)
    for key in ("token", "read-token"):
        (mounts["tokens"] / "..data" / key).write_text(f"{key}-value\n")
        (mounts["tokens"] / key).symlink_to(f"..data/{key}")

    with ServeProcess(*arguments, **variables) as server, grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
        with ferry.connect(server.address, token="token-value") as client:
            assert client.stats()["limit"] == 8 << 30
            client.put(np.arange(3), name="weights", version=7)
        assert server.stop() == 0
    with ServeProcess(*arguments, **variables) as server:
        variables["TENSORFERRY_TOKEN_FILE"] = mounts["tokens"] / "read-token"
        assert "version 7" in capture_stdout("ls", "--address", server.address, **variables)
        with ferry.connect(server.address, token="read-token-value") as client, pytest.raises(ferry.Unauthenticated):
            client.delete("weights")
