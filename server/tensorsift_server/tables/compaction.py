"""Frees the runs of a table's heaps that no row refers to any more."""

import dataclasses

import tensorsift as ts
from tensorsift_kernels import counters
from tensorsift_server.tables.layout import TEXT_BLOCK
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
        has_grown = (
            heap_items(table) - self.heap_items
        ) * CHANGED_PARTS > self.heap_items + table.rows + MIN_DEAD
        return has_grown or self.rows * CHANGED_PARTS > table.rows


def heap_items(table: StoredTable) -> int:
    return sum(table.lengths[heap] for heap in table.schema.heaps)


def compact(table: StoredTable) -> Operation:
    """Measure the heaps, and rewrite each that is worth it, in a commit of its own."""
    schema = table.schema
    heaps = {
        heap: ts.Value(spans).reshape(-1, 2)
        for heap, spans in schema.heaps.items()
        if table.lengths[heap] > MIN_DEAD
    }
    counts = (yield Step([ts.sum(spans[:, 1]) for spans in heaps.values()])) if heaps else []
    for (heap, spans), live in zip(heaps.items(), map(int, counts), strict=True):
        if table.lengths[heap] - live > max(MIN_DEAD, (live + table.rows) // 2):
            counters.count("table.compacted")
            padding = (
                -live % TEXT_BLOCK if heap == schema.text else 0
            )  # A run of any bytes, to fill the block.
            starts, lengths = ts.concat([spans[:, 0], [0]]), ts.concat([spans[:, 1], [padding]])
            runs, starts = ts.gather_ragged(ts.Value(heap), starts, lengths)
            values = {heap: runs, schema.heaps[heap]: ts.concat([starts[:-1, None], spans[:, 1:]], 1)}
            yield Step(
                writes={
                    name: (value.reshape(-1, *schema.tensors[name][1].row), False)
                    for name, value in values.items()
                }
            )
    return None
