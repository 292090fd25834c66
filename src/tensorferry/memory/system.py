"""The host's memory: how much there is, and how much of it the C heap retains."""

import contextlib
import ctypes
import itertools
import os
import resource
from pathlib import Path

_M_ARENA_MAX = -8


def compute_default_memory_limit() -> int:
    """Half of the least of the machine's memory, the cgroups' limits, and the address space that is left."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        limits += read_cgroup_limits(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        with contextlib.suppress(OSError):
            address_space -= int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        limits.append(max(address_space, 0))
    return min(limits) // 2


def read_cgroup_limits(membership: str, mount_point: Path) -> list[int]:
    """The memory limits of the cgroups in `membership`, which is as /proc/self/cgroup, and of their ancestors."""
    limits = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        root, files = ("memory", ["memory.limit_in_bytes"]) if controllers else ("", ["memory.max", "memory.high"])
        for group, file in itertools.product((Path(path), *Path(path).parents), files):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path(mount_point, root, *group.parts[1:], file).read_text()))
    return limits


def share_heap() -> None:
    """glibc makes up to eight heaps a core for threads, and each keeps megabytes of what functions have freed."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Have glibc give back the free pages in the middle of its heaps, which it otherwise keeps."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
