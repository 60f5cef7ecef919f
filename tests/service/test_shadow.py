"""The shadow of a stored table gives the float scan's results, whatever happens to the table."""

import asyncio

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tensorsift as ts
from tensorsift_kernels.counters import OPTIMISATIONS
from tensorsift_server.device import scheduler
from tensorsift_server.device.allocator import Evictable
from tensorsift_server.execute.transaction import Transaction
from tensorsift_server.ir.search_shadow import SearchShadow
from tests.support import reference
from tests.support.arrays import assert_same, moderate
from tests.support.in_process import InProcess, in_event_loop
from tests.support.metrics import growth, scrape, total
from tests.support.servers import wait_until

N, D = 30_000, 64
T, BIAS, TAGS = ts.Value("t"), ts.Value("bias"), ts.Value("tags")
QUERY = np.ones(D, "f4")


def counting():
    """A function that gives a counter's growth from now on."""
    before = OPTIMISATIONS.copy()
    return lambda name: OPTIMISATIONS[name] - before[name]


def shadow_of(local):
    return local.store.catalogue.get("t").ready(SearchShadow)


async def shadowed(table, **others):
    local = InProcess()
    await local.run(store={"t": table, **others})
    await local.run(*ts.topk(ts.score(T, QUERY), 1))
    while not shadow_of(local):
        await asyncio.sleep(0.001)
    return local


async def check(local, queries, metric="dot", k=10):
    """Compare a search with the ranking of all the scores, which no shadow has a part in."""
    scores, largest = ts.score(T, queries, metric=metric), metric != "l2"
    want = await local.run(*ts.topk(scores, k, largest=largest), scores)
    for got, expected in zip(await local.run(*ts.topk(scores, k, largest=largest)), want, strict=False):
        assert_same(got, expected)


def random_change(rng, n, new):
    """The table's next value, in which the `new` rows or their elements appear, and how many rows change."""
    rows = rng.choice(n - len(new), len(new), replace=False)
    elements = np.stack([rows, rng.integers(D, size=len(new))], 1)
    changes = [
        (ts.scatter(T, rows, new), len(new)),
        (ts.scatter(T, rows, new, reduce="add"), len(new)),
        (ts.scatter_nd(T, elements, new[:, 0] * 8), len(new)),
        (ts.concat([T, new]), len(new)),
        (ts.scatter(T, rows, T[-len(new) :])[: n - len(new)], len(new)),
        (T[: n - len(new)], 0),
    ]
    return changes[rng.integers(len(changes))]


@pytest.mark.parametrize("dtype", ["float32", "float16", bfloat16])
@in_event_loop
async def test_a_commit_encodes_only_its_rows(rng, dtype):
    local = await shadowed(rng.standard_normal((N, D), "f4").astype(dtype))
    counted, changed = counting(), 0
    for turn in range(24):
        new = (rng.standard_normal((rng.integers(1, 40), D)) * 2).astype(dtype)
        value, count = random_change(rng, local.store.catalogue.get("t").view.shape[0], new)
        await local.run(store={"t": value})
        await check(local, new[:3].astype("f4"), ["dot", "cosine", "l2"][turn % 3], 3)
        changed += count
    assert [counted(name) for name in ("shadow.used", "shadow.encoded_rows", "derived.built")] == [
        24,
        changed,
        0,
    ]


