"""The contract between ops and devices.

Callers validate first, so a method trusts its shapes and dtypes, and checks only what depends on data. These
rules hold unless a method says otherwise:

- Views are dense, and may be empty or of rank 0. One called *strided* may have any strides.
- Indices are int64 and lie in `[-n, n)`. The first that does not raises `BadElement`, even when the
  output is empty, and leaves outputs undefined.
- Any nonzero byte of a bool is true. Computed bools are 0 or 1; selected elements keep their bits.
- Nothing outside a view is written, and nothing outside a buffer is read.
- Scratch comes from `launch.alloc`. A cancelled launch raises `Cancelled` within milliseconds.
- A long method calls `launch.pause` when its slice is over.
- Methods are thread-safe. Work may be queued on the calling thread's stream, in order; other threads
  see its results after `synchronize`. A buffer may be dropped while queued work still uses it.
"""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.expression import Expression
from tensorsift_kernels.hash_table import HashTable, Search
from tensorsift_kernels.launch import Empty, Launch
from tensorsift_kernels.query_groups import QueryGroup
from tensorsift_kernels.reduction import Reduction
from tensorsift_kernels.view import Buffer, Shape, View

#: The index of no element: the row of an absent key, and the padding of a ranking that has too few. It is one
#: value, so that `exclude` can ignore both.
NO_INDEX = (1 << 63) - 1


class DeviceError(Exception):
    """One operation of a device failed."""


class DeviceFault(DeviceError):
    """The device failed and must not be used again."""


class KeyRange(NamedTuple):
    """A range test on an element: whether `(key - low) mod 2**bits <= span`, or the opposite if `outside`.

    The key of an integer or bool is its bits. The key of a float is its bits with the magnitude
    inverted when the sign is set, which orders floats as signed integers: -0.0 is -1, and NaNs lie beyond
    the infinities. `low` and `span` are in `[0, 2**bits)`.
    """

    low: int
    span: int
    outside: bool = False


#: True bools and nonzero integers.
NONZERO = KeyRange(0, 0, outside=True)


class Reduce(enum.IntEnum):
    """How an update combines with its target's value. On bools, ADD and MAX are "or", and MIN is "and"."""

    REPLACE = 0
    ADD = 1  # Integers wrap; 16-bit floats accumulate in float32 and round once.
    MIN = 2  # The target changes only if it is a number and the update is NaN or strictly better.
    MAX = 3


class Pooling(enum.IntEnum):
    """How `embedding_bag` reduces the rows of a bag."""

    SUM = 0
    MEAN = 1
    MAX = 2  # As `Reduce.MAX`, starting from the bag's first row.


class Metric(enum.IntEnum):
    """How `score` compares a row with a query."""

    DOT = 0
    COSINE = 1  # Within [-1, 1], and 0 when either vector is zero.
    L2 = 2  # Squared distance, computed by subtracting first.


#: A row whose length is in this range is measured accurately in float32: its square neither overflows nor
#: loses bits to underflow. A cosine with any other row is computed again, in float64.
SHORTEST_ROW, LONGEST_ROW = 2.0**-50, 2.0**60
#: A vector whose largest magnitude lies outside `2**±400` is scaled by `2**∓600` for that second computation,
#: which keeps its squares within float64.
EXTREME, RESCALE = 2.0**400, 2.0**600


#: Gives the rows that a search must leave out, sorted and distinct.
SkippedRows: TypeAlias = Callable[[], NDArray[np.int64]]


