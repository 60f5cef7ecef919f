"""Random programs and fixed cases on sharded operands, checked against NumPy."""

import collections
import copy
import re

import numpy as np

import tensorsift as ts
from tensorsift._values import Input
from tests.support.arrays import assert_same
from tests.support.programs import Builder, Pair, assert_matches

#: The ops that work on the rows of a sharded table, whatever their other arguments.
ALWAYS_SHARDED_OPS = (
    "gather",
    "gather_nd",
    "topk",
    "cond_take",
    "nonzero",
    "where",
    "compare",
    "embedding_bag",
    "score",
    "binary",
    "unary",
    "reduction",
    "size",
    "isin",
    "gather_ragged",
)


class ShardedBuilder(Builder):
    """A builder of random programs whose tables are sharded, with row counts drawn from `rows`."""

    def __init__(self, rng, client, dtype, arithmetic, rows):
        super().__init__(rng, client, dtype, arithmetic)
        self.rows = rows

    def table(self):
        columns = [self.pick([0, 1, 2, 2, 3, 3]) for _ in range(self.pick([0, 1, 1, 1, 2]))]
        return self.store_sharded(f"table{len(self.stored)}", self.data((self.pick(self.rows), *columns)))

    def store_sharded(self, name, array):
        self.stored[name] = array
        return Pair(self.client.put(name, array, sharded=True), array)

    def like(self, shape, dtype, exact=False):
        if shape and shape[0] > 1 and self.chance(0.2):
            return self.store_sharded(f"column{len(self.stored)}", self.data(shape, dtype))
        return super().like(shape, dtype, exact)

    def indices(self, extents, shape):
        if np.max(extents, initial=0) <= 127:
            return super().indices(extents, shape)
        return self.source(np.asarray(self.rng.integers(-np.asarray(extents), extents, shape)))

    def grow(self, x, ops):
        """Add a random op, unless `explain` says that no sharding rule covers it."""
        before = len(self.pairs)
        results = super().grow(x, ops)
        try:
            self.client.explain([pair.lazy for pair in self.pairs[before:]])
        except ts.Unimplemented as error:
            if error.reason != "NO_SHARDED_FORM":
                raise
            self.pairs[before:] = results = []
        return results

    def program(self, steps):
        version = self.table()
        name = version.lazy.name
        self.pairs.append(version)
        for _ in range(steps):
            if self.chance(0.25):
                version = (self.grow(version, ["op_scatter", "op_concat"]) or [version])[0]
            else:
                self.grow(self.pick(self.pairs[-3:]) if self.chance() else version, self.ops)
        outputs = [self.pairs[-1], *(pair for pair in self.pairs if self.chance(0.4))]
        return outputs, {name: version} | {other: self.pick(self.pairs) for other in "ab" if self.chance(0.3)}


def check_each_op(c, rng, dtype, arithmetic, rows):
    """Run each op once on a random table, and return a count of the ops that were not refused."""
    builder, ran = ShardedBuilder(rng, c, dtype, arithmetic, rows), collections.Counter()
    for op in builder.ops:
        name = op.removeprefix("op_")
        for _ in range(5 if name in ALWAYS_SHARDED_OPS else 1):  # A table's shape may not suit the op.
            builder.pairs.clear()
            if pairs := builder.grow(builder.table(), [op]):
                for got, pair in zip(c.run([pair.lazy for pair in pairs]), pairs, strict=True):
                    assert_matches(got, pair, arithmetic)
                ran[name] += 1
                break
    return ran


def check_program(c, rng, dtype, arithmetic, rows):
    """Run a random program, and return whether it ran. A refused program must have changed nothing."""
    builder = ShardedBuilder(rng, c, dtype, arithmetic, rows)
    outputs, writes = builder.program(10)
    lazy, store = [pair.lazy for pair in outputs], {name: pair.lazy for name, pair in writes.items()}
    try:
        got = c.run(lazy, store=store)
    except ts.Unimplemented as error:
        if error.reason != "NO_SHARDED_FORM":
            raise
        got = outputs = []
        writes = {}
    for array, pair in zip(got, outputs, strict=True):
        assert_matches(array, pair, arithmetic)
    for name, array in c.run({name: c[name] for name in [*builder.stored, *writes]}).items():
        if name in writes:
            assert_matches(array, writes[name], arithmetic)
        else:
            assert_same(array, builder.stored[name])
    return bool(got)


def check_case(c, program, expected):
    """Run a conformance case on sharded data. Only an op outside `ALWAYS_SHARDED_OPS` may be refused."""
    try:
        got = c.run(with_sharded_data(c, program))
    except ts.Unimplemented as error:
        if re.match(r"node \d+ \((\w+)\)", str(error))[1] in ALWAYS_SHARDED_OPS:
            raise
        return
    for array, wanted in zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]:
        assert_same(array, wanted)


def with_sharded_data(c, program):
    """The program, with the first operand of each op stored on the shards if it is an array that has rows."""
    copies = {}

    def rebuild(source):
        if not isinstance(source, tuple):
            return source
        node, result = source
        if node not in copies:
            operands = list(map(rebuild, node.operands))
            if (
                isinstance(first := next(iter(operands), None), Input)
                and first.array.ndim
                and _keeps_dtype(node, first)
            ):
                operands[0] = c.put(f"operand{len(c.list('operand'))}", first.array, sharded=True).name
            copies[node] = copy.copy(node)
            copies[node].operands = operands
        return copies[node], result

    values = program if isinstance(program, tuple) else (program,)
    sharded = tuple(ts.Value(rebuild(value._source)) for value in values)
    return sharded if isinstance(program, tuple) else sharded[0]


def _keeps_dtype(node, first):
    """Whether storing the operand is safe: a stored literal gets NumPy's dtype, not its role's."""
    return not first.literal or node.roles[0] != "condition" or first.array.dtype == bool
