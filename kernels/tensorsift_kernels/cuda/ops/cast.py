"""`cast` and `convert_indices`.

Every element is decomposed into `±magnitude * 2**exponent` and encoded again, all in integer arithmetic. So
each pair of dtypes rounds exactly once, no card's NaN rules apply, and one kernel serves every target.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cuda.ops.indices import FirstBad, element_check
from tensorsift_kernels.cuda.primitives.dtypes import word_type
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    atomic_min,
    from_bits,
    grid_thread,
    grid_threads,
    leading_zeros,
    pointer_to,
    shift_right,
    steps,
    unsigned_less,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import inline, int64, kernel
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import DType, Kind, View

_FINITE, _INFINITE, _NAN = range(3)


class Format(NamedTuple):
    """The encoding of a dtype."""

    kind: int
    size: int
    fraction_bits: int = 0
    bias: int = 0
    limit: int = 0  #: The largest magnitude: an integer's when positive, or a float's infinity.
    negative_limit: int = 0


class _Number(NamedTuple):
    """A decomposed element."""

    negative: int
    magnitude: int  #: Unsigned.
    exponent: int
    category: int


def format_of(dtype: DType) -> Format:
    top = dtype.magnitude_mask
    if dtype.is_float:
        infinity = dtype.infinity_bits
        fraction_bits = (top ^ infinity).bit_length()
        return Format(Kind.FLOAT, dtype.size, fraction_bits, infinity >> fraction_bits + 1, infinity)
    if dtype.kind is Kind.INT:
        return Format(*dtype, limit=top, negative_limit=top + 1)
    return Format(*dtype, limit=2 * top + 1)


def cast(gpu: Gpu, launch: Launch, x: View, out: View) -> None:
    can_fail = out.dtype.kind in (Kind.INT, Kind.UINT)
    with element_check(gpu, launch, "x") if can_fail else contextlib.nullcontext() as first_bad:
        _run(gpu, launch, x, out, first_bad)


def convert_indices(gpu: Gpu, launch: Launch, x: View, out: View) -> None:
    _run(gpu, launch, x, out, None)


def _run(gpu: Gpu, launch: Launch, x: View, out: View, first_bad: View | None) -> None:
    formats = format_of(x.dtype), format_of(out.dtype)
    gpu.run(launch, _cast[word_type(x)], gpu.blocks_for(x.size), x, out, x.size, *formats, first_bad)


@inline
def _decompose(item: int, source: Format) -> _Number:
    width = 8 * source.size
    negative = 1 if item < 0 else 0
    if source.kind == Kind.BOOL:
        return _Number(0, 1 if item else 0, 0, _FINITE)
    if source.kind == Kind.UINT:
        return _Number(0, item & shift_right(-1, 64 - width), 0, _FINITE)
    if source.kind == Kind.INT:
        return _Number(negative, from_bits(np.int64, 0 - item if negative else item), 0, _FINITE)
    bits = item & ~(-1 << width - 1)
    category = _FINITE if bits < source.limit else _INFINITE if bits == source.limit else _NAN
    field = max(bits >> source.fraction_bits, 1)  # Denormals share the lowest normal exponent.
    magnitude = bits - (field - 1 << source.fraction_bits)
    return _Number(negative, magnitude, field - source.bias - source.fraction_bits, category)


@inline
def _drop_bits(magnitude: int, count: int) -> int:
    """Shift right, rounding to nearest and ties to even."""
    kept = shift_right(magnitude, count)
    lost, half = magnitude - (kept << count), 1 << count - 1
    return int(kept + (1 if (lost > half) | (lost == half) & (kept & 1 == 1) else 0))


@inline
def _to_float(number: _Number, target: Format) -> int:
    """The bits of the nearest float, with ties to even."""
    bits = 0
    if number.category != _FINITE:
        bits = target.limit | (1 << target.fraction_bits - 1 if number.category == _NAN else 0)
    elif number.magnitude != 0:
        field = max(63 - leading_zeros(number.magnitude) + number.exponent + target.bias, 1)
        # Only a float can lose over 62 bits, and it has fewer than that.
        excess = min(field - target.bias - target.fraction_bits - number.exponent, 62)
        digits = _drop_bits(number.magnitude, excess) if excess > 0 else number.magnitude << -excess
        bits = min((field - 1 << target.fraction_bits) + digits, target.limit)  # A carry raises the exponent.
    return bits | number.negative << 8 * target.size - 1


@inline
def _to_integer(number: _Number, target: Format) -> tuple[int, bool]:
    """The number truncated and saturated, and whether it was out of range."""
    magnitude, limit = number.magnitude, target.negative_limit if number.negative else target.limit
    too_big = (number.category != _FINITE) | (number.exponent > leading_zeros(magnitude))
    if number.exponent < 0:
        magnitude = shift_right(magnitude, min(-number.exponent, 63))
    elif not too_big:
        magnitude <<= number.exponent
    too_big |= unsigned_less(limit, magnitude)
    if too_big:
        magnitude = limit
    return -magnitude if number.negative else magnitude, too_big


@inline
def converted(item: int, source: Format, target: Format) -> tuple[int, bool]:
    """The bits of an element in another dtype, and whether it was out of range. `item` is a signed word."""
    number = _decompose(item, source)
    if target.kind == Kind.BOOL:
        return 1 if number.magnitude else 0, False
    if target.kind == Kind.FLOAT:
        return _to_float(number, target), False
    return _to_integer(number, target)


@kernel(T=WORDS)
def _cast(
    x: Ptr[T], out: Ptr[np.int8], count: int, source: Format, target: Format, first_bad: FirstBad
) -> None:
    """Convert `count` elements. With a null `first_bad`, integers saturate and nothing is reported."""
    for i in steps(grid_thread(), count, grid_threads()):
        bits, too_big = converted(int64(x[i]), source, target)
        if too_big and address_of(first_bad):
            atomic_min(first_bad, i)
        if target.size == 8:
            pointer_to(np.int64, out)[i] = bits
        elif target.size == 4:
            pointer_to(np.int32, out)[i] = bits
        elif target.size == 2:
            pointer_to(np.int16, out)[i] = bits
        else:
            out[i] = bits
