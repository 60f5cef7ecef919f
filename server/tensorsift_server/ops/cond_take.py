"""`cond_take`: the elements where a mask holds, and their flat indices."""

from collections.abc import Sequence

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import NONZERO
from tensorsift_kernels.view import INT64, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Fusion, Op, Role, Sharding
from tensorsift_server.ir.terms import Term
from tensorsift_server.ir.types import Symbol, Type, Typed, bound, max_elements, product, shapes_differ
from tensorsift_server.ops.compare import is_scalar_comparison, scalar_test


def infer(op: pb.CondTake, x: Typed, mask: Typed) -> tuple[Type, Type]:
    checks.require_bool("mask", mask)
    if shapes_differ(x.shape, mask.shape):
        raise InvalidArgument(
            "SHAPE_MISMATCH", f"x has shape {list(x.shape)} but mask {list(mask.shape)}; they must be equal"
        )
    size = product(x.shape)
    count = Symbol(bound(size))
    return Type(x.dtype, (count,)), Type(checks.index_dtype(op.index_dtype, size), (count,))


def run(
    op: pb.CondTake, cx: Context, results: Results, x: View, mask: View | Term
) -> tuple[View, View | None]:
    if isinstance(mask, Term):
        tested, test = scalar_test(cx, mask)
    else:
        tested, test = cx.dense(mask), NONZERO
    empty = results.empty if results.types[1].dtype == INT64 else None
    values, indices = cx.backend.cond_take(cx.launch, cx.dense(x), tested, test, empty)
    return values, cx.indices(indices, results.types[1].dtype) if results.wanted[1] else None


def scratch(op: pb.CondTake, results: Sequence[Typed], x: Typed, mask: Typed) -> int:
    """A GPU allocates for every element and then trims. int32 indices are computed as int64."""
    return max_elements(x) * (x.dtype.size + 17)


COND_TAKE = Op(
    "cond_take",
    {"x": Role.DATA, "mask": Role.MASK},
    infer,
    run,
    results=2,
    fusion=Fusion("mask", is_scalar_comparison),
    scratch=scratch,
    sharding=Sharding.COND_TAKE,
)
