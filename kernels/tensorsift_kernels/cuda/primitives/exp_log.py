"""`exp` and `log` of a float of the type of `like`. `tensorsift_kernels.exp_log` has the method."""

import math
from typing import Any

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cuda.primitives.intrinsics import (
    as_type_of,
    bits_of,
    divide,
    fma,
    from_bits,
    multiply,
    polynomial,
    size_of,
)
from tensorsift_kernels.cuda.runtime.kernel import inline
from tensorsift_kernels.exp_log import DOUBLE, EXP_SERIES, LOG2_E, LOG_SERIES, SINGLE

_exp_series, _log_series = polynomial(EXP_SERIES), polynomial(LOG_SERIES)


@inline
def exp(x: Any, like: Ptr[T]) -> Any:
    form = SINGLE if size_of(like) == 4 else DOUBLE
    limit, rounder = as_type_of(x, form.exp_limit), as_type_of(x, form.rounder)
    x = limit if x > limit else -limit if x < -limit else x
    shifted = fma(x, LOG2_E, rounder)
    k, exponent = shifted - rounder, bits_of(shifted) - bits_of(rounder)
    r = fma(k, -form.ln2_low, fma(k, -form.ln2_high, x))
    result = fma(multiply(r, r), _exp_series(r), r) + as_type_of(x, 1)
    half = exponent >> 1  # Two factors, since one might be out of range where the result is not.
    result = multiply(result, from_bits(like, half + form.bias << form.fraction_bits))
    return multiply(result, from_bits(like, exponent - half + form.bias << form.fraction_bits))


@inline
def log(x: Any, like: Ptr[T]) -> Any:
    form = SINGLE if size_of(like) == 4 else DOUBLE
    if not as_type_of(x, 0) < x < as_type_of(x, math.inf):
        return as_type_of(x, -math.inf if x == 0 else math.inf if x > 0 else math.nan)
    is_denormal = x < as_type_of(x, form.smallest_normal)
    bits = bits_of(multiply(x, 1 << form.fraction_bits) if is_denormal else x)
    exponent = bits - form.root_half_bits >> form.fraction_bits
    k = as_type_of(x, exponent - (form.fraction_bits if is_denormal else 0))
    f = from_bits(like, bits - (exponent << form.fraction_bits)) - as_type_of(x, 1)
    s, half_square = divide(f, f + as_type_of(x, 2)), multiply(multiply(f, f), 0.5)
    z = multiply(s, s)
    rest = fma(s, fma(z, _log_series(z), half_square), multiply(k, form.ln2_low))
    return fma(k, form.ln2_high, f - (half_square - rest))
