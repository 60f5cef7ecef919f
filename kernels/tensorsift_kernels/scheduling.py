"""The number of usable cores, and the scheduling priority of kernel threads."""

import ctypes
import math
import os
import platform
import struct
import sys

from tensorsift_kernels import cgroups

SLICE_NANOSECONDS = 10_000_000
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # System call numbers: most C libraries have no wrapper.
#: `struct sched_attr`: size, policy, flags, niceness, priority, slice, deadline and period.
_ATTRIBUTES = struct.Struct("IIQiIQQQ")


def usable_cores() -> int:
    """The number of cores in this process's affinity mask, capped by its cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cgroups.cpu_quota()))


def yield_to_calls() -> None:
    """Lower this thread's priority, so that the threads that answer small calls preempt it.

    Niceness is not enough from Linux 6.12, where a waking thread preempts only if it has a shorter slice.
    """
    if sys.platform == "linux":  # Elsewhere, niceness belongs to the whole process.
        niceness = os.nice(10)
        if call := _SCHED_SETATTR.get(platform.machine()):
            size = _ATTRIBUTES.size
            attributes = _ATTRIBUTES.pack(size, os.SCHED_OTHER, 0, niceness, 0, SLICE_NANOSECONDS, 0, 0)
            ctypes.CDLL(None).syscall(call, 0, attributes, 0)  # A failure costs only latency.
