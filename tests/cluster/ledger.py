"""A write workload whose result shows whether any write was lost, repeated or half applied."""

import numpy as np

import tensorsift as ts
from tests.support.arrays import assert_same


class Ledger:
    """Each step increments a row on every shard, appends to a log, and counts itself on the gateway."""

    def __init__(self, c, block_rows, shards=3):
        self.acknowledged = self.attempted = 0
        self._rows, self._added = np.arange(shards) * block_rows, block_rows // 2 + 1
        self._shape = (shards * block_rows + 1, 4)
        c.put("table", np.zeros(self._shape, "i8"), sharded=True)
        c.put("log", np.zeros(0, "i8"), sharded=True)
        c.put("steps", np.zeros(1, "i8"))

    def step(self, c, **options):
        self.attempted += 1
        store = {
            "table": ts.scatter(c["table"], self._rows, 1, reduce="add"),
            "log": ts.concat([c["log"], ts.full(self._added, c["steps"], "int64")]),
            "steps": ts.scatter(c["steps"], [0], 1, reduce="add"),
        }
        c.run(store=store, **options)
        self.acknowledged += 1

    def check(self, c, **options):
        """Assert that the three tensors agree in one snapshot, and return the number of steps in it."""
        least = self.acknowledged
        table, log, (steps,) = c.run(c["table"], c["log"], c["steps"], **options)
        assert least <= steps <= self.attempted
        expected = np.zeros(self._shape, "i8")
        expected[self._rows] = steps
        assert_same(table, expected)
        assert_same(log, np.arange(steps).repeat(self._added))
        return steps
