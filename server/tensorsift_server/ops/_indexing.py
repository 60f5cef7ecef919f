"""Shape rules, estimates and index errors that the gathers and scatters share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsift import InvalidArgument
from tensorsift._shared.dtypes import Array
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import INT64, Shape, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role
from tensorsift_server.ir.patch import PatchSize
from tensorsift_server.ir.types import (
    Extents,
    Type,
    Typed,
    bound,
    check_shape,
    max_bytes,
    max_elements,
    product,
    shapes_differ,
)


def slices_shape(x: Typed, indices: Typed, axis: int) -> Extents:
    """The shape of `gather`."""
    checks.require_integer("indices", indices)
    axis = checks.checked_axis(axis, x)
    return x.shape[:axis] + indices.shape + x.shape[axis + 1 :]


def coordinates_shape(x: Typed, indices: Typed, batch_dims: int) -> Extents:
    """The shape of `gather_nd`."""
    checks.require_integer("indices", indices)
    shapes = f"x has shape {list(x.shape)} and indices {list(indices.shape)}"
    if not indices.shape:
        raise InvalidArgument("BAD_RANK", "indices is a scalar; its last axis must hold coordinates")
    most = min(len(x.shape), len(indices.shape) - 1)
    if not 0 <= batch_dims <= most:
        raise InvalidArgument("BAD_BATCH_DIMS", f"batch_dims is {batch_dims}, but {shapes}; use 0 to {most}")
    if shapes_differ(x.shape[:batch_dims], indices.shape[:batch_dims]):
        raise InvalidArgument("SHAPE_MISMATCH", f"{shapes}; their first {batch_dims} extents must be equal")
    depth, axes = indices.shape[-1], len(x.shape) - batch_dims
    if not isinstance(depth, int):
        raise InvalidArgument(
            "BAD_INDEX_DEPTH", "the last extent of indices depends on data; transpose the result of nonzero"
        )
    if depth > axes:
        raise InvalidArgument(
            "BAD_INDEX_DEPTH", f"{shapes}; the last extent of indices must be at most {axes}"
        )
    return indices.shape[:-1] + x.shape[batch_dims + depth :]


def elements_shape(x: Typed, indices: Typed, axis: int) -> Extents:
    """The shape of `gather_elements`."""
    checks.require_integer("indices", indices)
    axis = checks.checked_axis(axis, x)
    checks.require_rank("indices", indices, len(x.shape))
    for other, (have, asked) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != axis and isinstance(have, int) and isinstance(asked, int) and asked > have:
            raise InvalidArgument(
                "SHAPE_MISMATCH",
                f"x has shape {list(x.shape)} and indices {list(indices.shape)}; "
                f"off axis {axis}, indices may be no larger than x",
            )
    return indices.shape


def scatter_op(
    name: str,
    gathered: Callable[..., Extents],
    row: Callable[..., Extents],
    run: Any,
    as_patch: Any,
    **traits: Any,
) -> Op:
    """The registry's entry for a scatter.

    Given `(op, x, indices)`, `gathered` gives the matching gather's shape, and `row` that of each run of
    consecutive elements that an index writes.
    """

    def infer(op: object, x: Typed, indices: Typed, updates: Typed) -> Type:
        broadcast = Type(checks.same_dtype("x", x, "updates", updates), gathered(op, x, indices))
        check_shape(broadcast)
        checks.require_broadcast_to("updates", updates.shape, broadcast.shape)
        return Type(x.dtype, x.shape)

    def patch_size(op: object, results: object, x: Typed, indices: Typed, updates: Typed) -> PatchSize | None:
        elements = max_elements(Type(x.dtype, gathered(op, x, indices)))
        return PatchSize(elements, bound(product(row(op, x, indices)))) if max_elements(x) else None

    def traffic(op: object, results: object, x: Typed, indices: Typed, updates: Typed) -> int:
        return 2 * max_bytes(x) + max_bytes(Type(x.dtype, gathered(op, x, indices))) + max_bytes(indices)

    def scratch(op: object, results: object, x: Typed, indices: Typed, updates: Typed) -> int:
        """Dense updates, float32 totals for 16-bit floats, and scratch for grouping duplicate indices."""
        broadcast = Type(x.dtype, gathered(op, x, indices))
        totals = 4 * min(max_bytes(x), 32 * max_bytes(broadcast)) if x.dtype.size == 2 else 0
        return max_bytes(broadcast) + totals + 64 * max_elements(indices)

    roles = {"x": Role.DATA, "indices": Role.INDICES, "updates": Role.DATA}
    return Op(
        name,
        roles,
        infer,
        run,
        as_patch=as_patch,
        may_overwrite=("x",),
        traffic=traffic,
        patch_size=patch_size,
        scratch=scratch,
        **traits,
    )


def sparse_traffic(_: object, results: Sequence[Typed], x: Typed, indices: Typed, *others: object) -> int:
    """The traffic of a gather, which reads no more of `x` than it writes."""
    return 2 * max_bytes(results[0]) + max_bytes(indices)


def result_elements(_: object, results: Sequence[Typed], *operands: object) -> int:
    """The elements that a gather reads."""
    return max_elements(results[0])


def element_positions(cx: Context, shape: Shape, indices: View, axis: int) -> Array:
    """The row-major position in `shape` of each element that `gather_elements` reads, on the host."""
    coordinates = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = host_positions(cx, indices, shape, axis)
    return np.asarray(np.ravel_multi_index(coordinates, shape)).reshape(-1)


def writable_copy(cx: Context, results: Results, x: View) -> View:
    """A scatter's output, filled with `x`: `x` itself if it may be overwritten, and otherwise a copy."""
    if results.reusable and not results.empty:
        return results.reusable
    cx.backend.copy(cx.launch, x, out := cx.output(results))
    return out


