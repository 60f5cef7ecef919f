"""`compare` and `isclose`, of two tensors or of a tensor and a number."""

from collections.abc import Sequence
from typing import Any

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import KeyRange
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.view import BOOL, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.terms import Term
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ir.values import as_view
from tensorsift_server.ops import _key_range
from tensorsift_server.ops._elementwise import elementwise_op

# Whether each relation holds when x is below, equal to or above y. NOT_EQUAL is the opposite of EQUAL.
_HOLDS = {
    pb.RELATION_LESS: (True, False, False),
    pb.RELATION_LESS_EQUAL: (True, True, False),
    pb.RELATION_GREATER: (False, False, True),
    pb.RELATION_GREATER_EQUAL: (False, True, True),
    pb.RELATION_EQUAL: (False, True, False),
    pb.RELATION_NOT_EQUAL: (False, True, False),
}
# The instruction, and whether the operands swap.
_KERNEL = {
    pb.RELATION_LESS: (Opcode.LESS, False),
    pb.RELATION_LESS_EQUAL: (Opcode.LESS_EQUAL, False),
    pb.RELATION_GREATER: (Opcode.LESS, True),
    pb.RELATION_GREATER_EQUAL: (Opcode.LESS_EQUAL, True),
    pb.RELATION_EQUAL: (Opcode.EQUAL, False),
    pb.RELATION_NOT_EQUAL: (Opcode.NOT_EQUAL, False),
}


def infer(op: pb.Compare | pb.IsClose, x: Typed, y: Typed) -> Type:
    if isinstance(op, pb.IsClose):
        checks.require_tolerance(op.tolerance)
    elif not op.relation:
        raise InvalidArgument("MISSING_FIELD", "relation is not set; choose one, such as RELATION_LESS")
    checks.same_dtype("x", x, "y", y)
    return Type(BOOL, checks.broadcast(x=x.shape, y=y.shape))


def term(op: pb.Compare | pb.IsClose, cx: Context, x: Any, y: Any) -> Term:
    """A side that is a number, or a scalar that is computed already, becomes a test of the other's keys."""
    swapped = not isinstance(x, View | Term) or not _is_scalar(y)
    tested, scalar = (y, x) if swapped else (x, y)
    if not _is_scalar(scalar):
        if isinstance(op, pb.IsClose):
            return Term(Opcode.CLOSE, x, y, parameter=op.tolerance)
        opcode, swapped = _KERNEL[op.relation]
        return Term(opcode, y, x) if swapped else Term(opcode, x, y)
    number = cx.item(as_view(cx, scalar)) if isinstance(scalar, View) else scalar
    if isinstance(op, pb.IsClose):
        return Term(Opcode.MATCH, tested, parameter=_key_range.near(tested.dtype, number, op.tolerance))
    test = _key_range.ordered(tested.dtype, number, *_HOLDS[op.relation][:: -1 if swapped else 1])
    return Term(
        Opcode.MATCH,
        tested,
        parameter=_key_range.opposite(test) if op.relation == pb.RELATION_NOT_EQUAL else test,
    )


def _is_scalar(operand: View | Term | float) -> bool:
    return not operand.shape if isinstance(operand, View) else not isinstance(operand, Term)


def scalar_test(cx: Context, comparison: Term) -> tuple[View, KeyRange]:
    """For a comparison of a view with a scalar: that view, dense, and the test of its elements."""
    (tested,) = comparison.operands
    assert isinstance(tested, View)
    return cx.dense(as_view(cx, tested)), comparison.instruction.parameter


def is_scalar_comparison(_: object, producer: object, operands: Sequence[Typed], *__: object) -> bool:
    return isinstance(producer, pb.Compare | pb.IsClose) and any(not operand.shape for operand in operands)


def _has_no_scalar(op: object, x: Typed, y: Typed) -> bool:
    return bool(x.shape and y.shape)


_ROLES = {"x": Role.COMPARAND, "y": Role.COMPARAND}
COMPARE = elementwise_op("compare", _ROLES, infer, term, is_replayable=_has_no_scalar)
ISCLOSE = elementwise_op("isclose", _ROLES, infer, term, is_replayable=_has_no_scalar)
