"""`size`: the number of a tensor's elements, or the extent of one axis."""

import math
from typing import Any

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import INT64, Shape, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding, always
from tensorsift_server.ir.terms import fill
from tensorsift_server.ir.types import Type, Typed


def infer(op: pb.Size, x: Typed) -> Type:
    if op.HasField("axis"):
        checks.checked_axis(op.axis, x)
    return Type(INT64, ())


def size_of(op: pb.Size, shape: Shape) -> int:
    return shape[op.axis] if op.HasField("axis") else math.prod(shape)


def run(op: pb.Size, cx: Context, results: Results, x: Any) -> View:
    return fill(cx, cx.output(results), size_of(op, x.shape))


SIZE = Op("size", {"x": Role.SHAPE}, infer, run, is_replayable=always, sharding=Sharding.SIZE)
