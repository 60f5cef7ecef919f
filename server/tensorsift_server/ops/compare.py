"""`compare` and `isclose`, of two tensors or of a tensor and a number."""

from collections.abc import Sequence
from typing import Any

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import KeyRange, Relation
from tensorsift_kernels.view import BOOL, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ops import _key_range

# Whether each relation holds when x is below, equal to or above y. NOT_EQUAL is the opposite of EQUAL.
_HOLDS = {
    pb.RELATION_LESS: (True, False, False),
    pb.RELATION_LESS_EQUAL: (True, True, False),
    pb.RELATION_GREATER: (False, False, True),
    pb.RELATION_GREATER_EQUAL: (False, True, True),
    pb.RELATION_EQUAL: (False, True, False),
    pb.RELATION_NOT_EQUAL: (False, True, False),
}
# The backend's relation, and whether the operands swap.
_KERNEL = {
    pb.RELATION_LESS: (Relation.LESS, False),
    pb.RELATION_LESS_EQUAL: (Relation.LESS_EQUAL, False),
    pb.RELATION_GREATER: (Relation.LESS, True),
    pb.RELATION_GREATER_EQUAL: (Relation.LESS_EQUAL, True),
    pb.RELATION_EQUAL: (Relation.EQUAL, False),
    pb.RELATION_NOT_EQUAL: (Relation.NOT_EQUAL, False),
}


def infer(op: pb.Compare | pb.IsClose, x: Typed, y: Typed) -> Type:
    if isinstance(op, pb.IsClose):
        checks.require_tolerance(op.tolerance)
    elif not op.relation:
        raise InvalidArgument("MISSING_FIELD", "relation is not set; choose one, such as RELATION_LESS")
    checks.same_dtype("x", x, "y", y)
    return Type(BOOL, checks.broadcast(x=x.shape, y=y.shape))


def run(op: pb.Compare | pb.IsClose, cx: Context, results: Results, x: View | float, y: View | float) -> View:
    out = cx.output(results)
    if not (isinstance(x, View) and isinstance(y, View)):
        cx.backend.match(cx.launch, *scalar_test(op, cx, x, y), out)
        return out
    x, y = x.broadcast_to(out.shape), y.broadcast_to(out.shape)
    if isinstance(op, pb.IsClose):
        cx.backend.isclose(cx.launch, x, y, op.tolerance, out)
    else:
        relation, swapped = _KERNEL[op.relation]
        cx.backend.compare(cx.launch, relation, y if swapped else x, x if swapped else y, out)
    return out


def scalar_test(op: pb.Compare | pb.IsClose, cx: Context, x: Any, y: Any) -> tuple[View, KeyRange]:
    """For a comparison in which one side is a scalar: the other side, dense, and the test of its elements."""
    swapped = not isinstance(x, View) or (isinstance(y, View) and y.rank > 0)
    tested, scalar = (y, x) if swapped else (x, y)
    number = cx.item(scalar) if isinstance(scalar, View) else scalar
    if isinstance(op, pb.IsClose):
        return cx.dense(tested), _key_range.near(tested.dtype, number, op.tolerance)
    test = _key_range.ordered(tested.dtype, number, *_HOLDS[op.relation][:: -1 if swapped else 1])
    return cx.dense(tested), _key_range.opposite(test) if op.relation == pb.RELATION_NOT_EQUAL else test


def is_scalar_comparison(_: object, producer: object, operands: Sequence[Typed], *__: object) -> bool:
    return isinstance(producer, pb.Compare | pb.IsClose) and any(not operand.shape for operand in operands)


COMPARE = Op("compare", {"x": Role.COMPARAND, "y": Role.COMPARAND}, infer, run, sharding=Sharding.ELEMENTWISE)
ISCLOSE = Op("isclose", {"x": Role.COMPARAND, "y": Role.COMPARAND}, infer, run, sharding=Sharding.ELEMENTWISE)
