"""A seeded sweep of large cases over every op, to find shapes, dtypes and orders where a peer is faster.

A case's name, and so its seed, comes from the names of its function and parameters. Renaming one of those
changes the cases, which then have no recorded figures.
"""

import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.case import Case
from benchmarks.data import Data, M, aligned_copy, is_float
from benchmarks.ops import elementwise, indexing, ranking, selecting
from benchmarks.record import Figure, Trial, figure
from benchmarks.runners import in_process
from benchmarks.timing import fastest, race

FLOOR = 0.9  # The least acceptable speed, relative to the fastest peer.
LARGE_MS = 10.0  # `FLOOR` applies only where that peer takes at least this long.

FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = ("uint8", "int8", "int16", "int32", "int64", *FLOATS)
DTYPES = ("bool", *NUMBERS)
WIDTHS = (1, 2, 3, 4, 5, 7, 9, 15, 17, 31, 33, 63, 65, 100, 129, 200)
DENSITIES = (0, 0.001, 0.03, 0.1, 0.3, 0.5, 0.9, 0.999, 1)
INDEX_ORDERS = ("random", "random", "sorted", "equal", "skewed")
REDUCES = (None, "add", "add", "min", "max")

Build = Callable[..., Case]
#: By name, the function that makes each case from its `Data`.
CASES: dict[str, Callable[[Data], Case]] = {}


def add_cases(count: int, **choices: Sequence[Any]) -> Callable[[Build], Build]:
    """Add `count` cases. Each parameter goes through all its choices, in seeded order, before any repeats."""

    def add(build: Build) -> Build:
        op = build.__name__.lstrip("_")
        rng = random.Random(op)
        columns = [
            [option for _ in range(count) for option in rng.sample(options, len(options))]
            for options in choices.values()
        ]
        for row in list(zip(*columns, strict=False))[:count]:
            chosen = dict(zip(choices, row, strict=True))
            name = " ".join([op, *(f"{key}={value}".replace(", ", ",") for key, value in chosen.items())])
            CASES[name] = functools.partial(build, **chosen)
        return build

    return add


def add_case(**chosen: Any) -> Callable[[Build], Build]:
    """Add one case that is known to be hard."""
    return add_cases(1, **{key: [value] for key, value in chosen.items()})


