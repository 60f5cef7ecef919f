"""The operands of a top-k, and the cost model that its algorithms and `search` share."""

import ctypes
from typing import Any, NamedTuple

from tensorsift_kernels.cpu.ops.topk.candidates import TILE
from tensorsift_kernels.cpu.runtime.kernel import int64s
from tensorsift_kernels.view import View

RESULT_BYTES = 128  # Sorting and writing one result takes as long as reading this many bytes.
SPLITS_PER_THREAD = 8  # Threads that start late or run slowly then still finish together.
SPLIT_PER_K = 16  # A split has at least this many times k elements, or merging costs what splitting saves.

CACHED_SHAPES = 1024  #: Choosing parameters takes longer than a small top-k, and callers repeat shapes.

#: A named tuple of integers, ready to pass to a kernel.
Table = ctypes.Array[ctypes.c_int64]

_NO_MASK = (None, int64s((0, 0, 0)))


class Problem(NamedTuple):
    """The operands of a `topk`."""

    x: View
    order: Table
    values: View
    indices: View
    mask: View | None

    @property
    def mask_arguments(self) -> tuple[Any, Any]:
        """The mask and its strides as kernel arguments. With no mask they are null and zero."""
        return _NO_MASK if self.mask is None else (self.mask, int64s(self.mask.strides))

    @property
    def traffic(self) -> int:
        return self.x.nbytes + self.values.size * RESULT_BYTES


def split_count(n: int, k: int, threads: int) -> int:
    """How many splits to cut a column into, when there are too few columns to keep the threads busy."""
    return max(1, min(SPLITS_PER_THREAD * threads, n // max(SPLIT_PER_K * k, TILE))) if threads > 1 else 1
