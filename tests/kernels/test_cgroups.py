"""Reading cgroup limits, from copies of the files that Linux shows on typical hosts."""

import math
import os

import pytest

from tensorsift_kernels import cgroups
from tensorsift_kernels.compiler import pool
from tensorsift_kernels.scheduling import usable_cores

GIB = 1 << 30
V2 = "30 25 0:26 {root} {top} rw - cgroup2 cgroup2 rw"
V1 = "31 25 0:27 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
V1 += "32 25 0:28 {root} {top}/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct"
#: The process's cgroups, the mounts, their root, the files, and the expected memory and cores.
HOSTS = {
    "a service in a slice": (
        "0::/a.slice/b.service",
        (V2, "/"),
        {
            "a.slice/memory.max": 2 * GIB,
            "a.slice/b.service/memory.max": "max",
            "a.slice/cpu.max": "150000 100000",
        },
        (2 * GIB, 1.5),
    ),
    "a container": ("0::/", (V2, "/"), {"memory.max": 4 * GIB, "cpu.max": "max 100000"}, (4 * GIB, math.inf)),
    "a soft limit": ("0::/a", (V2, "/"), {"a/memory.high": GIB, "a/memory.max": 2 * GIB}, (GIB, math.inf)),
    "version 1, nested in a container": (
        "5:memory:/docker/x/job\n4:cpu,cpuacct:/docker/x",
        (V1, "/docker/x"),
        {
            "memory/job/memory.limit_in_bytes": GIB,
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
        },
        (GIB, 0.5),
    ),
    "version 1, with no limits": (
        "5:memory:/\n4:cpu,cpuacct:/",
        (V1, "/"),
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
        },
        (64 * GIB, math.inf),
    ),
}


@pytest.mark.parametrize("host", HOSTS)
def test_memory_threads_and_compilers_follow_the_tightest_limit(tmp_path, monkeypatch, host):
    own, (mounts, root), limits, (memory, quota) = HOSTS[host]
    files = {"cgroup": own, "mountinfo": mounts.format(root=root, top=tmp_path / "fs")}
    for name, text in (files | {f"fs/{name}": limit for name, limit in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    machine = cgroups.psutil.virtual_memory()._replace(total=64 * GIB)
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(cgroups.psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    assert (cgroups.memory_limit(), cgroups.cpu_quota()) == (memory, quota)
    assert usable_cores() == math.ceil(min(32, quota))
    assert pool.max_workers.__wrapped__() == {4 * GIB: 2, 64 * GIB: 8}.get(memory, 1)
