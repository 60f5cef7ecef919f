"""`cumsum`: the running sums along an axis."""

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import View, fold
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding, always
from tensorsift_server.ir.types import Type, Typed, max_elements
from tensorsift_server.ops.reduction import sum_dtype


def infer(op: pb.CumSum, x: Typed) -> Type:
    checks.checked_axis(op.axis, x)
    return Type(sum_dtype(x.dtype), x.shape)


def run(op: pb.CumSum, cx: Context, results: Results, x: View) -> View:
    out, folded = cx.output(results), fold(x.shape, op.axis % x.rank)
    cx.backend.cumsum(cx.launch, cx.dense(x).reshaped(folded), out.reshaped(folded))
    return out


def scratch(op: pb.CumSum, results: object, x: Typed) -> int:
    """The totals of the parts of a long axis, and their running sums."""
    return max_elements(x)


CUMSUM = Op(
    "cumsum", {"x": Role.DATA}, infer, run, is_replayable=always, scratch=scratch, sharding=Sharding.CUMSUM
)
