"""examples/sharded_weights.py, whose trainer compares each worker's checksum with its own."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.fixture(autouse=True)
def _use_loopback(monkeypatch):
    for name, value in {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)


def check_example(*arguments):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/sharded_weights.py", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"loss ([\d.]+), checksum (\w+) on 3 workers", done.stdout)
    assert len({checksum for _, checksum in steps}) == 3
    assert float(steps[-1][0]) < float(steps[0][0])


def test_workers_load_each_step_on_one_host():
    check_example()


def test_workers_load_each_step_on_two_ray_nodes():
    # In a process of its own, because this one may be the driver of another cluster.
    program = (
        "from tests.ray.clusters import local_cluster; from tests.sharding.test_example import check_example\n"
        "with local_cluster(2, object_store_memory=80 << 20) as cluster: check_example(cluster.address)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
