"""NumPy's arithmetic and reductions, with tensorsift's rules for NaNs, zeros and the width of sums."""

import numpy as np

from tests.support import reference
from tests.support.arrays import FLOATS, bits

#: For each elementwise op: its ufunc, and the kinds of dtype that it takes.
BINARY = {
    "add": (np.add, "biuf"),
    "subtract": (np.subtract, "iuf"),
    "multiply": (np.multiply, "biuf"),
    "divide": (np.divide, "f"),
    "minimum": (np.minimum, "biuf"),
    "maximum": (np.maximum, "biuf"),
    "and": (np.bitwise_and, "biu"),
    "or": (np.bitwise_or, "biu"),
    "xor": (np.bitwise_xor, "biu"),
    "shift_left": (np.left_shift, "iu"),
    "shift_right": (np.right_shift, "iu"),
}
UNARY = {
    "negate": (np.negative, "iuf"),
    "abs": (np.abs, "iuf"),
    "invert": (np.invert, "biu"),
    "sqrt": (np.sqrt, "f"),
    "exp": (np.exp, "f"),
    "log": (np.log, "f"),
}
#: The ops whose results may differ from NumPy's, by up to `ULPS`.
INEXACT, ULPS = ("exp", "log"), 2


def names_for(dtype, ops):
    kind = "f" if dtype in FLOATS else dtype.kind
    return [name for name, (_, kinds) in ops.items() if kind in kinds]


def _rounded(result, dtype):
    """Floats rounded once to `dtype`, with the one NaN that arithmetic gives."""
    result = np.asarray(result)
    return np.asarray(reference.cast(np.where(np.isnan(result), np.nan, result).astype(result.dtype), dtype))


def _order_zeros(result, name, has_positive, has_negative):
    """NumPy gives either of two zeros. The maximum here is 0.0, and the minimum -0.0."""
    is_negative = has_negative if name.startswith("min") else ~has_positive
    return np.where(result == 0, np.where(is_negative, -0.0, 0.0), result).astype(result.dtype)


def apply(name, *operands):
    ufunc, dtype = (BINARY | UNARY)[name][0], operands[0].dtype
    with np.errstate(all="ignore"):
        if dtype not in FLOATS:
            return np.asarray(ufunc(*map(reference.numbers, operands)))
        if name in ("negate", "abs"):
            sign, x = 1 << 8 * dtype.itemsize - 1, bits(operands[0])
            return np.asarray(x ^ sign if name == "negate" else x & sign - 1).view(dtype)
        wide = [x.astype("f8" if dtype == "f8" else "f4") for x in operands]
        if name in INEXACT:  # In more precision, since NumPy's own are not exact either.
            return _rounded(ufunc(wide[0].astype(np.longdouble)).astype(wide[0].dtype), dtype)
        result = np.asarray(ufunc(*wide))
        if name in ("minimum", "maximum"):
            x, y = map(np.signbit, wide)
            result = _order_zeros(result, name, ~x | ~y, x | y)
        return _rounded(result, dtype)


def assert_within_ulps(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    distance = np.maximum(bits(got), bits(want)) - np.minimum(bits(got), bits(want))
    is_special = ~np.isfinite(reference.numbers(want)) | (reference.numbers(want) == 0)
    assert (distance <= np.where(is_special, 0, ULPS - 1)).all()  # `want` is itself off by up to half.


def sum_dtype(dtype):
    return dtype if dtype in FLOATS else np.dtype("u8" if dtype.kind == "u" else "i8")


def reduce(name, x, axis=None, keepdims=False):
    numbers, over = reference.numbers(x), {"axis": axis, "keepdims": keepdims}
    with np.errstate(all="ignore"):
        result = np.asarray(getattr(np, name)(numbers, **over))
    if x.dtype not in FLOATS or name in ("any", "all"):
        return result
    if name != "sum":
        signs = np.signbit(numbers)
        result = _order_zeros(result, name, np.any(~signs, **over), np.any(signs, **over))
    return _rounded(result, x.dtype)


def cumsum(x, axis=0):
    with np.errstate(all="ignore"):
        result = np.cumsum(reference.numbers(x), axis)
    return _rounded(result, x.dtype) if x.dtype in FLOATS else result
