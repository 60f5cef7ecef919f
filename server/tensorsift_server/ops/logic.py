"""`logical_and`, `logical_or` and `logical_not`."""

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import NONZERO, Relation
from tensorsift_kernels.view import BOOL, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ops import _key_range


def infer_binary(op: pb.LogicalAnd | pb.LogicalOr, x: Typed, y: Typed) -> Type:
    checks.require_bool("x", x)
    checks.require_bool("y", y)
    return Type(BOOL, checks.broadcast(x=x.shape, y=y.shape))


def run_binary(op: pb.LogicalAnd | pb.LogicalOr, cx: Context, results: Results, x: View, y: View) -> View:
    out, relation = cx.output(results), Relation.AND if isinstance(op, pb.LogicalAnd) else Relation.OR
    cx.backend.compare(cx.launch, relation, x.broadcast_to(out.shape), y.broadcast_to(out.shape), out)
    return out


def infer_not(op: pb.LogicalNot, x: Typed) -> Type:
    checks.require_bool("x", x)
    return Type(BOOL, x.shape)


def run_not(op: pb.LogicalNot, cx: Context, results: Results, x: View) -> View:
    out = cx.output(results)
    cx.backend.match(cx.launch, cx.dense(x), _key_range.opposite(NONZERO), out)
    return out


LOGICAL_AND = Op(
    "logical_and", {"x": Role.MASK, "y": Role.MASK}, infer_binary, run_binary, sharding=Sharding.ELEMENTWISE
)
LOGICAL_OR = Op(
    "logical_or", {"x": Role.MASK, "y": Role.MASK}, infer_binary, run_binary, sharding=Sharding.ELEMENTWISE
)
LOGICAL_NOT = Op("logical_not", {"x": Role.MASK}, infer_not, run_not, sharding=Sharding.ELEMENTWISE)
