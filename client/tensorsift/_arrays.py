"""Turns what callers pass as operands into NumPy arrays."""

import ctypes
import math
from typing import Any

import numpy as np

from tensorsift._dtypes import BFLOAT16, Array
from tensorsift._errors import InvalidArgument

_DLPACK_CPU, _DLPACK_PINNED = 1, 3
_DLPACK_UINT, _DLPACK_BFLOAT = 1, 4
_DLPACK_CODE_OFFSET = 20  # In a DLTensor: after the data pointer, the device and the rank.
_BELOW_INT64 = math.nextafter(-(2.0**63), -math.inf)

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_array(operand: Any) -> tuple[Array, bool]:
    """The operand's elements, and whether it is a literal, which takes its dtype from its role."""
    if isinstance(operand, np.ma.MaskedArray):
        raise InvalidArgument("BAD_OPERAND", "a masked array would lose its mask; pass .filled() or .data")
    if isinstance(operand, np.ndarray):
        return np.asarray(operand), False
    if isinstance(operand, bool | int | float | np.generic | list | tuple | range):
        return _from_literal(operand), True
    if hasattr(operand, "__dlpack__"):
        return _from_dlpack(operand), False
    raise InvalidArgument(
        "BAD_OPERAND",
        f"{type(operand).__name__} is not an operand; pass a value such as client[name], a number, a list, "
        "a NumPy array or a tensor with DLPack",
    )


def _from_literal(literal: Any) -> Array:
    try:
        array = np.asarray(literal)
        # NumPy makes floats of integers that it cannot fit in int64, or gives up on them.
        if array.dtype == object or (array.dtype == np.float64 and array.ndim and (array >= 2.0**63).any()):
            numbers = np.array(literal, object)
            if all(isinstance(number, int) and 0 <= number < 2**64 for number in numbers.flat):
                return numbers.astype(np.uint64)
            return np.reshape([_as_float(number) for number in numbers.flat], numbers.shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument("BAD_OPERAND", f"cannot make a tensor of this literal: {error}") from None
    return array


def _as_float(number: Any) -> float:
    """The nearest float, except that an integer below int64's range never rounds into it."""
    return min(float(number), _BELOW_INT64) if number < -(2**63) else float(number)


def _from_dlpack(tensor: Any) -> Array:
    if tensor.__dlpack_device__()[0] not in (_DLPACK_CPU, _DLPACK_PINNED):
        raise InvalidArgument("BAD_OPERAND", "the tensor is not in host memory; move it to the CPU first")
    try:
        # PyTorch will not export a parameter.
        exported = _Exported(tensor.detach() if getattr(tensor, "requires_grad", False) else tensor)
        array = np.from_dlpack(exported)
    except (BufferError, RuntimeError) as error:
        raise InvalidArgument("BAD_OPERAND", f"cannot read the tensor through DLPack: {error}") from None
    return array.view(BFLOAT16) if exported.was_bfloat else array


class _Exported:
    """A DLPack export in which bfloat16, which NumPy refuses, is relabelled as uint16."""

    def __init__(self, tensor: Any) -> None:
        self._capsule = tensor.__dlpack__()
        address = _capsule_pointer(self._capsule, b"dltensor")
        code = ctypes.c_uint8.from_address(address + _DLPACK_CODE_OFFSET)
        self.was_bfloat = code.value == _DLPACK_BFLOAT
        if self.was_bfloat:
            code.value = _DLPACK_UINT

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0
