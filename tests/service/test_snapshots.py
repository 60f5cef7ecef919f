"""A reader sees one snapshot while commits patch its tensors in place, and the budget stays true.

The executor runs in this process, so that each test decides when a commit comes.
"""

import asyncio
import contextlib

import numpy as np
import pytest

import tensorsift as ts
from tensorsift_kernels import counters
from tensorsift_server.device import device, scheduler
from tensorsift_server.execute.transaction import Transaction
from tests.support import reference
from tests.support.arrays import DTYPES, assert_same
from tests.support.in_process import IN_PROCESS, STREAMED, InProcess
from tests.support.programs import Builder, Pair, PatchBuilder, assert_matches
from tests.support.servers import wait_until

MIB = 1 << 20
T = ts.Value("t")


@pytest.fixture
def backend(pytestconfig):
    return pytestconfig.getoption("backend")


@pytest.fixture
def local(backend):
    server = InProcess(backend)
    yield server
    assert not server.store.latches.readers
    server.allocator.trim()
    assert server.allocator.images == 0


@contextlib.contextmanager
def counted(name):
    """Assert that the block uses an optimisation."""
    before = counters.OPTIMISATIONS[name]
    yield
    assert counters.OPTIMISATIONS[name] > before


def update_at_random(local, rng, name, array, commits):
    """Commit chains of random updates, each made from the one before."""
    builder = PatchBuilder(rng, local, array.dtype, arithmetic=False)
    builder.source = lambda array: Pair(array, array)
    for _ in range(commits):
        builder.pairs.clear()
        new = builder.updated(builder.updated(Pair(ts.Value(name), array)))
        local.put(name, new.lazy)
        array = new.array
    assert_same(asyncio.run(local.run(ts.Value(name)))[0], array)


@pytest.mark.parametrize("kind", [Builder, PatchBuilder], ids=["any ops", "patches"])
@pytest.mark.parametrize("dtype", DTYPES[1::2], ids=str)
def test_any_program_reads_its_snapshot_through_images(local, backend, rng, kind, dtype):
    """Commits come both before the program runs, and before its outputs are read."""
    engine = local.executor.engine
    with counted("commit.before_images"):
        for turn in range(2 if backend == "ptx" else 12):
            builder = kind(rng, local, dtype)
            outputs, _ = builder.program(8)
            call = local.call([pair.lazy for pair in outputs], reply=STREAMED if turn % 2 else IN_PROCESS)
            transaction = Transaction(local.store, call)
            asyncio.run(transaction.lock())
            snapshot = transaction.take_snapshot()
            plan = asyncio.run(engine.plan(call, snapshot))
            transaction.reader.park()
            for name, array in builder.stored.items():
                update_at_random(local, rng, name, array, 4 if name == "table" else 1)
            result = transaction.make_result(
                asyncio.run(engine.run(call, plan, snapshot, transaction.reader))
            )
            transaction.unlock()
            update_at_random(local, rng, "table", asyncio.run(local.run(ts.Value("table")))[0], 2)
            for got, pair in zip(asyncio.run(local.read(result)), outputs, strict=True):
                assert_matches(got, pair, arithmetic=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[::-1, 1:],
        lambda x: x.T,
        lambda x: x[np.r_[3000:5000, 0:2500]],
    ],
    ids=["whole", "strided", "transposed", "regions"],
)
def test_a_download_keeps_its_snapshot_between_chunks(local, rng, view):
    x = rng.integers(1 << 30, size=(5000, 129), dtype="i4")
    local.put("t", x)

    async def write():
        rows = ts.scatter(T, rng.integers(4000, size=50), -1)
        await local.run(store={"t": ts.scatter_nd(T, rng.integers(129, size=(50, 2)) * [30, 1], -2)})
        await local.run(store={"t": rows[:-100]})
        await local.run(store={"t": ts.concat([T, ts.full((150, 129), -3, "int32")])})

    async def download():
        result = await local.executor.run(local.call([view(T)], reply=STREAMED))
        await write()
        return await local.read(result, write)

    with counted("commit.before_images"):
        assert_same(asyncio.run(download())[0], view(x))


