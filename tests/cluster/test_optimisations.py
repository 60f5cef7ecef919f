"""Each of the cluster's optimisations is used where it applies, as its counter and the messages show.

The shards are simulated, with blocks of two rows: row `r` is on shard `r // 2 % 3`.
"""

import contextlib

import numpy as np
import pytest

import tensorsift as ts
from tensorsift_kernels import counters
from tensorsift_server.cluster.protocol import SHARD_CHUNK_BYTES
from tests.support import reference
from tests.support.arrays import assert_same
from tests.support.servers import wait_until

X = np.arange(42, dtype="f4").reshape(14, 3)
#: Too large for a unary reply. Each shard's part is six and a half chunks long.
LARGE = np.arange(39 * SHARD_CHUNK_BYTES // 8, dtype="u4").reshape(6, -1)


@pytest.fixture
def table(c):
    return c.put("t", X, sharded=True)


@contextlib.contextmanager
def counted(name, uses=1):
    """Assert that the block uses the optimisation exactly this often."""
    before = counters.OPTIMISATIONS.get(name, 0)
    yield
    assert counters.OPTIMISATIONS.get(name, 0) - before == uses


@contextlib.contextmanager
def sent(cluster, method, expected):
    """Assert how many messages of this method the block sends to each shard."""
    before = np.array([transport.sent[method] for transport in cluster.transports])
    yield
    assert ([transport.sent[method] for transport in cluster.transports] - before).tolist() == expected


def test_a_call_without_sharded_tensors_runs_as_on_a_single_server(c, table):
    unsharded = c.put("unsharded", X)
    with counted("cluster.local_call"):
        assert_same(c.run(unsharded[3]), X[3])
    with counted("cluster.local_call", 0):
        assert_same(c.run(table[3]), X[3])


def test_shards_search_by_their_shadows_through_a_boost(c, rng):
    table = c.put("t", rng.standard_normal((90_000, 64), "f4"), sharded=True)
    bias = c.put("bias", rng.standard_normal(90_000, "f4"), sharded=True)
    scores = ts.score(table, rng.standard_normal((2, 64))) * 0.5 + bias
    search, want = (
        ts.topk(scores, 5, exclude=[[0, 7]]),
        reference.topk(c.run(scores), 5, exclude=np.array([[0, 7]])),
    )
    built = counters.OPTIMISATIONS["derived.built"] + 3
    wait_until(lambda: c.run(*search) and counters.OPTIMISATIONS["derived.built"] == built, 200)
    with counted("shadow.used", 3):
        for got, expected in zip(c.run(*search), want, strict=True):
            assert_same(got, expected)


def test_a_large_upload_is_streamed_to_the_shards(c, simulated):
    with counted("cluster.upload.streamed"), sent(simulated, "upload_chunk", [7, 7, 7]):
        c.put("t", LARGE, sharded=True)
    with counted("cluster.upload.streamed", 0):
        c.put("unsharded", LARGE)


def test_a_large_download_is_streamed_with_prefetching(c, table):
    large = c.put("large", LARGE, sharded=True)
    with counted("cluster.download.streamed"), counted("cluster.reply.prefetch", 3 * 6):
        assert_same(c.run(large), LARGE)
    with counted("cluster.download.streamed", 0), counted("cluster.reply.prefetch", 0):
        assert_same(c.run(table), X)


def test_a_small_reply_takes_a_single_message(c, table):
    large = c.put("large", LARGE, sharded=True)
    with counted("cluster.reply.single_message", 3):
        assert_same(c.run(table), X)
    with counted("cluster.reply.single_message", 0):
        assert_same(c.run(large), LARGE)


def test_a_single_shard_is_awaited_without_a_task(c, table):
    with counted("cluster.await.single_shard", 2):  # Once for the reply, and once for its arrays.
        assert_same(c.run(table[3]), X[3])
    with counted("cluster.await.single_shard", 0):
        assert_same(c.run(table[1:3]), X[1:3])


@pytest.mark.parametrize(
    ("update", "prepares"),
    [
        (lambda t: ts.scatter(t, [0, 5], 1), [1, 0, 1]),
        (lambda t: ts.concat([t, X[:1]]), [0, 1, 0]),
        (lambda t: ts.where(t > 9, t, 0), [1, 1, 1]),
    ],
    ids=["scatter", "append", "every row"],
)
def test_an_unchanged_shard_is_left_out_of_the_commit(c, simulated, table, update, prepares):
    with (
        counted("cluster.commit.skipped_shard", prepares.count(0)),
        sent(simulated, "prepare", prepares),
        sent(simulated, "commit", prepares),
    ):
        c.put("t", update(table))
    assert_same(c.get("t"), c.run(update(X)))


@pytest.mark.parametrize(
    "select",
    [lambda t: ts.gather(t, [11, 0, 5]), lambda t: ts.gather_nd(t, [[4, 1], [7, 0]]), lambda t: t[4:8]],
    ids=["gather", "gather_nd", "slice"],
)
def test_indices_go_only_to_the_shards_that_hold_their_rows(c, simulated, table, select):
    with counted("cluster.gather.routed"), sent(simulated, "run", [1, 0, 1]):
        selection = c.run(select(table))
    assert_same(selection, c.run(select(c.put("unsharded", X))))


@pytest.mark.parametrize(("updates", "shared"), [(-X[0], 2), (-X[:3], 0)], ids=["one row", "a row each"])
def test_a_scatter_is_routed_and_sends_a_broadcast_update_once_to_a_shard(c, table, updates, shared):
    with counted("cluster.scatter.routed"), counted("cluster.scatter.shared_update", shared):
        c.put("t", ts.scatter(table, [0, 1, 5], updates))
    expected = X.copy()
    expected[[0, 1, 5]] = updates
    assert_same(c.get("t"), expected)


def test_topk_is_pushed_down_to_the_shards(c, simulated, table):
    with counted("cluster.topk.pushdown"), sent(simulated, "run", [1, 1, 1]):
        assert c.run(ts.topk(ts.score(table, [1, 2, 3]), 2).indices).tolist() == [13, 12]


def test_the_shards_slice_the_other_axes_before_a_fetch(c, table):
    with counted("cluster.slice.pushdown"):
        assert_same(c.run(table[2:9, 1:]), X[2:9, 1:])
    with counted("cluster.slice.pushdown", 0):
        assert_same(c.run(table[2:9]), X[2:9])


@pytest.mark.parametrize(("indices", "uses"), [([3, 8, 3], 1), ([3, 8, 4], 0)], ids=["repeated", "distinct"])
def test_embedding_bag_fetches_a_repeated_row_once(c, table, indices, uses):
    with counted("cluster.embedding_bag.deduplicated", uses):
        assert_same(c.run(ts.embedding_bag(table, indices, [0], mode="sum")), X[indices].sum(0)[None])


def test_a_cast_that_cannot_fail_skips_the_check_on_every_shard(c, simulated, table):
    with counted("cluster.cast.unchecked"), sent(simulated, "run", [1, 0, 0]):
        assert_same(c.run(ts.cast(table, "float64")[0]), X[0].astype("f8"))
    with counted("cluster.cast.unchecked", 0), sent(simulated, "run", [2, 1, 1]):
        assert_same(c.run(ts.cast(table, "uint8")[0]), X[0].astype("u1"))


def test_a_fill_that_is_only_stored_sharded_is_made_on_the_shards(c):
    with counted("cluster.full.on_shards"):
        c.put("t", ts.full(X.shape, 7, "int16"), sharded=True)
    assert_same(c.get("t"), np.full(X.shape, 7, "i2"))
    with counted("cluster.full.on_shards", 0):
        c.put("unsharded", ts.full(X.shape, 7, "int16"))
