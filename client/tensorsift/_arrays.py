"""Converts operands (numbers, lists, tensors and dataframe columns) to NumPy arrays with the same values.

An operand that would lose a value, a mask or a null is refused, with the position of the item at fault. Other
libraries are recognised by their modules' names and their attributes, so none of them is imported.
"""

import ctypes
import itertools
import math
import numbers
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorsift import _exact
from tensorsift._errors import Error, InvalidArgument
from tensorsift._exact import Position, bad_operand
from tensorsift._shared.dtypes import BFLOAT16, CODE_OF, Array, unsupported

_DLPACK_CPU, _DLPACK_PINNED = 1, 3  # Of DLDeviceType.
_DLPACK_UINT, _DLPACK_BFLOAT = 1, 4  # Of DLDataTypeCode.
_DLPACK_CODE_OFFSET = 20  # In a DLTensor: after the data pointer, the device and the rank.
_BELOW_INT64 = math.nextafter(-(2.0**63), -math.inf)
_MAX_DEPTH = 64  # NumPy's limit on rank. Also ends the walk of a list that contains itself.
_SEQUENCE_TYPES = {list, tuple, range}
MISSING_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_array(operand: Any) -> tuple[Array, bool]:
    """The operand as an array, and whether it is a literal, whose dtype the server derives from its role.

    Numbers are literals, and so is anything that holds Python objects, such as a list or a column of vectors.
    """
    if isinstance(operand, int) and not -(2**63) <= operand < 2**64:
        return np.asarray(_nearest_float(operand)), True
    try:
        array = _convert(operand, ())
    except Error:
        raise
    except Exception as failure:
        name = f"{library_of(operand)} {type(operand).__name__}"
        message = f"this {name} cannot be read as a dense array of numbers; convert it to a NumPy array first"
        raise InvalidArgument("BAD_OPERAND", message) from failure
    is_python = isinstance(operand, numbers.Number | np.generic | list | tuple | range)
    return array, is_python or str(getattr(operand, "dtype", "")) == "object"


def _nearest_float(number: int) -> float:
    """Round a scalar integer that needs over 64 bits. One below int64's range never rounds into the range."""
    try:
        return min(float(number), _BELOW_INT64) if number < 0 else float(number)
    except OverflowError:
        raise bad_operand((), "an integer that no dtype can hold; use an infinity") from None


def library_of(item: Any) -> str:
    """The top-level package of an object's class. A subclass of a dataframe type counts as its base."""
    roots = [cls.__module__.partition(".")[0] for cls in type(item).__mro__]
    return next((root for root in roots if root in ("pandas", "polars", "pyarrow")), roots[0])


def _convert(item: Any, position: Position) -> Array:
    """Convert an operand, or the item of one that is at this position, according to its type."""
    if type(item).__name__ in MISSING_TYPE_NAMES:
        raise _missing_error(position)
    if isinstance(item, np.ma.MaskedArray):
        raise bad_operand(position, "a masked array, which would lose its mask; pass .filled() or .data")
    if isinstance(item, np.ndarray | np.generic):
        return _from_numpy(np.asarray(item), position)
    if isinstance(item, numbers.Number):
        return _exact.from_number(item, position)
    if isinstance(item, list | tuple | range):
        return _from_list(item, position)
    if reader := _READERS.get(library_of(item)):
        return reader(item, position)
    if hasattr(item, "__dlpack__"):
        return _from_dlpack(item, position)
    if hasattr(item, "__array__"):
        return _convert(np.asanyarray(item), position)
    raise bad_operand(
        position,
        f"{reprlib.repr(item)}, a {type(item).__name__}; pass a value such as client[name], a number, "
        "a list, or an array or column of numbers",
    )


def _missing_error(position: Position) -> InvalidArgument:
    return bad_operand(position, "missing; fill it in, or drop its row")


def _from_numpy(array: Array, position: Position) -> Array:
    if array.dtype == object:
        return _convert(array.tolist(), position)
    if (array.dtype if array.dtype.isnative else array.dtype.newbyteorder()) not in CODE_OF:
        raise unsupported(f"{array.dtype} at {list(position)}" if position else array.dtype)
    return array


