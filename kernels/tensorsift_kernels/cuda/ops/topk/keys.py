"""Sort keys: unsigned integers of an element's size, of which the lower always ranks first.

Elements that tie share a key: both zeros, all NaNs, and all true bytes. Any other element can be recovered
from its key.
"""

from typing import Any, NamedTuple

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.primitives.intrinsics import bits_of, from_bits, size_of
from tensorsift_kernels.cuda.runtime.kernel import inline
from tensorsift_kernels.view import DType, Kind


class KeyOrder(NamedTuple):
    """How to turn elements of one dtype into keys, for one direction of ranking."""

    infinity: int  #: The bits of infinity for a float, or 0 for other kinds.
    is_bool: bool
    flip: int  #: The bits to invert: the top one if signed, and then all of them if the largest is best.
    worst: int  #: The bits that pad the values of a row that has too few elements.


def key_order(dtype: DType, largest: bool) -> KeyOrder:
    sign, reverse = dtype.magnitude_mask + 1, -1 if largest else 0
    if dtype.is_float:
        infinity = dtype.infinity_bits
        return KeyOrder(infinity, False, sign ^ reverse, infinity | sign if largest else infinity)
    if dtype.kind is Kind.BOOL:
        return KeyOrder(0, True, reverse, int(not largest))
    flip = reverse ^ (sign if dtype.kind is Kind.INT else 0)
    return KeyOrder(0, False, flip, ~flip)


@inline
def sign_bit(like: Ptr[Any]) -> int:
    return int(1 << 8 * size_of(like) - 1)


@inline
def key_of(like: Ptr[Any], item: Any, order: KeyOrder) -> int:
    """An element's key. Only as many low bits as the item has are meaningful."""
    bits, sign = bits_of(item), sign_bit(like)
    if size_of(like) == 1:
        if order.is_bool:
            bits = min(bits, 1)
    elif order.infinity:
        magnitude = bits & ~sign
        bits = -magnitude if bits & sign else magnitude
        if from_bits(like, magnitude) > from_bits(like, order.infinity):
            bits = sign - 1
    return int(bits ^ order.flip)


@inline
def item_of(like: Ptr[Any], key: int, order: KeyOrder) -> tuple[Any, bool]:
    """An element with this key, and whether others share the key.

    For a shared key the element is +0.0, 1 or the positive quiet NaN with no payload.
    """
    bits, sign = bits_of(from_bits(like, key ^ order.flip)), sign_bit(like)
    if order.infinity and bits == sign - 1:
        return from_bits(like, order.infinity | order.infinity >> 1), True
    if order.infinity:
        return from_bits(like, -bits | sign if bits & sign else bits), bits == 0
    return from_bits(like, bits), order.is_bool and bits != 0
