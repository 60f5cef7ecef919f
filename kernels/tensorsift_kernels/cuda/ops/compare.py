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
    signed_key_of,
    word_type,
)
from tensorsift_kernels.cuda.primitives.intrinsics import (
    grid_thread,
    grid_threads,
    local,
    per_chunk,
    steps,
    unsigned_less,
    widen,
)
from tensorsift_kernels.cuda.primitives.strided import (
    Layout,
    load_chunk,
    locate,
    run_elementwise,
    store_chunk,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import inline, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

# The outcomes of comparing two elements. A relation is the set of outcomes that satisfy it.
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
        max_distance = math.ceil(min(tolerance, 2**64)) - 1 if tolerance > 0 else 0
        run_elementwise(
            gpu, launch, _close_integers[word_type(x)], (x, y, out), order_of(x.dtype), max_distance
        )


@inline
def _test_pairs(
    x: Ptr[T], y: Ptr[T], out: Bools, layout: Layout, predicate: Callable[..., bool], settings: Any
) -> None:
    """Write `predicate(left, right, settings)` for every pair of elements."""
    left, right, results = local(x, per_chunk(x)), local(x, per_chunk(x)), local(out, per_chunk(x))
    for chunk in steps(grid_thread(), layout.chunks, grid_threads()):
        count, in_x, in_y, in_out, _ = locate(layout, chunk)
        load_chunk(left, x + in_x, layout.last.a, count, x)
        load_chunk(right, y + in_y, layout.last.b, count, x)
        for i in range(per_chunk(x)):
            results[i] = predicate(left[i], right[i], settings)
        store_chunk(out + in_out, 1, count, results, x)


@inline
def _related(left: Any, right: Any, settings: tuple[Order, int, Ptr[T]]) -> bool:
    order, outcomes, like = settings
    a, b = signed_key_of(left, order, like), signed_key_of(right, order, like)
    outcome = _LESS if a < b else _GREATER if a > b else _BOTH_ZERO if a == 0 else _SAME_NONZERO
    if is_nan(left, order, like) | is_nan(right, order, like):
        outcome = _UNORDERED
    return outcome & outcomes != 0


@inline
def _integers_are_close(left: Any, right: Any, settings: tuple[Order, int, Ptr[T]]) -> bool:
    order, max_distance, like = settings
    a, b = signed_key_of(left, order, like), signed_key_of(right, order, like)
    return not unsigned_less(max_distance, a - b if a > b else b - a)


@inline
def _floats_are_close(left: Any, right: Any, tolerance: float) -> bool:
    a, b = np.float64(widen(left)), np.float64(widen(right))
    return bool((a == b) | (abs(a - b) < tolerance))


@kernel(T=WORDS)
def _compare(x: Ptr[T], y: Ptr[T], out: Bools, layout: Layout, order: Order, outcomes: int) -> None:
    _test_pairs(x, y, out, layout, _related, (order, outcomes, x))


@kernel(T=WORDS)
def _close_integers(
    x: Ptr[T], y: Ptr[T], out: Bools, layout: Layout, order: Order, max_distance: int
) -> None:
    _test_pairs(x, y, out, layout, _integers_are_close, (order, max_distance, x))


@kernel(T=FLOATS)
def _close_floats(x: Ptr[T], y: Ptr[T], out: Bools, layout: Layout, tolerance: float) -> None:
    _test_pairs(x, y, out, layout, _floats_are_close, tolerance)
