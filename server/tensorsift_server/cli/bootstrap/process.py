"""Process-wide tuning of the interpreter and of malloc, and the default memory budget."""

import ctypes
import gc
import resource
import sys

from tensorsift_kernels import cgroups

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
MAX_FILES = 10_240
SWITCH_SECONDS = 0.0005  # How long a worker's Python may keep the event loop waiting.


def default_memory() -> int:
    """Half of the machine's memory, or of the container's."""
    return cgroups.memory_limit() // 2


def share_one_heap() -> None:
    """Limit glibc to one malloc arena. Call it before any thread starts.

    Otherwise each thread's arena would keep its own freed messages, outside the budget.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def allow_open_files() -> None:
    """Raise the limit on open files, which is often 1,024, as far as the system lets a process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_FILES)), hard))


def tune() -> None:
    """Tune the GIL, the garbage collector and malloc for serving. Call it once everything is imported."""
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # Collections would otherwise walk all of Numba.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # glibc would map and unmap every message, which halves the speed of bulk transfers.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
