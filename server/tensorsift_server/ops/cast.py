"""`cast`: converts a tensor to another dtype."""

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import View
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.dtypes import NUMPY_DTYPE, dtype_of, integer_range
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ops import _indexing


def infer(op: pb.Cast, x: Typed) -> Type:
    return Type(dtype_of(op.dtype), x.shape)


def as_view(op: pb.Cast, out: Type, x: View) -> View | None:
    return x if x.dtype == out.dtype else None


def run(op: pb.Cast, cx: Context, results: Results, x: View) -> View:
    dtype = results.types[0].dtype
    try:
        return cx.copy(x) if x.dtype == dtype else cx.cast(x, dtype)
    except BadElement as bad:
        low, high = integer_range(dtype)
        raise InvalidArgument(
            "CAST_OUT_OF_RANGE",
            f"{_indexing.quote(cx, 'x', x, bad.position)}, but {NUMPY_DTYPE[dtype]} holds {low} to {high}",
        ) from None


CAST = Op("cast", {"x": Role.DATA}, infer, run, as_view=as_view, sharding=Sharding.CHECKED_ELEMENTWISE)
