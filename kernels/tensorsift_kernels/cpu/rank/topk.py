"""Chooses how to take a top-k."""

from tensorsift_kernels.cpu.cpu import Cpu
from tensorsift_kernels.cpu.rank import lanes
from tensorsift_kernels.cpu.rank.columns import rank_columns
from tensorsift_kernels.cpu.rank.order import order_of
from tensorsift_kernels.cpu.rank.shortlist import LANES
from tensorsift_kernels.cpu.rank.team import Problem
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


def topk(
    cpu: Cpu, launch: Launch, x: View, largest: bool, values: View, indices: View, mask: View | None = None
) -> None:
    if values.size:
        rank = lanes.rank_lanes if _suits_lanes(x, values.shape[1]) else rank_columns
        rank(cpu, launch, Problem(x, order_of(x.element, largest), values, indices, mask))


def _suits_lanes(x: View, k: int) -> bool:
    _, n, inner = x.shape
    if inner >= 2 * LANES:
        return k <= 16 and n <= lanes.MAX_N
    return n * (k + 6) <= 400
