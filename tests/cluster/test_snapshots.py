"""Commits pass long reads of sharded tensors, which keep their snapshots on the shards."""

import asyncio

import grpc
import numpy as np
import pytest

import tensorsift as ts
from tensorsift.v1 import service_pb2, service_pb2_grpc
from tensorsift_kernels import counters
from tests.cluster.simulated import SimulatedCluster
from tests.support import reference
from tests.support.arrays import assert_same
from tests.support.servers import wait_until

MIB = 1 << 20
RNG = np.random.default_rng(0)
X, QUERIES = (RNG.integers(-9, 10, (rows, 32)).astype("f4") for rows in (8000, 40))
IDS = np.arange(len(X)) * 10
T, STORED_IDS, NAMES = ts.Value("t"), ts.Value("ids"), ts.Value("names")


@pytest.fixture
def cluster():
    with SimulatedCluster(2, memory=96 * MIB) as started:
        started.client.put("t", X, sharded=True)
        started.client.put("ids", IDS, sharded=True)
        started.client.put("names", -IDS)
        yield started
        wait_until(lambda: not any(transport._shard._txns for transport in started.transports), 10)
        assert not any(
            transport._shard._participant.store.latches.readers for transport in started.transports
        )


@pytest.fixture
def stub(cluster):
    with grpc.insecure_channel(cluster.address) as channel:
        yield service_pb2_grpc.TensorServiceStub(channel)


def during(cluster, when, action, shard=0):
    """Run a blocking action when the shard next gets or answers a `run`, which waits for it."""
    cluster.transports[shard].traps["run", when] = lambda: asyncio.to_thread(action)


def search():
    best, at = ts.topk(ts.score(T, QUERIES), 5, mask=STORED_IDS > 99)
    return best, at, ts.gather(T, at), ts.gather(STORED_IDS, at), ts.gather(NAMES, at)


def check(found):
    best, at = reference.topk(QUERIES @ X.T, 5, 1, True, IDS > 99)
    for got, want in zip(found, [best, at, X[at], IDS[at], -IDS[at]], strict=True):
        np.testing.assert_array_equal(got, want)


def rewrite_the_best(c):
    at = np.unique(reference.topk(QUERIES @ X.T, 5, 1, True, None)[1])
    for value in 50, 60:
        store = {name: ts.scatter(c[name], at, value) for name in ("t", "ids", "names")}
        c.run(store=store, timeout=30)


CHANGES = {
    "update": rewrite_the_best,
    "shorten": lambda c: c.run(
        store={"t": ts.concat([T[:1000], X[::-1][:3000]]), "ids": STORED_IDS[:9]}, timeout=30
    ),
    "replace": lambda c: c.put("t", -X, sharded=True, timeout=30),
    "delete": lambda c: c.run(delete=["t", "ids", "names"], timeout=30),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_commit_passes_a_long_search_which_keeps_its_snapshot(cluster, when, change):
    c, before = cluster.client, counters.OPTIMISATIONS["cluster.snapshot.retained"]
    during(cluster, when, lambda: CHANGES[change](c))
    check(c.run(*search()))
    assert counters.OPTIMISATIONS["cluster.snapshot.retained"] == before + 2


def test_a_search_outlives_its_table_s_expiry(cluster):
    c = cluster.client
    c.put("t", T, ttl=0.5)
    shard = cluster.transports[0]._shard._participant.store
    during(cluster, "after", lambda: wait_until(lambda: not shard.catalogue.find("t")))
    check(c.run(*search()))


def test_a_search_whose_snapshot_a_shard_cannot_keep_is_repeated(cluster):
    c, transport = cluster.client, cluster.transports[1]

    async def refuse():
        raise ts.ResourceExhausted("MEMORY_FULL", "injected")

    transport.traps["retain", "before"] = refuse
    during(cluster, "after", lambda: c.put("t", ts.scatter(T, [1030], 99), timeout=30))
    at = ts.topk(ts.score(T, np.abs(QUERIES)), 1)[1]
    assert (c.run(ts.gather(T, ts.concat([at[0], [1030]]))) == 99).all()
    assert not transport.traps


def test_short_reads_pass_a_commit_that_waits_for_a_call_that_cannot_overlay(cluster):
    c, seen = cluster.client, []
    big = c.put("big", ts.full((5000, 1024), 1, "float32"), sharded=True)

    async def write_and_read():
        async with ts.aio.connect(cluster.address) as own:
            passed = counters.OPTIMISATIONS["latch.passed_commit"]
            seen.append(asyncio.create_task(asyncio.to_thread(c.put, "big", ts.scatter(big, [3], 0))))
            while counters.OPTIMISATIONS["latch.passed_commit"] == passed:
                seen.append(await own.run(big[3, 0], timeout=30))
            assert not seen[0].done()

    cluster.transports[0].traps["run", "after"] = write_and_read
    assert c.run(ts.nonzero(big == 0)).size == 0
    assert set(map(float, seen[1:])) == {1}
    wait_until(seen[0].done)
    assert c.run(big[3, 0]) == 0


def test_parts_of_four_fifths_of_their_budgets_are_never_copied(cluster, stub):
    c, length = cluster.client, 152 * 1024
    c.run(delete=["t", "ids"])
    c.put("t", ts.full((length, 256), 1, "float32"), sharded=True)
    request = service_pb2.RunStreamRequest(header={"outputs": [{"stored": "t"}]})
    replies = stub.RunStream(iter([request]))
    next(replies)
    added = ts.scatter(T, [5, 1030, -1], 2, reduce="add")
    assert c.run(added[[1030, 6, 5], 0], store={"t": added}).tolist() == [3, 1, 3]
    before = counters.OPTIMISATIONS["cluster.slice.truncated"]
    shorter = c.put("t", T[: ts.gather([length - 1500], 0)])
    assert (shorter.shape, shorter.device) == ((length - 1500, 256), "shards")
    assert counters.OPTIMISATIONS["cluster.slice.truncated"] == before + 1
    longer = ts.concat([T, np.full((2000, 256), 7, "f4")])
    assert_same(c.run(longer[-2001:-1999, 0], store={"t": longer}), np.float32([1, 7]))
    ones = sum(int((np.frombuffer(reply.chunk.data, "f4") == 1).sum()) for reply in replies)
    assert ones == length * 256


def test_first_rows_that_need_the_gateway_are_still_stored(cluster):
    c = cluster.client
    assert c.put("t", ts.scatter_nd(T[:3], [[0, 1]], 99)).device == "cpu"
    assert c.get("t")[:, 1].tolist() == [99, *X[1:3, 1]]
