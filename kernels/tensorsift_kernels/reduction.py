"""Reductions, and the integer keys by which one kernel finds every kind of extreme."""

import enum
from typing import NamedTuple

from tensorsift_kernels.view import DType, Kind


class Reduction(enum.IntEnum):
    """How `reduce` combines elements. A NaN result is the positive quiet NaN with no payload."""

    #: Integers and bools add up in 64 bits, and wrap. Floats add up in float64, from 0.0, and round once.
    SUM = 0
    #: Of numbers, as `Opcode.MINIMUM` and `Opcode.MAXIMUM`.
    MIN = 1
    MAX = 2
    #: These give an element that is nonzero if the answer is true.
    ANY = 3
    ALL = 4


class Keys(NamedTuple):
    """Maps each element, read as a signed word, to a key. A reduction keeps the element with the highest.

    The key is the word, XOR `if_negative` or `if_positive`, minus `offset`. A float's NaNs lie beyond both
    infinities, and the subtraction wraps those at the bottom round to the top.
    """

    if_negative: int
    if_positive: int
    offset: int
    #: Any key above the ceiling stands for `nan`.
    ceiling: int
    nan: int
    #: Once a key is above this, no other element can change the answer.
    decided: int


def keys_of(reduction: Reduction, dtype: DType) -> Keys:
    highest = dtype.magnitude_mask
    top_bit, reverses = ~highest, -(reduction in (Reduction.MIN, Reduction.ALL))
    is_logical = reduction in (Reduction.ANY, Reduction.ALL)
    if dtype.is_float and not is_logical:
        nans = highest - dtype.infinity_bits
        ceiling = dtype.infinity_bits - nans
        return Keys(highest ^ reverses, reverses, nans, ceiling, dtype.nan_bits, ceiling)
    # ANY and ALL take the extreme of the bits as an unsigned number, without a float's sign.
    inverted = (0 if dtype.kind is Kind.INT and not is_logical else top_bit) ^ reverses
    decided = top_bit if reduction is Reduction.ANY else highest - 1
    return Keys(inverted ^ top_bit * dtype.is_float, inverted, 0, highest, 0, decided)
