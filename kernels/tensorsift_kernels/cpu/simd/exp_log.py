"""`exp` and `log` of float32 or float64 lanes. `tensorsift_kernels.exp_log` has the method."""

import math

from tensorsift_kernels.cpu.runtime.kernel import inline
from tensorsift_kernels.cpu.simd.floats import fma, nan_where, polynomial
from tensorsift_kernels.cpu.simd.vector import Vec, item_bytes, lane_count, reinterpret, select, signed, splat
from tensorsift_kernels.exp_log import DOUBLE, EXP_SERIES, LOG2_E, LOG_SERIES, SINGLE

_exp_series, _log_series = polynomial(EXP_SERIES), polynomial(LOG_SERIES)


@inline
def exp(x: Vec) -> Vec:
    form = SINGLE if item_bytes(x) == 4 else DOUBLE
    x = select(x > form.exp_limit, form.exp_limit, select(x < -form.exp_limit, -form.exp_limit, x))
    rounder = _filled(x, form.rounder)
    shifted = fma(x, _filled(x, LOG2_E), rounder)
    k, exponent = shifted - rounder, signed(shifted) - signed(rounder)
    r = fma(k, _filled(x, -form.ln2_low), fma(k, _filled(x, -form.ln2_high), x))
    result = fma(r * r, _exp_series(r), r) + 1
    half = exponent >> 1  # Two factors, since one might be out of range where the result is not.
    result *= reinterpret(half + form.bias << form.fraction_bits, x)
    return result * reinterpret(exponent - half + form.bias << form.fraction_bits, x)


@inline
def log(x: Vec) -> Vec:
    form = SINGLE if item_bytes(x) == 4 else DOUBLE
    is_denormal, rounder = x < form.smallest_normal, _filled(x, form.rounder)
    bits = signed(select(is_denormal, x * (1 << form.fraction_bits), x))
    exponent = bits - form.root_half_bits >> form.fraction_bits
    k = reinterpret(signed(rounder) + exponent, x) - rounder
    k = select(is_denormal, k - form.fraction_bits, k)
    f = reinterpret(bits - (exponent << form.fraction_bits), x) - 1
    s, half_square = f / (f + 2), f * f * 0.5
    z = s * s
    rest = fma(s, fma(z, _log_series(z), half_square), k * form.ln2_low)
    result = select(x == math.inf, x, fma(k, _filled(x, form.ln2_high), f - (half_square - rest)))
    return select(x == 0, -math.inf, nan_where(~(x > 0), result))


@inline
def _filled(like: Vec, number: float) -> Vec:
    return splat(like, lane_count(like), number)
