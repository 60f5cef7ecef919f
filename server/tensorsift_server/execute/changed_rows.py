"""Finds the rows that commits have changed under a scan, from its readers' before-images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import View
from tensorsift_server.ir.before_images import BeforeImages, ImageBlock
from tensorsift_server.ir.context import Scan
from tensorsift_server.ir.selection import expand
from tensorsift_server.store.latches import Reader


def distinct_lines(mask: View) -> View:
    """A scan's mask as a dense view: a line for each query, or the one that they share."""
    return mask if mask.is_dense else mask.sliced(0, 0, 1)


class _Layout(NamedTuple):
    """An operand's elements in its buffer. Each `width` of them belong to the next of its `rows`."""

    offset: int
    size: int
    width: int
    rows: int


class ChangedRows:
    """The `SkippedRows` of a scan: those whose elements, mask or bias have before-images for any call."""

    def __init__(self, calls: Sequence[tuple[Scan, Reader]], count: int) -> None:
        self.rows, self._calls, self._count = np.empty(0, np.int64), calls, count
        self._blocks_seen: dict[tuple[BeforeImages, View], int] = {}

    def __call__(self) -> Array:
        if found := [_rows_in(*key) for key in self._new_blocks()]:
            rows = np.concatenate([self.rows, *found])
            rows.sort(kind="stable")  # It merges sorted runs in linear time.
            self.rows = rows[(np.diff(rows, prepend=-1) > 0) & (rows < self._count)]
        return self.rows

    def _new_blocks(self) -> set[tuple[ImageBlock, _Layout]]:
        blocks: set[tuple[ImageBlock, _Layout]] = set()
        for scan, reader in self._calls:
            if not reader.images:
                continue
            (n, d), (group,) = scan.table.shape, scan.groups
            for view, width in (scan.table, d), (group.mask, 1), (group.bias, 1):
                if view and (images := reader.images.get(view.buffer)):
                    layout = _Layout(view.offset, distinct_lines(view).size, width, n)
                    new = images.blocks[self._blocks_seen.get((images, view), 0) :]
                    blocks.update((block, layout) for block in new)
                    self._blocks_seen[images, view] = len(images.blocks)
        return blocks


def _rows_in(block: ImageBlock, layout: _Layout) -> Array:
    offset, size, width, count = layout
    starts = block.positions * block.rows.shape[1] - offset
    starts, ends = starts.clip(0, size), (starts + block.rows.shape[1]).clip(0, size)
    firsts, lasts = starts[starts < ends] // width, (ends[starts < ends] - 1) // width
    return expand(firsts, np.minimum(lasts - firsts + 1, count))[1] % count
