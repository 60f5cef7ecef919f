"""`cast`: converts a tensor to another dtype."""

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import View
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.dtypes import NUMPY_DTYPE, dtype_of, integer_range, is_integer
from tensorsift_server.ir.op import Role, Sharding
from tensorsift_server.ir.terms import Term, evaluate
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ops import _indexing
from tensorsift_server.ops._elementwise import elementwise_op


def infer(op: pb.Cast, x: Typed) -> Type:
    return Type(dtype_of(op.dtype), x.shape)


def as_view(op: pb.Cast, out: Type, x: View) -> View | None:
    return x if x.dtype == out.dtype else None


def always_fits(op: pb.Cast, x: Typed) -> bool:
    """Whether it converts, and no element can be out of range."""
    dtype = dtype_of(op.dtype)
    if not is_integer(dtype) or dtype == x.dtype:
        return dtype != x.dtype
    if x.dtype.is_float:
        return False
    (low, high), (own_low, own_high) = integer_range(dtype), integer_range(x.dtype)
    return low <= own_low and own_high <= high


def term(op: pb.Cast, cx: Context, x: View | Term) -> Term:
    return Term(Opcode.CAST, x, parameter=dtype_of(op.dtype))


def run(op: pb.Cast, cx: Context, results: Results, x: View | Term) -> View:
    dtype = results.types[0].dtype
    if isinstance(x, Term):
        return evaluate(cx, term(op, cx, x), cx.output(results))
    try:
        return cx.copy(x) if x.dtype == dtype else cx.cast(x, dtype)
    except BadElement as bad:
        low, high = integer_range(dtype)
        raise InvalidArgument(
            "CAST_OUT_OF_RANGE",
            f"{_indexing.quote(cx, 'x', x, bad.position)}, but {NUMPY_DTYPE[dtype]} holds {low} to {high}",
        ) from None


CAST = elementwise_op(
    "cast",
    {"x": Role.DATA},
    infer,
    term,
    run=run,
    as_view=as_view,
    is_elementwise=always_fits,
    sharding=Sharding.CHECKED_ELEMENTWISE,
)
