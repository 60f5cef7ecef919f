"""`reshape`: the same elements in another shape."""

import math
from typing import Any

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import View
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.types import Extent, Symbol, Type, Typed, check_shape, differ, product


def infer(op: pb.Reshape, x: Typed) -> Type:
    asked, size = list(op.shape), product(x.shape)
    if asked.count(-1) > 1:
        raise InvalidArgument("BAD_SHAPE", f"the shape has {asked.count(-1)} extents of -1; use at most one")
    check_shape(Type(x.dtype, tuple(1 if extent == -1 else extent for extent in asked)))
    known = math.prod(extent for extent in asked if extent != -1)
    rest: Extent = 1
    if -1 not in asked:
        fits = not differ(size, known)
    elif fits := known > 0:
        rest = size if known == 1 else size // known if isinstance(size, int) else Symbol(size.bound // known)
        fits = not isinstance(size, int) or size % known == 0
    if not fits:
        raise InvalidArgument(
            "SHAPE_MISMATCH",
            f"x has shape {list(x.shape)}, and its {size} elements cannot take shape {asked}",
        )
    return Type(x.dtype, tuple(rest if extent == -1 else extent for extent in asked))


def as_view(op: pb.Reshape, out: Any, x: View) -> View | None:
    return None if x.strides_for(out.shape) is None else x.reshaped(out.shape)


def run(op: pb.Reshape, cx: Context, results: Results, x: View) -> View:
    return cx.copy(x).reshaped(results.types[0].shape)


RESHAPE = Op(
    "reshape",
    {"x": Role.DATA},
    infer,
    run,
    as_view=as_view,
    keeps_prefix=lambda *_: True,
    traffic=lambda *_: 0,
    sharding=Sharding.RESHAPE,
)
