"""The server knows a dtype by its `Element`. These tables lead to NumPy's and the wire's names for it."""

from typing import Any

import numpy as np

from tensorsift import InvalidArgument, Unimplemented
from tensorsift._shared.dtypes import BFLOAT16, CODE_OF, NAMES, Array
from tensorsift_kernels.cpu.runtime.memory import host_bytes
from tensorsift_kernels.view import Element, Kind, View

_KINDS = {"b": Kind.BOOL, "i": Kind.INT, "u": Kind.UINT, "f": Kind.FLOAT}

ELEMENT_OF_DTYPE: dict[np.dtype[Any], Element] = {
    dtype: Element(Kind.BFLOAT if dtype == BFLOAT16 else _KINDS[dtype.kind], dtype.itemsize)
    for dtype in CODE_OF
}
DTYPE = {element: dtype for dtype, element in ELEMENT_OF_DTYPE.items()}
CODE = {element: CODE_OF[dtype] for element, dtype in DTYPE.items()}
_ELEMENT_OF_CODE = {code: element for element, code in CODE.items()}


def element_of(code: int) -> Element:
    if code in _ELEMENT_OF_CODE:
        return _ELEMENT_OF_CODE[code]
    accepted = f"use one of {', '.join(NAMES)}"
    if code:
        raise Unimplemented("UNKNOWN_ENUM_VALUE", f"dtype {code} is not known to this server; {accepted}")
    raise InvalidArgument("BAD_DTYPE", f"the dtype is not set; {accepted}")


def is_integer(element: Element) -> bool:
    return element.kind in (Kind.INT, Kind.UINT)


def integer_range(element: Element) -> tuple[int, int]:
    """The lowest and highest value of an integer or a bool."""
    if element.kind is Kind.INT:
        return ~element.magnitude_mask, element.magnitude_mask
    return 0, 1 if element.kind is Kind.BOOL else 2 * element.magnitude_mask + 1


def bytes_of(view: View) -> Array:
    """A dense view in host memory, as bytes that share it."""
    return host_bytes(view.buffer, view.offset * view.element.size, view.nbytes)


def array_of(view: View) -> Array:
    """A dense view in host memory, as an array that shares it."""
    return bytes_of(view).view(DTYPE[view.element]).reshape(view.shape)
