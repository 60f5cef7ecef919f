"""Converts between dtypes."""

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import (
    View,
)
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.dtypes import DTYPE, element_of, integer_range
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ops import _indexing


def infer(op: pb.Cast, x: Typed) -> Type:
    return Type(element_of(op.dtype), x.shape)


def as_view(op: pb.Cast, out: Type, x: View) -> View | None:
    return x if x.element == out.element else None


def run(op: pb.Cast, cx: Context, x: View) -> View:
    element = cx.types[0].element
    try:
        return cx.copy(x) if x.element == element else cx.cast(x, element)
    except BadElement as bad:
        low, high = integer_range(element)
        raise InvalidArgument(
            "CAST_OUT_OF_RANGE",
            f"{_indexing.quote(cx, 'x', x, bad.position)}, but {DTYPE[element]} holds {low} to {high}",
        ) from None


CAST = Op("cast", {"x": Role.DATA}, infer, run, as_view=as_view, sharding=Sharding.CHECKED_MAP)
