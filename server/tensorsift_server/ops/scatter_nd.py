"""`scatter_nd`: the inverse of `gather_nd`."""

import math
from typing import Any

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.view import View
from tensorsift_server.ir import patch
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.overlay import Overlay
from tensorsift_server.ir.types import Typed
from tensorsift_server.ops import _indexing


def gathered(op: pb.ScatterNd, x: Typed, indices: Typed) -> Any:
    return _indexing.coordinates_shape(x, indices, 0)


def row(op: pb.ScatterNd, x: Typed, indices: Any) -> Any:
    return x.shape[indices.shape[-1] :]


def run(op: pb.ScatterNd, cx: Context, results: Results, x: View, indices: View, updates: View) -> View:
    out = _indexing.writable_copy(cx, results, x)
    if out.size or indices.size:
        positions, folded = _indexing.flat_positions(cx, x.shape, indices, 0)
        rows = cx.dense(updates.broadcast_to(gathered(op, x, indices))).reshaped(
            (1, positions.size, folded[2])
        )
        cx.backend.scatter(cx.launch, out.reshaped(folded), positions, rows, Reduce(op.reduce))
    return out


def as_patch(
    op: pb.ScatterNd, cx: Context, out: Any, x: View | Overlay, indices: View, updates: View
) -> Overlay:
    count, inner = math.prod(indices.shape[:-1]), math.prod(x.shape[indices.shape[-1] :])
    positions, _ = _indexing.flat_positions(cx, x.shape, indices, 0)
    values = cx.dense(updates.broadcast_to(gathered(op, x, indices))).reshaped((count, inner))
    return patch.scattered(cx, x, cx.download(positions), values, Reduce(op.reduce))


SCATTER_ND = _indexing.scatter_op("scatter_nd", gathered, row, run, as_patch)
