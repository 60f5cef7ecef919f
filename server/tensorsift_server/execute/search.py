"""Runs the searches of one or more calls as one scan of a table, which commits may change meanwhile.

The scan reads the rows that every call has, and leaves out each row that has changed for any of them by the
time that it gets there. Each call then scores what was left out, as it is in the call's own snapshot. A
score's bits do not depend on the batch, and the answer for k is a prefix of that for any larger k, so each
call gets exactly what it would have got alone, with no commits.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import flat_bytes
from tensorsift_kernels import counters
from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.view import INT64, View
from tensorsift_server.ir.before_images import BeforeImages, ImageBlock
from tensorsift_server.ir.context import NO_IMAGES, Context, Scan
from tensorsift_server.ir.overlay import Overlay
from tensorsift_server.ir.selection import expand
from tensorsift_server.store.latches import Reader

RESCORED_BYTES = 1 << 20  # The rows that were left out are scored this much at a time, or k rows if more.
MERGED_AT_ONCE = 16 << 10  # Results sorted at a time, which bounds NumPy's temporaries.


class Search(NamedTuple):
    """One call's scan, and its reader, unless it has locks."""

    scan: Scan
    reader: Reader | None


def search_together(cx: Context, searches: Sequence[Search]) -> None:
    """Fill the outputs of scans that differ only in their queries, their k and their tables' lengths."""
    scans = [search.scan for search in searches]
    shared = scans[0] if len(scans) == 1 else _joined(cx, scans)
    changed = _ChangedRows(shared, [search.reader for search in searches if search.reader])
    cx.backend.search(cx.launch, *shared, changed)
    if len(scans) > 1:
        counters.count("scan.merged", len(scans))
        for scan, start in zip(scans, _first_queries(scans), strict=False):
            for joined, own in (shared.values, scan.values), (shared.indices, scan.indices):
                cx.backend.copy(
                    cx.launch, joined.sliced(0, start, own.shape[0]).sliced(1, 0, own.shape[1]), own
                )
    for search in searches:
        scanned, length = shared.table.shape[0], search.scan.table.shape[0]
        if len(changed.rows) or length > scanned:
            _add_rows(cx, search, np.concatenate([changed.rows, np.arange(scanned, length)]))


def _first_queries(scans: Sequence[Scan]) -> list[int]:
    return list(itertools.accumulate((scan.queries.shape[0] for scan in scans), initial=0))


def _joined(cx: Context, scans: Sequence[Scan]) -> Scan:
    """One scan of the shortest table, with every query."""
    first, (*starts, total) = min(scans, key=lambda scan: scan.table.size), _first_queries(scans)
    queries = cx.empty(first.queries.dtype, (total, first.queries.shape[1]))
    for scan, start in zip(scans, starts, strict=True):
        cx.backend.copy(cx.launch, scan.queries, queries.sliced(0, start, scan.queries.shape[0]))
    shape = (total, max(scan.values.shape[1] for scan in scans))
    mask = first.mask and first.mask.sliced(0, 0, 1).broadcast_to((total, first.table.shape[0]))
    values, indices = cx.empty(first.values.dtype, shape), cx.empty(INT64, shape)
    return first._replace(queries=queries, values=values, indices=indices, mask=mask)


def _distinct_lines(mask: View) -> View:
    """A scan's mask as a dense view: a line for each query, or the one that they share."""
    return mask if mask.is_dense else mask.sliced(0, 0, 1)


class _ChangedRows:
    """The `SkippedRows` of a scan: those whose elements or mask have before-images for any of its readers."""

    def __init__(self, scan: Scan, readers: list[Reader]) -> None:
        self.rows = np.empty(0, np.int64)
        self._readers, self._count = readers, scan.table.shape[0]
        #: Dense views, each with the number of its elements that belong to one row at a time.
        self._operands = [(scan.table, scan.table.shape[1])]
        if scan.mask:
            self._operands.append((_distinct_lines(scan.mask), 1))
        self._blocks_seen: dict[BeforeImages, int] = {}

    def __call__(self) -> Array:
        if found := [rows for block in self._new_blocks() for rows in self._rows_in(*block)]:
            rows = np.concatenate([self.rows, *found])
            rows.sort(kind="stable")  # It merges sorted runs in linear time.
            self.rows = rows[np.diff(rows, prepend=-1) > 0]
        return self.rows

    def _new_blocks(self) -> set[tuple[object, ImageBlock]]:
        blocks: set[tuple[object, ImageBlock]] = set()
        for reader, buffer in itertools.product(self._readers, {view.buffer for view, _ in self._operands}):
            if images := reader.images.get(buffer):
                blocks.update((buffer, block) for block in images.blocks[self._blocks_seen.get(images, 0) :])
                self._blocks_seen[images] = len(images.blocks)
        return blocks

    def _rows_in(self, buffer: object, block: ImageBlock) -> Iterator[Array]:
        for view, width in self._operands:
            if view.buffer is buffer:
                starts = block.positions * block.rows.shape[1] - view.offset
                starts, ends = starts.clip(0, view.size), (starts + block.rows.shape[1]).clip(0, view.size)
                firsts, lasts = starts[starts < ends] // width, (ends[starts < ends] - 1) // width
                yield expand(firsts, np.minimum(lasts - firsts + 1, self._count))[1] % self._count


def _add_rows(cx: Context, search: Search, rows: Array) -> None:
    """Score these sorted rows of the call's snapshot, and merge them into the outputs of its scan."""
    counters.count("scan.rescored_rows", len(rows))
    scan = search.scan
    (count, k), table = scan.values.shape, scan.table
    values, indices = cx.download(scan.values), cx.download(scan.indices)
    # A row that changed after the scan had read it would otherwise appear twice.
    is_repeat = rows.take(rows.searchsorted(indices), mode="clip") == indices
    values[is_repeat], indices[is_repeat] = -np.inf if scan.largest else np.inf, NO_INDEX
    at_once = max(k, RESCORED_BYTES // (table.shape[1] * table.dtype.size + (count if scan.mask else 0)))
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
    scan, reader = search
    own = Context(cx.backend, cx.launch.alloc, cx.host, reader.images if reader else NO_IMAGES)
    own.launch, may_park = cx.launch, bool(reader and reader.may_park)
    if reader:
        reader.may_park = False
    table, mask = Overlay.of(scan.table).take(own, 0, 1, rows), scan.mask
    if mask:
        mask = (
            Overlay.of(_distinct_lines(mask)).take(own, 1, 2, rows).broadcast_to((mask.shape[0], len(rows)))
        )
    if reader:
        reader.may_park = may_park
    return scan._replace(table=table, mask=mask)


def _merge(values: Array, indices: Array, more_values: Array, more_indices: Array, largest: bool) -> None:
    """Keep each query's best k of both. Ties go to the lower index, so padding is last."""
    k = values.shape[1]
    for first in range(0, len(values), at_once := max(1, MERGED_AT_ONCE // k)):
        queries = slice(first, first + at_once)
        scores = np.concatenate([values[queries], more_values[queries]], axis=1)
        rows = np.concatenate([indices[queries], more_indices[queries]], axis=1)
        order = np.lexsort([rows, -scores if largest else scores])[:, :k]
        values[queries], indices[queries] = (
            np.take_along_axis(scores, order, 1),
            np.take_along_axis(rows, order, 1),
        )
