"""`embedding_bag`: the sum, mean or maximum of each group of a table's rows."""

from collections.abc import Sequence

import numpy as np

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.backend import Pooling
from tensorsift_kernels.launch import BadElement
from tensorsift_kernels.view import FLOAT32, FLOAT64, View
from tensorsift_server.ir import checks
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding, always
from tensorsift_server.ir.overlay import Overlay, in_place
from tensorsift_server.ir.types import Type, Typed, bound, max_bytes, max_elements, shapes_differ
from tensorsift_server.ir.values import as_view
from tensorsift_server.ops import _indexing

_POOLINGS = {
    0: Pooling.SUM,
    pb.POOLING_SUM: Pooling.SUM,
    pb.POOLING_MEAN: Pooling.MEAN,
    pb.POOLING_MAX: Pooling.MAX,
}
_SKIPPED = -1


def infer(op: pb.EmbeddingBag, table: Typed, indices: Typed, offsets: Typed, weights: Typed | None) -> Type:
    checks.require_float("table", table)
    checks.require_rank("table", table, 2)
    for name, operand in (("indices", indices), ("offsets", offsets)):
        checks.require_integer(name, operand)
        checks.require_rank(name, operand, 1)
    if weights is not None:
        if _POOLINGS[op.mode] is not Pooling.SUM:
            raise InvalidArgument("BAD_WEIGHTS", 'weights work only with mode "sum"')
        checks.same_dtype("table", table, "weights", weights)
        if shapes_differ(weights.shape, indices.shape):
            raise InvalidArgument(
                "SHAPE_MISMATCH",
                f"weights has shape {list(weights.shape)}; use that of indices, {list(indices.shape)}",
            )
    return Type(table.dtype, (offsets.shape[0], table.shape[1]))


def run(
    op: pb.EmbeddingBag,
    cx: Context,
    results: Results,
    table: View | Overlay,
    indices: View,
    offsets: View,
    weights: View | None,
) -> View:
    out = cx.output(results)
    if weights is not None:
        weights = cx.cast(weights, FLOAT64 if table.dtype == FLOAT64 else FLOAT32)
    positions, padding = cx.indices(indices), padding_of(op)
    if overlay := in_place(cx, table, rows_read(op, results.types, table, indices)):
        rows, positions = _take_rows(cx, overlay, positions, padding)
        padding = _SKIPPED
    else:
        rows = cx.dense(as_view(cx, table))
    operands = rows, positions, cx.indices(offsets), weights
    try:
        cx.backend.embedding_bag(cx.launch, *operands, _POOLINGS[op.mode], out, padding)
    except BadElement as bad:
        if bad.operand != "offsets":
            raise bad_index(cx, indices, bad.position, table.shape[0]) from None
        raise InvalidArgument(
            "BAD_OFFSETS",
            f"{_indexing.quote(cx, 'offsets', offsets, bad.position)}; offsets must start at 0, "
            f"never decrease, and be at most {indices.size}, the number of indices",
        ) from None
    return out


def _take_rows(cx: Context, table: Overlay, indices: View, padding: int | None) -> tuple[View, View]:
    """A row for each index, and the indices into those rows. Padding and bad indices stay what they are."""
    given = cx.download(indices)
    is_row = (given >= 0) & (given < table.shape[0])
    renumbered = np.where(is_row, np.arange(len(given)), len(given))
    if padding is not None:
        renumbered[given == padding] = _SKIPPED
    return table.take(cx, 0, 1, np.where(is_row, given, 0)), cx.upload(renumbered)


def rows_read(op: pb.EmbeddingBag, results: object, table: Typed, indices: Typed, *_: object) -> int:
    return max_elements(indices) * bound(table.shape[1])


def padding_of(op: pb.EmbeddingBag) -> int | None:
    return op.padding_idx if op.HasField("padding_idx") else None


def bad_index(cx: Context, indices: View, position: int, rows: int) -> InvalidArgument:
    """The error for a bad index. Negative ones are refused, since in a bag they are nearly always padding."""
    return InvalidArgument(
        "INDEX_OUT_OF_BOUNDS",
        f"{_indexing.quote(cx, 'indices', indices, position)}, but the table has {rows} rows; "
        f"use an index in [0, {rows}), or if it is padding, "
        f"pass padding_idx={cx.item(indices, (position,))} to skip it",
    )


def traffic(op: pb.EmbeddingBag, results: Sequence[Typed], table: Typed, indices: Typed, *_: object) -> int:
    return max_bytes(results[0]) + max_elements(indices) * (8 + bound(table.shape[1]) * table.dtype.size)


def scratch(op: pb.EmbeddingBag, results: Sequence[Typed], table: Typed, indices: Typed, *_: object) -> int:
    """Weights and sums, widened from 16-bit floats."""
    return 4 * max_elements(indices) + 8 * max_elements(results[0])


EMBEDDING_BAG = Op(
    "embedding_bag",
    {"table": Role.DATA, "indices": Role.INDICES, "offsets": Role.INDICES, "weights": Role.DATA},
    infer,
    run,
    optional=("weights",),
    reads_part=rows_read,
    traffic=traffic,
    scratch=scratch,
    is_replayable=always,
    sharding=Sharding.EMBEDDING_BAG,
)
