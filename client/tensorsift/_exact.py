"""Builds one array from numbers of different types, without rounding any integer."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorsift._errors import InvalidArgument
from tensorsift._shared.dtypes import BFLOAT16, Array

#: The index of an item within a nested operand. Empty for the whole operand.
Position: TypeAlias = tuple[int, ...]


def refused(at: Position, what: str) -> InvalidArgument:
    return InvalidArgument("BAD_OPERAND", f"{f'the item at {list(at)}' if at else 'the operand'} is {what}")


def ragged(at: Position, shape: tuple[int, ...], first: tuple[int, ...]) -> InvalidArgument:
    return refused(at, f"of shape {list(shape)}, but the first is {list(first)}; give them all one shape")


def number(given: Any, at: Position) -> Array:
    """A Python number as an array of rank 0. A whole `Decimal` or `Fraction` counts as an integer."""
    if isinstance(given, bool | float):
        return np.asarray(given)
    if isinstance(given, complex):
        raise refused(at, f"{given}; use real numbers")
    if not isinstance(given, int) and not (math.isfinite(given) and given == int(given)):
        return np.asarray(float(given))
    whole = int(given)
    if -(2**63) <= whole < 2**64:
        return np.asarray(whole, np.int64 if whole < 2**63 else np.uint64)
    if whole.bit_length() > 1023 or float(whole) != whole:
        raise refused(at, "an integer that no dtype holds exactly; if rounding will do, write it as a float")
    return np.asarray(float(whole))


def stacked(parts: Sequence[Array], at: Position, axis: int = 0) -> Array:
    """As `np.stack`, in NumPy's common dtype if that rounds no integer, or else in an integer dtype."""
    if not parts:
        return np.empty(0)
    for place, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ragged((*at, place), part.shape, parts[0].shape)
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1:
        return np.stack(parts, axis)
    common = np.result_type(*(np.float32 if dtype == BFLOAT16 else dtype for dtype in dtypes))
    candidates = [common, np.dtype(np.int64), np.dtype(np.uint64)]
    if all(dtype.kind in "biu" for dtype in dtypes) and common.kind == "f":  # Signed integers and uint64.
        candidates.reverse()
    for dtype in candidates:
        if all(_kept(part, dtype).all() for part in parts):
            return np.stack([part.astype(dtype) for part in parts], axis)
    place, part = next((place, part) for place, part in enumerate(parts) if not _kept(part, common).all())
    within = tuple(map(int, np.unravel_index(_kept(part, common).argmin(), part.shape)))
    raise refused(
        (*at, *within[:axis], place, *within[axis:]),
        f"{part[within]}, and no dtype holds both that and the other items exactly; "
        "make them all integers of one type, or all floats",
    )


def _kept(part: Array, dtype: np.dtype[Any]) -> Array:
    """A mask of the elements that keep their value in `dtype`.

    They are compared as Python objects, because Python compares integers with floats exactly.
    """
    if part.dtype.kind not in "biu" and dtype.kind == "f":
        return np.ones(part.shape, bool)
    with np.errstate(invalid="ignore"):
        same = np.asarray(part.astype(dtype).astype(object) == part.astype(object))
    return same if part.dtype.kind in "biu" else same & ~((part == 0) & np.signbit(part))
