"""`isin`: whether each element is in a set."""

import functools
from collections.abc import Iterator, Sequence

from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels import counters
from tensorsift_kernels.backend import NONZERO, Reduce
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.reduction import Reduction
from tensorsift_kernels.view import BOOL, INT64, UINT64, DType, Kind, View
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
BATCH = 512 << 10  # Their positions stay in the last-level cache.


def infer(op: pb.IsIn, x: Typed, values: Typed) -> Type:
    checks.same_dtype("x", x, "values", values)
    return Type(BOOL, x.shape)


def run(op: pb.IsIn, cx: Context, results: Results, x: View, values: View) -> View:
    out = cx.output(results)
    if 0 < values.size <= FEW_VALUES:
        return _compare_with_each(cx, x, cx.dense(values), out)
    keys, wanted = _as_keys(cx, values, True), _as_keys(cx, x, False)
    if x.size < MIN_RANGED or not values.size or not _look_up_in_range(cx, wanted, keys, out):
        find_rows(cx, keys, wanted, out)
    return out


def _compare_with_each(cx: Context, x: View, values: View, out: View) -> View:
    counters.count("isin.compared")
    tests = (Term(Opcode.EQUAL, x, values.restrided((), (), at)) for at in range(values.size))
    return evaluate(cx, functools.reduce(lambda found, test: Term(Opcode.OR, found, test), tests), out)


def _look_up_in_range(cx: Context, x: View, values: View, out: View) -> bool:
    """Use a bool for each integer from the set's lowest to its highest, unless those are too many."""
    if not is_integer(x.dtype):
        return False
    low, high = cx.empty(x.dtype, (1, 1)), cx.empty(x.dtype, (1, 1))
    for reduction, extreme in (Reduction.MIN, low), (Reduction.MAX, high):
        cx.backend.reduce(cx.launch, reduction, values.reshaped((1, values.size, 1)), extreme)
    if (span := cx.item(high, (0, 0)) - cx.item(low, (0, 0)) + 1) > RANGE_PER_ELEMENT * (
        x.size + values.size
    ):
        return False
    counters.count("isin.ranged")
    table, beyond = fill(cx, cx.empty(BOOL, (1, span + 1, 1)), 0), fill(cx, cx.empty(UINT64, (1, 1)), span)

    def batches(elements: View) -> Iterator[tuple[int, View]]:
        """Each batch's start, and its elements' positions in the table. The last is for all out of range."""
        for first in range(0, elements.size, BATCH):
            part = elements.sliced(0, first, min(BATCH, elements.size - first))
            term = Term(Opcode.SUBTRACT, *(_as(DType(Kind.UINT, x.dtype.size), view) for view in (part, low)))
            wide = term if term.dtype == UINT64 else Term(Opcode.CAST, term, parameter=UINT64)
            positions = evaluate(cx, Term(Opcode.MINIMUM, wide, beyond), cx.empty(UINT64, part.shape))
            yield first, _as(INT64, positions).reshaped((part.size,))

    trues = fill(cx, cx.empty(BOOL, (1, min(BATCH, values.size), 1)), 1)
    for _, at in batches(values):
        cx.backend.scatter(cx.launch, table, at, trues.sliced(1, 0, at.size), Reduce.REPLACE)
    for first, at in batches(x):
        cx.backend.gather(cx.launch, table, at, out.reshaped((1, out.size, 1)).sliced(1, first, at.size))
    return True


def _as(dtype: DType, x: View) -> View:
    return View(x.buffer, dtype, x.shape, x.strides, x.offset)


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
    hashed, elements = (
        key_index.scratch_bytes(max_elements(values), max_elements(x)),
        max_elements(x) + max_elements(values),
    )
    if not is_integer(x.dtype):
        return hashed + max_bytes(x) + max_bytes(values)
    return max(hashed, RANGE_PER_ELEMENT * elements + 96 * min(BATCH, elements))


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
