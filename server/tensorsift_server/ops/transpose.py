"""`transpose`: reorders a tensor's axes."""

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import Shape, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.op import Role, Sharding, view_op
from tensorsift_server.ir.types import Type, Typed


def infer(op: pb.Transpose, x: Typed) -> Type:
    return Type(x.dtype, tuple(x.shape[axis] for axis in order_of(op, x)))


def as_view(op: pb.Transpose, out: Type, x: View) -> View:
    return x.transposed(order_of(op, x))


def order_of(op: pb.Transpose, x: Typed) -> Shape:
    rank = len(x.shape)
    if not op.axes:
        return tuple(reversed(range(rank)))
    order = tuple(checks.checked_axis(axis, x) for axis in op.axes[: rank + 1])
    if sorted(order) != list(range(rank)):
        raise InvalidArgument(
            "BAD_AXIS", f"axes is {op.axes[:64]}, but x has shape {list(x.shape)}; name each axis once"
        )
    return order


TRANSPOSE = view_op("transpose", {"x": Role.DATA}, infer, as_view, sharding=Sharding.TRANSPOSE)
