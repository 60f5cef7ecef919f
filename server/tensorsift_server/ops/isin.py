"""`isin`: whether each element is in a set."""

from collections.abc import Sequence

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_kernels.backend import NONZERO
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.reduction import Reduction
from tensorsift_kernels.view import BOOL, View
from tensorsift_server.ir import checks, key_index
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.dtypes import is_integer
from tensorsift_server.ir.key_index import KEY_TRAFFIC, KeyIndex, as_rows, find_rows
from tensorsift_server.ir.op import Derivation, Op, Role, Sharding, always
from tensorsift_server.ir.terms import Term, evaluate, fill
from tensorsift_server.ir.types import Type, Typed, max_bytes, max_elements
from tensorsift_server.ops.index_of import indexed_traffic

FEW_VALUES = 12  # Comparing with each of these is faster than one look-up.
#: From this many elements, the set's range is worth finding. A compiled plan, which could not replay that
#: choice, never has so many.
MIN_RANGED = 32 << 10
RANGE_PER_ELEMENT = 8


def infer(op: pb.IsIn, x: Typed, values: Typed) -> Type:
    checks.same_dtype("x", x, "values", values)
    return Type(BOOL, x.shape)


def run(op: pb.IsIn, cx: Context, results: Results, x: View, values: View) -> View:
    out = cx.output(results)
    keys, wanted = _as_keys(cx, values, True), _as_keys(cx, x, False)
    if values.size <= FEW_VALUES:
        counters.count("isin.compared")
        cx.backend.isin_few(cx.launch, wanted, keys, out)
    elif x.size < MIN_RANGED or not _look_up_in_range(cx, wanted, keys, out):
        find_rows(cx, keys, wanted, out)
    return out


def _look_up_in_range(cx: Context, x: View, values: View, out: View) -> bool:
    """Use a bool for each integer from the set's lowest to its highest, unless those are too many."""
    if not is_integer(x.dtype):
        return False
    low, high = cx.empty(x.dtype, (1, 1)), cx.empty(x.dtype, (1, 1))
    for reduction, extreme in (Reduction.MIN, low), (Reduction.MAX, high):
        cx.backend.reduce(cx.launch, reduction, values.reshaped((1, values.size, 1)), extreme)
    span = cx.item(high, (0, 0)) - cx.item(low, (0, 0)) + 1
    if span > RANGE_PER_ELEMENT * (x.size + values.size):
        return False
    counters.count("isin.ranged")
    cx.backend.isin_range(cx.launch, x, values, low, fill(cx, cx.empty(BOOL, (span + 1,)), 0), out)
    return True


def _as_keys(cx: Context, x: View, is_set: bool) -> View:
    """The elements as keys `[n, 1]`, whose bits match those of the set only where the elements are equal."""
    if x.dtype == BOOL:
        x = evaluate(cx, Term(Opcode.MATCH, x, parameter=NONZERO), cx.empty(BOOL, x.shape))
    elif x.dtype.is_float:
        # Adding zero makes zeros and NaNs positive. The set's NaNs then turn negative, so that none matches.
        term = Term(Opcode.ADD, x, fill(cx, cx.empty(x.dtype, ()), 0))
        if is_set:
            term = Term(Opcode.WHERE, Term(Opcode.EQUAL, x, x), term, Term(Opcode.NEGATE, term))
        x = evaluate(cx, term, cx.empty(x.dtype, x.shape))
    return cx.dense(x).reshaped((x.size, 1))


def run_indexed(
    op: pb.IsIn, cx: Context, results: Results, index: KeyIndex, x: View, values: View
) -> View | None:
    out = cx.empty(*results.types[0])
    return out if index.find(cx, as_rows(values), _as_keys(cx, x, False), out) else None


def can_index(op: pb.IsIn, x: Typed, values: Typed) -> bool:
    return is_integer(values.dtype) and len(values.shape) == 1


def traffic(op: pb.IsIn, results: Sequence[Typed], x: Typed, values: Typed) -> int:
    return (max_elements(x) + max_elements(values)) * KEY_TRAFFIC


def scratch(op: pb.IsIn, results: Sequence[Typed], x: Typed, values: Typed) -> int:
    table = key_index.scratch_bytes(max_elements(values), max_elements(x))
    if is_integer(x.dtype):
        table = max(table, RANGE_PER_ELEMENT * (max_elements(x) + max_elements(values)) + 1)
    return table + max_bytes(x) + max_bytes(values)


ISIN = Op(
    "isin",
    {"x": Role.DATA, "values": Role.DATA},
    infer,
    run,
    derivation=Derivation("values", KeyIndex, can_index, run_indexed, indexed_traffic),
    is_replayable=always,
    traffic=traffic,
    scratch=scratch,
    sharding=Sharding.ISIN,
)
