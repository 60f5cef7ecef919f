"""`full`: a tensor filled with one value, or with a broadcast tensor."""

from typing import Any

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import View
from tensorsift_server.ir import checks
from tensorsift_server.ir.dtypes import dtype_of
from tensorsift_server.ir.op import Role, Sharding, view_op
from tensorsift_server.ir.types import Type, Typed, check_shape


def infer(op: pb.Full, value: Typed) -> Type:
    out = Type(dtype_of(op.dtype) if op.dtype else value.dtype, tuple(op.shape))
    check_shape(out)
    checks.same_dtype("value", value, "dtype", out)
    checks.require_broadcast_to("value", value.shape, out.shape)
    return out


def as_view(op: pb.Full, out: Any, value: View) -> View:
    return value.broadcast_to(out.shape)


FULL = view_op(
    "full",
    {"value": Role.DATA},
    infer,
    as_view,
    literal_dtype=lambda op: op.dtype and dtype_of(op.dtype),
    sharding=Sharding.FULL,
)
