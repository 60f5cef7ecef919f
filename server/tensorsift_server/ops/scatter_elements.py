"""`scatter_elements`: the inverse of `gather_elements`."""

from typing import Any

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import Reduce
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import View
from tensorsift_server.ir import patch
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.overlay import Overlay
from tensorsift_server.ir.types import Typed
from tensorsift_server.ops import _indexing


def gathered(op: pb.ScatterElements, x: Typed, indices: Typed) -> Any:
    return _indexing.elements_shape(x, indices, op.axis)


def run(op: pb.ScatterElements, cx: Context, results: Results, x: View, indices: View, updates: View) -> View:
    axis, out = op.axis % x.rank, _indexing.writable_copy(cx, results, x)
    corner, broadcast = _indexing.cropped(out, indices, axis), cx.dense(updates.broadcast_to(indices.shape))
    try:
        if indices.size:
            cx.backend.scatter_elements(
                cx.launch, corner, cx.indices(indices), broadcast, axis, Reduce(op.reduce)
            )
    except BadElement as bad:
        raise _indexing.out_of_bounds(cx, indices, bad.position, x.shape, axis) from None
    return out


def as_patch(
    op: pb.ScatterElements, cx: Context, out: Any, x: View | Overlay, indices: View, updates: View
) -> Overlay:
    if not indices.size:
        return Overlay.of(x)
    rows = _indexing.element_positions(cx, x.shape, indices, op.axis % indices.rank)
    values = cx.dense(updates.broadcast_to(indices.shape)).reshaped((indices.size, 1))
    return patch.scattered(cx, x, rows, values, Reduce(op.reduce))


SCATTER_ELEMENTS = _indexing.scatter_op("scatter_elements", gathered, lambda *_: (), run, as_patch)
