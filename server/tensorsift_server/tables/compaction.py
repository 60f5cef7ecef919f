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
    for heap, name in schema.heaps.items():
        if table.lengths[heap] <= MIN_DEAD:
            continue
        spans = ts.Value(name).reshape(-1, 2)
        lengths = spans[:, 1] - (starts := spans[:, 0])
        (live,) = map(int, (yield Step([ts.sum(lengths)])))
        if table.lengths[heap] - live > max(MIN_DEAD, (live + table.rows) // 2):
            counters.count("table.compacted")
            # One more run, of any bytes, fills the last block of text.
            padding = -live % TEXT_BLOCK if heap == schema.text else 0
            runs, bounds = ts.gather_ragged(
                ts.Value(heap), ts.concat([starts, [0]]), ts.concat([lengths, [padding]])
            )
            spans = ts.concat([bounds[:-1, None], bounds[1:, None]], 1).reshape(
                -1, *schema.tensors[name][1].row
            )
            yield Step(writes={heap: (runs, False), name: (spans, False)})
    return None
