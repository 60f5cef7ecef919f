"""`binary` and `unary`, which name their function by an enum, and the ops that each stand for one."""

from typing import Any, NamedTuple

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.view import BOOL, Kind, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.op import Op, Role
from tensorsift_server.ir.terms import Term
from tensorsift_server.ir.types import Type, Typed
from tensorsift_server.ir.values import Boost
from tensorsift_server.ops._elementwise import elementwise_op


class _Domain(NamedTuple):
    """The kinds of dtype that a function takes, and how an error names them."""

    kinds: set[Kind]
    text: str


_ANY = _Domain(set(Kind), "any dtype")
_NUMBERS = _Domain(set(Kind) - {Kind.BOOL}, "numbers, or for bools, ^ and ~")
_FLOATS = _Domain({Kind.FLOAT, Kind.BFLOAT}, "a float dtype, to which cast converts")
_INTEGERS = _Domain({Kind.INT, Kind.UINT}, "an integer dtype")
_BITS = _Domain({Kind.BOOL, Kind.INT, Kind.UINT}, "integers, or bools such as the result of a comparison")

_BINARY = {
    pb.BINARY_FUNCTION_ADD: (Opcode.ADD, _ANY),
    pb.BINARY_FUNCTION_SUBTRACT: (Opcode.SUBTRACT, _NUMBERS),
    pb.BINARY_FUNCTION_MULTIPLY: (Opcode.MULTIPLY, _ANY),
    pb.BINARY_FUNCTION_DIVIDE: (Opcode.DIVIDE, _FLOATS),
    pb.BINARY_FUNCTION_MINIMUM: (Opcode.MINIMUM, _ANY),
    pb.BINARY_FUNCTION_MAXIMUM: (Opcode.MAXIMUM, _ANY),
    pb.BINARY_FUNCTION_AND: (Opcode.AND, _BITS),
    pb.BINARY_FUNCTION_OR: (Opcode.OR, _BITS),
    pb.BINARY_FUNCTION_XOR: (Opcode.XOR, _BITS),
    pb.BINARY_FUNCTION_SHIFT_LEFT: (Opcode.SHIFT_LEFT, _INTEGERS),
    pb.BINARY_FUNCTION_SHIFT_RIGHT: (Opcode.SHIFT_RIGHT, _INTEGERS),
}
_UNARY = {
    pb.UNARY_FUNCTION_NEGATE: (Opcode.NEGATE, _NUMBERS),
    pb.UNARY_FUNCTION_INVERT: (Opcode.INVERT, _BITS),
    pb.UNARY_FUNCTION_SQRT: (Opcode.SQRT, _FLOATS),
    pb.UNARY_FUNCTION_EXP: (Opcode.EXP, _FLOATS),
    pb.UNARY_FUNCTION_LOG: (Opcode.LOG, _FLOATS),
}
_ON_BOOLS = {
    Opcode.ADD: Opcode.OR,
    Opcode.MAXIMUM: Opcode.OR,
    Opcode.MULTIPLY: Opcode.AND,
    Opcode.MINIMUM: Opcode.AND,
}


def _function_op(name: str, functions: dict[Any, tuple[Opcode, _Domain]], *fields: str, **traits: Any) -> Op:
    def infer(op: pb.Binary | pb.Unary, x: Typed, y: Typed | None = None) -> Type:
        if not op.function:
            raise InvalidArgument("MISSING_FIELD", f"function is not set; choose a {name.upper()}_FUNCTION")
        if y is not None:
            checks.same_dtype("x", x, "y", y)
        if x.dtype.kind not in (domain := functions[op.function][1]).kinds:
            raise checks.bad_dtype("x", x, domain.text)
        return Type(x.dtype, x.shape if y is None else checks.broadcast(x=x.shape, y=y.shape))

    def term(op: pb.Binary | pb.Unary, cx: Context, *operands: View | Term) -> Term:
        opcode = functions[op.function][0]
        return Term(_ON_BOOLS.get(opcode, opcode) if operands[0].dtype == BOOL else opcode, *operands)

    def label(op: pb.Binary | pb.Unary) -> str:
        return functions[op.function][0].name.lower() if op.function else name

    return elementwise_op(
        name, dict.fromkeys(fields, Role.DATA), infer, term, may_overwrite=fields, label=label, **traits
    )


def _as_boost(op: pb.Binary, at: int, x: Typed, y: Typed) -> Boost | None:
    other_rank = len((y, x)[at].shape)
    if op.function == pb.BINARY_FUNCTION_MULTIPLY and other_rank == 0:
        return Boost.SCALE
    if op.function == pb.BINARY_FUNCTION_ADD and other_rank <= 1:
        return Boost.ADD
    return (
        Boost.SUBTRACT if op.function == pb.BINARY_FUNCTION_SUBTRACT and other_rank <= 1 and not at else None
    )


def _logical_op(name: str, opcode: Opcode, *fields: str) -> Op:
    def infer(op: object, *operands: Typed) -> Type:
        for field, operand in zip(fields, operands, strict=True):
            checks.require_bool(field, operand)
        shapes = {field: operand.shape for field, operand in zip(fields, operands, strict=True)}
        return Type(BOOL, checks.broadcast(**shapes))

    return elementwise_op(
        name, dict.fromkeys(fields, Role.MASK), infer, lambda op, cx, *operands: Term(opcode, *operands)
    )


BINARY = _function_op("binary", _BINARY, "x", "y", as_boost=_as_boost)
UNARY = _function_op("unary", _UNARY, "x")
ABS = elementwise_op(
    "abs", {"x": Role.DATA}, lambda op, x: Type(x.dtype, x.shape), lambda op, cx, x: Term(Opcode.ABS, x)
)
LOGICAL_AND = _logical_op("logical_and", Opcode.AND, "x", "y")
LOGICAL_OR = _logical_op("logical_or", Opcode.OR, "x", "y")
LOGICAL_NOT = _logical_op("logical_not", Opcode.INVERT, "x")