def _from_list(items: Any, position: Position) -> Array:
    """Convert a nested sequence.

    The fast path is `np.asarray`, for leaves that are all Python numbers or all of one NumPy dtype. NumPy can
    round large integers or drop masks among other leaves, so those are converted item by item.
    """
    leaves, types = items, set(map(type, items))
    for depth in itertools.count(len(position)):
        if depth >= _MAX_DEPTH:
            raise bad_operand((), "nested too deeply; use at most 32 axes")
        if not types or not types <= _SEQUENCE_TYPES:
            break
        leaves = list(itertools.chain.from_iterable(leaves))
        types = set(map(type, leaves))
    is_plain = types <= {bool, int, float}
    is_numpy = len(types) == 1 and all(cls is np.ndarray or issubclass(cls, np.generic) for cls in types)
    if is_plain or (is_numpy and len({leaf.dtype for leaf in leaves}) == 1):
        try:
            array = np.asarray(items)
        except ValueError:  # The list is ragged. The slow path reports where.
            return _from_rows(items, position)
        may_have_rounded = int in types and array.dtype.kind == "f" and (np.abs(array) >= 2.0**53).any()
        if may_have_rounded and float not in types and array.min() >= 0:  # Such as 64-bit hashes.
            return np.asarray(items, np.uint64)
        if array.dtype in CODE_OF and not (may_have_rounded and _has_long_integer(leaves)):
            return array
    return _from_rows(items, position)


def _has_long_integer(leaves: Iterable[Any]) -> bool:
    return any(type(leaf) is int and abs(leaf) > 2**53 for leaf in leaves)


def _from_rows(rows: Iterable[Any], position: Position) -> Array:
    return _exact.stack([_convert(row, (*position, number)) for number, row in enumerate(rows)], position)


def _from_columns(columns: Iterable[Any], position: Position) -> Array:
    """Convert a dataframe column by column, since its own conversion can round integers to floats."""
    arrays = []
    for number, column in enumerate(columns):
        try:
            arrays.append(_convert(column, position))
        except Error as error:
            raise InvalidArgument(error.reason, f"column {number}: {error}") from None
    return _exact.stack(arrays, position, axis=1)


def _from_pandas(column: Any, position: Position) -> Array:
    """Convert a pandas column or frame. NaN is a value in a plain float column, and missing in any other."""
    if hasattr(column, "columns"):
        return _from_columns((series for _, series in column.items()), position)
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _from_arrow(getattr(column, "array", column).__arrow_array__(), position)
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"
    if not is_plain and (missing := np.asarray(column.isna())).any():
        raise _missing_error((*position, int(missing.argmax())))
    return _from_numpy(column.to_numpy(getattr(column.dtype, "numpy_dtype", None)), position)


def _from_arrow(column: Any, position: Position) -> Array:
    """Convert an Arrow table, scalar or array. Each level of nested lists becomes an axis."""
    if hasattr(column, "columns"):
        return _from_columns(column.columns, position)
    if hasattr(column, "as_py"):
        return _convert(column.as_py(), position)
    level = column = column.combine_chunks() if hasattr(column, "chunks") else column
    shape: tuple[int, ...] = (len(column),)
    while True:
        level = getattr(level, "storage", level)
        level = level.dictionary_decode() if hasattr(level, "dictionary") else level
        if level.null_count:
            first = level.is_null().to_numpy(zero_copy_only=False).argmax()
            raise _missing_error((*position, *map(int, np.unravel_index(first, shape))))
        if not hasattr(level, "value_lengths"):
            break
        lengths = level.value_lengths().to_numpy()
        width = int(lengths[0]) if len(lengths) else getattr(level.type, "list_size", 0)
        if (is_ragged := lengths != width).any():
            ragged_at = (*position, *map(int, np.unravel_index(is_ragged.argmax(), shape)))
            raise _exact.ragged_error(ragged_at, (int(lengths[is_ragged][0]),), (width,))
        level, shape = level.flatten(), (*shape, width)
    if hasattr(column, "to_numpy_ndarray"):  # A column of tensors, whose axes may be permuted.
        return _from_numpy(column.to_numpy_ndarray(), position)
    array = _from_numpy(level.to_numpy(zero_copy_only=False), position)
    return array.reshape(shape)


def _from_polars(column: Any, position: Position) -> Array:
    if hasattr(column, "columns"):
        return _from_columns(column.get_columns(), position)
    flat = column
    while flat.dtype.is_nested():
        flat = flat.explode()
    return _from_rows(column, position) if flat.null_count() else _from_numpy(column.to_numpy(), position)


_READERS = {"pandas": _from_pandas, "polars": _from_polars, "pyarrow": _from_arrow}


def _from_dlpack(tensor: Any, position: Position) -> Array:
    if tensor.__dlpack_device__()[0] not in (_DLPACK_CPU, _DLPACK_PINNED):
        raise bad_operand(position, "not in host memory; move it to the CPU first")
    if hasattr(tensor, "resolve_neg"):
        # PyTorch will not export a parameter, and its export ignores a negation that is still lazy.
        tensor = tensor.detach().resolve_conj().resolve_neg()
    array = np.from_dlpack(exported := _DLPackExport(tensor))
    return array.view(BFLOAT16) if exported.was_bfloat else _from_numpy(array, position)


class _DLPackExport:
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
