"""How a ranking is shared between threads.

Each thread runs one kernel call with scratch of its own, and claims work from a counter until none is left.
So scratch does not grow with the input, and a thread that wakes late delays nobody.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorsift_kernels.cpu.cpu import Cpu
from tensorsift_kernels.cpu.kernel import int64s
from tensorsift_kernels.cpu.rank.shortlist import TILE, WORD_BYTES
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

CLAIM_ELEMENTS = 1 << 15  # Some microseconds of work, which hides the cost of a claim.
RESULT_BYTES = 128  # Placing one result takes as long as reading this many bytes.
PARTS_PER_THREAD = 8  # Threads that start late or run slowly then still finish together.
PART_PER_K = 16  # A part is this many times longer than k or more, or merging costs what splitting saves.

PLANS_KEPT = 1024  #: Planning takes longer than a small top-k, and callers repeat their shapes.

#: A named tuple of integers, ready to pass to a kernel.
Table = ctypes.Array[ctypes.c_int64]

_Counter = ctypes.c_int64 * 1
_NO_MASK = (None, int64s((0, 0, 0)))


class Problem(NamedTuple):
    """The operands of a `topk`."""

    x: View
    order: Table
    values: View
    indices: View
    mask: View | None

    @property
    def masking(self) -> tuple[Any, Any]:
        """The mask and its strides as kernel arguments. With no mask they are null and zero."""
        return _NO_MASK if self.mask is None else (self.mask, int64s(self.mask.strides))


def team_for(cpu: Cpu, traffic: int) -> int:
    return min(cpu.threads, 1 + traffic // cpu.split_bytes)


def parts_for(n: int, k: int, threads: int) -> int:
    """How many parts to cut a column into, when there are too few columns to share."""
    return max(1, min(PARTS_PER_THREAD * threads, n // max(PART_PER_K * k, TILE))) if threads > 1 else 1


def batch_for(columns: int, length: int, panel: int, threads: int) -> int:
    """How many columns of `length` elements to claim at once, in whole panels."""
    return panel * max(1, min(CLAIM_ELEMENTS // (length * panel), columns // (threads * panel)))


def run_team(
    cpu: Cpu, launch: Launch, work: Callable[..., Any], args: tuple[Any, ...], scratch: View
) -> None:
    """Call `work(*args, claims, row)` on a thread for each row of the int64 `scratch`."""
    (threads, words), claims, first = scratch.shape, _Counter(), scratch.address
    if threads == 1:
        work(*args, claims, first)
    else:
        cpu.map(launch, work, [(*args, claims, first + row * words * WORD_BYTES) for row in range(threads)])
    launch.check()
