"""Sort keys: signed integers of an element's size, of which the larger always ranks first.

Elements that tie share a key: both zeros, all NaNs, and all true bytes. Any other element can be recovered
from its key. *Raw* keys are cheaper to compute. They have the same order, except that they break those ties.
"""

import ctypes
import functools
from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic

from tensorsift_kernels.cpu.runtime.kernel import inline, int64s
from tensorsift_kernels.cpu.runtime.llvm import Lowering
from tensorsift_kernels.cpu.simd.scalar import min_value
from tensorsift_kernels.cpu.simd.vector import Vec, convert, select, to_bits
from tensorsift_kernels.view import DType, Kind


class Order(NamedTuple):
    """The constants that map one dtype's bits to keys, for one direction of ranking."""

    infinity: int  #: The bits of a float's infinity, or 0 for other kinds.
    quiet_nan: int
    is_bool: int
    flip: int  #: The bits to invert: the top one if unsigned, and all of them if the smallest is best.
    worst: int  #: The bits that pad the values of a row that has too few elements.
    # To make a raw key: invert the `magnitude` bits if negative, subtract `bias`, and invert the `reverse`
    # bits.
    magnitude: int
    bias: int
    reverse: int


@functools.cache
def order_of(dtype: DType, largest: bool) -> ctypes.Array[ctypes.c_int64]:
    """An `Order`, ready to pass to a kernel."""
    sign, reverse = ~dtype.magnitude_mask, 0 if largest else -1
    if dtype.is_float:
        infinity = dtype.infinity_bits
        quiet_nan = infinity | infinity >> 1
        worst = infinity | sign if largest else infinity
        nans = ~sign - infinity  # Negative NaNs wrap around to the top.
        return int64s(Order(infinity, quiet_nan, False, reverse, worst, ~sign, nans, reverse))
    if dtype.kind is Kind.BOOL:
        return int64s(Order(0, 0, True, reverse, not largest, 0, sign, reverse))
    bias = sign if dtype.kind is Kind.UINT else 0
    return int64s(Order(0, 0, False, reverse ^ bias, sign ^ reverse ^ bias, 0, bias, reverse))


@inline
def to_keys(bits: Vec, order: Order) -> Vec:
    if order.infinity:
        magnitude = bits & ~min_value(bits)
        bits = select(magnitude > order.infinity, order.quiet_nan, select(bits < 0, 0 - magnitude, bits))
    elif order.is_bool:
        bits = convert(bits != 0, bits)
    return bits ^ order.flip


@inline
def to_raw_keys(bits: Vec, order: Order) -> Vec:
    return (select(bits < 0, bits ^ order.magnitude, bits) - order.bias) ^ order.reverse


@inline
def raw_to_keys(raw: Vec, order: Order) -> Vec:
    """The keys of the elements with these raw keys."""
    bits = (raw ^ order.reverse) + order.bias
    return to_keys(select(bits < 0, bits ^ order.magnitude, bits), order)


@inline
def from_keys(keys: Vec, order: Order) -> tuple[Vec, int]:
    """Elements with these keys, and a bit for each lane whose key is shared by several bit patterns."""
    bits = keys ^ order.flip
    if order.infinity:
        ambiguous = to_bits((bits == 0) | (bits == order.quiet_nan))
        return select(bits < 0, (0 - bits) | min_value(bits), bits), ambiguous
    return bits, to_bits(bits != 0) if order.is_bool else 0


@intrinsic
def key_type(_: Any, like: Any) -> Lowering:
    """A `like` argument for the type that stores keys: int64 for 8-byte elements, else int32."""
    result = types.CPointer(types.int64 if like.dtype.bitwidth == 64 else types.int32)
    return result(like), lambda context, *_: context.get_constant_null(result)
