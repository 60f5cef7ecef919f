"""Which shard holds which row. Stored data depends on it, so it never changes within a format."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import DType, Shape, fold

BLOCK_ROWS = 1024


@dataclass(frozen=True, slots=True)
class Partitioning:
    """Blocks of rows are dealt to the shards in turn. Each shard keeps its own in their global order."""

    shard_count: int

    def row_count(self, shard: int, extent: int) -> int:
        """How many of the first `extent` rows the shard holds."""
        rounds, rest = divmod(extent, BLOCK_ROWS * self.shard_count)
        return rounds * BLOCK_ROWS + min(max(rest - shard * BLOCK_ROWS, 0), BLOCK_ROWS)

    def shards_holding(self, extent: int) -> range:
        """The shards that hold any of the first `extent` rows."""
        return range(min(self.shard_count, -(-extent // BLOCK_ROWS)))

    def rows(self, shard: int, start: int, stop: int) -> Array:
        """The shard's rows from `start` up to `stop`."""
        return self.global_rows(shard, np.arange(self.row_count(shard, start), self.row_count(shard, stop)))

    def global_rows(self, shard: int, local: Array) -> Array:
        block, within = np.divmod(local, BLOCK_ROWS)
        rows: Array = (block * self.shard_count + shard) * BLOCK_ROWS + within
        return rows

    def route(self, rows: Array) -> dict[int, tuple[Array, Array]]:
        """For each shard that holds any of `rows`: where they stand in `rows`, in order, and on the shard."""
        block, within = np.divmod(rows, BLOCK_ROWS)
        rounds, shards = np.divmod(block, self.shard_count)
        order = np.argsort(shards.astype(np.uint16), kind="stable")  # A radix sort, for so narrow a type.
        local = rounds * BLOCK_ROWS + within
        groups = np.split(order, np.bincount(shards, minlength=self.shard_count).cumsum()[:-1])
        return {shard: (group, local[group]) for shard, group in enumerate(groups) if group.size}

    def iter_blocks(self, dtype: DType, shape: Shape, axis: int) -> Iterator[tuple[int, int]]:
        """A tensor's bytes in order, as the shard and the size of each run."""
        outer, extent, inner = fold(shape, axis)
        for _ in range(outer if extent * inner else 0):
            for block, start in enumerate(range(0, extent, BLOCK_ROWS)):
                yield block % self.shard_count, min(BLOCK_ROWS, extent - start) * inner * dtype.size
