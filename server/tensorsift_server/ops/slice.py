"""`slice`: NumPy's basic slicing."""

import math
from collections.abc import Sequence
from typing import Any

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import View
from tensorsift_server.ir.op import Role, Sharding, view_op
from tensorsift_server.ir.types import MAX_RANK, Extent, Symbol, Type, Typed, bound, is_known

#: An index, a slice, or None for a new axis.
Item = int | slice | None
WHOLE = slice(None, None, 1)


def infer(op: pb.Slice, x: Typed, *bounds: Extent) -> Type:
    shape: list[Extent] = []
    axes = iter(enumerate(x.shape))
    for item in items_of(op, x, *bounds):
        if item is None:
            shape.append(1)
            continue
        axis, extent = next(axes)
        if isinstance(item, slice):
            shape.append(_length(item, extent))
        elif isinstance(extent, int) and not -extent <= item < extent:
            raise InvalidArgument(
                "INDEX_OUT_OF_BOUNDS",
                f"the index is {item}, but axis {axis} has size {extent}; use one in [-{extent}, {extent})",
            )
    return Type(x.dtype, tuple(shape))


def as_view(op: pb.Slice, out: Any, x: View, *bounds: int) -> View:
    strides, skip, axes = [], 0, zip(x.shape, x.strides, strict=True)
    for item in items_of(op, x, *bounds):
        if item is None:
            strides.append(0)
            continue
        extent, stride = next(axes)
        if isinstance(item, slice):
            positions = range(extent)[item]
            strides.append(stride * positions.step if len(positions) > 1 else stride)
            skip += stride * positions.start
        else:
            skip += stride * (item % extent)
    return x.restrided(out.shape, tuple(strides), skip if math.prod(out.shape) else 0)


def keeps_prefix(op: pb.Slice, x: Typed, *bounds: Extent) -> bool:
    """Whether it is `x[:stop]`."""
    first, *others = items_of(op, x, *bounds) or [WHOLE]
    is_head = isinstance(first, slice) and first.start in (None, 0) and first.step == 1
    return is_head and all(item == WHOLE for item in others)


def _length(item: slice, extent: Extent) -> Extent:
    if not is_known([item.start, item.stop]):
        return Symbol(len(range(0, bound(extent), abs(item.step))))
    if isinstance(extent, int):
        return len(range(extent)[item])
    if item.start is None and item.stop is None and abs(item.step) == 1:
        return extent
    ends_early = item.step > 0 and item.stop is not None and item.stop >= 0
    return Symbol(len(range(0, min(extent.bound, item.stop) if ends_early else extent.bound, abs(item.step))))


def items_of(op: pb.Slice, x: Typed, *bounds: Extent) -> list[Item]:
    """The subscripts, with one index or slice for every axis of `x`."""
    kinds = [subscript.WhichOneof("kind") for subscript in op.subscripts[: 2 * MAX_RANK + 2]]
    spare = len(x.shape) - kinds.count("index") - kinds.count("range")
    if spare < 0 or kinds.count("ellipsis") > 1 or len(kinds) < len(op.subscripts):
        raise InvalidArgument(
            "BAD_SUBSCRIPT",
            f"x has shape {list(x.shape)}; use at most {len(x.shape)} indices and ranges, and one ellipsis",
        )
    whole: list[Item] = [WHOLE] * spare
    items: list[Item] = []
    for kind, subscript in zip(kinds, op.subscripts, strict=True):
        if kind == "index":
            items.append(subscript.index)
        elif kind == "range":
            items.append(_slice(subscript.range, bounds))
        elif subscript.new_axis or subscript.ellipsis:
            items += whole if subscript.ellipsis else [None]
        else:
            raise InvalidArgument(
                "BAD_SUBSCRIPT", "a subscript is empty; set index, range, new_axis or ellipsis"
            )
    return items if "ellipsis" in kinds else items + whole


def _slice(given: pb.Range, bounds: Sequence[Extent]) -> slice:
    ends = {field.name: value for field, value in given.ListFields()}
    if ends.get("step") == 0:
        raise InvalidArgument("BAD_SUBSCRIPT", "a range's step is 0; use any other integer")
    for end in "start", "stop":
        if (position := ends.get(f"{end}_from")) is not None:
            if end in ends or position >= len(bounds):
                raise InvalidArgument(
                    "BAD_SUBSCRIPT",
                    f"a range's {end}_from is {position}, and there are {len(bounds)} bounds; "
                    f"give the position of one, and no {end}",
                )
            ends[end] = bounds[position]
    return slice(ends.get("start"), ends.get("stop"), ends.get("step", 1))


SLICE = view_op(
    "slice",
    {"x": Role.DATA, "bounds": Role.COUNT},
    infer,
    as_view,
    optional=("bounds",),
    keeps_prefix=keeps_prefix,
    sharding=Sharding.SLICE,
)
