"""Seeded random programs, in which each lazy value is paired with its expected result from NumPy."""

import functools
import operator
from typing import NamedTuple

import numpy as np

import tensorsift as ts
from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.expression import Opcode
from tests.support import arithmetic, kernel_checks, reference
from tests.support.arrays import FLOATS, INTEGERS, assert_same, awkward, coin, moderate, scrambled
from tests.support.harness import Harness

RELATIONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
FUNCTIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "negate": operator.neg,
    "abs": abs,
    **{name: getattr(ts, name) for name in ("minimum", "maximum", "sqrt", "exp", "log")},
}
FRACTIONAL = ("divide", "sqrt", "exp", "log")
ELEMENTWISE = ["op_binary", "op_binary", "op_unary", "op_compare", "op_where", "op_cast", "op_isclose"]
MAX_ELEMENTS = 20_000
UPDATES = ["op_scatter", "op_scatter_nd", "op_scatter_elements", "op_concat", "op_reshape", "op_truncate"]
VIEWS = ["op_slice", "op_transpose", "op_reshape"]
READS = [
    "op_gather",
    "op_gather",
    "op_gather_nd",
    "op_gather_elements",
    "op_embedding_bag",
    "op_slice",
    "op_score",
    "op_score_gathered",
    "op_gather_ragged",
    "op_index_of",
    "op_size",
]


class Pair(NamedTuple):
    """An operand for the SDK, and the array that it must evaluate to."""

    lazy: object
    array: np.ndarray


@functools.cache
def _cpu():
    return CpuBackend(1)


def _expected(name, *arrays):
    """Later ops need the very bits of `exp` and `log`. They are the CPU kernel's, if NumPy agrees."""
    want = arithmetic.apply(name, *arrays)
    if name not in arithmetic.INEXACT:
        return want
    got = kernel_checks.apply(Harness(_cpu()), Opcode[name.upper()], *arrays)
    arithmetic.assert_within_ulps(got, want)
    return got


