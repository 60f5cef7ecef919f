"""`gather_elements`: one element of a tensor for each index, along an axis."""

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import INT64, View
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, always
from tensorsift_server.ir.overlay import Overlay, in_place
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ir.values import as_view
from tensorsift_server.ops import _indexing


def infer(op: pb.GatherElements, x: Typed, indices: Typed) -> Type:
    return Type(x.dtype, _indexing.elements_shape(x, indices, op.axis))


def run(op: pb.GatherElements, cx: Context, results: Results, source: View | Overlay, indices: View) -> View:
    axis = op.axis % indices.rank
    if not indices.size:
        return cx.output(results)
    if overlay := in_place(cx, source, indices.size, reads_strides=True):
        positions = _indexing.element_positions(cx, source.shape, indices, axis)
        return overlay.take(cx, 0, indices.rank, positions).reshaped(indices.shape)
    x, out = as_view(cx, source), cx.output(results)
    wide = indices if indices.dtype == INT64 else cx.indices(indices)
    try:
        cx.backend.gather_elements(cx.launch, _indexing.cropped(x, indices, axis), wide, axis, out)
    except BadElement as bad:
        raise _indexing.out_of_bounds(cx, indices, bad.position, x.shape, axis) from None
    return out


GATHER_ELEMENTS = Op(
    "gather_elements",
    {"x": Role.DATA, "indices": Role.INDICES},
    infer,
    run,
    is_replayable=always,
    reads_part=_indexing.result_elements,
    traffic=_indexing.sparse_traffic,
)
