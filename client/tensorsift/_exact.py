"""Builds one array from numbers of different types, without rounding any integer."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorsift._errors import InvalidArgument
from tensorsift._shared.dtypes import BFLOAT16, Array

#: The index of an item within a nested operand. Empty for the whole operand.
Position: TypeAlias = tuple[int, ...]


class BadItem(InvalidArgument):
    """What is wrong with an operand, and where."""

    position: Position
    problem: str


def bad_operand(position: Position, problem: str) -> InvalidArgument:
    subject = f"the item at {list(position)}" if position else "the operand"
    error = BadItem("BAD_OPERAND", f"{subject} is {problem}")
    error.position, error.problem = position, problem
    return error


def ragged_error(position: Position, shape: tuple[int, ...], first: tuple[int, ...]) -> InvalidArgument:
    return bad_operand(
        position, f"of shape {list(shape)}, but the first is {list(first)}; give them all one shape"
    )


def from_number(number: Any, position: Position) -> Array:
    """A Python number as an array of rank 0. A whole `Decimal` or `Fraction` counts as an integer."""
    if isinstance(number, bool | float):
        return np.asarray(number)
    if isinstance(number, complex):
        raise bad_operand(position, f"{number}; use real numbers")
    if not isinstance(number, int) and not (math.isfinite(number) and number == int(number)):
        return np.asarray(float(number))
    whole = int(number)
    if -(2**63) <= whole < 2**64:
        return np.asarray(whole, np.int64 if whole < 2**63 else np.uint64)
    if whole.bit_length() > 1023 or float(whole) != whole:
        raise bad_operand(
            position, "an integer that no dtype holds exactly; if rounding will do, write it as a float"
        )
    return np.asarray(float(whole))


def stack(parts: Sequence[Array], position: Position, axis: int = 0) -> Array:
    """As `np.stack`, in NumPy's common dtype if that rounds no integer, or else in an integer dtype."""
    if not parts:
        return np.empty(0)
    for index, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ragged_error((*position, index), part.shape, parts[0].shape)
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1:
        return np.stack(parts, axis)
    common = np.result_type(*(np.float32 if dtype == BFLOAT16 else dtype for dtype in dtypes))
    candidates = [common, np.dtype(np.int64), np.dtype(np.uint64)]
    if all(dtype.kind in "biu" for dtype in dtypes) and common.kind == "f":  # Signed integers and uint64.
        candidates.reverse()
    for dtype in candidates:
        if all(is_exact_in(part, dtype).all() for part in parts):
            return np.stack([part.astype(dtype) for part in parts], axis)
    index, part = next(
        (index, part) for index, part in enumerate(parts) if not is_exact_in(part, common).all()
    )
    within = tuple(map(int, np.unravel_index(is_exact_in(part, common).argmin(), part.shape)))
    raise bad_operand(
        (*position, *within[:axis], index, *within[axis:]),
        f"{part[within]}, and no dtype holds both that and the other items exactly; "
        "make them all integers of one type, or all floats",
    )


def is_exact_in(part: Array, dtype: np.dtype[Any]) -> Array:
    """A mask of the elements that keep their value in `dtype`.

    They are compared as Python objects, because Python compares integers with floats exactly.
    """
    if part.dtype.kind not in "biu" and dtype.kind == "f":
        return np.ones(part.shape, bool)
    with np.errstate(invalid="ignore"):
        same = np.asarray(part.astype(dtype).astype(object) == part.astype(object))
    return same if part.dtype.kind in "biu" else same & ~((part == 0) & np.signbit(part))