def test_a_call_streams_what_it_stores_as_it_stored_it(local):
    x = np.arange(3000).reshape(-1, 3)
    local.put("t", x)
    longer, expected = ts.concat([ts.scatter(T, [1], -1), x[:2]]), np.concatenate([x, x[:2]])
    expected[1] = -1

    async def run():
        fresh = abs(T)
        result = await local.executor.run(local.call([T, longer, fresh], {"t": longer, "u": fresh}, STREAMED))
        await local.run(store={name: ts.scatter(ts.Value(name), [0, 1, -1], 7) for name in "tu"})
        return await local.read(result)

    for got, array in zip(asyncio.run(run()), [x, expected, x], strict=True):
        assert_same(got, array)


def test_a_row_is_saved_once_and_freed_with_its_last_reader(local):
    local.put("t", ts.full((64, 4096), 0, "uint8"))

    async def write(rows, value):
        await local.run(store={"t": ts.scatter(T, rows, value)})

    def saved_rows():
        local.allocator.trim()
        return local.allocator.images // 4096

    async def run():
        first = await local.executor.run(local.call([T]))
        for value in range(1, 20):
            await write([3, 9], value)
        assert saved_rows() == 2
        second, third = [await local.executor.run(local.call([T])) for _ in range(2)]
        await write([9, 20, 21], 50)  # Row 9 is new only to the later two, and they share all three.
        assert saved_rows() == 5
        assert not (await local.read(first))[0].any()
        assert saved_rows() == 3
        for result in second, third:
            assert (await local.read(result))[0][[3, 9, 20], 0].tolist() == [19, 19, 0]
        assert saved_rows() == 0

    asyncio.run(run())


def test_rows_that_were_cut_off_are_freed_when_their_readers_end():
    local = InProcess()
    local.put("t", ts.full((64, MIB), 1, "uint8"))

    async def run():
        result = await local.executor.run(local.call([T]))
        await local.run(store={"t": T[:10]})
        await local.store.maintain()
        assert local.allocator.retained < 11 * MIB < 64 * MIB < local.allocator.used
        assert (await local.read(result))[0].sum() == 64 * MIB
        del result
        await local.store.maintain()
        assert local.allocator.used < 11 * MIB
        await local.run(store={"t": ts.concat([T[:4], ts.full((3, MIB), 2, "uint8")])})
        assert local.allocator.used < 9 * MIB
        assert (await local.run(T[:, -1]))[0].tolist() == [1] * 4 + [2] * 3
        await local.run(store={"t": T[:0]})
        assert local.allocator.used < MIB

    with counted("allocator.shrunk"):
        asyncio.run(run())


BATCH, SMALL = np.ones((1000, 64), "f4"), ts.Value("small")


@pytest.mark.parametrize(
    ("output", "holds"),
    [
        (T, False),
        (T[ts.topk(ts.score(T, BATCH), 3, mask=SMALL[0, 0] > 0)[1]], False),
        (ts.topk(ts.score(T[:, :48], BATCH[:, :48]), 3)[1], True),
        (ts.topk(ts.score(SMALL, BATCH), 1, axis=0)[1], True),
        (ts.gather(T, np.arange(50_000) ** 2 % 999), True),
        (ts.nonzero(T > 0), True),
    ],
)
def test_a_call_that_would_hold_a_commit_up_says_so_before_it_starts(output, holds):
    """Otherwise it could pass a waiting commit, and a stream of such calls would starve it."""
    local = InProcess()
    local.put("t", ts.full((100_000, 64), 1, "float32"))
    local.put("small", T[:1000])
    snapshot = {entry.name: entry for entry in local.store.catalogue.listed()}
    plan = asyncio.run(local.executor.engine.plan(local.call([output]), snapshot))
    assert (plan.held_traffic > scheduler.EXPRESS_BYTES) == holds


