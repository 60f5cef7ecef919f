"""`where`: chooses each element from one of two tensors, by a condition."""

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding, always
from tensorsift_server.ir.types import Type, Typed


def infer(op: pb.Where, condition: Typed, x: Typed, y: Typed) -> Type:
    checks.require_bool("condition", condition)
    dtype = checks.same_dtype("x", x, "y", y)
    return Type(dtype, checks.broadcast(condition=condition.shape, x=x.shape, y=y.shape))


def run(op: pb.Where, cx: Context, results: Results, condition: View, x: View, y: View) -> View:
    out = cx.output(results)
    shape = out.shape
    cx.backend.where(
        cx.launch, condition.broadcast_to(shape), x.broadcast_to(shape), y.broadcast_to(shape), out
    )
    return out


WHERE = Op(
    "where",
    {"condition": Role.MASK, "x": Role.DATA, "y": Role.DATA},
    infer,
    run,
    may_overwrite=("x", "y"),
    is_replayable=always,
    sharding=Sharding.ELEMENTWISE,
)