def _shape(elements: int, *trailing: int) -> tuple[int, ...]:
    """A shape with these trailing extents, an odd first extent, and about this many elements."""
    return (elements // math.prod(trailing) | 1, *trailing)


def _element_count(mebibytes: int, dtype: str) -> int:
    """An element count that exceeds the caches, capped for peers that process one element at a time."""
    return mebibytes * M // max(np.dtype(dtype).itemsize, 4)


@add_cases(18, dtype=DTYPES, density=DENSITIES)
def _cond_take(d: Data, dtype: str, density: float) -> Case:
    n = (8 if density >= 0.1 else 32) * M + 13
    return selecting.cond_take(d.values(n, dtype), d.coin(n, density))


@add_cases(6, dtype=FLOATS, threshold=(-3, 0, 1, 3))
def _cond_take_above(d: Data, dtype: str, threshold: int) -> Case:
    return selecting.cond_take_above(d.values(8 * M + 5, dtype), threshold)


@add_cases(
    30,
    dtype=DTYPES,
    density=DENSITIES,
    trailing=[(), (1, 1), (3, 3), (5, 1, 7), (2, 2, 2, 2), *((n,) for n in WIDTHS)],
)
def _nonzero(d: Data, dtype: str, density: float, trailing: tuple[int, ...]) -> Case:
    return selecting.nonzero(d.sparse(_shape((3 if density >= 0.1 else 12) * M, *trailing), dtype, density))


def _operand_shape(pattern: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The pattern has "n" for each axis that an operand has, and "1" for each that it broadcasts along."""
    return tuple(extent if mark == "n" else 1 for mark, extent in zip(pattern, shape, strict=False))


_WHERE_PATTERNS = (
    "nnn/nnn/nnn",
    "nn1/nnn/nnn",
    "nn1/nnn/",
    "11n/nnn/nnn",
    "nnn/11n/nn1",
    "nnn//",
    "n1n/nnn/",
    "1n1/n1n/nnn",
    "nn1/11n/11n",
    "/nnn/nnn",
)


@add_cases(36, dtype=DTYPES, width=WIDTHS, density=DENSITIES, operands=_WHERE_PATTERNS)
def _where(d: Data, dtype: str, width: int, density: float, operands: str) -> Case:
    shape = _shape(_element_count(48, dtype), 11, width)
    condition, x, y = (_operand_shape(pattern, shape) for pattern in operands.split("/"))
    return selecting.where(d.coin(condition, density), d.values(x, dtype), d.values(y, dtype))


@add_cases(
    12,
    dtype=FLOATS,
    width=WIDTHS[1:],
    operands=("nnn/nnn/", "nn1/nnn/11n", "nnn/nn1/nnn", "11n/1n1/n1n", "nnn/11n/", "n1n/n11/nnn"),
)
def _where_grad(d: Data, dtype: str, width: int, operands: str) -> Case:
    shape = _shape(4 * M, 11, width)
    condition, *shapes = (_operand_shape(pattern, shape) for pattern in operands.split("/"))
    return selecting.where_grad(d.coin(condition), d.values(shape, dtype), *shapes)


@add_cases(22, dtype=DTYPES, width=WIDTHS, rows=(50, 5003, 400_009), order=INDEX_ORDERS)
def _gather_rows(d: Data, dtype: str, width: int, rows: int, order: str) -> Case:
    count = min(3 * M, _element_count(128, dtype) // width) | 1
    return indexing.gather(d.values((rows, width), dtype), d.indices(count, rows, order), 0)


@add_cases(
    18,
    dtype=DTYPES,
    extent=(2, 5, 17, 200, 4099, 100_003),
    picked=(0, 0.1, 0.5, 2),
    inner=(1, 1, 1, 2, 3, 17),
)
def _gather_inner(d: Data, dtype: str, extent: int, picked: float, inner: int) -> Case:
    shape = _shape(_element_count(128 if picked < 0.5 else 32, dtype), extent, inner)
    return indexing.gather(d.values(shape, dtype), d.indices(max(1, int(picked * extent)), extent), 1)


def _coordinates(d: Data, dtype: str, depth: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    extents = (round((8 * M / width) ** (1 / depth)) | 1,) * depth
    return d.values((*extents, width), dtype), d.indices((min(2 * M, 16 * M // width), depth), extents)


@add_case(dtype="float32", depth=3, width=1)
@add_cases(10, dtype=DTYPES, depth=(1, 2, 3, 4, 5), width=(1, 1, 2, 3, 7, 17, 65, 200))
def _gather_nd(d: Data, dtype: str, depth: int, width: int) -> Case:
    return indexing.gather_nd(*_coordinates(d, dtype, depth, width))


def _element_indices(
    d: Data, dtype: str, extent: int, picked: float, inner: int
) -> tuple[np.ndarray, np.ndarray]:
    x = d.values(_shape(int(6 * M / max(picked, 0.25)), extent, inner), dtype)
    return x, d.indices((len(x), max(1, int(picked * extent)), inner), extent)


@add_case(dtype="float32", extent=50257, picked=1, inner=1)
@add_cases(
    14,
    dtype=DTYPES,
    extent=(2, 7, 33, 200, 4099, 50257),
    picked=(0.1, 0.5, 1, 3),
    inner=(1, 1, 1, 3, 17, 200),
)
def _gather_elements(d: Data, dtype: str, extent: int, picked: float, inner: int) -> Case:
    return indexing.gather_elements(*_element_indices(d, dtype, extent, picked, inner), 1)


def _topk_case(d: Data, dtype: str, extent: int, k: int, inner: int, order: str, largest: bool) -> Case:
    elements = (8 if 500 * k < extent else 2) * M
    return ranking.topk(d.rows(_shape(elements, extent, inner), dtype, 1, order), k, 1, largest)


_SHORT_ROWS = [
    (2, 1),
    (3, 2),
    (5, 5),
    (7, 1),
    (9, 3),
    (17, 1),
    (17, 16),
    (33, 5),
    (63, 10),
    (65, 33),
    (100, 1),
    (129, 8),
    (200, 20),
    (200, 200),
]
_LONG_ROWS = [
    *(
        (1001, 1),
        (1001, 100),
        (2049, 31),
        (3001, 32),
        (4099, 10),
        (4099, 33),
        (5003, 2500),
        (32003, 1),
        (32003, 256),
    ),
    *(
        (50257, 5000),
        (50257, 50257),
        (500_009, 1000),
        (2_000_003, 1),
        (2_000_003, 64),
        (2_000_003, 200_000),
        (1_000_003, 1_000_003),
    ),
]
_ANY_ORDERS = ("random", "random", "ascending", "descending", "constant", "periodic")
_FLOAT_ORDERS = ("ReLU", "mostly -inf", "half NaN")


@add_cases(30, dtype=NUMBERS, n_k=_SHORT_ROWS + _LONG_ROWS, order=_ANY_ORDERS, largest=(True, True, False))
@add_cases(
    21, dtype=FLOATS, n_k=_SHORT_ROWS[4:] + _LONG_ROWS, order=_FLOAT_ORDERS, largest=(True, True, False)
)
def _topk(d: Data, dtype: str, n_k: tuple[int, int], order: str, largest: bool) -> Case:
    return _topk_case(d, dtype, *n_k, 1, order, largest)


@add_cases(
    14, dtype=NUMBERS, n_k=_SHORT_ROWS[::2] + _LONG_ROWS[:7], inner=(2, 3, 7, 17, 65, 200), order=_ANY_ORDERS
)
def _topk_inner(d: Data, dtype: str, n_k: tuple[int, int], inner: int, order: str) -> Case:
    return _topk_case(d, dtype, *n_k, inner, order, True)


@add_cases(4, dtype=FLOATS, n_k=((17, 1), (200, 5), (4099, 16), (100_003, 50)))
def _topk_transposed(d: Data, dtype: str, n_k: tuple[int, int]) -> Case:
    return ranking.topk_transposed(d.values(_shape(8 * M, n_k[0])[::-1], dtype), n_k[1])


@add_cases(
    6,
    dtype=FLOATS,
    n_k=((200, 3), (4099, 16), (500_009, 100)),
    density=(0.2, 0.5, 0.99),
    shared=(True, False),
)
def _topk_masked(d: Data, dtype: str, n_k: tuple[int, int], density: float, shared: bool) -> Case:
    shape = _shape(4 * M, n_k[0])
    return ranking.topk_masked(d.values(shape, dtype), n_k[1], d.coin(shape[shared:], density))


@add_cases(
    6, dtype=FLOATS, width=(3, 17, 100, 129, 200, 768), queries=(1, 5, 33), metric=("dot", "l2", "cosine")
)
def _score(d: Data, dtype: str, width: int, queries: int, metric: str) -> Case:
    table = d.values(_shape(min(32 * M, 8 * M * width // queries), width), dtype)
    return ranking.score(
        table, d.values((queries, width), "float64" if dtype == "float64" else "float32"), metric
    )


@add_case(dtype="uint8", places=1_000_003, order="random", reduce="max")
@add_case(dtype="float32", places=1_000_003, order="sorted", reduce="add")
@add_case(dtype="float32", places=1_000_003, order="equal", reduce="add")
@add_case(dtype="int64", places=10, order="random", reduce="add")
@add_cases(14, dtype=NUMBERS, places=(3, 1000, 100_003, 4_000_037), order=INDEX_ORDERS, reduce=REDUCES)
def _scatter_1d(d: Data, dtype: str, places: int, order: str, reduce: str | None) -> Case:
    n = 8 * M + 3
    return indexing.scatter(
        d.values(places, dtype), d.indices(n, places, order), d.values(n, dtype), 0, reduce
    )


@add_cases(
    16, dtype=NUMBERS, width=WIDTHS[1:], places=(50, 5003, 100_003), order=INDEX_ORDERS, reduce=REDUCES
)
def _scatter_rows(d: Data, dtype: str, width: int, places: int, order: str, reduce: str | None) -> Case:
    shape = _shape(6 * M, width)
    x, at = d.values((places, width), dtype), d.indices(shape[0], places, order)
    return indexing.scatter(x, at, d.values(shape, dtype), 0, reduce)


@add_cases(6, dtype=NUMBERS, extent=(5, 200, 4099), inner=(1, 1, 3, 17), reduce=REDUCES)
def _scatter_inner(d: Data, dtype: str, extent: int, inner: int, reduce: str | None) -> Case:
    x = d.values(_shape(8 * M, extent, inner), dtype)
    updates = d.values((len(x), extent // 2, inner), dtype)
    return indexing.scatter(x, d.indices(extent // 2, extent), updates, 1, reduce)


@add_cases(6, dtype=NUMBERS, depth=(1, 2, 3, 4), width=(1, 1, 3), reduce=REDUCES)
def _scatter_nd(d: Data, dtype: str, depth: int, width: int, reduce: str | None) -> Case:
    x, at = _coordinates(d, dtype, depth, width)
    return indexing.scatter_nd(x, at, d.values((len(at), width), dtype), reduce)


@add_cases(
    10,
    dtype=NUMBERS,
    extent=(2, 7, 33, 200, 50257),
    picked=(0.1, 0.5, 2),
    inner=(1, 1, 3, 65),
    reduce=REDUCES,
)
def _scatter_elements(
    d: Data, dtype: str, extent: int, picked: float, inner: int, reduce: str | None
) -> Case:
    x, at = _element_indices(d, dtype, extent, picked, inner)
    return indexing.scatter_elements(x, at, d.values(at.shape, dtype), 1, reduce)


@add_cases(
    14,
    dtype=FLOATS,
    width=WIDTHS,
    rows=(1000, 200_003),
    bag=(1, 3, 30, 5000),
    mode=("sum", "weighted", "mean", "max"),
)
def _embedding_bag(d: Data, dtype: str, width: int, rows: int, bag: int, mode: str) -> Case:
    count = min(2 * M, (8 if mode == "max" or bag == 1 else 32) * M // width)
    offsets = d.indices(count // bag, count, "sorted")
    offsets[0] = 0
    operands = d.values((rows, width), dtype), d.indices(count, rows), offsets
    if mode == "weighted":
        return indexing.embedding_bag(*operands, "sum", d.values(count, dtype))
    return indexing.embedding_bag(*operands, mode)


_PAIR_PATTERNS = ("nn/nn", "nn/", "nn/1n", "nn/n1", "n1/1n")


@add_case(dtype="float32", symbol="<", width=17, operands="nn/1n")
@add_cases(16, dtype=NUMBERS, symbol=("<", ">=", "=="), width=WIDTHS[1:], operands=_PAIR_PATTERNS)
@add_cases(5, dtype=["bool"], symbol=("&", "|"), width=WIDTHS[1:], operands=_PAIR_PATTERNS)
def _relate(d: Data, dtype: str, symbol: str, width: int, operands: str) -> Case:
    shape = _shape(_element_count(96, dtype), width)
    return elementwise.apply(
        symbol, *(d.values(_operand_shape(pattern, shape), dtype) for pattern in operands.split("/"))
    )


@add_cases(4, dtype=FLOATS, width=(3, 100), operands=_PAIR_PATTERNS[:4])
def _isclose(d: Data, dtype: str, width: int, operands: str) -> Case:
    shape = _shape(8 * M, width)
    return elementwise.isclose(
        *(d.values(_operand_shape(pattern, shape), dtype) for pattern in operands.split("/")), 0.5
    )


@add_cases(4, dtype=("bool", "int16", "bfloat16", "float64"))
def _unary(d: Data, dtype: str) -> Case:
    return elementwise.apply(
        "~" if dtype == "bool" else "abs", d.values(96 * M // np.dtype(dtype).itemsize + 1, dtype)
    )


@add_cases(14, source=DTYPES, target=DTYPES[::-1])
def _cast(d: Data, source: str, target: str) -> Case:
    sample = d.rng.uniform(0, 127, M + 7)  # In the range of every dtype.
    values = (sample if is_float(np.dtype(source)) else sample.astype(np.uint8) % 100).astype(source)
    return elementwise.cast(aligned_copy(np.resize(values, 24 * M + 1)), target)


@add_cases(
    12,
    dtype=DTYPES,
    width=WIDTHS[1:],
    middle=(3, 64, 1001),
    axes=((2, 1, 0), (0, 2, 1), (1, 0, 2), (2, 0, 1), (1, 2, 0)),
)
def _transpose(d: Data, dtype: str, width: int, middle: int, axes: tuple[int, ...]) -> Case:
    return elementwise.transpose(d.values(_shape(_element_count(48, dtype), middle, width), dtype), axes)


@add_case(dtype="uint8", width=200, steps=(-1, -1))
@add_case(dtype="float32", width=200, steps=(1, -1))
@add_cases(
    10, dtype=DTYPES, width=WIDTHS[2:], steps=((1, 1), (1, 2), (1, 3), (2, 1), (-1, 1), (1, -1), (-1, -2))
)
def _slice(d: Data, dtype: str, width: int, steps: tuple[int, int]) -> Case:
    key = tuple(slice(1 if step > 0 else None, None, step) for step in steps)
    return elementwise.sliced(d.values(_shape(_element_count(96, dtype), width), dtype), key)


@add_cases(8, dtype=DTYPES, width=WIDTHS, parts=(2, 3, 9), axis=(0, 1, 1, 1))
def _concat(d: Data, dtype: str, width: int, parts: int, axis: int) -> Case:
    shape = _shape(_element_count(96, dtype) // parts, width)
    return elementwise.concat([d.values(shape, dtype) for _ in range(parts)], axis)


@add_cases(4, dtype=DTYPES, width=WIDTHS[1:], value=("", "1n", "n1"))
def _full(d: Data, dtype: str, width: int, value: str) -> Case:
    shape = _shape(_element_count(192, dtype), width)
    return elementwise.full(shape, d.values(_operand_shape(value, shape), dtype))


def trials() -> Iterator[Trial]:
    return ((name, functools.partial(measure, name)) for name in CASES)


def measure(name: str) -> list[Figure]:
    case = CASES[name](Data(name))
    kernel, _ = in_process().checked(case)
    times = race({"kernel": kernel}, case.peers, 0)
    peer, peer_ms = fastest(times, case.peers)
    details = {"peer": peer, "peer_ms": peer_ms, "kernel_ms": times["kernel"]}
    goal = FLOOR if peer_ms >= LARGE_MS else None
    return [figure(name, peer_ms / times["kernel"], "times the peer", goal, **details)]
