"""What a shadow costs: its build and upkeep, tables that defeat it, and an approximate index beside it."""

import functools
import time
from collections.abc import Callable, Iterator

import faiss
import numpy as np

import tensorsift as ts
from benchmarks.data import Data
from benchmarks.record import Figure, Trial, figure
from benchmarks.runners import server
from benchmarks.search_tables import GAUSSIAN, WORDS, K, query_source, store_with_shadow, table_of
from benchmarks.timing import interleaved, race, timer
from tensorsift._shared.dtypes import Array

TABLE = ts.Value("table")
USELESS_GOAL, CALLS = 1.2, 32
RECALL, RECALL_QUERIES, LINKS, BUILD_DEPTH = 0.99, 512, 32, 100


def _replaced(rng: np.random.Generator, table: Array, row: Array | float) -> Array:
    return np.where(rng.random((len(table), 1)) < 0.3, np.float32(row), table)


#: Each makes a table from a Gaussian one, against queries that are near `toward`.
HARD_TABLES: dict[str, Callable[[np.random.Generator, Array, Array], Array]] = {
    "Far-apart clusters": lambda rng, x, toward: x + 100 * x[rng.integers(4, size=len(x))],
    "One dimension 1,000 times the rest": lambda rng, x, toward: x * np.float32([1000] + [1] * 127),
    "30% copies of the best row": lambda rng, x, toward: _replaced(rng, x, toward),
    "30% NaN rows": lambda rng, x, toward: _replaced(rng, x, np.nan),
    "Rows sorted by rising score": lambda rng, x, toward: x[(x @ toward).argsort()],
}


def trials() -> Iterator[Trial]:
    yield "upkeep", _upkeep
    yield "boosts", _boosts
    for name in HARD_TABLES:
        yield name, functools.partial(_hard_table, name)
    yield "HNSW", _hnsw


def _upkeep() -> list[Figure]:
    table, c, d = table_of(GAUSSIAN), server(), Data("upkeep")
    seconds = store_with_shadow(table)
    share, plain = c.stat("table").derived["search shadow"] / table.nbytes, c.put("plain", table)
    rows = d.values((100, table.shape[1]))
    writes = {
        "Updating": lambda t: ts.scatter(t, d.rng.integers(len(table), size=len(rows)), rows),
        "Appending": lambda t: ts.concat([t, rows]),
    }
    figures = [
        figure("Building it, after the first search", seconds * 1e3, "ms", None, "lower"),
        figure("Its memory", share, "of the table's", None, "lower"),
    ]
    for name, write in writes.items():
        calls = (
            (lambda write=write: c.put("table", write(TABLE))),
            lambda write=write: c.put("plain", write(plain)),
        )
        shadowed, without = interleaved(5, *(timer(call, 50) for call in calls))
        figures.append(
            figure(f"{name} 100 rows", shadowed / without, "times the time without it", None, "lower")
        )
    assert c.stat("table").derived, "a write dropped the shadow"
    c.run(delete=["table", "plain"])
    return figures


def _boosts() -> list[Figure]:
    table, c, d, new_queries = table_of(GAUSSIAN), server(), Data("boosts"), query_source(GAUSSIAN, 8)
    store_with_shadow(table)
    bias = c.put("bias", d.values(len(table)))
    seen = np.stack([np.arange(800) % 8, d.indices(800, len(table))], 1)
    searches = {
        "plain": lambda scores: ts.topk(scores, K),
        "with a scale and a stored bias": lambda scores: ts.topk(scores * 0.5 + bias, K),
        "that each exclude 100 rows": lambda scores: ts.topk(scores, K, exclude=seen),
    }
    times = race(
        {name: lambda of=of: c.run(of(ts.score(TABLE, new_queries()))) for name, of in searches.items()},
        {},
        1,
    )
    c.run(delete=["table", "bias"])
    plain = times.pop("plain")
    return [
        figure(f"8 queries {name}", ms / plain, "times a plain search's time", None, "lower")
        for name, ms in times.items()
    ]


def _hard_table(name: str) -> list[Figure]:
    """Total times of the first calls, so that those in which the shadow gives up count. A slice has none."""
    c, d = server(), Data(name)
    toward = d.values(128) * (np.arange(128) > 0)
    store_with_shadow(HARD_TABLES[name](d.rng, table_of(GAUSSIAN), toward))
    totals = np.zeros(2)
    for noise in d.values((CALLS, 128)):
        query, answers = (toward + noise / 100) * (toward != 0), []
        for side in d.rng.permutation(2):
            start = time.perf_counter()
            answers.append(c.run(ts.topk(ts.score((TABLE, TABLE[:])[side], query), K)))
            totals[side] += time.perf_counter() - start
        assert all(map(np.array_equal, *answers)), "the shadow changed a result"
    c.delete("table")
    return [
        figure(
            name, totals[0] / totals[1], "times the float scan's time", USELESS_GOAL, "lower", group="hard"
        )
    ]


def _hnsw() -> list[Figure]:
    """Faiss's graph index of the words, by cosine, at the least search depth that reaches the recall."""
    table, c, new_query = table_of(WORDS), server(), query_source(WORDS, 1)
    shadow_seconds, queries = store_with_shadow(table), query_source(WORDS, RECALL_QUERIES)()

    def search(queries: Array) -> Array:
        return c.run(ts.topk(ts.score(TABLE, queries, metric="cosine"), K).indices)

    index = faiss.IndexHNSWFlat(table.shape[1], LINKS, faiss.METRIC_INNER_PRODUCT)
    index.hnsw.efConstruction, start = BUILD_DEPTH, time.perf_counter()
    index.add(table / np.linalg.norm(table, axis=1, keepdims=True))
    build_seconds, exact = time.perf_counter() - start, search(queries)
    for step in range(8, 32):
        index.hnsw.efSearch = round(2 ** (step / 2))
        recall = float((index.search(queries, K)[1][:, None] == exact[..., None]).any(2).mean())
        if recall >= RECALL:
            break
    times = race({"exact": lambda: search(new_query()), "HNSW": lambda: index.search(new_query(), K)}, {}, 2)
    c.delete("table")
    rows = (
        (f"Faiss's HNSW, with `efSearch` of {index.hnsw.efSearch}", times["HNSW"], recall, build_seconds),
        ("tensorsift, a whole call", times["exact"], 1.0, shadow_seconds),
    )
    return [
        figure(name, ms, "ms", None, "lower", recall=found, build_seconds=seconds, group="hnsw")
        for name, ms, found, seconds in rows
    ]
