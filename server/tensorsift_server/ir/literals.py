"""Converts literals, which are numbers without a dtype, to the dtype that an op needs."""

import numpy as np

from tensorsift import InvalidArgument
from tensorsift._shared.dtypes import BFLOAT16, Array
from tensorsift_kernels.view import UINT64, DType, Kind
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY, NUMPY_DTYPE, integer_range

BLOCK = 1 << 16  # Elements converted at a time, which bounds NumPy's temporaries.


def default_dtype(elements: list[DType]) -> DType:
    """What NumPy would give literals of these dtypes together, except that integers stay integers."""
    if len(set(elements)) == 1:
        return elements[0]
    if UINT64 in elements and not any(dtype.is_float for dtype in elements):
        return UINT64
    dtypes = [np.float32 if dtype.kind is Kind.BFLOAT else NUMPY_DTYPE[dtype] for dtype in elements]
    return DTYPE_OF_NUMPY[np.result_type(*dtypes)]


def fit_into(numbers: Array, out: Array, is_guess: bool = False) -> None:
    """Convert `numbers`, rounding floats to nearest and refusing any that `out` cannot hold.

    `is_guess` says that only literals chose the dtype. An integer that would be rounded is then refused too.
    """
    dtype, numbers, out = DTYPE_OF_NUMPY[out.dtype], numbers.reshape(-1), out.reshape(-1)
    for start in range(0, numbers.size, BLOCK):
        block = numbers[start : start + BLOCK]
        fitted, bad = converted(block, dtype)
        if is_guess and dtype.is_float and block.dtype.kind in "iu":
            _refuse_rounded(block, fitted)
        if bad.any():
            raise InvalidArgument("LITERAL_DOES_NOT_FIT", describe_misfit(block[bad.argmax()], dtype))
        out[start : start + BLOCK] = fitted


def converted(numbers: Array, dtype: DType) -> tuple[Array, Array]:
    """The numbers in `dtype`, with floats rounded to nearest, and a mask of those that it cannot hold."""
    with np.errstate(all="ignore"):
        if not dtype.is_float:
            return numbers.astype(NUMPY_DTYPE[dtype]), _misfits(numbers, dtype)
        floats = rounded(numbers, dtype)
        return floats, np.isinf(floats) & np.isfinite(numbers)


def _refuse_rounded(integers: Array, floats: Array) -> None:
    large = np.flatnonzero(np.abs(floats) >= 2.0**53)
    if (changed := large[integers[large].astype(object) != floats[large].astype(object)]).size:
        raise InvalidArgument(
            "LITERAL_DOES_NOT_FIT",
            f"{integers[changed[0]]} would be rounded to join the floats beside it; "
            "pass one of them as an array of the dtype that you want",
        )


def rounded(numbers: Array, dtype: DType) -> Array:
    """The nearest floats of `dtype`, or infinities."""
    with np.errstate(all="ignore"):
        if dtype.kind is not Kind.BFLOAT:
            return numbers.astype(NUMPY_DTYPE[dtype])
        # ml_dtypes rounds twice, through float32. Rounding to odd makes the first of the two harmless.
        exact, narrow = numbers.astype(np.longdouble), numbers.astype(np.float32)
        bits = narrow.view(np.uint32)
        inexact, too_far = np.isfinite(narrow) & (narrow != exact), np.abs(narrow) > np.abs(exact)
        odd: Array = np.where(inexact, (bits - too_far) | 1, bits)
        return odd.view(np.float32).astype(BFLOAT16)


def _misfits(numbers: Array, dtype: DType) -> Array:
    low, high = integer_range(dtype)
    if numbers.dtype.kind == "b":
        return np.zeros(numbers.shape, bool)
    if numbers.dtype.kind in "iu":
        return (numbers < low) | (numbers > high)
    wide = numbers.astype(np.float64)  # Both ends are powers of two, and so exact.
    fractional: Array = wide != np.trunc(wide)
    return fractional | (wide < float(low)) | (wide >= float(high + 1))


def describe_misfit(number: object, dtype: DType) -> str:
    problem = f"{number} does not fit {NUMPY_DTYPE[dtype]}"
    if dtype.is_float:
        return f"{problem}; use a number in its range, or an infinity"
    return "{}; use a whole number from {} to {}".format(problem, *integer_range(dtype))