MASKS = {
    "no mask": lambda live, queries: None,
    "stored mask": lambda live, queries: live,
    "computed mask": lambda live, queries: ~live,
    "a mask for each query": lambda live, queries: live & (queries[:, :1] > 0),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("queries", [2, 70], ids=["shared scans", "scans of their own"])
def test_searches_equal_their_snapshots_while_commits_pass_them(
    local, backend, rng, monkeypatch, queries, mask
):
    """Scores are whole numbers with many ties, and each commit rewrites some of the best rows."""
    monkeypatch.setattr(scheduler, "SHORT_SLICE_SECONDS", 0)
    if backend != "cpu":  # Make small scans long jobs, of several slabs.
        local.pool.devices[0].backend.slab_bytes = 1
        for module in scheduler, device:
            monkeypatch.setattr(module, "EXPRESS_BYTES", MIB // 4)
    length = 2500 if backend == "ptx" else 140_000 if queries == 2 else 30_000
    shape = (length, 56 if backend == "ptx" and queries == 2 else 8 if backend == "ptx" else 32)
    table, live = rng.integers(-3, 4, shape).astype("f4"), rng.random(length) < 0.5
    versions = [(table, live)]
    asyncio.run(local.run(store={"t": table, "live": live, "version": [0]}))
    stored, version, busy = ts.Value("live"), ts.Value("version"), rng.integers(length - 200, size=60)

    async def write():
        table, live = (array.copy() for array in versions[-1])
        at, rows = rng.choice(busy, 9, replace=False), rng.integers(-9, 10, (12, shape[1])).astype("f4")
        table[at], live[at[:4]], kept = rows[:9], ~live[at[:4]], length - rng.integers(9)
        flags = ts.scatter(stored, at[:4], live[at[:4]])
        versions.append((np.concatenate([table[:kept], rows[9:]]), np.concatenate([live[:kept], [True] * 3])))
        store = {"t": ts.concat([ts.scatter(T, at, table[at])[:kept], rows[9:]])}
        store["live"] = ts.concat([flags[:kept], [True] * 3])
        await local.run(store=store | {"version": ts.scatter(version, [0], 1, reduce="add")})

    async def search(turn):
        batch, k = rng.integers(-3, 4, (queries, shape[1])).astype("f4"), 1 + 7 * turn
        metric, largest = ("l2", False) if turn == 3 else ("dot", True)
        best, at = ts.topk(
            ts.score(T, batch, metric=metric), k, largest=largest, mask=MASKS[mask](stored, batch)
        )
        await asyncio.sleep(turn / 500)
        return batch, k, metric, await local.run(best, at, ts.gather(T, at, fill=0), version[0])

    async def run():
        found, before = [], counters.OPTIMISATIONS["scan.rescored_rows"]
        while counters.OPTIMISATIONS["scan.rescored_rows"] == before:  # A commit must have passed a scan.
            searches = asyncio.gather(*map(search, range(4)))
            while not searches.done():
                await write()
                await asyncio.sleep(0)
            found += await searches
        return found

    for batch, k, metric, (best, at, rows, seen) in asyncio.run(asyncio.wait_for(run(), 200)):
        table, live = versions[seen]
        scores = batch @ table.T
        if metric == "l2":
            scores = (batch**2).sum(1)[:, None] + (table**2).sum(1) - 2 * scores
        values, indices = reference.topk(scores, k, 1, metric == "dot", MASKS[mask](live, batch))
        np.testing.assert_array_equal(at, indices)
        np.testing.assert_array_equal(best, values)
        np.testing.assert_array_equal(rows, np.where((at < len(table))[..., None], table[at % len(table)], 0))


@pytest.mark.usefixtures("no_collections")
def test_a_cancelled_search_returns_its_memory():
    local, queries = InProcess(), np.ones((64, 64), "f4")
    asyncio.run(local.run(store={"t": ts.full((1 << 19, 64), 1, "float32")}))
    before = local.allocator.used

    async def cancel_midway():
        search = asyncio.create_task(local.run(*ts.topk(ts.score(T, queries), 10)))
        while len(asyncio.all_tasks()) < 3:  # The scan has a task of its own.
            assert not search.done()
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        search.cancel()
        await asyncio.wait([search])
        assert search.cancelled()

    asyncio.run(cancel_midway())
    wait_until(lambda: local.allocator.used == before, 10)
