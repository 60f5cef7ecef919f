"""`gather_nd`: the slices of a tensor at tuples of coordinates."""

import math
from collections.abc import Sequence
from typing import Any

from tensorsift._shared.dtypes import Array
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import View
from tensorsift_server.ir import values
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding, always
from tensorsift_server.ir.overlay import Overlay, in_place
from tensorsift_server.ir.types import Type, Typed, bound, product
from tensorsift_server.ops import _gather_views, _indexing


def infer(op: pb.GatherNd, x: Typed, indices: Typed) -> Type:
    return Type(x.dtype, _indexing.coordinates_shape(x, indices, op.batch_dims))


def as_view(op: pb.GatherNd, out: Any, x: View, indices: Array) -> View | values.Regions | None:
    return None if op.batch_dims else _gather_views.coordinates_without_copy(x, indices, out.shape)


def run(op: pb.GatherNd, cx: Context, results: Results, x: View | Overlay, indices: View) -> View:
    shape = results.types[0].shape
    if not (size := math.prod(shape)) and not indices.size:
        return cx.output(results)
    positions, folded = _indexing.flat_positions(cx, x.shape, indices, op.batch_dims)
    if overlay := in_place(cx, x, size):
        return overlay.take(cx, 0, op.batch_dims + indices.shape[-1], cx.download(positions)).reshaped(shape)
    table, out = cx.dense(values.as_view(cx, x)).reshaped(folded), cx.output(results)
    cx.backend.gather(cx.launch, table, positions, out.reshaped((1, positions.size, folded[2])))
    return out


def scratch(op: pb.GatherNd, results: Sequence[Typed], x: Typed, indices: Typed) -> int:
    return 8 * bound(product(indices.shape[:-1]))


GATHER_ND = Op(
    "gather_nd",
    {"x": Role.DATA, "indices": Role.INDICES},
    infer,
    run,
    as_view=as_view,
    reads_part=_indexing.result_elements,
    traffic=_indexing.sparse_traffic,
    scratch=scratch,
    is_replayable=always,
    sharding=Sharding.GATHER_ND,
)
