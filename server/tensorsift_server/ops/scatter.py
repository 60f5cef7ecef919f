"""`scatter`: the inverse of `gather`."""

from typing import Any

import numpy as np

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import View, fold
from tensorsift_server.ir import patch
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Sharding
from tensorsift_server.ir.overlay import Overlay
from tensorsift_server.ir.types import Typed
from tensorsift_server.ops import _indexing


def gathered(op: pb.Scatter, x: Typed, indices: Typed) -> Any:
    return _indexing.slices_shape(x, indices, op.axis)


def row(op: pb.Scatter, x: Typed, indices: Typed) -> Any:
    return x.shape[op.axis % len(x.shape) + 1 :]


def run(op: pb.Scatter, cx: Context, results: Results, x: View, indices: View, updates: View) -> View:
    axis, out = op.axis % x.rank, _indexing.writable_copy(cx, results, x)
    outer, extent, inner = fold(x.shape, axis)
    if not outer * inner:
        outer = inner = 0  # The indices are still checked.
    rows = cx.dense(updates.broadcast_to(gathered(op, x, indices))).reshaped((outer, indices.size, inner))
    positions = cx.indices(indices).reshaped((indices.size,))
    try:
        cx.backend.scatter(
            cx.launch, out.reshaped((outer, extent, inner)), positions, rows, Reduce(op.reduce)
        )
    except BadElement as bad:
        raise _indexing.out_of_bounds(cx, indices, bad.position, x.shape, axis) from None
    return out


def as_patch(
    op: pb.Scatter, cx: Context, out: Any, x: View | Overlay, indices: View, updates: View
) -> Overlay:
    axis = op.axis % len(x.shape)
    outer, extent, inner = fold(x.shape, axis)
    positions = _indexing.host_positions(cx, indices, x.shape, axis).reshape(-1)
    rows = (np.arange(outer)[:, None] * extent + positions).reshape(-1)
    values = cx.dense(updates.broadcast_to(gathered(op, x, indices))).reshaped((len(rows), inner))
    return patch.scattered(cx, x, rows, values, Reduce(op.reduce))


SCATTER = _indexing.scatter_op("scatter", gathered, row, run, as_patch, sharding=Sharding.SCATTER)
