"""The mapping of rows to shards. Stored data depends on it, so it never changes within a format."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import DType, Shape, fold

BLOCK_ROWS = 1024


@dataclass(frozen=True, slots=True)
class Partitioning:
    """Block-cyclic partitioning: blocks of `BLOCK_ROWS` rows go to the shards round-robin.

    A *global* row is an index into the whole tensor, and a *local* row is an index into one shard's part. A
    part keeps its rows in their global order.
    """

    shard_count: int

    def row_count(self, shard: int, extent: int) -> int:
        """How many of the first `extent` rows the shard holds."""
        rounds, rest = divmod(extent, BLOCK_ROWS * self.shard_count)
        return rounds * BLOCK_ROWS + min(max(rest - shard * BLOCK_ROWS, 0), BLOCK_ROWS)

    def shards_holding(self, extent: int) -> range:
        """The shards that hold any of the first `extent` rows."""
        return range(min(self.shard_count, -(-extent // BLOCK_ROWS)))

    def rows(self, shard: int, start: int, stop: int) -> Array:
        """The global rows in `range(start, stop)` that the shard holds."""
        return self.global_rows(shard, np.arange(self.row_count(shard, start), self.row_count(shard, stop)))

    def global_rows(self, shard: int, local: Array) -> Array:
        """Convert the shard's local rows to global rows."""
        block, within = np.divmod(local, BLOCK_ROWS)
        rows: Array = (block * self.shard_count + shard) * BLOCK_ROWS + within
        return rows

    def route(self, rows: Array) -> dict[int, tuple[Array, Array]]:
        """For each shard that holds any of `rows`: their ascending positions in `rows`, and local rows."""
        block, within = np.divmod(rows, BLOCK_ROWS)
        rounds, shards = np.divmod(block, self.shard_count)
        order = np.argsort(shards.astype(np.uint16), kind="stable")  # NumPy radix-sorts 16-bit keys.
        local = rounds * BLOCK_ROWS + within
        groups = np.split(order, np.bincount(shards, minlength=self.shard_count).cumsum()[:-1])
        return {shard: (group, local[group]) for shard, group in enumerate(groups) if group.size}

    def iter_blocks(self, dtype: DType, shape: Shape, axis: int) -> Iterator[tuple[int, int]]:
        """Yield the shard and byte count of each block, in the order of the whole tensor's bytes."""
        outer, extent, inner = fold(shape, axis)
        for _ in range(outer if extent * inner else 0):
            for block, start in enumerate(range(0, extent, BLOCK_ROWS)):
                yield block % self.shard_count, min(BLOCK_ROWS, extent - start) * inner * dtype.size
