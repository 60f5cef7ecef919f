"""A search's `QueryGroup`s as its kernels read them: a record for each query."""

import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.backend import SkippedRows
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.runtime.kernel import inline, routine, unpack
from tensorsift_kernels.cpu.simd.vector import address, pointer_to, recast
from tensorsift_kernels.query_groups import QueryGroup, shared_mask


class Criteria(NamedTuple):
    """One query's record. An address is 0 for what it lacks."""

    mask: int
    excluded: int
    excluded_count: int
    bias: int
    bias_sign: int
    is_boosted: int
    scale: float  #: To `unpack`, an integer. `scale_of` reads it.


FIELDS = len(Criteria._fields)
_MASK, _EXCLUDED, _EXCLUDED_COUNT, _SCALE = map(
    Criteria._fields.index, ("mask", "excluded", "excluded_count", "scale")
)
_RECORD = struct.Struct(f"{FIELDS - 1}qd")


class SortedRows(NamedTuple):
    rows: Ptr[np.int64]
    size: int


class SliceArguments:
    """The arguments that may change while a search is paused: the records, and the rows to skip."""

    def __init__(self, groups: Sequence[QueryGroup], skipped: SkippedRows | None) -> None:
        self._records, self._rows = array("q"), skipped() if skipped else ()
        for group in groups:
            self._records += _records(group)
        rows = self._rows.ctypes.data if len(self._rows) else None  # type: ignore[union-attr]
        #: Valid for as long as this object lives.
        self.values = self._records.buffer_info()[0], rows, len(self._rows)


def listing_masks(groups: Sequence[QueryGroup]) -> int:
    """How many of the first queries' masks together have every row that is kept, or 0 if a query has none."""
    if not all(group.mask for group in groups):
        return 0
    return 1 if shared_mask(groups) else sum(group.size for group in groups)


def _records(group: QueryGroup) -> "array[int]":
    mask, bias = (view.address if view else 0 for view in (group.mask, group.bias))
    record = Criteria(mask, 0, 0, bias, group.bias_sign, group.is_boosted, group.scale)
    records = array("q", _RECORD.pack(*record)) * group.size
    if pitch := group.mask_pitch:
        records[_MASK::FIELDS] = array("q", range(mask, mask + group.size * pitch, pitch))
    if group.excluded:
        starts, rows = group.excluded
        records[_EXCLUDED::FIELDS] = array("q", (rows.ctypes.data + starts[:-1] * rows.itemsize).tobytes())
        records[_EXCLUDED_COUNT::FIELDS] = array("q", np.diff(starts).tobytes())
    return records


@inline
def mask_of(record: Ptr[np.int64]) -> Ptr[np.int8]:
    mask: Ptr[np.int8] = pointer_to(np.int8, unpack(record, Criteria).mask)
    return mask


@inline
def scale_of(record: Ptr[np.int64]) -> float:
    scale: float = recast(record, np.float64)[_SCALE]
    return scale


@routine
def boost(record: Ptr[np.int64], scores: Ptr[Any], count: int, first: int, listed: Ptr[np.int64]) -> None:
    """Boost the scores of the `listed` rows, or if that is null, of those from `first`."""
    criteria = unpack(record, Criteria)
    bias = pointer_to(scores, criteria.bias)
    # A float32's product or sum in float64 rounds back to exactly the float32 result.
    scale, sign = scale_of(record), np.float32(criteria.bias_sign)
    for at in range(count if scale != 1 else 0):
        scores[at] *= scale
    for at in range(count if criteria.bias else 0):
        scores[at] += sign * bias[listed[at] if address(listed) else first + at]


@routine
def is_left_out(row: int, record: Ptr[np.int64], skipped: SortedRows) -> bool:
    """Whether the row is skipped, or the query excludes it."""
    criteria = unpack(record, Criteria)
    return _has(skipped, row) or _has(
        SortedRows(pointer_to(np.int64, criteria.excluded), criteria.excluded_count), row
    )


@inline
def _has(rows: SortedRows, row: int) -> bool:
    low, high = 0, rows.size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if rows.rows[middle] < row else (low, middle)
    return bool(low < rows.size and rows.rows[low] == row)
