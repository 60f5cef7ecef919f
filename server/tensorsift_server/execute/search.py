"""Runs the searches of one or more calls as one scan of a table, which commits may change meanwhile.

The scan reads the rows that every call has, and leaves out each row that has changed for any of them by the
time that it gets there. Each call then scores what was left out, as it is in the call's own snapshot. A
score's bits do not depend on the batch, and the answer for k is a prefix of that for any larger k, so each
call gets exactly what it would have got alone, with no commits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import flat_bytes
from tensorsift_kernels import counters
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.query_groups import Exclusions, located
from tensorsift_kernels.view import INT64
from tensorsift_server.execute.changed_rows import ChangedRows, distinct_lines
from tensorsift_server.ir.context import NO_IMAGES, Context, Scan
from tensorsift_server.ir.overlay import POSITION_BYTES, Overlay
from tensorsift_server.ir.search_shadow import SearchShadow
from tensorsift_server.store.latches import Reader

RESCORED_BYTES = 1 << 20  # The rows that were left out are scored this much at a time, or k rows if more.
MERGED_AT_ONCE = 16 << 10  # Results sorted at a time, which bounds NumPy's temporaries.


class Search(NamedTuple):
    """One call's scan, which has one group of queries."""

    scan: Scan
    #: None if the call has locks, or runs with no commit in between.
    reader: Reader | None = None
    shadow: SearchShadow | None = None


def search_together(cx: Context, searches: Sequence[Search]) -> None:
    """Fill the outputs of scans of one buffer, with one metric and direction."""
    scans = [search.scan for search in searches]
    shared = scans[0] if len(scans) == 1 else _joined(cx, scans)
    scanned = shared.table.shape[0]
    changed = ChangedRows([(scan, reader) for scan, reader, _ in searches if reader], scanned)
    shadow = next((shadow for *_, shadow in searches if shadow and shadow.is_of(shared.table)), None)
    if not (shadow and shadow.search(cx, shared, changed)):
        cx.backend.search(cx.launch, *shared, changed)
    if len(scans) > 1:
        counters.count("scan.merged", len(scans))
        for scan, (start, _) in zip(scans, located(shared.groups), strict=True):
            for joined, own in (shared.values, scan.values), (shared.indices, scan.indices):
                cx.backend.copy(
                    cx.launch, joined.sliced(0, start, own.shape[0]).sliced(1, 0, own.shape[1]), own
                )
    for search in searches:
        length = search.scan.table.shape[0]
        if len(changed.rows) or length > scanned:
            _add_rows(cx, search, np.concatenate([changed.rows, np.arange(scanned, length)]))
        if search.scan.groups[0].scale <= 0.5:  # A larger one rounds no negative score to zero.
            _restore_negative_zeros(cx, search)


def _joined(cx: Context, scans: Sequence[Scan]) -> Scan:
    """One scan of the shortest table, with every query."""
    first, groups = min(scans, key=lambda scan: scan.table.size), [scan.groups[0] for scan in scans]
    total = sum(group.size for group in groups)
    queries = cx.empty(first.queries.dtype, (total, first.queries.shape[1]))
    for scan, (start, _) in zip(scans, located(groups), strict=True):
        cx.backend.copy(cx.launch, scan.queries, queries.sliced(0, start, scan.queries.shape[0]))
    shape = (total, max(scan.values.shape[1] for scan in scans))
    values, indices = cx.empty(first.values.dtype, shape), cx.empty(INT64, shape)
    return first._replace(queries=queries, values=values, indices=indices, groups=groups)


def _add_rows(cx: Context, search: Search, rows: Array) -> None:
    """Score these sorted rows of the call's snapshot, and merge them into the outputs of its scan."""
    counters.count("scan.rescored_rows", len(rows))
    scan = search.scan
    (count, k), table = scan.values.shape, scan.table
    values, indices = cx.download(scan.values), cx.download(scan.indices)
    # A row that changed after the scan had read it would otherwise appear twice.
    is_repeat = rows.take(rows.searchsorted(indices), mode="clip") == indices
    values[is_repeat], indices[is_repeat] = -np.inf if scan.largest else np.inf, NO_INDEX
    at_once = max(
        k, RESCORED_BYTES // (table.shape[1] * table.dtype.size + (count if scan.groups[0].mask else 0))
    )
    for first in range(0, len(rows), at_once):
        block = rows[first : first + at_once]
        part, shape = _snapshot_rows(cx, search, block), (count, min(k, len(block)))
        part = part._replace(values=cx.empty(scan.values.dtype, shape), indices=cx.empty(INT64, shape))
        cx.backend.search(cx.launch, *part)
        found = cx.download(part.indices)
        found = np.where(found == NO_INDEX, found, block.take(found, mode="clip"))
        _merge(values, indices, cx.download(part.values), found, scan.largest)
    cx.backend.upload(flat_bytes(values), scan.values)
    cx.backend.upload(flat_bytes(indices), scan.indices)


