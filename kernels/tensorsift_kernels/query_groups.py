"""What a search does to each query's scores before it ranks them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels.view import View


class Exclusions(NamedTuple):
    """The rows that never appear for each query: `rows[starts[query] : starts[query + 1]]`, sorted."""

    starts: NDArray[np.int64]
    rows: NDArray[np.int64]

    @classmethod
    def of(cls, queries: NDArray[np.int64], rows: NDArray[np.int64], size: int) -> "Exclusions":
        """From pairs of a query, below `size`, and a row."""
        order = np.lexsort([rows, queries])
        return cls(queries[order].searchsorted(np.arange(size + 1)), rows[order])

    def pairs(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The inverse of `of`."""
        queries = np.arange(len(self.starts) - 1).repeat(np.diff(self.starts))
        return queries, self.rows[self.starts[0] : self.starts[-1]]


class QueryGroup(NamedTuple):
    """Consecutive queries of a search, such as those of one call. They rank `score * scale + bias`.

    The product and the sum each round as an expression's would. A mask or a bias may be longer than the
    table.
    """

    size: int
    #: `[size, n]`, with strides `(n, 1)`, or `(0, 1)` if the queries share it.
    mask: View | None = None
    #: The largest share of the rows that the mask keeps for a query. It affects only speed.
    density: float = 1.0
    excluded: Exclusions | None = None
    #: A value of the scores' dtype.
    scale: float = 1.0
    #: `[n]`, of the scores' dtype.
    bias: View | None = None
    #: -1 to subtract the bias.
    bias_sign: int = 1

    @property
    def is_boosted(self) -> bool:
        return self.scale != 1 or self.bias is not None

    @property
    def mask_pitch(self) -> int:
        """The distance from one query's mask to the next, or 0 if there is only one."""
        return self.mask.strides[0] if self.mask and self.size > 1 else 0

    def sliced(self, first: int, size: int) -> "QueryGroup":
        mask, excluded = self.mask and self.mask.sliced(0, first, size), self.excluded
        if excluded:
            excluded = excluded._replace(starts=excluded.starts[first : first + size + 1])
        return self._replace(size=size, mask=mask, excluded=excluded)


def located(groups: Sequence[QueryGroup]) -> Iterator[tuple[int, QueryGroup]]:
    """Each group, after the number of its first query."""
    first = 0
    for group in groups:
        yield first, group
        first += group.size


def groups_of(groups: Sequence[QueryGroup], first: int, size: int) -> list[QueryGroup]:
    """The groups of `size` queries from `first`."""
    parts = []
    for start, group in located(groups):
        low, high = max(first - start, 0), min(first + size - start, group.size)
        if low < high:
            parts.append(group if high - low == group.size else group.sliced(low, high - low))
    return parts


def shared_mask(groups: Sequence[QueryGroup]) -> View | None:
    """The one mask that every query has, as a line `[1, n]`, if there is one."""
    first = groups[0].mask
    if first and all(g.mask and not g.mask_pitch and g.mask.address == first.address for g in groups):
        return first.sliced(0, 0, 1)
    return None


def union_density(groups: Sequence[QueryGroup]) -> float:
    """A bound on the share of the rows that any query keeps."""
    if shared_mask(groups):
        return groups[0].density
    return min(1.0, sum(group.density * (group.size if group.mask_pitch else 1) for group in groups))