def cropped(x: View, indices: View, axis: int) -> View:
    """`x`, cut to the extents of `indices` on every axis but `axis`."""
    return x.restrided((*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :]), x.strides)


def flat_positions(cx: Context, shape: Shape, indices: View, batch_dims: int) -> tuple[View, Shape]:
    """Turn coordinates in `shape` into row numbers `[m]`. Also returns `shape` as `(1, rows, row length)`."""
    depth, batch = indices.shape[-1], math.prod(shape[:batch_dims])
    each, end = math.prod(indices.shape[batch_dims:-1]), batch_dims + depth
    positions = cx.empty(INT64, (batch, each))
    if positions.size:
        coordinates = cx.indices(indices).reshaped((batch, each, depth))
        try:
            cx.backend.flatten_coordinates(cx.launch, coordinates, shape[batch_dims:end], positions)
        except BadElement as bad:
            raise out_of_bounds(cx, indices, bad.position, shape, batch_dims + bad.position % depth) from None
    return positions.reshaped((positions.size,)), (1, math.prod(shape[:end]), math.prod(shape[end:]))


def host_positions(cx: Context, indices: View, shape: Shape, axis: int) -> Array:
    """Download indices into that axis, check their bounds and make the negative ones positive."""
    found, extent = cx.download(cx.indices(indices)), shape[axis]
    if (bad := (found < -extent) | (found >= extent)).any():
        raise out_of_bounds(cx, indices, int(bad.argmax()), shape, axis)
    return np.where(found < 0, found + extent, found)


def out_of_bounds(
    cx: Context, indices: View, position: int, shape: Shape, axis: int, name: str = "indices"
) -> InvalidArgument:
    extent = shape[axis]
    accepted = f"use an index in [-{extent}, {extent})" if extent else "it cannot be indexed"
    return InvalidArgument(
        "INDEX_OUT_OF_BOUNDS",
        f"{quote(cx, name, indices, position)}, but axis {axis} has size {extent}; {accepted}",
    )


def quote(cx: Context, name: str, x: View, position: int) -> str:
    """Describe one element for an error, as in "indices[2, 0] is 7"."""
    at = tuple(map(int, np.unravel_index(position, x.shape)))
    return f"{name}{list(at) if at else ''} is {cx.item(x, at)}"
