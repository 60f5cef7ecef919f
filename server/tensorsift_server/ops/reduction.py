"""`reduction`: the sum, the extreme, or the logical OR or AND, over some axes."""

import itertools
import math
from collections.abc import Sequence

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.reduction import Reduction
from tensorsift_kernels.view import BOOL, FLOAT64, INT64, UINT64, DType, Kind, View, fold
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.dtypes import NUMPY_DTYPE, dtype_of
from tensorsift_server.ir.op import Op, Role, Sharding, always
from tensorsift_server.ir.terms import Term, evaluate, fill
from tensorsift_server.ir.types import MAX_RANK, Type, Typed, max_elements

_REDUCTIONS = {
    pb.REDUCTION_FUNCTION_SUM: Reduction.SUM,
    pb.REDUCTION_FUNCTION_MIN: Reduction.MIN,
    pb.REDUCTION_FUNCTION_MAX: Reduction.MAX,
    pb.REDUCTION_FUNCTION_ANY: Reduction.ANY,
    pb.REDUCTION_FUNCTION_ALL: Reduction.ALL,
}
_ON_BOOLS = {Reduction.MIN: Reduction.ALL, Reduction.MAX: Reduction.ANY}
#: The kernels' partial results take under one byte for this many elements.
ELEMENTS_PER_PARTIAL_BYTE = 2


def infer(op: pb.Reduction, x: Typed) -> Type:
    if not op.function:
        raise InvalidArgument(
            "MISSING_FIELD", "function is not set; choose one, such as REDUCTION_FUNCTION_SUM"
        )
    reduction, axes = _REDUCTIONS[op.function], axes_of(op, x)
    dtype = sum_dtype(x.dtype) if reduction is Reduction.SUM else BOOL
    if reduction in (Reduction.MIN, Reduction.MAX):
        dtype = x.dtype
        if empty := [axis for axis in axes if x.shape[axis] == 0]:
            raise InvalidArgument(
                "EMPTY_REDUCTION",
                f"axis {empty[0]} of shape {list(x.shape)} is empty, so it has no {label(op)}",
            )
    if op.dtype:
        dtype = dtype_of(op.dtype)
        if not (reduction is Reduction.SUM and x.dtype.is_float and dtype.is_float):
            raise InvalidArgument(
                "BAD_DTYPE",
                f"x is {NUMPY_DTYPE[x.dtype]} and dtype is {NUMPY_DTYPE[dtype]}; "
                "set dtype only for a sum of floats, and to a float dtype",
            )
    extents = [
        (axis in axes, extent) for axis, extent in enumerate(x.shape) if op.keepdims or axis not in axes
    ]
    return Type(dtype, tuple(1 if is_reduced else extent for is_reduced, extent in extents))


def sum_dtype(dtype: DType) -> DType:
    return dtype if dtype.is_float else UINT64 if dtype.kind is Kind.UINT else INT64


def axes_of(op: pb.Reduction, x: Typed) -> list[int]:
    if not op.HasField("over"):
        return list(range(len(x.shape)))
    axes = [checks.checked_axis(axis, x) for axis in op.over.axes[: MAX_RANK + 1]]
    if len(set(axes)) < len(axes):
        raise InvalidArgument("BAD_AXIS", f"the axes are {op.over.axes[:64]}; name each at most once")
    return axes


def label(op: pb.Reduction) -> str:
    return _REDUCTIONS[op.function].name.lower() if op.function else "reduction"


def run(op: pb.Reduction, cx: Context, results: Results, x: View) -> View:
    """Neighbouring axes are reduced together. If there are several such groups, the longest goes first."""
    reduction, axes, out = _REDUCTIONS[op.function], axes_of(op, x), cx.output(results)
    if not x.size:
        return fill(cx, out, reduction is Reduction.ALL)
    if x.dtype == BOOL:
        reduction = _ON_BOOLS.get(reduction, reduction)
    is_logical, is_sum = reduction in (Reduction.ANY, Reduction.ALL), reduction is Reduction.SUM
    moving = [(axis in axes, extent) for axis, extent in enumerate(x.shape) if extent > 1]
    groups = [
        (flag, math.prod(n for _, n in group)) for flag, group in itertools.groupby(moving, lambda a: a[0])
    ]
    shape = [1, *(extent for _, extent in groups)]  # The 1 stands in if there is nothing to reduce.
    order = sorted((at for at, (flag, _) in enumerate(groups, 1) if flag), key=lambda at: -shape[at]) or [0]
    partial, dtype = cx.dense(x), x.dtype if not is_sum else FLOAT64 if x.dtype.is_float else out.dtype
    for at in order:
        (outer, _, inner) = folded = fold(tuple(shape), at)
        is_result = at == order[-1] and not is_logical and out.dtype in (partial.dtype, dtype)
        source, partial = partial, out if is_result else cx.empty(dtype, (outer, inner))
        cx.backend.reduce(cx.launch, reduction, source.reshaped(folded), partial.reshaped((outer, inner)))
        shape[at] = 1
    if partial is not out:
        evaluate(cx, Term(Opcode.CAST, partial.reshaped(out.shape), parameter=out.dtype), out)
    return out


def scratch(op: pb.Reduction, results: Sequence[Typed], x: Typed) -> int:
    has_gaps = 1 < len(axes_of(op, x)) < len(x.shape)
    between = 8 * max_elements(x) if has_gaps else 0
    return max_elements(x) // ELEMENTS_PER_PARTIAL_BYTE + between + 16 * max_elements(results[0])


REDUCTION = Op(
    "reduction",
    {"x": Role.DATA},
    infer,
    run,
    label=label,
    is_replayable=always,
    scratch=scratch,
    sharding=Sharding.REDUCTION,
)
