"""Division by a number that the host knows, done as a multiplication. A GPU has no integer divider."""

from typing import NamedTuple

from tensorsift_kernels.cuda.primitives.intrinsics import multiply_high, shift_right
from tensorsift_kernels.cuda.runtime.kernel import inline


class Divisor(NamedTuple):
    """A positive divisor and its fixed-point reciprocal."""

    value: int
    reciprocal: int  #: `2**(63 + shift) / value`, rounded up. It has 64 bits, so it errs by under 1 in 2**63.
    shift: int


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, -(-(1 << 63 + shift) // value), shift)


@inline
def fast_divmod(number: int, by: Divisor) -> tuple[int, int]:
    """`divmod` of a number that is not negative."""
    quotient = shift_right(multiply_high(number << 1, by.reciprocal), by.shift)
    return quotient, number - quotient * by.value
