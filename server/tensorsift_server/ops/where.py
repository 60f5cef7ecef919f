"""`where`: chooses each element from one of two tensors, by a condition."""

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.expression import Opcode
from tensorsift_server.ir import checks
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.terms import Term
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ops._elementwise import elementwise_op


def infer(op: pb.Where, condition: Typed, x: Typed, y: Typed) -> Type:
    checks.require_bool("condition", condition)
    dtype = checks.same_dtype("x", x, "y", y)
    return Type(dtype, checks.broadcast(condition=condition.shape, x=x.shape, y=y.shape))


WHERE = elementwise_op(
    "where",
    {"condition": Role.MASK, "x": Role.DATA, "y": Role.DATA},
    infer,
    lambda op, cx, *operands: Term(Opcode.WHERE, *operands),
    may_overwrite=("x", "y"),
)
