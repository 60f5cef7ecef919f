"""The planner's types: a known dtype and rank, and extents that may depend on data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from tensorsift import InvalidArgument
from tensorsift_kernels.view import DType
from tensorsift_server.ir.dtypes import NUMPY_DTYPE

MAX_RANK = 32
MAX_BYTES = (1 << 63) - 1


class Symbol:
    """An extent that is not known until the program runs, with an upper bound. It equals only itself."""

    __slots__ = ("bound",)

    def __init__(self, bound: int) -> None:
        self.bound = bound

    def __repr__(self) -> str:
        return f"≤{self.bound}"


Extent: TypeAlias = int | Symbol
Extents: TypeAlias = tuple[Extent, ...]


class Typed(Protocol):
    """Anything with a dtype and a shape: a `Type` during planning, and the value itself before a launch."""

    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Extents: ...


class Type(NamedTuple):
    dtype: DType
    shape: Extents


def bound(extent: Extent) -> int:
    """The extent, or its upper bound."""
    return extent if isinstance(extent, int) else extent.bound


def is_known(shape: Iterable[object]) -> bool:
    return not any(isinstance(extent, Symbol) for extent in shape)


def max_elements(x: Typed) -> int:
    return math.prod(map(bound, x.shape))


def max_bytes(x: Typed) -> int:
    return max_elements(x) * x.dtype.size


def product(shape: Sequence[Extent]) -> Extent:
    factors = [extent for extent in shape if extent != 1]
    if len(factors) == 1:
        return factors[0]
    limit = math.prod(map(bound, factors))
    return limit if is_known(factors) or not limit else Symbol(limit)


def differ(a: Extent, b: Extent) -> bool:
    """Whether two extents are known to differ."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def shapes_differ(a: Extents, b: Extents) -> bool:
    return len(a) != len(b) or any(map(differ, a, b))


def describe(x: Typed) -> str:
    return f"{NUMPY_DTYPE[x.dtype]}{list(x.shape)}"


def check_shape(x: Typed) -> None:
    """Refuse a shape that NumPy, or a kernel's 64-bit offsets, could not hold even if it were empty."""
    if len(x.shape) > MAX_RANK:
        raise InvalidArgument("RANK_TOO_LARGE", f"the rank is {len(x.shape)}; at most {MAX_RANK} is allowed")
    reach = x.dtype.size
    for extent in x.shape:
        if isinstance(extent, int):
            if extent < 0:
                raise InvalidArgument("BAD_SHAPE", f"shape {list(x.shape)} has a negative extent")
            reach *= extent or 1
    if reach > MAX_BYTES:
        raise InvalidArgument("SHAPE_OVERFLOW", f"the size of {describe(x)} does not fit 64 bits")
