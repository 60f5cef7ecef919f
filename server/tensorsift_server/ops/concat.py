"""`concat`: joins tensors along an axis."""

import math
from collections.abc import Sequence
from typing import Any

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import View
from tensorsift_server.ir import checks, patch
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding
from tensorsift_server.ir.overlay import Overlay
from tensorsift_server.ir.types import Symbol, Type, Typed, bound, is_known, product, shapes_differ


def infer(op: pb.Concat, *values: Typed) -> Type:
    first = values[0]
    axis, shape = checks.checked_axis(op.axis, first), list(first.shape)
    for position, value in enumerate(values[1:], 1):
        checks.same_dtype("values[0]", first, f"values[{position}]", value)
        shape[axis] = Symbol(0)  # Compares as possibly equal to any extent.
        if shapes_differ(tuple(shape), value.shape):
            raise InvalidArgument(
                "SHAPE_MISMATCH",
                f"values[0] has shape {list(first.shape)} and values[{position}] {list(value.shape)}; "
                f"they may differ only on axis {axis}",
            )
        shape = [a if isinstance(a, int) else b for a, b in zip(shape, value.shape, strict=True)]
    lengths = [value.shape[axis] for value in values]
    total = sum(map(bound, lengths))
    shape[axis] = total if is_known(lengths) else Symbol(total)
    return Type(first.dtype, tuple(shape))


def run(op: pb.Concat, cx: Context, results: Results, *values: View) -> View:
    out = cx.output(results)
    _join(cx, values, op.axis % out.rank, out)
    return out


def as_patch(op: pb.Concat, cx: Context, out: Any, x: View | Overlay, *rest: View) -> Overlay:
    shape = out.shape
    added = cx.empty(x.dtype, (shape[0] - x.shape[0], *shape[1:]))
    _join(cx, rest, 0, added)
    return patch.appended(cx, x, shape, added.reshaped((added.shape[0], math.prod(shape[1:]))))


def _join(cx: Context, values: Sequence[View], axis: int, out: View) -> None:
    start = 0
    for value in values:
        if value.size:
            cx.backend.copy(cx.launch, value, out.sliced(axis, start, value.shape[axis]))
        start += value.shape[axis]


def patch_size(op: pb.Concat, results: Sequence[Typed], x: Typed, *rest: Typed) -> patch.PatchSize | None:
    length = bound(product(results[0].shape[1:]))
    if op.axis % len(x.shape) or not length:
        return None
    return patch.PatchSize(length * sum(bound(value.shape[0]) for value in rest), length)


CONCAT = Op(
    "concat",
    {"values": Role.DATA},
    infer,
    run,
    as_patch=as_patch,
    patch_size=patch_size,
    sharding=Sharding.CONCAT,
)
