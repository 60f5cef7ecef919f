"""`reduce` and `cumsum`.

The axis is cut into *parts*, by the shape alone. A *team* takes one column of a part: a warp if the rows are
narrow, so that its lanes read neighbouring items, and otherwise one thread. `reduce` then reduces the parts'
totals. `cumsum` accumulates those, and starts each part from the sum of the parts before it.

A total is 64 bits: a float64, an integer sum, or the key of an extreme.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.ops.cast import Format, converted, format_of
from tensorsift_kernels.cuda.primitives.dtypes import float_of, word_type
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    bits_of,
    from_bits,
    grid_thread,
    grid_threads,
    lane,
    local,
    pointer_to,
    shuffle_up,
    shuffle_xor,
    size_of,
    steps,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import WARP, inline, int64, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.reduction import Keys, Reduction, keys_of
from tensorsift_kernels.view import FLOAT64, DType, Kind, View

TERMS = 64  # Of one part, for each thread.
LOADS = 4  # How many a thread has in flight.
NARROW = 8  # Rows of fewer items do not fill a 32-byte sector.
_WARP_BITS = 5
_FLOAT_SUM, _INTEGER_SUM, _EXTREME = range(3)
_NEGATIVE_ZERO = _LOWEST = -(1 << 63)
_DOUBLE, _DOUBLE_NAN = format_of(FLOAT64), FLOAT64.nan_bits


class _Parts(NamedTuple):
    teams: int
    team_bits: int  #: log2 of a team's threads.
    n: int
    rows: int  #: Of one part.
    parts: Divisor
    inner: Divisor


class _Totals(NamedTuple):
    """How items are combined, and how their totals are written."""

    method: int
    kind: int
    empty: int
    keys: Keys
    out: Format


def reduce(gpu: Gpu, launch: Launch, reduction: Reduction, x: View, out: View) -> None:
    parts = _parts_of(x)
    if parts.parts.value == 1:
        return _reduce_parts(gpu, launch, reduction, x, parts, out)
    counters.count("cuda.reduce.partial_results")
    dtype = FLOAT64 if reduction is Reduction.SUM and x.dtype.is_float else out.dtype
    partial = launch.alloc.empty(dtype, (x.shape[0], parts.parts.value, x.shape[2]))
    _reduce_parts(gpu, launch, reduction, x, parts, partial)
    return reduce(gpu, launch, reduction, partial, out)


def cumsum(gpu: Gpu, launch: Launch, x: View, out: View) -> None:
    if not x.size:
        return
    parts, through, empty = _parts_of(x), None, _NEGATIVE_ZERO * x.dtype.is_float
    if parts.parts.value > 1:
        shape, dtype = (x.shape[0], parts.parts.value, x.shape[2]), FLOAT64 if x.dtype.is_float else out.dtype
        partial, through = launch.alloc.empty(dtype, shape), launch.alloc.empty(dtype, shape)
        _reduce_parts(gpu, launch, Reduction.SUM, x, parts, partial, empty)
        cumsum(gpu, launch, partial, through)
    totals = _totals_of(Reduction.SUM, x.dtype, out.dtype, empty)
    gpu.run(launch, _accumulate[word_type(x)], _blocks(gpu, parts), x, parts, totals, through, out)


def _parts_of(x: View) -> _Parts:
    outer, n, inner = x.shape
    team_bits = _WARP_BITS if inner < NARROW and n >= WARP else 0
    if team_bits:
        counters.count("cuda.reduce.warp_teams")
    parts = -(-n // (TERMS << team_bits))
    return _Parts(outer * parts * inner, team_bits, n, TERMS << team_bits, divisor(parts), divisor(inner))


def _totals_of(reduction: Reduction, dtype: DType, out: DType, empty: int) -> _Totals:
    if reduction is not Reduction.SUM:
        return _Totals(_EXTREME, dtype.kind, _LOWEST, keys_of(reduction, dtype), format_of(out))
    method = _FLOAT_SUM if dtype.is_float else _INTEGER_SUM
    return _Totals(method, dtype.kind, empty, Keys(0, 0, 0, 0, 0, 0), format_of(out))


def _blocks(gpu: Gpu, parts: _Parts) -> int:
    return gpu.blocks_for(parts.teams << parts.team_bits)


def _reduce_parts(
    gpu: Gpu, launch: Launch, reduction: Reduction, x: View, parts: _Parts, out: View, empty: int = 0
) -> None:
    totals = _totals_of(reduction, x.dtype, out.dtype, empty)
    gpu.run(launch, _reduce[word_type(x)], _blocks(gpu, parts), x, parts, totals, out)


@kernel(T=WORDS)
def _reduce(x: Ptr[T], parts: _Parts, totals: _Totals, out: Ptr[np.int8]) -> None:
    threads, items = 1 << parts.team_bits, local(x, LOADS)
    member = lane() & threads - 1
    for team in steps(grid_thread() >> parts.team_bits, parts.teams, grid_threads() >> parts.team_bits):
        (first, rows, _), total = _locate(parts, team), totals.empty
        for row in steps(member, rows, LOADS * threads):
            for i in range(LOADS):
                items[i] = x[first + min(row + i * threads, rows - 1) * parts.inner.value]
            for i in range(LOADS):
                if row + i * threads < rows:
                    total = _combine(total, _lift(items[i], totals, x), totals)
        for step in range(parts.team_bits):
            total = _combine(total, shuffle_xor(total, 1 << step), totals)
        if not member:
            _write(total, totals, out, team, x)


@kernel(T=WORDS)
def _accumulate(x: Ptr[T], parts: _Parts, totals: _Totals, through: Ptr[np.int64], out: Ptr[np.int8]) -> None:
    """`through` has the running sum at the end of each part, or is null if there is only one."""
    threads = 1 << parts.team_bits
    member = lane() & threads - 1
    for team in steps(grid_thread() >> parts.team_bits, parts.teams, grid_threads() >> parts.team_bits):
        first, rows, part = _locate(parts, team)
        carried = through[team - parts.inner.value] if address_of(through) and part else totals.empty
        for top in steps(0, rows, threads):
            at, is_real = first + (top + member) * parts.inner.value, top + member < rows
            total = _lift(x[at], totals, x) if is_real else totals.empty
            for step in range(parts.team_bits):
                lower = shuffle_up(total, 1 << step)
                if member >= 1 << step:
                    total = _combine(lower, total, totals)
            carried = total = _combine(carried, total, totals)
            if parts.team_bits:
                carried = shuffle_xor(total, member ^ WARP - 1)  # That of the last lane.
            if is_real:
                _write(total, totals, out, at, x)


@inline
def _locate(parts: _Parts, team: int) -> tuple[int, int, int]:
    """A team's first item, its count of rows, and its part's number."""
    line, column = fast_divmod(team, parts.inner)
    slab, part = fast_divmod(line, parts.parts)
    top = part * parts.rows
    return (slab * parts.n + top) * parts.inner.value + column, min(parts.rows, parts.n - top), part


@inline
def _lift(item: Any, totals: _Totals, like: Ptr[T]) -> int:
    word = int64(item)
    if totals.method == _FLOAT_SUM:
        if size_of(like) == 8:
            return int(word)
        return int(bits_of(np.float64(float_of(word, totals.kind, size_of(like), np.float32))))
    if totals.method == _INTEGER_SUM:
        return int(word if totals.kind == Kind.INT else bits_of(item) if totals.kind else int64(item != 0))
    keys = totals.keys
    return int64(from_bits(like, (word ^ (keys.if_negative if word < 0 else keys.if_positive)) - keys.offset))


@inline
def _combine(left: int, right: int, totals: _Totals) -> int:
    if totals.method == _FLOAT_SUM:
        return int(bits_of(from_bits(np.float64, left) + from_bits(np.float64, right)))
    return left + right if totals.method == _INTEGER_SUM else max(left, right)


@inline
def _write(total: int, totals: _Totals, out: Ptr[np.int8], at: int, like: Ptr[T]) -> None:
    if totals.method == _EXTREME:
        keys = totals.keys
        word = total + keys.offset ^ keys.if_positive
        word = total + keys.offset ^ keys.if_negative if word < 0 else word
        pointer_to(like, out)[at] = keys.nan if total > keys.ceiling else word
        return
    number = from_bits(np.float64, total)
    is_nan = (totals.method == _FLOAT_SUM) & (number != number)
    total = _DOUBLE_NAN if is_nan else total
    if totals.out.size == 8:
        pointer_to(np.int64, out)[at] = total
    elif totals.out.size == 2:
        pointer_to(np.int16, out)[at] = converted(total, _DOUBLE, totals.out)[0]
    else:
        pointer_to(np.int32, out)[at] = (
            totals.out.limit | totals.out.limit >> 1 if is_nan else bits_of(np.float32(number))
        )
