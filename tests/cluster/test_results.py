"""Sharded tensors give a single server's results. The shards are simulated, with blocks of two rows."""

import collections
import re

import numpy as np
import pytest

import tensorsift as ts
from tensorsift_server.cluster.partitioning import Partitioning
from tests.cluster.sharded import (
    ALWAYS_SHARDED_OPS,
    check_case,
    check_each_op,
    check_program,
    with_sharded_data,
)
from tests.support.arrays import DTYPES, FLOATS, assert_same, awkward
from tests.support.cases import CASES
from tests.support.refusals import REFUSED

#: No rows, empty shards, uneven shards, and several rounds of blocks.
ROWS = [0, 1, 3, 5, 7, 12, 17, 31]
X = np.arange(42, dtype="f4").reshape(14, 3)


def test_the_partitioning_is_the_documented_one():
    rows, partitioning = np.arange(10_000), Partitioning(3)
    routes = partitioning.route(rows)
    for shard in range(3):
        shard_rows = rows[rows // 1024 % 3 == shard]
        assert_same(partitioning.rows(shard, 0, len(rows)), shard_rows)
        assert_same(routes[shard][0], shard_rows)
        assert_same(routes[shard][1], np.arange(len(shard_rows)))


@pytest.mark.parametrize("arithmetic", [False, True], ids=["any bits", "whole numbers"])
def test_each_op(c, rng, arithmetic):
    ran = collections.Counter()
    for dtype in [*DTYPES, *FLOATS * 3]:
        ran += check_each_op(c, rng, dtype, arithmetic, ROWS)
    assert set(ran) >= {*ALWAYS_SHARDED_OPS, "scatter", "concat", "index_of", "cumsum"} - (
        {"score", "embedding_bag"} if not arithmetic else set()
    )


@pytest.mark.parametrize("arithmetic", [False, True], ids=["any bits", "whole numbers"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_programs(c, rng, dtype, arithmetic):
    assert sum(check_program(c, rng, dtype, arithmetic, ROWS) for _ in range(8)) >= 4


@pytest.mark.parametrize("name", CASES)
def test_case(c, name):
    check_case(c, *CASES[name])


@pytest.mark.parametrize(("program", "reason", "words"), REFUSED, ids=[case[1] for case in REFUSED])
def test_bad_programs_are_refused_for_the_same_reason(c, program, reason, words):
    with pytest.raises((ts.InvalidArgument, ts.Unimplemented)) as caught:
        c.run(with_sharded_data(c, program))
    assert caught.value.reason in (reason, "NO_SHARDED_FORM")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_sums_have_a_single_servers_bits(c, rng, dtype):
    x, queries = rng.normal(size=(40, 19)).astype(dtype), rng.normal(size=(3, 19))
    at, mask = rng.integers(-40, 40, 200), rng.random(40) < 0.5

    def results(table):
        return c.run(
            *ts.topk(ts.score(table, queries, metric="cosine"), 7, mask=mask),
            ts.embedding_bag(table, at % 40, [0, 0, 90], mode="mean"),
            ts.embedding_bag(table, np.maximum(at, -1), [0, 0, 90], mode="mean", padding_idx=-1),
            ts.scatter(table, at, x[at[::-1]], reduce="add"),
            ts.score(ts.gather(table, at[:60].reshape(3, 20)), queries),
            ts.sum(table, 1),
            ts.cumsum(table, 1),
        )

    for got, want in zip(results(c.put("t", x, sharded=True)), results(x), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize(
    "bad",
    [
        lambda t: ts.gather(t, [[0, 1], [14, 2]]),
        lambda t: ts.gather(t, np.uint64([2**64 - 1])),
        lambda t: ts.gather(t, [3], axis=1),
        lambda t: ts.gather_nd(t, [[0, 0], [13, 3]]),
        lambda t: ts.scatter(t, [0, -15], 1),
        lambda t: ts.embedding_bag(t, [14], [0]),
        lambda t: ts.embedding_bag(t, [0, -1], [0]),
        lambda t: ts.score(t, [0, np.inf, 0]),
        lambda t: t[[True, False]],
        lambda t: ts.topk(t, 1, exclude=[[0, 0], [14, 0]]),
        lambda t: ts.gather_ragged(t, [0, 13], [2, 2]),
        lambda t: ts.max(t[:, :0]),
        lambda t: ts.score(ts.gather(t, [[0, 14]]), [[1, 2, 3]]),
        lambda t: ts.embedding_bag(t, [13], [0, 5]),
        lambda t: ts.topk(t, ts.gather([15], 0), 0),
    ],
)
def test_errors_are_word_for_word_a_single_servers(c, bad):
    messages = []
    for sharded in (False, True):
        with pytest.raises(ts.InvalidArgument) as caught:
            c.run(bad(c.put("t", X, sharded=sharded)))
        messages.append((caught.value.reason, str(caught.value)))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_rows_that_are_not_finite_come_last(c, metric):
    x = X.copy()
    x[[0, 3, 13], [1, 0, 2]] = np.nan, np.inf, -np.inf
    scores = ts.score(c.put("t", x, sharded=True), [1, 2, 3], metric=metric)
    assert c.run(ts.topk(scores, 14, largest=metric != "l2").indices)[-3:].tolist() == [0, 3, 13]


def test_a_sum_over_the_shards_is_rounded_once(c):
    x = np.float16([60000, 60000, 1, 0, -60000, -60000])
    assert_same(c.run(ts.sum(c.put("t", x, sharded=True))), np.float16(1))


def test_masks_and_indices_are_subscripts(c):
    table, year = c.put("t", X, sharded=True), c.put("year", np.arange(14) % 5, sharded=True)
    for subscripted in (
        lambda t, y: t[y > 2],
        lambda t, y: t[y > 9],
        lambda t, y: t[t > 30],
        lambda t, y: t[X[:, 0] > 20],
        lambda t, y: t[X % 4 == 0],
        lambda t, y: t[[13, 0], 1:],
    ):
        assert_same(c.run(subscripted(table, year)), subscripted(X, np.arange(14) % 5))
    assert_same(c.run(c.put("whole", X)[year > 2]), X[np.arange(14) % 5 > 2])


def test_a_cast_fails_for_rows_that_nothing_selects(c):
    table = c.put("t", np.int32([0, 1, 2, 3, 300]), sharded=True)
    with pytest.raises(ts.InvalidArgument, match=r"node 0 \(cast\) on shard 2.* is 300"):
        c.run(ts.gather(ts.cast(table, "uint8"), [0]))


@pytest.mark.parametrize(
    "unsupported",
    [
        lambda t: ts.reshape(t, -1),
        lambda t: ts.concat([t, t]),
        lambda t: ts.concat([X, t]),
        lambda t: ts.scatter(t, [0], 1, axis=1),
        lambda t: ts.scatter_nd(t, [[0, 0]], 1),
        lambda t: ts.score(t, t),
        lambda t: ts.transpose(t),
        lambda t: ts.cumsum(t),
        lambda t: ts.isin(t, t),
        lambda t: ts.where_grad(True, t, X.shape, ())[0],
    ],
)
def test_what_has_no_sharding_rule_is_refused(c, unsupported):
    table = c.put("t", X, sharded=True)
    for method in (c.run, c.explain):
        with pytest.raises(ts.Unimplemented, match="has no sharded form"):
            method(store={"t": unsupported(table)})
    assert c.stat("t").etag == table.etag


def test_results_stay_sharded(c):
    table = c.put("t", X, sharded=True)
    assert (table.device, table.shape, table.dtype) == ("shards", X.shape, X.dtype)
    assert c.put("u", ts.where(table > 9, table, 0)).device == "shards"
    assert c.put("t", ts.concat([table, X])).shape == (28, 3)
    assert c.put("rows", ts.gather(table, [1, 20])).device == "cpu"
    assert c.put("scalar", 5, sharded=True).device == "cpu"
    assert c.put("u", X).device == "cpu"
    assert [(handle.name, handle.device) for handle in c.list("t")] == [("t", "shards")]


def test_explain_says_what_runs_on_the_shards(c):
    table, year = c.put("t", X, sharded=True), c.put("year", np.arange(14), sharded=True)
    _, at = ts.topk(ts.score(table, [1, 2, 3]), 4, mask=year > 3)
    plan = c.explain(ts.gather(np.arange(14), at))
    lines = dict(re.findall(r"\((\w+)\): .*? (on the .*)", plan.text))
    assert lines["score"].startswith("on the shards")
    assert lines["compare"].startswith("on the shards")
    assert lines["topk"] == "on the gateway, merged from each shard's best"
    assert lines["gather"] == "on the gateway"
    assert plan.outputs == [(np.int64, (None,))]


@pytest.mark.parametrize("shape", [(700, 1501), (3, 1_100_000), (4000, 1000)])
def test_large_tensors_stream_both_ways(c, rng, shape):
    x = awkward(rng, "f2", shape)
    table = c.put("t", x, sharded=True)
    assert_same(c.get("t"), x)
    before, row = c.run(table, table[-1], store={"t": ts.scatter(table, [0, -1], x[1])})
    assert_same(before, x)
    assert_same(row, x[-1])
    assert_same(c.run(table[:, :3])[[0, -1]], x[[1, 1], :3])
