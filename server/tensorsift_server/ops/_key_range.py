"""Turns a comparison with a scalar into a `KeyRange`: one integer test, exact for any dtype."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from tensorsift_kernels.backend import NONZERO, KeyRange
from tensorsift_kernels.view import DType, Kind
from tensorsift_server.ir.dtypes import NUMPY_DTYPE, integer_range
from tensorsift_server.ir.literals import rounded


def opposite(test: KeyRange) -> KeyRange:
    return test._replace(outside=not test.outside)


@functools.lru_cache(maxsize=1024)
def ordered(dtype: DType, number: float, below: bool, equal: bool, above: bool) -> KeyRange:
    """The elements below, equal to or above `number`, as chosen. They form one range, and exclude NaN."""
    if number != number:
        return _between(dtype, 1, 0)
    lowest, highest = _key_range(dtype)
    if dtype.is_float:
        key = _key(dtype, number)
        first, last = (-1, 0) if key in (-1, 0) else (key, key)  # The two zeros.
    elif math.isinf(number):
        first = last = highest + 1 if number > 0 else lowest - 1
    else:
        first, last = math.ceil(number), math.floor(number)
    low = lowest if below else first if equal else last + 1
    high = highest if above else last if equal else first - 1
    return _between(dtype, low, high)


@functools.lru_cache(maxsize=1024)
def near(dtype: DType, number: float, tolerance: float) -> KeyRange:
    """The elements for which `x == number or abs(x - number) < tolerance`."""
    if not tolerance or not math.isfinite(number):
        return ordered(dtype, number, False, True, False)
    lowest, highest = _key_range(dtype)
    if dtype.is_float:
        key = _key(dtype, number)
        centre = _number(dtype, key)

        def is_far(other: int) -> bool:
            return not abs(_number(dtype, other) - centre) < tolerance

        return _between(dtype, _last_before(is_far, key, lowest - 1), _last_before(is_far, key, highest + 1))
    if math.isinf(tolerance):
        return _between(dtype, lowest, highest)
    exact, reach = Fraction(number), Fraction(tolerance)
    return _between(dtype, math.floor(exact - reach) + 1, math.ceil(exact + reach) - 1)


def nonzero(dtype: DType, tolerance: float) -> KeyRange:
    return opposite(near(dtype, 0.0, tolerance)) if dtype.is_float else NONZERO


def _key_range(dtype: DType) -> tuple[int, int]:
    return (~dtype.infinity_bits, dtype.infinity_bits) if dtype.is_float else integer_range(dtype)


def _between(dtype: DType, low: int, high: int) -> KeyRange:
    lowest, highest = _key_range(dtype)
    low, high, keys = max(low, lowest), min(high, highest), 1 << 8 * dtype.size
    if low > high:
        return KeyRange(0, keys - 1, outside=True)
    if dtype.kind is Kind.BOOL and high:
        high = keys - 1  # Any nonzero byte is true.
    return KeyRange(low % keys, high - low)


def _key(dtype: DType, number: float) -> int:
    bits: int = rounded(np.array([number]), dtype).view(f"i{dtype.size}").item()
    return bits if bits >= 0 else ~(bits & dtype.magnitude_mask)


def _number(dtype: DType, key: int) -> float:
    magnitude = float(np.array(max(key, ~key), f"i{dtype.size}").view(NUMPY_DTYPE[dtype]))
    return magnitude if key >= 0 else -magnitude


def _last_before(fails: Callable[[int], bool], passing: int, failing: int) -> int:
    """Bisect for the last key that does not fail, on the way from `passing` to `failing`."""
    while abs(failing - passing) > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails(middle) else (middle, failing)
    return passing
