"""Concurrent clients get serialisable results, do not deadlock, and are unaffected by merged scans."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensorsift as ts
from tests.support.arrays import assert_same


def test_eight_clients_add_into_and_search_one_table(c):
    """Each commit adds 1 to 50 rows, appends a zero row and counts itself. A reader must see all three."""
    rows, rounds = 20_000, 40
    table, count = c.put("table", np.zeros((rows, 16), "f4")), c.put("count", [0])
    live = c.put("live", np.ones(rows, bool))

    def work(seed):
        rng, added = np.random.default_rng(seed), np.zeros(rows)
        with ts.connect(c.address) as client:
            for _ in range(rounds):
                at = rng.integers(rows, size=50)
                grown = ts.concat([ts.scatter(table, at, 1, reduce="add"), np.zeros((1, 16), "f4")])
                counted = ts.scatter(count, [0], 1, reduce="add")
                client.run(store={"table": grown, "count": counted, "live": ts.concat([live, [True]])})
                np.add.at(added, at, 1)
                best, column, commits = client.run(
                    ts.topk(ts.score(table, np.ones(16, "f4")), 3, mask=live)[0], table[:, -1], count[0]
                )
                assert (column.sum(), len(column)) == (50 * commits, rows + commits)
                assert_same(best, np.sort(column)[:-4:-1] * 16)
        return added

    with ThreadPoolExecutor(8) as threads:
        added = sum(threads.map(work, range(8)))
    assert (c.get("table")[:rows] == added[:, None]).all()
    assert c.get("count") == 8 * rounds


def test_writers_of_crossed_names_do_not_deadlock(c):
    c.run(store={"a": [1], "b": [2], "c": [3]})

    def swap(turn):
        x, y = [("a", "b"), ("c", "b"), ("c", "a")][turn % 3]
        c.run(store={x: c[y], y: c[x]}, timeout=60)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(swap, range(300)))
    assert sorted(c.run(ts.concat([c[name] for name in "abc"]))) == [1, 2, 3]


def test_searches_that_share_a_scan_get_the_bits_they_would_get_alone(c, rng):
    table = c.put("table", rng.standard_normal((200_000, 32), np.float32))
    masks = [None, c.put("live", rng.random(200_000) < 0.5), table[:, 0] > 0]
    searches = [
        ts.topk(
            ts.score(
                table,
                rng.standard_normal([(32,), (3, 32)][n % 5 == 0], np.float32),
                metric=["dot", "l2"][n % 7 == 0],
            ),
            1 + n % 11,
            largest=n % 13 > 0,
            mask=masks[n % 3],
        )
        for n in range(96)
    ]

    async def together():
        async with ts.aio.connect(c.address) as client:
            timing_out = [client.run(search, timeout=0.002 * n) for n, search in enumerate(searches[:20], 1)]
            answers = await asyncio.gather(*timing_out, *map(client.run, searches), return_exceptions=True)
            return answers[len(timing_out) :]

    for search, merged in zip(searches, asyncio.run(together()), strict=True):
        for got, alone in zip(merged, c.run(search), strict=True):
            assert_same(got, alone)
