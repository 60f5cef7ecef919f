"""`topk`: chooses between the `small_k` and `general` algorithms."""

from tensorsift_kernels.cpu.ops.topk import small_k
from tensorsift_kernels.cpu.ops.topk.candidates import LANES
from tensorsift_kernels.cpu.ops.topk.general import topk_general
from tensorsift_kernels.cpu.ops.topk.keys import order_of
from tensorsift_kernels.cpu.ops.topk.problem import Problem
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.parallel_for import thread_count
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import Shape, View

# The measured break-even points of the two algorithms. `small_k` takes `n * (k + _READ_STEPS)` steps a
# column.
_READ_STEPS = 4
_ROW_STEPS = 3072
_INNER_STEPS = 6144  # `general` must transpose an inner axis, and `small_k` need not.
_SHORT = 128  # Up to this length, inserting every element costs less than a sort.
_SMALL_K = 16  # On an inner axis, inserting into this few slots costs less than transposing, at any length.


def topk(
    cpu: Cpu, launch: Launch, x: View, largest: bool, values: View, indices: View, mask: View | None = None
) -> None:
    if values.size:
        problem = Problem(x, order_of(x.dtype, largest), values, indices, mask)
        threads = thread_count(cpu, problem.traffic)
        select = small_k.topk_small_k if _suits_small_k(x.shape, values.shape[1], threads) else topk_general
        select(cpu, launch, problem, threads)


def _suits_small_k(shape: Shape, k: int, threads: int) -> bool:
    outer, n, inner = shape
    if n <= _SHORT or n * (k + _READ_STEPS) <= (_ROW_STEPS if inner == 1 else _INNER_STEPS):
        return True
    return (
        k <= _SMALL_K and n <= small_k.MAX_N and inner >= 2 * LANES and outer * inner >= 2 * LANES * threads
    )
