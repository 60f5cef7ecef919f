"""`abs`: the absolute value of each element."""

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import Kind, View
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.types import Type, Typed


def infer(op: pb.Abs, x: Typed) -> Type:
    return Type(x.dtype, x.shape)


def run(op: pb.Abs, cx: Context, results: Results, x: View) -> View:
    if x.dtype.kind in (Kind.BOOL, Kind.UINT):
        return cx.copy(x)
    out = cx.output(results)
    cx.backend.absolute(cx.launch, cx.dense(x), out)
    return out


ABS = Op("abs", {"x": Role.DATA}, infer, run, sharding=Sharding.ELEMENTWISE)
