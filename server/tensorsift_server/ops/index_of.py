"""`index_of`: the first row that has each key."""

from collections.abc import Sequence

from tensorsift import InvalidArgument
from tensorsift.v1 import ops_pb2 as pb
from tensorsift_kernels.view import INT64, View
from tensorsift_server.ir import checks, key_index
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.key_index import KEY_TRAFFIC, KeyIndex, as_rows, find_rows
from tensorsift_server.ir.op import Derivation, Op, Role, Sharding, always
from tensorsift_server.ir.types import Type, Typed, bound, max_bytes, max_elements, shapes_differ


def infer(op: pb.IndexOf, keys: Typed, wanted: Typed) -> Type:
    checks.require_integer("keys", keys)
    checks.same_dtype("keys", keys, "wanted", wanted)
    checks.require_rank("keys", keys, 1, 2)
    if len(keys.shape) == 1:
        return Type(INT64, wanted.shape)
    if shapes_differ(keys.shape[1:], wanted.shape[-1:]):
        raise InvalidArgument(
            "SHAPE_MISMATCH",
            f"keys has shape {list(keys.shape)} and wanted {list(wanted.shape)}; "
            "their last extents must be equal",
        )
    return Type(INT64, wanted.shape[:-1])


def run(op: pb.IndexOf, cx: Context, results: Results, keys: View, wanted: View) -> View:
    out, rows = cx.output(results), as_rows(cx.dense(keys))
    if not rows.shape[1]:  # Keys of no integers are all equal, however many there are.
        rows = rows.sliced(0, 0, min(1, rows.shape[0]))
    find_rows(cx, rows, cx.dense(wanted).reshaped((out.size, rows.shape[1])), out)
    return out


def run_indexed(
    op: pb.IndexOf, cx: Context, results: Results, index: KeyIndex, keys: View, wanted: View
) -> View | None:
    out, rows = cx.empty(*results.types[0]), as_rows(keys)
    return out if index.find(cx, rows, cx.dense(wanted).reshaped((out.size, rows.shape[1])), out) else None


def indexed_traffic(op: object, results: Sequence[Typed], *operands: Typed) -> int:
    return max_elements(results[0]) * KEY_TRAFFIC


def traffic(op: pb.IndexOf, results: Sequence[Typed], keys: Typed, wanted: Typed) -> int:
    hashed = bound(keys.shape[0]) + max_elements(results[0])
    return hashed * KEY_TRAFFIC + max_bytes(keys) + max_bytes(wanted)


def scratch(op: pb.IndexOf, results: Sequence[Typed], keys: Typed, wanted: Typed) -> int:
    return key_index.scratch_bytes(bound(keys.shape[0]), max_elements(results[0]))


INDEX_OF = Op(
    "index_of",
    {"keys": Role.DATA, "wanted": Role.DATA},
    infer,
    run,
    derivation=Derivation("keys", KeyIndex, always, run_indexed, indexed_traffic),
    is_replayable=always,
    traffic=traffic,
    scratch=scratch,
    sharding=Sharding.INDEX_OF,
)
