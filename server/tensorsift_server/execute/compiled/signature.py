"""The types of a program's inputs, apart from the lengths that may change from call to call."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorsift import InvalidArgument
from tensorsift_kernels.view import DType, Shape
from tensorsift_server.ir.types import Type, describe


class InputType(NamedTuple):
    dtype: DType
    literal: bool
    #: Whether its first extent follows from its bytes. Not so for a scalar, or if a row has no elements.
    has_rows: bool
    #: The shape of a row, or else the whole shape.
    shape: Shape

    @classmethod
    def of(cls, dtype: DType, shape: Shape, literal: bool) -> "InputType":
        has_rows = bool(shape) and 0 not in shape[1:]
        return cls(dtype, literal, has_rows, shape[1:] if has_rows else shape)


def shapes_of(types: Sequence[InputType], sizes: Sequence[int]) -> list[Shape]:
    """The shapes of inputs that have these numbers of bytes."""
    if len(sizes) != len(types):
        problem = f"the call has {len(sizes):,} inputs, but its program takes {len(types)}"
        raise InvalidArgument("WRONG_INPUT_COUNT", problem)
    shapes: list[Shape] = []
    for (dtype, _, has_rows, shape), nbytes in zip(types, sizes, strict=True):
        unit = math.prod(shape) * dtype.size
        if nbytes % unit if has_rows else nbytes != unit:
            wanted = ("whole rows of " if has_rows else "") + describe(Type(dtype, shape))
            raise InvalidArgument(
                "WRONG_BYTE_COUNT", f"inputs[{len(shapes)}] has {nbytes} bytes; send {wanted}"
            )
        shapes.append((nbytes // unit, *shape) if has_rows else shape)
    return shapes