@in_event_loop
async def test_it_grows_in_place_and_goes_with_its_table(rng):
    local, counted = await shadowed(rng.standard_normal((N, D), "f4")), counting()
    for _ in range(6):
        await local.run(store={"t": ts.concat([T, new := rng.standard_normal((N // 2, D), "f4")])})
        await check(local, new[-2:])
    assert (counted("shadow.used"), counted("derived.built")) == (6, 0)
    assert local.allocator.derived == shadow_of(local).memory.buffer.capacity >= 4 * N * D
    await local.run(store={"t": T[:1000]})
    local.allocator.trim()
    assert local.allocator.derived == 0


@in_event_loop
async def test_an_eviction_during_a_commit_is_not_undone(rng, monkeypatch):
    local = await shadowed(rng.standard_normal((N, D), "f4"))
    shadow, lengthened = shadow_of(local), Evictable.lengthened
    monkeypatch.setattr(Evictable, "lengthened", lambda *given: shadow.evict() or lengthened(*given))
    await local.run(store={"t": ts.concat([T, ts.full((100, D), 9, "float32")])})
    assert not shadow_of(local)


@pytest.mark.parametrize(
    "replace",
    [lambda: T[::-1], lambda: ts.reshape(T, (-1, 2 * D)), lambda: ts.cast(T, "float64"), lambda: T * -1],
    ids=["order", "shape", "dtype", "values"],
)
@in_event_loop
async def test_a_replacement_does_not_use_the_old_shadow(rng, replace):
    local, counted = await shadowed(rng.standard_normal((N, D), "f4")), counting()
    await local.run(store={"t": replace()})
    await check(local, rng.standard_normal(local.store.catalogue.get("t").view.shape[1]))
    assert not counted("shadow.used")


@in_event_loop
async def test_searches_and_commits_pass_a_build(rng):
    local, commits = InProcess(), 0
    local.executor.engine.builder.step_bytes = 50_000
    while commits < 5:  # A whole build may pass while one call waits for a compile.
        await local.run(store={"t": rng.standard_normal((N, D), "f4")})
        counted, seen, commits = counting(), [QUERY[None]], 0
        while not shadow_of(local):
            await check(local, seen[-1][:1])
            entry, new = local.store.catalogue.get("t"), rng.standard_normal((5, D), "f4") * 2
            commits, seen = commits + bool(entry.derived), [*seen, new]
            await local.run(store={"t": random_change(rng, entry.view.shape[0], new)[0]})
        await check(local, np.concatenate(seen), k=2)
        assert (counted("derived.built"), counted("shadow.gave_up")) == (1, 0)
        assert 0 < counted("shadow.used") <= 2


@in_event_loop
async def test_a_useless_shadow_is_tried_ever_more_rarely(rng):
    table = rng.standard_normal((N, D), "f4")
    table[::2] = QUERY
    local, counted = await shadowed(table), counting()
    for _ in range(2 + 4 + 8):
        await check(local, QUERY)
    assert [counted(f"shadow.{name}") for name in ("used", "gave_up", "backed_off")] == [0, 3, 11]
    await check(local, -QUERY)
    await check(local, -QUERY)
    assert counted("shadow.used") == 2


@pytest.mark.parametrize("offset", [0, 50])
@in_event_loop
async def test_it_is_built_again_only_if_the_rows_drift_from_its_centre(rng, offset):
    local, counted = await shadowed(rng.standard_normal((N, D), "f4")), counting()
    for rows in np.split(np.arange(N), 10):
        await local.run(store={"t": ts.scatter(T, rows, rng.standard_normal((len(rows), D), "f4") + offset)})
    await check(local, QUERY)
    while not (shadow := shadow_of(local)) or shadow.is_worn:
        await asyncio.sleep(0.001)
    counted_since = counting()
    await check(local, QUERY + offset, "l2")
    assert (counted("derived.built"), counted_since("shadow.used")) == (bool(offset), 1)


@pytest.mark.parametrize("copies", [False, True], ids=["patched", "copied"])
@in_event_loop
async def test_a_call_that_a_commit_has_overtaken_finds_its_own_snapshot(rng, monkeypatch, copies):
    table = rng.standard_normal((N, D), "f4")
    local, search = await shadowed(table), ts.topk(ts.score(T, QUERY), 5)
    want, counted = await local.run(*search), counting()
    transaction, engine = Transaction(local.store, call := local.call(search)), local.executor.engine
    batcher = engine._batchers[local.pool.host]
    scan = batcher.run

    async def scan_after_commits(queued):
        queued.reader.park()
        if copies:
            monkeypatch.setattr(local.pool.host.backend, "resize", lambda *_: False)
            await local.run(store={"t": ts.concat([T, table[:3000]])})
        await local.run(store={"t": ts.scatter(T, [*want[1][:3], 7], np.float32([[-1], [-1], [-1], [9]]))})
        assert shadow_of(local)
        await scan(queued)

    monkeypatch.setattr(batcher, "run", scan_after_commits)
    await transaction.lock()
    snapshot = transaction.take_snapshot()
    outcome = await engine.run(call, await engine.plan(call, snapshot), snapshot, transaction.reader)
    result = transaction.make_result(outcome)
    transaction.unlock()
    for got, expected in zip(await local.read(result), want, strict=True):
        assert_same(got, expected)
    assert counted("shadow.used") == (not copies)


@in_event_loop
async def test_callers_share_a_scan_whatever_their_filters_while_commits_pass(rng, monkeypatch):
    """Scores are whole numbers, and each commit changes some of the best rows, with their biases and tags."""
    monkeypatch.setattr(scheduler, "SHORT_SLICE_SECONDS", 0)
    n = 3 * N
    versions = [(moderate(rng, "f4", (n, D)), moderate(rng, "f4", n), rng.integers(4, size=n))]
    local = await shadowed(versions[0][0], bias=versions[0][1], tags=versions[0][2], version=[0])
    version, busy, counted = ts.Value("version"), rng.integers(n, size=60), counting()

    async def write():
        at = rng.choice(np.unique(busy), 9, replace=False)
        new = moderate(rng, "f4", (9, D)) * 3, moderate(rng, "f4", 9) * 100, rng.integers(4, size=9)
        versions.append((at, *new))
        names = "t", "bias", "tags"
        store = {name: ts.scatter(ts.Value(name), at, rows) for name, rows in zip(names, new, strict=True)}
        await local.run(store=store | {"version": ts.scatter(version, [0], 1, reduce="add")})

    def ranking(topk, turn, scores, bias, tags):
        scores = [scores, scores * 2 + bias, scores * 0.25 - bias][turn % 3]
        exclude = np.stack([np.arange(30) % 2, busy[:30]], 1) if turn % 5 < 2 else None
        return topk(scores, 3 + turn, mask=tags != turn % 4 if turn % 7 else None, exclude=exclude)

    async def search(turn):
        queries = moderate(rng, "f4", (2, D))
        return (
            turn,
            queries,
            await local.run(*ranking(ts.topk, turn, ts.score(T, queries), BIAS, TAGS), version[0]),
        )

    found = []
    while not (counted("scan.rescored_rows") and counted("scan.merged") >= 8):
        searches = asyncio.gather(*map(search, range(12)))
        while not searches.done():
            await write()
            await asyncio.sleep(0)
        found += await searches
    (table, bias, tags), applied = versions[0], 0
    for turn, queries, (*got, seen) in sorted(found, key=lambda answer: answer[2][2]):
        for at, *new in versions[applied + 1 : seen + 1]:
            table[at], bias[at], tags[at] = new
        applied, want = seen, ranking(reference.topk, turn, queries @ table.T, bias, tags)
        np.testing.assert_equal(got, want)
    assert 0 < counted("shadow.used") < len(found)
    assert not counted("shadow.gave_up")


@pytest.mark.parametrize(("one_in", "merged"), [(2, 31), (200, 0)], ids=["dense", "sparse"])
@in_event_loop
async def test_only_sparse_masks_keep_scans_apart(rng, one_in, merged):
    local = await shadowed(rng.standard_normal((N, D), "f4"), tags=np.arange(N, dtype="i2") % one_in)
    local.pool.host.runs_inline, counted = True, counting()  # So every call queues before a scan starts.
    await asyncio.gather(*(local.run(*ts.topk(ts.score(T, QUERY), 3, mask=i % 2 == TAGS)) for i in range(31)))
    assert (counted("scan.merged"), counted("shadow.used")) == (merged, bool(merged))


def test_a_server_shows_the_shadow_and_gives_it_up_for_memory(serve, rng):
    server = serve("--memory", "32MiB", "--metrics-listen", "127.0.0.1:0")
    c, search = server.client, ts.topk(ts.score(T, QUERY), 5)
    c.put("t", rng.standard_normal((N, D), "f4"))
    assert "by a scan until the search shadow of 't' is built" in str(c.explain(*search))
    want = c.run(*search)

    def uses():
        counted = growth(server, lambda: np.testing.assert_equal(c.run(*search), want))
        return counted("tensorsift_optimisations_total", name="shadow.used")

    wait_until(uses, 200)
    assert "by the search shadow of 't'" in str(c.explain(*search))
    assert c.stat("t").derived == {
        "search shadow": total(scrape(server), "tensorsift_memory_bytes", use="derived")
    }
    c.put("large", ts.full((21 << 20,), 1, "uint8"))
    assert (uses(), uses(), c.stat("t").derived) == (0, 0, {})
    c.delete("large")
    wait_until(uses)
    server.check_log()
