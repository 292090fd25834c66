from tensorferry.memory.system import read_cgroup_limits
from tests.support import run_python


def test_cgroup_limits_include_memory_high_of_ancestors(tmp_path):
    (tmp_path / "jobs/trainer").mkdir(parents=True)
    for file, text in {"jobs/memory.high": "1000", "jobs/memory.max": "max", "jobs/trainer/memory.max": "2000"}.items():
        (tmp_path / file).write_text(text + "\n")
    assert sorted(read_cgroup_limits("0::/jobs/trainer\n", tmp_path)) == [1000, 2000]


def test_default_limit_is_half_of_remaining_address_space():
    program = """
import resource
from tensorferry.memory.system import compute_default_memory_limit
from tests.support import read_memory_status
resource.setrlimit(resource.RLIMIT_AS, (read_memory_status("VmSize") + (200 << 20), resource.RLIM_INFINITY))
print(compute_default_memory_limit() >> 20)
"""
    assert 95 <= int(run_python(program)) <= 100
