"""The constants of `exp` and `log`. Both backends take the same steps.

`exp(x)` is `2**k * exp(r)`, where `r = x - k * ln(2)` is at most 0.35, and `exp(r)` is its Taylor series.
`log(x)` is `k * ln(2) + log(m)`, where `m` lies between `sqrt(1/2)` and `sqrt(2)`, and `log(m)` is the series
of `2 * atanh(s)` for `s = (m - 1) / (m + 1)`. Each series stops where its remainder is under 0.1 ulp.
"""

import math
from typing import NamedTuple

LOG2_E = 1 / math.log(2)
#: By the bits of a float, highest power first: `1 / n!` down to n = 2, and `2 / (2n + 1)` down to n = 1.
EXP_SERIES = {bits: [1 / math.factorial(n) for n in range(last, 1, -1)] for bits, last in [(32, 7), (64, 13)]}
LOG_SERIES = {bits: [2 / (2 * n + 1) for n in range(last, 0, -1)] for bits, last in [(32, 4), (64, 10)]}


class Precision(NamedTuple):
    """The constants for one type of float."""

    fraction_bits: int
    bias: int
    root_half_bits: int  #: The bits of `sqrt(1/2)`.
    #: `exp` is zero or infinite beyond this magnitude.
    exp_limit: float
    #: Adding it rounds a small number to an integer, which is then in the low bits of the sum.
    rounder: float
    smallest_normal: float
    #: They add up to `ln(2)`. The first is short enough that its product with any exponent is exact.
    ln2_high: float
    ln2_low: float


SINGLE = Precision(23, 127, 0x3F35_04F3, 105.0, 1.5 * 2**23, 2.0**-126, 355 / 512, -2.1219444005469058e-4)
DOUBLE = Precision(
    52, 1023, 0x3FE6_A09E_667F_3BCD, 746.0, 1.5 * 2**52, 2.0**-1022, 22713 / 32768, 1.4286068203094173e-6
)