class Backend(Protocol):
    """One device's memory and kernels."""

    #: "cpu" or "cuda:N".
    name: str
    #: A human-readable description of the hardware.
    description: str

    def specialisations(self) -> Sequence[Specialisation]:
        """Every specialisation that this backend may load, the most used first."""

    # Memory

    def allocate(self, nbytes: int) -> Buffer:
        """New memory, aligned to 64 bytes or more and freed with the buffer. Raises `MemoryError`."""

    def resize(self, buffer: Buffer, nbytes: int) -> bool:
        """Lengthen a buffer from `allocate` without copying it, or return False. Its address may change."""

    def shrink(self, buffer: Buffer, nbytes: int) -> bool:
        """Free a buffer's memory after `nbytes`, a multiple of 2 MiB, without moving it, or return False."""

    def upload(self, data: NDArray[np.uint8], out: View) -> None:
        """Copy host bytes to the device. `data` is free for reuse on return."""

    def download(self, x: View, out: NDArray[np.uint8]) -> None:
        """Copy to host bytes, and wait for them."""

    def synchronize(self) -> None:
        """Wait for the work that this thread has queued."""

    # Elementwise ops. Strided inputs have the shape of `out`, with zero strides where they broadcast.

    def copy(self, launch: Launch, x: View, out: View) -> None:
        """Copy strided `x` to strided `out`."""

    def elementwise(self, launch: Launch, expression: Expression, inputs: Sequence[View], out: View) -> None:
        """Evaluate an expression of strided `inputs`. `out` may be one of them, if it has the same dtype."""

    def where(self, launch: Launch, condition: View, x: View, y: View, out: View) -> None:
        """`elementwise` for one `Opcode.WHERE`."""

    def cast(self, launch: Launch, x: View, out: View) -> None:
        """Convert to another dtype. Floats round once, to nearest; integers truncate.

        A NaN or a value that the integer cannot hold raises `BadElement` for operand "x". Anything
        but zero becomes true. A NaN becomes the quiet NaN of its sign, with no payload.
        """

    def convert_indices(self, launch: Launch, x: View, out: View) -> None:
        """Convert any integers to int64, or int64 to int32, saturating."""

    def check_indices(self, launch: Launch, indices: View, extent: int) -> None:
        """Raise `BadElement` for the first index that is out of bounds."""

    # Reductions. The order of a float sum depends only on the shape.

    def reduce(self, launch: Launch, reduction: Reduction, x: View, out: View) -> None:
        """Reduce `x [outer, n, inner]`, which is not empty, to `out [outer, inner]`.

        `out` has the dtype of `x`, except that a sum of integers has 64 bits, and one of floats may.
        """

    def cumsum(self, launch: Launch, x: View, out: View) -> None:
        """The running sums of `x [outer, n, inner]` along `n`, as for `Reduction.SUM` but from -0.0."""

    def masked_sum(self, launch: Launch, condition: View, when: bool, x: View, out: View) -> None:
        """Sum the floats of strided `x` whose strided `condition` equals `when`, in float32 or wider.

        `out` has the shape of `x`, but with extent 1 on each axis that is summed away.
        """

    # Compaction. The size of the result depends on data, so these methods allocate it.

    def cond_take(
        self, launch: Launch, x: View, tested: View, test: KeyRange, empty: Empty | None = None
    ) -> tuple[View, View]:
        """The elements of `x` whose counterpart in `tested` passes, and their flat indices.

        A backend that counts them first allocates both with `empty`, if given, and never reads them back.
        """

    def nonzero(self, launch: Launch, x: View, test: KeyRange, empty: Empty | None = None) -> View:
        """The coordinates `[rank, count]` of the elements that pass, allocated as for `cond_take`.

        `x` has rank 1 or more.
        """

    # Indexing

    def flatten_coordinates(self, launch: Launch, coordinates: View, extents: Shape, out: View) -> None:
        """Turn `coordinates [batch, m, depth]` into `out [batch, m]`, positions in `[batch, *extents]`."""

    def gather(self, launch: Launch, x: View, indices: View, out: View, fill: View | None = None) -> None:
        """From `x [outer, n, inner]` and `indices [m]`, make `out [outer, m, inner]`.

        With the scalar `fill`, an index out of bounds yields it and is no error.
        """

    def gather_elements(self, launch: Launch, x: View, indices: View, axis: int, out: View) -> None:
        """ONNX's GatherElements. `x` and `indices` are strided, and differ in extent only along `axis`."""

    def gather_ragged(self, launch: Launch, x: View, starts: View, ends: View, out: View) -> None:
        """Copy runs of rows of `x [n, inner]` to `out [total, inner]`. All are in bounds.

        Run `i` begins at row `starts[i]` of `x`, and ends before row `ends[i]` of `out`.
        """

    def scatter(self, launch: Launch, x: View, indices: View, updates: View, reduce: Reduce) -> None:
        """The inverse of `gather`, in place in `x`. Updates to one target apply in index order."""

    def scatter_elements(
        self, launch: Launch, x: View, indices: View, updates: View, axis: int, reduce: Reduce
    ) -> None:
        """The inverse of `gather_elements`, in place in `x`, which is a leading slice of a dense view."""

    def put_rows(self, launch: Launch, x: View, positions: View, rows: View) -> None:
        """Write `rows [m, inner]` into `x [n, inner]` at distinct `positions [m]`, all in `[0, n)`.

        The call allocates nothing, so that a commit can rely on it.
        """

    def load_commit_kernels(self, launch: Launch) -> None:
        """Load every kernel that `put_rows` can need, or `gather` with indices in bounds and no fill."""

    def embedding_bag(
        self,
        launch: Launch,
        table: View,
        indices: View,
        offsets: View,
        weights: View | None,
        pooling: Pooling,
        out: View,
        padding: int | None = None,
    ) -> None:
        """Pool rows of the float `table [n, d]` into `out [bags, d]`; an empty bag gives zeros.

        Bag `b` is `indices[offsets[b]:offsets[b + 1]]`, and the last runs to the end. `weights` match
        `indices`, and are float32, or float64 for such a table. Before the indices are checked, a first
        offset other than 0, or one below its predecessor or past the end, raises `BadElement` for "offsets".

        An index that equals `padding` is no part of its bag. The others lie in `[0, n)`.
        """

    # Keys, which are the rows of a matrix and are compared as bytes.

    def index_keys(self, launch: Launch, table: HashTable, keys: View, rows: View | range) -> int:
        """Insert these rows of `keys` into the table, and return how many slots that took."""

    def find_keys(
        self, launch: Launch, table: HashTable, keys: View, wanted: View, search: Search, out: View
    ) -> bool:
        """Look up each row of `wanted` in the table of `keys`. Returns False if any was inconclusive."""

    # Sets that need no hash table. `x` and `values` have one dtype, and their elements are compared as bits.

    def isin_few(self, launch: Launch, x: View, values: View, out: View) -> None:
        """Whether each element of `x` is among `values`, by comparing it with every one."""

    def isin_range(self, launch: Launch, x: View, values: View, low: View, table: View, out: View) -> None:
        """The same for integers, by a `table` of false bools, which it overwrites.

        That has one for each integer from the scalar `low` to the highest value, and a last one for all
        others.
        """

    # Ranking. Best first; ties go to the lower index, the zeros are equal, and any NaN is above all numbers.

    def topk(
        self, launch: Launch, x: View, largest: bool, values: View, indices: View, mask: View | None = None
    ) -> None:
        """From `x [outer, n, inner]`, fill `values` and `indices`, both `[outer, k, inner]` with `k <= n`.

        The strided `mask` has the shape of `x`. Where it keeps fewer than k elements, the rest are the worst
        value (an infinity for floats) and the largest int64.
        """

    def most_kept(self, launch: Launch, mask: View) -> int:
        """The highest count of true elements along axis 1 of the strided `mask [outer, n, inner]`."""

    def score(self, launch: Launch, table: View, queries: View, metric: Metric, out: View) -> None:
        """Score the float `table [n, d]` against `queries [q, d]`, into `out [q, n]`.

        Queries and scores are float32, or float64 for such a table. Queries are finite, and for cosines,
        each is zero or has a length between `SHORTEST_ROW` and `LONGEST_ROW`. No score is NaN: a row that
        is not finite scores -inf, or inf for L2. A score's bits depend only on its row and its query.
        """

    def score_listed(
        self, launch: Launch, table: View, rows: View | None, queries: View, metric: Metric, out: View
    ) -> None:
        """As `score`, but each query has its own `rows [q, m]` of the table, and `out` is `[q, m]`.

        A row out of bounds gets an arbitrary score. With None, each query has the next `m` rows.
        """

    def search(
        self,
        launch: Launch,
        table: View,
        queries: View,
        metric: Metric,
        largest: bool,
        values: View,
        indices: View,
        groups: Sequence[QueryGroup],
        skipped: SkippedRows | None = None,
    ) -> None:
        """`topk` of `score`, bit for bit, into `[q, k]` for any `k <= n`, never holding all the scores.

        The `groups` cover the queries, in order. Rows that every query masks out are not read. A boosted
        score of -0.0 is given as 0.0.

        While the launch is paused, the table, masks and biases may move, and rows of them may change.
        `skipped` is called before reading on, and a row that it gives counts as masked out if it is yet to be
        read.
        """
