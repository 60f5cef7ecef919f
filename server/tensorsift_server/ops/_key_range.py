"""Turns a comparison with a scalar into a `KeyRange`: one integer test, exact for any dtype."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from tensorsift_kernels.backend import NONZERO, KeyRange
from tensorsift_kernels.view import Element, Kind
from tensorsift_server.ir.dtypes import DTYPE, integer_range
from tensorsift_server.ir.literals import rounded


def opposite(test: KeyRange) -> KeyRange:
    return test._replace(outside=not test.outside)


@functools.lru_cache(maxsize=1024)
def ordered(element: Element, number: float, below: bool, equal: bool, above: bool) -> KeyRange:
    """The elements that stand to `number` in any of these ways, which must be neighbours. NaN is in none."""
    if number != number:
        return _between(element, 1, 0)
    lowest, highest = _key_range(element)
    if element.is_float:
        key = _key(element, number)
        first, last = (-1, 0) if key in (-1, 0) else (key, key)  # The two zeros.
    elif math.isinf(number):
        first = last = highest + 1 if number > 0 else lowest - 1
    else:
        first, last = math.ceil(number), math.floor(number)
    low = lowest if below else first if equal else last + 1
    high = highest if above else last if equal else first - 1
    return _between(element, low, high)


@functools.lru_cache(maxsize=1024)
def near(element: Element, number: float, tolerance: float) -> KeyRange:
    """The elements for which `x == number or abs(x - number) < tolerance`."""
    if not tolerance or not math.isfinite(number):
        return ordered(element, number, False, True, False)
    lowest, highest = _key_range(element)
    if element.is_float:
        key = _key(element, number)
        centre = _number(element, key)

        def is_far(other: int) -> bool:
            return not abs(_number(element, other) - centre) < tolerance

        return _between(
            element, _last_before(is_far, key, lowest - 1), _last_before(is_far, key, highest + 1)
        )
    if math.isinf(tolerance):
        return _between(element, lowest, highest)
    exact, reach = Fraction(number), Fraction(tolerance)
    return _between(element, math.floor(exact - reach) + 1, math.ceil(exact + reach) - 1)


def nonzero(element: Element, tolerance: float) -> KeyRange:
    return opposite(near(element, 0.0, tolerance)) if element.is_float else NONZERO


def _key_range(element: Element) -> tuple[int, int]:
    return (~element.infinity_bits, element.infinity_bits) if element.is_float else integer_range(element)


def _between(element: Element, low: int, high: int) -> KeyRange:
    lowest, highest = _key_range(element)
    low, high, keys = max(low, lowest), min(high, highest), 1 << 8 * element.size
    if low > high:
        return KeyRange(0, keys - 1, outside=True)
    if element.kind is Kind.BOOL and high:
        high = keys - 1  # Any nonzero byte is true.
    return KeyRange(low % keys, high - low)


def _key(element: Element, number: float) -> int:
    bits: int = rounded(np.array([number]), element).view(f"i{element.size}").item()
    return bits if bits >= 0 else ~(bits & element.magnitude_mask)


def _number(element: Element, key: int) -> float:
    magnitude = float(np.array(max(key, ~key), f"i{element.size}").view(DTYPE[element]))
    return magnitude if key >= 0 else -magnitude


def _last_before(fails: Callable[[int], bool], passing: int, failing: int) -> int:
    """Bisect for the last key that does not fail, on the way from `passing` to `failing`."""
    while abs(failing - passing) > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails(middle) else (middle, failing)
    return passing