def _snapshot_rows(cx: Context, search: Search, rows: Array) -> Scan:
    """The call's scan, of a copy of these rows as its snapshot has them. No commit applies meanwhile."""
    scan, reader, _ = search
    own = Context(cx.backend, cx.launch.alloc, cx.host, reader.images if reader else NO_IMAGES)
    own.launch, may_park = cx.launch, bool(reader and reader.may_park)
    if reader:
        reader.may_park = False
    table, (group,) = Overlay.of(scan.table).take(own, 0, 1, rows), scan.groups
    if group.mask:
        lines = Overlay.of(distinct_lines(group.mask)).take(own, 1, 2, rows)
        group = group._replace(mask=lines.broadcast_to((group.size, len(rows))))
    if group.bias:
        group = group._replace(bias=Overlay.of(group.bias).take(own, 0, 1, rows))
    if reader:
        reader.may_park = may_park
    if group.excluded:
        queries, excluded = group.excluded.pairs()
        places = rows.searchsorted(excluded)
        is_here = rows.take(places, mode="clip") == excluded
        group = group._replace(excluded=Exclusions.of(queries[is_here], places[is_here], group.size))
    return scan._replace(table=table, groups=[group])


def _restore_negative_zeros(cx: Context, search: Search) -> None:
    """Compute each zero of the results again, for its sign. A small or negative scale can give -0.0."""
    scan, (group,) = search.scan, search.scan.groups
    values = cx.download(scan.values)
    if values.all():
        return
    counters.count("scan.signed_zeros")
    flat, rows, d = values.reshape(-1), cx.download(scan.indices).reshape(-1), scan.table.shape[1]
    search = search._replace(scan=scan._replace(groups=[group._replace(mask=None, excluded=None)]))
    queries, at_once = (
        scan.queries.reshaped((1, group.size, d)),
        max(1, RESCORED_BYTES // (8 * d + POSITION_BYTES)),
    )
    for first in range(0, len(flat), at_once):
        if not len(zeros := first + np.flatnonzero(flat[first : first + at_once] == 0)):
            continue
        part, own = _snapshot_rows(cx, search, rows[zeros]), cx.empty(queries.dtype, (1, len(zeros), d))
        cx.backend.gather(cx.launch, queries, cx.upload(zeros // values.shape[1]), own)
        scores = cx.empty(queries.dtype, (len(zeros), 1))
        cx.backend.score_listed(cx.launch, part.table, None, own.reshaped(own.shape[1:]), scan.metric, scores)
        scaled, bias = cx.download(scores)[:, 0] * values.dtype.type(group.scale), part.groups[0].bias
        flat[zeros] = scaled + group.bias_sign * cx.download(bias) if bias else scaled
    cx.backend.upload(flat_bytes(values), scan.values)


def _merge(values: Array, indices: Array, more_values: Array, more_indices: Array, largest: bool) -> None:
    """Keep each query's best k of both. Ties go to the lower index, and padding is last."""
    k = values.shape[1]
    for first in range(0, len(values), at_once := max(1, MERGED_AT_ONCE // k)):
        queries = slice(first, first + at_once)
        scores = np.concatenate([values[queries], more_values[queries]], axis=1)
        rows = np.concatenate([indices[queries], more_indices[queries]], axis=1)
        nan_order = np.isnan(scores) != largest  # NaN is above every number.
        order = np.lexsort([rows, -scores if largest else scores, nan_order, rows == NO_INDEX])[:, :k]
        values[queries], indices[queries] = (
            np.take_along_axis(scores, order, 1),
            np.take_along_axis(rows, order, 1),
        )
