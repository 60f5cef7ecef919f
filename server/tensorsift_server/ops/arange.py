"""`arange`: the integers from 0 up to a count."""

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.expression import Instruction, Opcode
from tensorsift_kernels.view import INT64, View
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role
from tensorsift_server.ir.types import MAX_BYTES, Extent, Symbol, Type


def infer(op: pb.Arange, count: Extent) -> Type:
    return Type(INT64, (max(count, 0) if isinstance(count, int) else Symbol(MAX_BYTES // INT64.size),))


def run(op: pb.Arange, cx: Context, results: Results, count: int) -> View:
    out = cx.output(results)
    cx.backend.elementwise(cx.launch, (Instruction(Opcode.POSITION, INT64),), (), out)
    return out


ARANGE = Op("arange", {"count": Role.COUNT}, infer, run, count_rows=lambda op, cx, count: count)
