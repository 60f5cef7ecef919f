"""Dtypes as kernels see them. A kernel is compiled for an item size, and takes the rest as arguments."""

from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.backend import KeyRange
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, Ptr, T
from tensorsift_kernels.cuda.primitives.intrinsics import (
    as_type_of,
    bits_of,
    from_bits,
    size_of,
    unsigned_less,
    widen,
)
from tensorsift_kernels.cuda.runtime.kernel import inline
from tensorsift_kernels.view import DType, Kind, View

Bools = Ptr[np.int8]

#: The kernel types for float32, float16, bfloat16 and float64, in that order.
FLOATS = ("float32", "uint16", "int16", "float64")


def word_type(x: View) -> str:
    """The signed integer type of the size of `x`'s items."""
    return WORD_OF_SIZE[x.dtype.size]


def float_type(x: View) -> str:
    """The member of `FLOATS` for `x`'s dtype."""
    if x.dtype.size == 2:
        return "int16" if x.dtype.kind is Kind.BFLOAT else "uint16"
    return f"float{8 * x.dtype.size}"


class Order(NamedTuple):
    """How to compare elements that are read as signed integers."""

    kind: int
    infinity: int  #: Any larger magnitude is NaN.


def order_of(dtype: DType) -> Order:
    if dtype.is_float:
        return Order(Kind.FLOAT, dtype.infinity_bits)
    return Order(dtype.kind, dtype.magnitude_mask)


@inline
def magnitude_of(item: Any, like: Ptr[T]) -> Any:
    """The item without its sign bit."""
    return item & ~(-1 << 8 * size_of(like) - 1)


@inline
def float_of(word: Any, kind: int, size: int, like: Any) -> Any:
    """The float of that kind and size whose bits are in `word`, as a float32 or a float64, by `like`."""
    value = from_bits(like, word)
    if size == 2:
        half = widen(from_bits(np.int16, word)) if kind == Kind.BFLOAT else widen(from_bits(np.uint16, word))
        return as_type_of(value, half)
    return value


@inline
def is_nan(item: Any, order: Order, like: Ptr[T]) -> bool:
    return bool(magnitude_of(item, like) > order.infinity)


@inline
def signed_key_of(item: Any, order: Order, like: Ptr[T]) -> Any:
    """A signed integer that compares as the element does, unless that is NaN. The zeros are equal."""
    rank = item ^ -1 << 8 * size_of(like) - 1 if order.kind == Kind.UINT else item
    if (order.kind == Kind.FLOAT) & (item < 0):
        rank = -magnitude_of(item, like)
    if (order.kind == Kind.BOOL) & (item != 0):
        rank = 1
    return from_bits(like, rank)


class KeyTest(NamedTuple):
    """A `KeyRange`, and the bits to invert in a negative element to get its key."""

    low: int
    span: int
    outside: bool
    inverted: int


def key_test(dtype: DType, keys: KeyRange) -> KeyTest:
    return KeyTest(*keys, dtype.magnitude_mask if dtype.is_float else 0)


@inline
def passes(item: Any, test: KeyTest, like: Ptr[T]) -> bool:
    """Whether the item passes the test."""
    key = item ^ test.inverted if item < 0 else item
    distance, span = bits_of(from_bits(like, key - test.low)), bits_of(from_bits(like, test.span))
    return bool(unsigned_less(span, distance) == test.outside)
