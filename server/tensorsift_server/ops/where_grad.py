"""`where_grad`: the gradients of `where`. It selects and never multiplies, so a NaN stays on its own side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.launch import Empty
from tensorsift_kernels.view import Shape, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.dtypes import NUMPY_DTYPE
from tensorsift_server.ir.op import Op, Role
from tensorsift_server.ir.types import Type, Typed, check_shape, max_elements, shapes_differ


def infer(
    op: pb.WhereGrad, condition: Typed, grad: Typed, x_like: Typed | None, y_like: Typed | None
) -> tuple[Type, Type]:
    checks.require_bool("condition", condition)
    checks.require_float("grad", grad)
    dx, dy = _side(op, "x", grad, x_like), _side(op, "y", grad, y_like)
    whole = checks.broadcast(condition=condition.shape, x_shape=dx.shape, y_shape=dy.shape)
    if shapes_differ(grad.shape, whole):
        raise InvalidArgument(
            "SHAPE_MISMATCH", f"grad has shape {list(grad.shape)}; use that of where's result, {list(whole)}"
        )
    return dx, dy


def _side(op: Any, side: str, grad: Typed, like: Typed | None) -> Type:
    if like is None and not op.HasField(f"{side}_shape"):
        raise InvalidArgument("MISSING_FIELD", f"set {side}_shape or {side}_like")
    result = Type(grad.dtype, tuple(getattr(op, f"{side}_shape").extents) if like is None else like.shape)
    check_shape(result)
    return result


def run(
    op: pb.WhereGrad, cx: Context, results: Results, condition: View, grad: View, *_: object
) -> tuple[View | None, ...]:
    condition = condition.broadcast_to(grad.shape)
    sides = zip((True, False), results.types, results.wanted, strict=True)
    return tuple(
        _gradient(cx, results.empty or cx.empty, condition, when, grad, out.shape) if wanted else None
        for when, out, wanted in sides
    )


def _gradient(cx: Context, empty: Empty, condition: View, when: bool, grad: View, shape: Shape) -> View:
    out = empty(grad.dtype, (1,) * (grad.rank - len(shape)) + shape)
    if out.shape == grad.shape:
        zero = cx.upload(np.zeros((), NUMPY_DTYPE[grad.dtype])).broadcast_to(out.shape)
        cx.backend.where(cx.launch, condition, grad if when else zero, zero if when else grad, out)
    elif out.size:
        cx.backend.masked_sum(cx.launch, condition, when, grad, out)
    return out.reshaped(shape)


def scratch(op: pb.WhereGrad, results: Sequence[Typed], condition: Typed, grad: Typed, *_: object) -> int:
    """Partial sums in float64, for a side that is summed."""
    return 8 * max_elements(grad) if any(result.shape != grad.shape for result in results) else 0


WHERE_GRAD = Op(
    "where_grad",
    {"condition": Role.MASK, "grad": Role.DATA, "x_like": Role.SHAPE, "y_like": Role.SHAPE},
    infer,
    run,
    results=2,
    optional=("x_like", "y_like"),
    scratch=scratch,
)
