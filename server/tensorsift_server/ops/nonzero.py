"""`nonzero`: the coordinates of the nonzero elements."""

from collections.abc import Sequence

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import INT64, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Fusion, Op, Role, Sharding
from tensorsift_server.ir.terms import Term
from tensorsift_server.ir.types import Symbol, Type, Typed, max_elements
from tensorsift_server.ops import _key_range
from tensorsift_server.ops.compare import is_scalar_comparison, scalar_test


def infer(op: pb.NonZero, x: Typed) -> Type:
    checks.require_tolerance(op.tolerance)
    return Type(checks.index_dtype(op.index_dtype, *x.shape), (len(x.shape), Symbol(max_elements(x))))


def run(op: pb.NonZero, cx: Context, results: Results, x: View | Term) -> View:
    if isinstance(x, Term):
        tested, test = scalar_test(cx, x)
    else:
        tested, test = cx.dense(x), _key_range.nonzero(x.dtype, op.tolerance)
    dtype = results.types[0].dtype
    if not x.shape:
        return cx.empty(dtype, (0, cx.backend.nonzero(cx.launch, tested.reshaped((1,)), test).size))
    empty = results.empty if dtype == INT64 else None
    return cx.indices(cx.backend.nonzero(cx.launch, tested, test, empty), dtype)


def scratch(op: pb.NonZero, results: Sequence[Typed], x: Typed) -> int:
    """A GPU finds flat indices first. int32 coordinates are computed as int64."""
    return max_elements(x) * (17 + (8 * len(x.shape) if results[0].dtype != INT64 else 0))


NONZERO = Op(
    "nonzero",
    {"x": Role.DATA},
    infer,
    run,
    fusion=Fusion("x", is_scalar_comparison),
    scratch=scratch,
    sharding=Sharding.NONZERO,
)
