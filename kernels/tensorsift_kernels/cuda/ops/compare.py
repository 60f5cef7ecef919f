"""`compare` and `isclose`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsift_kernels.backend import Relation
from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.primitives.dtypes import (
    FLOATS,
    Bools,
    Order,
    float_type,
    is_nan,
    order_of,
    rank_of,
    word_type,
)
from tensorsift_kernels.cuda.primitives.intrinsics import (
    below,
    grid_thread,
    grid_threads,
    local,
    per_chunk,
    steps,
    widen,
)
from tensorsift_kernels.cuda.primitives.strided import Layout, fetch, locate, put, run_elementwise
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import inline, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

# How a pair can turn out. A relation is the set of outcomes that satisfy it.
_LESS, _GREATER, _BOTH_ZERO, _SAME_NONZERO, _UNORDERED = 1, 2, 4, 8, 16
_OUTCOMES = {
    Relation.LESS: _LESS,
    Relation.LESS_EQUAL: _LESS | _BOTH_ZERO | _SAME_NONZERO,
    Relation.EQUAL: _BOTH_ZERO | _SAME_NONZERO,
    Relation.NOT_EQUAL: _LESS | _GREATER | _UNORDERED,
    Relation.AND: _SAME_NONZERO,
    Relation.OR: _LESS | _GREATER | _SAME_NONZERO,
}


def compare(gpu: Gpu, launch: Launch, relation: Relation, x: View, y: View, out: View) -> None:
    run_elementwise(gpu, launch, _compare[word_type(x)], (x, y, out), order_of(x.dtype), _OUTCOMES[relation])


def isclose(gpu: Gpu, launch: Launch, x: View, y: View, tolerance: float, out: View) -> None:
    if x.dtype.is_float:
        run_elementwise(gpu, launch, _close_floats[float_type(x)], (x, y, out), float(tolerance))
    else:
        farthest = math.ceil(min(tolerance, 2**64)) - 1 if tolerance > 0 else 0
        run_elementwise(gpu, launch, _close_integers[word_type(x)], (x, y, out), order_of(x.dtype), farthest)


@inline
def _judge_pairs(
    x: Ptr[T], y: Ptr[T], out: Bools, layout: Layout, judge: Callable[..., bool], by: Any
) -> None:
    left, right, verdicts = local(x, per_chunk(x)), local(x, per_chunk(x)), local(out, per_chunk(x))
    for run in steps(grid_thread(), layout.runs, grid_threads()):
        count, in_x, in_y, in_out, _ = locate(layout, run)
        fetch(left, x + in_x, layout.last.a, count, x)
        fetch(right, y + in_y, layout.last.b, count, x)
        for i in range(per_chunk(x)):
            verdicts[i] = judge(left[i], right[i], by)
        put(out + in_out, 1, count, verdicts, x)


@inline
def _related(left: Any, right: Any, by: tuple[Order, int, Ptr[T]]) -> bool:
    order, outcomes, like = by
    a, b = rank_of(left, order, like), rank_of(right, order, like)
    outcome = _LESS if a < b else _GREATER if a > b else _BOTH_ZERO if a == 0 else _SAME_NONZERO
    if is_nan(left, order, like) | is_nan(right, order, like):
        outcome = _UNORDERED
    return outcome & outcomes != 0


@inline
def _within(left: Any, right: Any, by: tuple[Order, int, Ptr[T]]) -> bool:
    order, farthest, like = by
    a, b = rank_of(left, order, like), rank_of(right, order, like)
    return not below(farthest, a - b if a > b else b - a)


@inline
def _near(left: Any, right: Any, tolerance: float) -> bool:
    a, b = np.float64(widen(left)), np.float64(widen(right))
    return bool((a == b) | (abs(a - b) < tolerance))


@kernel(T=WORDS)
def _compare(x: Ptr[T], y: Ptr[T], out: Bools, layout: Layout, order: Order, outcomes: int) -> None:
    _judge_pairs(x, y, out, layout, _related, (order, outcomes, x))


@kernel(T=WORDS)
def _close_integers(x: Ptr[T], y: Ptr[T], out: Bools, layout: Layout, order: Order, farthest: int) -> None:
    _judge_pairs(x, y, out, layout, _within, (order, farthest, x))


@kernel(T=FLOATS)
def _close_floats(x: Ptr[T], y: Ptr[T], out: Bools, layout: Layout, tolerance: float) -> None:
    _judge_pairs(x, y, out, layout, _near, tolerance)
