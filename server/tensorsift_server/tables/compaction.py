"""Frees the runs of a table's heaps that no row refers to any more."""

import dataclasses

import tensorsift as ts
from tensorsift_kernels import counters
from tensorsift_server.tables.runner import Operation, Step
from tensorsift_server.tables.stored import StoredTable

#: Counting the live items reads every span, so it waits until this fraction of the rows or items has changed.
CHANGED_PARTS = 8
#: A heap is compacted once it has more dead items than this, and than half of its live ones and its rows.
MIN_DEAD = 4096


@dataclasses.dataclass
class Churn:
    """How much a table has changed since its heaps were last measured."""

    heap_items: int
    #: Rows that have been updated or deleted.
    rows: int = 0

    def is_due(self, table: StoredTable) -> bool:
        has_grown = (heap_items(table) - self.heap_items) * CHANGED_PARTS > self.heap_items + table.rows
        return bool(self.rows) and (has_grown or self.rows * CHANGED_PARTS > table.rows)


def heap_items(table: StoredTable) -> int:
    return sum(table.lengths[heap] for heap in table.schema.heaps)


def find_wasteful(table: StoredTable, found: list[str]) -> Operation:
    """Add the heaps that are worth compacting to `found`."""
    heaps = {heap: spans for heap, spans in table.schema.heaps.items() if table.lengths[heap] > MIN_DEAD}
    if heaps:
        counts = yield Step([ts.sum(ts.Value(spans)[:, 1]) for spans in heaps.values()])
        for heap, live in zip(heaps, map(int, counts), strict=True):
            found += [heap] * (table.lengths[heap] - live > max(MIN_DEAD, (live + table.rows) // 2))
    return None


def compact(heap: str, spans: str) -> Operation:
    counters.count("table.compacted")
    lengths = ts.Value(spans)[:, 1:]
    runs, starts = ts.gather_ragged(ts.Value(heap), ts.Value(spans)[:, 0], lengths.reshape(-1))
    yield Step(writes={heap: (runs, False), spans: (ts.concat([starts.reshape(-1, 1), lengths], 1), False)})
    return None
