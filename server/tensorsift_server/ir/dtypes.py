"""Converts between the kernels' `DType`, NumPy's dtypes and the wire's codes."""

from typing import Any

import numpy as np

from tensorsift import InvalidArgument, Unimplemented
from tensorsift._shared.dtypes import BFLOAT16, CODE_OF, NAMES, Array
from tensorsift_kernels.cpu.runtime.memory import host_bytes
from tensorsift_kernels.view import DType, Kind, View

_KINDS = {"b": Kind.BOOL, "i": Kind.INT, "u": Kind.UINT, "f": Kind.FLOAT}

DTYPE_OF_NUMPY: dict[np.dtype[Any], DType] = {
    numpy: DType(Kind.BFLOAT if numpy == BFLOAT16 else _KINDS[numpy.kind], numpy.itemsize)
    for numpy in CODE_OF
}
NUMPY_DTYPE = {dtype: numpy for numpy, dtype in DTYPE_OF_NUMPY.items()}
CODE = {dtype: CODE_OF[numpy] for dtype, numpy in NUMPY_DTYPE.items()}
_DTYPE_OF_CODE = {code: dtype for dtype, code in CODE.items()}


def dtype_of(code: int) -> DType:
    if code in _DTYPE_OF_CODE:
        return _DTYPE_OF_CODE[code]
    accepted = f"use one of {', '.join(NAMES)}"
    if code:
        raise Unimplemented("UNKNOWN_ENUM_VALUE", f"dtype {code} is not known to this server; {accepted}")
    raise InvalidArgument("BAD_DTYPE", f"the dtype is not set; {accepted}")


def is_integer(dtype: DType) -> bool:
    return dtype.kind in (Kind.INT, Kind.UINT)


def integer_range(dtype: DType) -> tuple[int, int]:
    """The lowest and highest value of an integer or a bool."""
    if dtype.kind is Kind.INT:
        return ~dtype.magnitude_mask, dtype.magnitude_mask
    return 0, 1 if dtype.kind is Kind.BOOL else 2 * dtype.magnitude_mask + 1


def bytes_of(view: View) -> Array:
    """A dense view in host memory, as bytes that share it."""
    return host_bytes(view.buffer, view.offset * view.dtype.size, view.nbytes)


def array_of(view: View) -> Array:
    """A dense view in host memory, as an array that shares it."""
    return bytes_of(view).view(NUMPY_DTYPE[view.dtype]).reshape(view.shape)
