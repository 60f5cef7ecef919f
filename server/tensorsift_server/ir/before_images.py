"""Before-images: the rows of a snapshot that later commits have overwritten, kept in host memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorsift._shared.dtypes import Array
from tensorsift_server.ir.selection import Runs, Selection

_SLOT_BITS = 36


def block_bytes(count: int, row_bytes: int) -> int:
    """The memory of an `ImageBlock`: its Python objects, and its rows with their positions."""
    return 640 + count * (row_bytes + 8)


def index_bytes(count: int) -> int:
    """What a block adds to each `BeforeImages` that has it. While an index is merged, there are two of it."""
    return 128 + 2 * 16 * count


@dataclass(eq=False, slots=True)
class ImageBlock:
    """Rows that one commit saved. Every snapshot that needs them shares the block."""

    #: Sorted, distinct row numbers.
    positions: Array
    #: `[count, row length]`, as unsigned integers of the dtype's size.
    rows: Array
    #: Its charge on the budget, which ends with the block.
    charge: object


class _Index(NamedTuple):
    """Sorted row numbers, and for each, its block's number and its slot there, packed into one integer."""

    positions: Array
    places: Array


class Found(NamedTuple):
    """Granules of images, newest block first: each one's row, its column there, and where it goes."""

    granule: int
    places: Array
    columns: Array
    targets: Array


class BeforeImages:
    """The images of one buffer, for the readers of one snapshot. It changes only while they are all parked.

    A row is saved once. Rows of different lengths can overlap, and there the earlier image wins.
    """

    def __init__(self, size: int) -> None:
        #: How many of the buffer's elements the snapshot has.
        self.size = size
        #: Oldest first.
        self.blocks: list[ImageBlock] = []
        #: By row length. Each index is over twice as long as the next, so a row is merged few times.
        self._indexes: dict[int, list[_Index]] = {}
        self._charges: list[object] = []

    def lacks(self, positions: Array, length: int) -> Array:
        """Whether each of these rows belongs to the snapshot, and has no image yet."""
        lacking: Array = positions * length < self.size
        for index in self._indexes.get(length, ()):
            lacking &= index.positions.take(index.positions.searchsorted(positions), mode="clip") != positions
        return lacking

    def add(self, block: ImageBlock, charge: object) -> None:
        """Add rows that it lacks. `charge` pays for indexing them."""
        indexes = list(self._indexes.get(length := block.rows.shape[1], ()))
        new = _Index(block.positions, np.arange(len(block.positions)) + (len(self.blocks) << _SLOT_BITS))
        while indexes and len(indexes[-1].positions) <= 2 * len(new.positions):
            old = indexes.pop()
            at = old.positions.searchsorted(new.positions)
            new = _Index(np.insert(old.positions, at, new.positions), np.insert(old.places, at, new.places))
        self._indexes[length] = [*indexes, new]
        self.blocks.append(block)
        self._charges.append(charge)

    def restore(self, selection: Selection, data: Array) -> None:
        """Put the images back into `data`, a dense copy of the selection."""
        words = data.reshape(-1).view(f"u{selection.view.dtype.size}")
        for runs, found in self.find(selection):
            self.copy(found, words[runs.first : runs.first + runs.size])

    def find(self, selection: Selection) -> Iterator[tuple[Runs, Found]]:
        """The blocks of the selection that have images, with where those are."""
        granule = selection.granule(*self._indexes)
        for runs in selection.blocks(granule):
            parts = []
            for length, indexes in self._indexes.items():
                for index in indexes:
                    sources, targets = runs.overlap(index.positions, length, granule)
                    if len(sources):
                        rows, columns = np.divmod(sources, length // granule)
                        parts.append(np.stack([index.places[rows], columns, targets]))
            if parts:
                joined = np.concatenate(parts, axis=1)
                yield runs, Found(granule, *joined[:, np.argsort(-joined[0])])

    def copy(self, found: Found, data: Array) -> None:
        """Copy images into `data`, which has the elements of the block that they were found in."""
        granule, places, columns, targets = found
        words = data.view(f"u{data.itemsize}").reshape(-1, granule)
        numbers, slots = places >> _SLOT_BITS, places & (1 << _SLOT_BITS) - 1
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        for start, end in itertools.pairwise(edges):
            rows = self.blocks[numbers[start]].rows
            granules = rows.reshape(len(rows), -1, granule)
            words[targets[start:end]] = granules[slots[start:end], columns[start:end]]
