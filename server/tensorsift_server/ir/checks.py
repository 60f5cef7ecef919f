"""Validation that ops share. A symbolic extent passes any check, which is repeated before the launch."""

from tensorsift import InvalidArgument
from tensorsift_kernels.view import BOOL, INT32, INT64, DType
from tensorsift_server.ir.dtypes import NUMPY_DTYPE, dtype_of, is_integer
from tensorsift_server.ir.types import Extent, Extents, Symbol, Typed, bound, differ


def require_bool(name: str, x: Typed) -> None:
    if x.dtype != BOOL:
        raise bad_dtype(name, x, "bool, such as the result of a comparison")


def require_integer(name: str, x: Typed) -> None:
    if not is_integer(x.dtype):
        raise bad_dtype(name, x, "an integer dtype")


def require_float(name: str, x: Typed) -> None:
    if not x.dtype.is_float:
        raise bad_dtype(name, x, "a float dtype")


def bad_dtype(name: str, x: Typed, accepted: str) -> InvalidArgument:
    return InvalidArgument("BAD_DTYPE", f"{name} is {NUMPY_DTYPE[x.dtype]}; use {accepted}")


def require_rank(name: str, x: Typed, *ranks: int) -> None:
    if len(x.shape) not in ranks:
        accepted = " or ".join(map(str, ranks))
        raise InvalidArgument("BAD_RANK", f"{name} has shape {list(x.shape)}; use rank {accepted}")


def require_tolerance(tolerance: float) -> None:
    if not tolerance >= 0:
        raise InvalidArgument("BAD_TOLERANCE", f"tolerance is {tolerance}; use zero or more")


def same_dtype(first: str, x: Typed, second: str, y: Typed) -> DType:
    if x.dtype != y.dtype:
        raise InvalidArgument(
            "DTYPE_MISMATCH",
            f"{first} is {NUMPY_DTYPE[x.dtype]} but {second} is {NUMPY_DTYPE[y.dtype]}; cast one of them",
        )
    return x.dtype


def checked_axis(axis: int, x: Typed) -> int:
    """`axis` as a non-negative number, if it is valid for `x`."""
    rank = len(x.shape)
    if not -rank <= axis < rank:
        accepted = f"use an axis in [-{rank}, {rank})" if rank else "a scalar has no axes"
        raise InvalidArgument("BAD_AXIS", f"axis is {axis}, but the shape is {list(x.shape)}; {accepted}")
    return axis % rank


def index_dtype(code: int, *extents: Extent) -> DType:
    """The dtype that `code` asks for, if it can hold indices up to these extents."""
    dtype = dtype_of(code) if code else INT64
    if dtype not in (INT64, INT32):
        raise InvalidArgument("BAD_DTYPE", f"index_dtype is {NUMPY_DTYPE[dtype]}; use int64 or int32")
    if dtype == INT32:
        for extent in extents:
            if isinstance(extent, int) and extent > INT32.magnitude_mask:
                raise InvalidArgument(
                    "INDEX_DTYPE_TOO_SMALL", f"indices up to {extent} might not fit int32; use int64"
                )
    return dtype


def broadcast(**shapes: Extents) -> Extents:
    """The shape that these broadcast to, by NumPy's rules. An error names them by their keywords."""
    result: Extents = ()
    for shape in shapes.values():
        if shape == result or not shape:
            continue
        rank = max(len(shape), len(result))
        pairs = list(zip(_padded(result, rank), _padded(shape, rank), strict=True))
        if any(differ(a, b) and 1 not in (a, b) for a, b in pairs):
            listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            raise InvalidArgument(
                "SHAPE_MISMATCH", f"{listed} do not broadcast; from the last axis, extents must match or be 1"
            )
        result = tuple(_broadcast_extent(a, b) for a, b in pairs)
    return result


def require_broadcast_to(name: str, shape: Extents, target: Extents) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(differ(a, b) and a != 1 for a, b in pairs):
        raise InvalidArgument(
            "SHAPE_MISMATCH", f"{name} has shape {list(shape)}; use one that broadcasts to {list(target)}"
        )


def _padded(shape: Extents, rank: int) -> Extents:
    return (1,) * (rank - len(shape)) + shape


def _broadcast_extent(a: Extent, b: Extent) -> Extent:
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    return a if isinstance(a, int) else Symbol(max(bound(a), bound(b)))