class Builder:
    """Builds random programs.

    Each `op_*` method applies an op to a pair, with random other arguments. It returns a list of pairs, or
    None if the op cannot take that operand.
    """

    def __init__(self, rng, client, dtype, arithmetic=True):
        """With `arithmetic`, values are small whole numbers, whose sums are exact. Otherwise any bits."""
        self.rng, self.client, self.dtype, self.arithmetic = rng, client, np.dtype(dtype), arithmetic
        self.pairs, self.stored = [], {}
        self.ops = sorted(name for name in dir(self) if name.startswith("op_"))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def shape(self):
        return tuple(
            self.pick([0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 5, 8, 17]) for _ in range(self.pick([0, 1, 2, 2, 2, 3]))
        )

    def data(self, shape, dtype=None):
        return (moderate if self.arithmetic else awkward)(self.rng, dtype or self.dtype, shape)

    def source(self, array, may_store=True):
        """`array` as an input in some layout, as a view of one, or as a stored tensor."""
        if may_store and self.chance(0.3):
            name = f"t{len(self.stored)}"
            self.stored[name] = array
            return Pair(self.client.put(name, array), array)
        if self.chance(0.3):
            return Pair(ts.transpose(np.ascontiguousarray(array.T).reshape(array.T.shape)), array)
        return Pair(scrambled(self.rng, array), array)

    def like(self, shape, dtype, exact=False):
        """A new or earlier operand of `dtype` that broadcasts to `shape`, or with `exact`, has that shape."""
        fitting = [p for p in self.pairs if p.array.shape == shape and p.array.dtype == dtype]
        if fitting and self.chance(0.6):
            return self.pick(fitting)
        if not exact:
            shape = tuple(n if self.chance(0.7) else 1 for n in shape[self.pick([0, 0, 0, 1, 9]) :])
        return self.source(coin(self.rng, shape) if dtype.kind == "b" else self.data(shape, dtype))

    def mask(self, x, exact=False):
        if self.chance(0.4):
            return self.op_compare(x)[0]
        return self.like(x.array.shape, np.dtype(bool), exact)

    def indices(self, extents, shape):
        dtype = self.pick(INTEGERS)
        high = np.minimum(extents, 127)
        return self.source(
            np.asarray(self.rng.integers(-high * (dtype.kind == "i"), high, shape)).astype(dtype)
        )

    def axis(self, x, nonempty=False):
        axes = [a for a in range(-x.array.ndim, x.array.ndim) if x.array.shape[a] or not nonempty]
        return self.pick(axes) if axes else None

    def call(self, name, *operands, **options):
        """Apply the function `name` of the SDK and of `reference`, and pair up their results."""

        def evaluate(part, module):
            def unwrap(argument):
                return argument[part] if isinstance(argument, Pair) else argument

            found = getattr(module, name)(
                *map(unwrap, operands), **{k: unwrap(v) for k, v in options.items()}
            )
            return found if isinstance(found, tuple) else (found,)

        return [
            Pair(lazy, np.asarray(array))
            for lazy, array in zip(evaluate(0, ts), evaluate(1, reference), strict=True)
        ]

    def value(self, x):
        """`x` as a `ts.Value`, whose operators build nodes, even if it is a plain array."""
        return x.lazy if isinstance(x.lazy, ts.Value) else ts.cast(x.lazy, x.array.dtype)

    def index_dtype(self):
        return self.pick(["int64", "int64", "int32"])

    def reduce(self, x):
        return self.pick([None, "min", "max", "add" if self.arithmetic else None])

    def op_cond_take(self, x):
        return self.call("cond_take", x, self.mask(x, exact=True), index_dtype=self.index_dtype())

    def op_nonzero(self, x):
        x = self.op_compare(x)[0] if self.chance(0.3) else x
        return self.call("nonzero", x, tolerance=self.pick([0, 0, 1, 2.5]), index_dtype=self.index_dtype())

    def op_where(self, x):
        sides = [x, self.like(x.array.shape, x.array.dtype)]
        return self.call("where", self.mask(x), *sides[:: self.pick([1, -1])])

    def op_where_grad(self, x):
        if x.array.dtype in FLOATS:
            shape = x.array.shape
            other = self.like(shape, x.array.dtype, exact=not self.arithmetic)
            condition = self.mask(x)
            lazy = ts.where_grad(condition.lazy, x.lazy, self.value(other), shape)
            return list(
                map(Pair, lazy, reference.where_grad(condition.array, x.array, other.array.shape, shape))
            )

    def op_gather(self, x):
        if (axis := self.axis(x, nonempty=True)) is None:
            return None
        extent = x.array.shape[axis]
        if self.chance(0.3):
            even = np.arange(extent)[self.rng.integers(extent) :: self.pick([1, 2, -1])]
            return self.call("gather", x, even.reshape(self.pick([(-1,), (1, -1)])), axis)
        if self.chance(0.3):
            fill = self.data((), x.array.dtype)
            return self.call("gather", x, self.indices(extent + 3, self.shape()[:1]), axis, fill=fill)
        return self.call("gather", x, self.indices(extent, self.shape()[:2]), axis)

    def coordinates(self, x, batch):
        extents = x.array.shape[batch : batch + self.rng.integers(x.array.ndim - batch + 1)]
        if all(extents):
            return self.indices(
                np.array(extents, int), (*x.array.shape[:batch], *self.shape()[:1], len(extents))
            )

    def op_gather_nd(self, x):
        batch = int(self.rng.integers(min(x.array.ndim, 1) + 1))
        return (at := self.coordinates(x, batch)) and self.call("gather_nd", x, at, batch)

    def element_indices(self, x):
        if (axis := self.axis(x, nonempty=True)) is None:
            return None, None
        shape = [n if self.chance(0.7) else int(self.rng.integers(n + 1)) for n in x.array.shape]
        shape[axis] = self.pick([0, 1, 2, 6])
        return self.indices(x.array.shape[axis], tuple(shape)), axis

    def op_gather_elements(self, x):
        at, axis = self.element_indices(x)
        return at and self.call("gather_elements", x, at, axis)

    def op_topk(self, x):
        if (axis := self.axis(x)) is None:
            return None
        mask = self.mask(x) if self.chance(0.4) else None
        exclude = self.exclusions(x) if x.array.size and self.chance(0.3) else None
        k = int(self.rng.integers(x.array.shape[axis] + (3 if mask or exclude else 1)))
        k = self.pick([k, k, Pair(np.array(k), k), Pair(ts.gather([0, k], 1), k)])
        options = {
            "largest": self.chance(),
            "mask": mask,
            "exclude": exclude,
            "index_dtype": self.index_dtype(),
        }
        return self.call("topk", x, k, axis, **options)

    def exclusions(self, x):
        extents = np.array(x.array.shape)
        points = self.rng.integers(-extents, extents, (self.pick([0, 1, 4, 9]), len(extents)))
        points[self.rng.random(points.shape) < 0.1] = reference.NO_INDEX
        return self.source(points[:, 0] if len(extents) == 1 and self.chance() else points)

    def op_scatter(self, x):
        if (axis := self.axis(x, nonempty=True)) is not None:
            axis = 0 if x.array.shape[0] and self.chance() else axis
            at = self.indices(x.array.shape[axis], self.shape()[:1])
            updates = self.like(reference.gather(x.array, at.array, axis).shape, x.array.dtype)
            return self.call("scatter", x, at, updates, axis, reduce=self.reduce(x))

    def op_scatter_nd(self, x):
        if at := self.coordinates(x, 0):
            updates = self.like(reference.gather_nd(x.array, at.array).shape, x.array.dtype)
            return self.call("scatter_nd", x, at, updates, reduce=self.reduce(x))

    def op_scatter_elements(self, x):
        at, axis = self.element_indices(x)
        if at:
            updates = self.like(at.array.shape, x.array.dtype)
            return self.call("scatter_elements", x, at, updates, axis, reduce=self.reduce(x))

    def is_table(self, x):
        return self.arithmetic and x.array.dtype in FLOATS and x.array.ndim == 2 and self.is_small(x)

    def is_small(self, x):
        return bool((np.abs(reference.numbers(x.array).astype(float)) < 100).all())

    def op_embedding_bag(self, x):
        if self.is_table(x) and len(x.array):
            dtype, offsets = self.pick(INTEGERS), np.sort([0, *self.rng.integers(7, size=2)])
            padding = self.pick([None, 0, -1 if dtype.kind == "i" else 127])
            at = self.rng.integers(min(len(x.array), 127), size=6)
            at = self.source(np.where(coin(self.rng, 6, 0.3), padding or 0, at).astype(dtype))
            weights = self.data((6,), x.array.dtype) if self.chance(0.3) else None
            mode = "sum" if weights is not None else self.pick(["sum", "max"])
            return self.call("embedding_bag", x, at, offsets, mode=mode, weights=weights, padding_idx=padding)

    def op_score(self, x):
        if self.is_table(x):
            queries = self.source(self.data((*self.shape()[:1], x.array.shape[1]), self.pick(FLOATS)))
            scores = self.call("score", x, queries, metric=self.pick(["dot", "l2"]))
            for name, sides in ("multiply", ()), (self.pick(["add", "subtract"]), x.array.shape[:1]):
                if self.chance(0.3):  # A boost.
                    y = self.source(np.asarray(np.abs(self.data(sides, scores[0].array.dtype)) + 1))
                    lazy = FUNCTIONS[name](scores[0].lazy, y.lazy)
                    scores = [Pair(lazy, _expected(name, scores[0].array, y.array))]
            return self.op_topk(scores[0]) if self.chance(0.8) else scores

    def op_score_gathered(self, x):
        if self.is_table(x) and (n := len(x.array)):
            fill = self.data((), x.array.dtype) if self.chance(0.3) else None
            shape = self.pick([1, 2, 3]), self.pick([0, 1, 5])
            (rows,) = self.call("gather", x, self.indices(n if fill is None else n + 3, shape), fill=fill)
            return self.op_score_batched(rows)

    def op_score_batched(self, x):
        if self.arithmetic and x.array.dtype in FLOATS and x.array.ndim == 3 and self.is_small(x):
            queries = self.source(self.data(x.array.shape[::2], self.pick(FLOATS)))
            return self.call("score", x, queries, metric=self.pick(["dot", "l2"]))

    def function(self, table, x):
        """The name of a function that takes `x`. With `arithmetic`, its results are whole, and stay exact."""
        names = arithmetic.names_for(x.array.dtype, table)
        if self.arithmetic and x.array.dtype in FLOATS:
            names = [name for name in names if name not in FRACTIONAL and self.is_small(x)]
        return names and self.pick(names)

    def op_binary(self, x):
        if not (name := self.function(arithmetic.BINARY, x)):
            return None
        y = self.like(x.array.shape, x.array.dtype)
        if self.chance(0.3):
            y = Pair(
                number := self.pick([0, 1] if x.array.dtype == bool else [0, 1, 3]),
                np.array(number, x.array.dtype),
            )
        elif self.arithmetic and x.array.dtype in FLOATS and not self.is_small(y):
            return None
        sides = [Pair(self.value(x), x.array), y][:: self.pick([1, -1])]
        lazy = FUNCTIONS[name](*(side.lazy for side in sides))
        return [Pair(lazy, _expected(name, *(side.array for side in sides)))]

    def op_unary(self, x):
        name = self.function(arithmetic.UNARY, x)
        return name and [Pair(FUNCTIONS[name](self.value(x)), _expected(name, x.array))]

    def op_expression(self, x):
        """A run of elementwise ops, whose results only each other are likely to read."""
        before, results = len(self.pairs), [x]
        for _ in range(self.pick([2, 3, 6])):
            results = self.grow(results[0], ELEMENTWISE) or results
        del self.pairs[before:]
        return results

    def can_add_up(self, x):
        return x.array.dtype not in FLOATS or (self.arithmetic and self.is_small(x))

    def op_reduction(self, x):
        name, rank = self.pick(["min", "max", "any", "all", *["sum"] * 2 * self.can_add_up(x)]), x.array.ndim
        some = tuple(axis - self.pick([0, rank]) for axis in range(rank) if self.chance())
        axis, keepdims = self.pick([None, some, self.axis(x), self.axis(x)]), self.chance(0.3)
        if name not in ("min", "max") or all(
            np.take(x.array.shape, range(rank) if axis is None else np.array(axis, int)).flat
        ):
            return [
                Pair(
                    getattr(ts, name)(x.lazy, axis, keepdims),
                    arithmetic.reduce(name, x.array, axis, keepdims),
                )
            ]

    def op_cumsum(self, x):
        if self.can_add_up(x) and (axis := self.axis(x)) is not None:
            return [Pair(ts.cumsum(x.lazy, axis), arithmetic.cumsum(x.array, axis))]

    def op_size(self, x):
        axis = self.axis(x) if self.chance() else None
        return [Pair(ts.size(x.lazy, axis), np.array(np.size(x.array, axis)))]

    def op_arange(self, x):
        count = self.pick([Pair(-2, -2), Pair(5, 5), *self.op_size(x) * 2])
        return [Pair(ts.arange(count.lazy), np.arange(count.array))]

    def some_of(self, array):
        """An operand with some rows of `array`, and some others."""
        rows = np.concatenate([array, self.data((3, *array.shape[1:]), array.dtype)])
        return self.source(
            reference.gather(rows, np.asarray(self.rng.integers(len(rows), size=self.shape()[:2])))
        )

    def op_index_of(self, x):
        if x.array.dtype in INTEGERS and x.array.ndim in (1, 2):
            others = self.some_of(x.array)
            sides = [(x, others), (x, others), (x, x), *[(others, x)] * (others.array.ndim == x.array.ndim)]
            return self.call("index_of", *self.pick(sides))

    def op_isin(self, x):
        return self.call("isin", *[x, self.some_of(x.array.reshape(-1))][:: self.pick([1, -1])])

    def op_gather_ragged(self, x):
        if x.array.ndim:
            n, dtype = min(len(x.array), 127), self.pick(INTEGERS)
            lengths = self.rng.integers(min(n, 4) + 1, size=self.pick([0, 1, 3]))
            runs = (self.source(part.astype(dtype)) for part in (self.rng.integers(n + 1 - lengths), lengths))
            return self.call("gather_ragged", x, *runs)

    def op_compare(self, x):
        relation, dtype = self.pick(RELATIONS), x.array.dtype
        if self.chance():
            other = self.like(x.array.shape, dtype)
            lazy, number = other.lazy, reference.numbers(other.array)
        else:
            lazy = number = self.pick([0, 1, -1, 2.5, -0.0, 256, np.inf, np.nan])
        return [Pair(relation(self.value(x), lazy), np.asarray(relation(reference.numbers(x.array), number)))]

    def op_isclose(self, x):
        other = self.like(x.array.shape, x.array.dtype)
        return self.call("isclose", x, other, self.pick([0, 1, 2.5]))

    def op_logic(self, x):
        a, b = self.mask(x), self.mask(x)
        left, right = reference.truth(a.array), reference.truth(b.array)
        logical_op = self.pick([operator.and_, operator.or_, lambda p, q: ~p])
        return [Pair(logical_op(self.value(a), b.lazy), np.asarray(logical_op(left, right)))]

    def op_cast(self, x):
        dtypes = [*FLOATS, np.dtype(bool), *(INTEGERS[:4] if self.arithmetic and self.is_small(x) else [])]
        if not self.arithmetic or self.is_small(x):
            return self.call("cast", x, self.pick(dtypes))

    def op_reshape(self, x):
        size = x.array.size
        shape = self.pick(
            [(-1,), (1, -1), x.array.shape[::-1], (2, -1) if size and size % 2 == 0 else (size,)]
        )
        return [Pair(ts.reshape(x.lazy, shape), x.array.reshape(shape))]

    def op_transpose(self, x):
        axes = self.rng.permutation(x.array.ndim)
        return [Pair(ts.transpose(x.lazy, axes), x.array.transpose(axes))]

    def op_slice(self, x):
        def item(extent):
            ends = [self.pick([None, None, -9, -2, 0, 1, 3]) for _ in range(2)]
            return (
                int(self.rng.integers(-extent, extent))
                if extent and self.chance(0.2)
                else slice(*ends, self.pick([None, 2, -1]))
            )

        key = [item(extent) for extent in x.array.shape[: self.pick([1, 2, 9])]] + [None] * self.chance(0.2)
        lazy = [
            slice(self.bound(i.start), self.bound(i.stop), i.step) if type(i) is slice else i for i in key
        ]
        return [Pair(self.value(x)[tuple(lazy)], x.array[(*key, ...)])]

    def bound(self, end):
        """A slice's start or stop, which is sometimes a scalar that the program computes."""
        return ts.gather([0, end], 1) if end is not None and self.chance(0.2) else end

    def op_truncate(self, x):
        if x.array.ndim:
            stop = self.pick([-1, -2, -5, len(x.array) * 3 // 4, 1000])
            return [Pair(self.value(x)[: self.bound(stop)], x.array[:stop])]

    def op_concat(self, x):
        if (axis := self.axis(x)) is not None:
            axis, shape = 0 if self.chance() else axis, list(x.array.shape)
            shape[axis] = self.pick([0, 1, 3])
            parts = [x, self.like(tuple(shape), x.array.dtype, exact=True), *[x] * self.chance(0.2)]
            joined = np.concatenate([part.array for part in parts], axis)
            return [Pair(ts.concat([part.lazy for part in parts], axis), joined)]

    def op_full(self, x):
        shape = (2, *x.array.shape)
        return [Pair(ts.full(shape, x.lazy, x.array.dtype), np.broadcast_to(x.array, shape))]

    def grow(self, x, ops):
        """Apply one of `ops` to `x`, and keep and return the results that are small enough to build on."""
        results = getattr(self, self.pick(ops))(x) or []
        results = [pair for pair in results if pair.array.size <= MAX_ELEMENTS and pair.array.ndim <= 5]
        self.pairs += results
        return results

    def program(self, steps):
        """A program's outputs, and its writes by name. Some writes chain updates to a stored tensor."""
        table = self.data(self.shape() or (4,))
        self.stored["table"] = table
        version = Pair(self.client.put("table", table), table)
        self.pairs += [version, self.source(self.data(self.shape()))]
        for _ in range(steps):
            if self.chance(0.25):
                version = (self.grow(version, UPDATES) or [version])[0]
            else:
                self.grow(
                    self.pick(self.pairs[-4:] if self.chance(0.7) else self.pairs),
                    [*self.ops, "op_where", "op_where", "op_expression"],
                )
        outputs = [self.pairs[-1], *(pair for pair in self.pairs if self.chance(0.2))]
        writes = {name: self.pick(self.pairs) for name in ("a", "b", "t1") if self.chance(0.3)}
        return outputs, writes | ({"table": version} if self.chance(0.8) else {})


class PatchBuilder(Builder):
    """Builds programs that make small updates to a table, and read small parts of each version."""

    def shape(self):
        return tuple(self.pick([1, 1, 2, 3]) for _ in range(self.pick([0, 1, 1, 2])))

    def op_gather_by_mask(self, x):
        if x.array.ndim:
            mask = coin(self.rng, x.array.shape[: self.pick([1, 2])], 0.03)
            return [Pair(self.value(x)[mask], x.array[mask])]

    def updated(self, version):
        return (self.grow(version, [*UPDATES, "op_scatter", "op_concat"]) or [version])[0]

    def reads(self, version):
        for _ in range(self.pick([0, 0, 1, 2])):
            version = (self.grow(version, VIEWS) or [version])[0]
        return [version] if self.chance(0.15) else self.grow(version, [*READS, "op_gather_by_mask"])

    def program(self, steps):
        self.stored["table"] = table = self.data(self.pick([(300,), (120, 7), (100, 16), (50, 6, 5)]))
        version, outputs = Pair(self.client.put("table", table), table), []
        for _ in range(steps):
            outputs += self.reads(version)
            version = self.updated(version) if self.chance(0.7) else version
        return [*outputs, *self.reads(version)], {"table": version} if self.chance(0.7) else {}


def assert_matches(got, pair, arithmetic):
    """Assert that `got` equals the pair's array bit for bit, but with `arithmetic`, ignore zeros' signs."""
    want = pair.array
    if arithmetic and want.dtype in FLOATS:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(reference.numbers(got), reference.numbers(want))
    else:
        assert_same(got, want)
