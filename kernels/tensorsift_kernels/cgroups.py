"""Memory and CPU limits of this process's cgroup and its ancestors, for cgroups v1 and v2."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROC = Path("/proc/self")


def memory_limit() -> int:
    """The bytes that this process and its children may use: the machine's, or a cgroup's if that is less."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    found = (_numbers(folder / name) for folder in _folders("memory") for name in names)
    return min([psutil.virtual_memory().total, *(numbers[0] for numbers in found if numbers)])


def cpu_quota() -> float:
    """How many cores' worth of CPU time this process and its children may use, or infinity."""
    quota = math.inf
    for folder in _folders("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match [number for name in names for number in _numbers(folder / name)]:
            case [allowed, period] if allowed > 0:
                quota = min(quota, allowed / period)
    return quota


def _numbers(path: Path) -> list[int]:
    try:
        return list(map(int, path.read_text().split()))
    except (OSError, ValueError):  # No such limit, or "max".
        return []


def _folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, as far up as they are mounted."""
    with contextlib.suppress(OSError):  # Not Linux.
        lines = (line.split(":", 2) for line in (PROC / "cgroup").read_text().splitlines())
        own = {name: PurePosixPath(path) for _, names, path in lines for name in names.split(",")}
        for line in (PROC / "mountinfo").read_text().splitlines():
            mount, _, described = line.partition(" - ")
            (root, point), (kind, *_, options) = mount.split()[3:5], described.split()
            if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
                path = own.get("" if kind == "cgroup2" else controller, PurePosixPath(root))
                inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
                yield from (Path(point, part) for part in (inner, *inner.parents))
