"""A table's *shadow*: a copy in bytes, from which a search can tell that most rows cannot be among its best.

A row `x` is held as `y = x - c`, about `s * codes`, where `c` is a fixed *centre*. Any centre is correct, so
each row is encoded on its own. `cpu/ops/shadow/bound.py` has the proof.

The rows are in *blocks* of 16. A block is *lines* of 16 words, with a word for each row, so that a vector
lane holds one row. The first lines have four codes to a word, each plus 128, for a whole number of *groups*
of 16 columns. The last are the `FACTS`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tensorsift_kernels.backend import Metric, SkippedRows
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.query_groups import QueryGroup
from tensorsift_kernels.view import Shape, View

BLOCK_ROWS = GROUP_COLUMNS = 16
GROUP_WORDS = BLOCK_ROWS * GROUP_COLUMNS // 4
#: The first has two bfloat16s: `s`, and above it, a bound on the residual `|y - s * codes|`. The others are
#: float32s: `|y|`, `c · y` and `1 / |x|`.
SCALES, NORM, ALONG_CENTRE, INVERSE_LENGTH = FACTS = range(4)
FACT_WORDS = BLOCK_ROWS * len(FACTS)
#: A row's number must fit 31 bits, and the product of its codes an int32.
MAX_ROWS, MAX_WIDTH = 1 << 31, 1 << 15
#: A row or a query whose squared length is outside this range has no bound, unless it is zero.
LEAST_SQUARE, GREATEST_SQUARE = 1e-24, 1e24
LEAST_SCALE = 1e-20


class Shadow(NamedTuple):
    #: Gives the int32s `[blocks, words]`, or None once they are gone. They may move or go during a pause.
    blocks: Callable[[], View | None]
    #: The float64s `[d]`. Its squared length is at most `GREATEST_SQUARE`.
    centre: View


def shape_for(rows: int, width: int) -> Shape:
    return -(-rows // BLOCK_ROWS), -(-width // GROUP_COLUMNS) * GROUP_WORDS + FACT_WORDS


class ShadowKernels(Protocol):
    """What a `Backend` has besides, if it can use shadows. Tables are of 16 or 32-bit floats."""

    def load_shadow_kernels(self, launch: Launch, table: View) -> None:
        """Load every kernel that the methods below can need for a table of this dtype."""

    def encode_shadow(self, launch: Launch, table: View, rows: View | range, shadow: Shadow) -> None:
        """Encode these distinct rows of the table."""

    def shadow_is_faster(
        self, table: View, k: int, metric: Metric, largest: bool, groups: Sequence[QueryGroup]
    ) -> bool:
        """Whether `search_shadow` can do this search, and should be faster than `search`."""

    def search_shadow(
        self,
        launch: Launch,
        shadow: Shadow,
        table: View,
        queries: View,
        metric: Metric,
        largest: bool,
        values: View,
        indices: View,
        groups: Sequence[QueryGroup],
        skipped: SkippedRows | None = None,
    ) -> bool:
        """As `Backend.search`, bit for bit, for the smallest L2 or the largest of another metric.

        Scales are finite and positive. It gives up and returns False, with the outputs undefined, if the
        bounds rule out too few rows, memory is short or the shadow has gone.
        """
