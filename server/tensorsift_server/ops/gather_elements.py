"""`gather_elements`: one element of a tensor for each index, along an axis."""

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import INT64, View
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ops import _indexing


def infer(op: pb.GatherElements, x: Typed, indices: Typed) -> Type:
    return Type(x.dtype, _indexing.elements_shape(x, indices, op.axis))


def run(op: pb.GatherElements, cx: Context, results: Results, x: View, indices: View) -> View:
    axis, out = op.axis % x.rank, cx.output(results)
    wide = indices if indices.dtype == INT64 else cx.indices(indices)
    try:
        if out.size:
            cx.backend.gather_elements(cx.launch, _indexing.cropped(x, indices, axis), wide, axis, out)
    except BadElement as bad:
        raise _indexing.out_of_bounds(cx, indices, bad.position, x.shape, axis) from None
    return out


GATHER_ELEMENTS = Op(
    "gather_elements", {"x": Role.DATA, "indices": Role.INDICES}, infer, run, traffic=_indexing.sparse_traffic
)
