"""Requests of a table of a million rows, against a small table, the same program by hand, and databases."""

import contextlib
import functools
import hashlib
import operator
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tensorsift as ts
from benchmarks.record import Figure, Trial, figure
from benchmarks.table_peers import Lance, Postgres, Rows, postgres
from benchmarks.timing import fastest, interleaved, race, timer
from tensorsift._shared.dtypes import Array
from tests.support.servers import Server, wait_until

LARGE, SMALL, WIDTH, BATCH, K = 1_000_000, 10_000, 128, 100, 10
TENANTS = [f"tenant {number}" for number in range(8)]
TAGS = ["red", "green", "blue", "new", "sale", "rare", "big", "small"]
SECONDS = 3.0
ROUNDS, CALLS = 8, 20
SCALING_GOAL, BY_HAND_GOAL, SEARCH_GOAL, UPSERT_GOAL = 2, 1.2, 3, 1


class Filter(NamedTuple):
    where: str
    #: For LanceDB, and for PostgreSQL if that differs.
    sql: str
    passes: Callable[[Rows], Array]
    by_hand: Callable[[], ts.Value]
    postgres_sql: str = ""


def _part(name: str) -> ts.Value:
    return ts.Value(f"docs/{name}")


def _is_among(hashes: ts.Value, texts: list[str]) -> ts.Value:
    low, high = hashes[:, 0], hashes[:, 1]
    wanted = (
        np.frombuffer(hashlib.blake2b(text.encode(), digest_size=16).digest(), np.int64) for text in texts
    )
    return functools.reduce(operator.or_, ((low == own[0]) & (high == own[1]) for own in wanted))


def _has_tag(tag: str) -> ts.Value:
    before = ts.cumsum(ts.concat([[False], _is_among(_part("items/tags"), [tag])]))
    at_bounds = before[_part("item-spans/tags")]
    return at_bounds[:, 1] > at_bounds[:, 0]


def _in_tenants() -> ts.Value:
    return _is_among(_part("hashes/tenant"), TENANTS[:2])


_SQL_TENANTS = f"year >= 2020 AND tenant IN {tuple(TENANTS[:2])}"
FILTERS = [
    Filter(
        "year >= 2020",
        "year >= 2020",
        lambda rows: rows["year"] >= 2020,
        lambda: _part("values/year") >= 2020,
    ),
    Filter(
        "year >= 2020 and tenant in tenants",
        _SQL_TENANTS,
        lambda rows: (rows["year"] >= 2020) & np.isin(rows["tenant"], TENANTS[:2]),
        lambda: (_part("values/year") >= 2020) & _in_tenants(),
    ),
    Filter(
        "year >= 2020 and tenant in tenants and 'red' in tags",
        f"{_SQL_TENANTS} AND array_has(tags, 'red')",
        lambda rows: FILTERS[1].passes(rows) & np.array(["red" in tags for tags in rows["tags"]]),
        lambda: (_part("values/year") >= 2020) & _in_tenants() & _has_tag("red"),
        f"{_SQL_TENANTS} AND tags @> '{{red}}'",
    ),
]


def trials() -> Iterator[Trial]:
    yield "scaling", _scaling
    yield "databases", _against_databases


def make_rows(rng: np.random.Generator, ids: Array) -> Rows:
    count = len(ids)
    tags = np.split(rng.choice(TAGS, (edges := rng.integers(0, 4, count).cumsum())[-1]), edges[:-1])
    return {
        "id": ids,
        "vec": rng.standard_normal((count, WIDTH), np.float32),
        "title": [
            f"The title of document {n}" + "!" * (n % 23) for n in rng.integers(10**9, size=count).tolist()
        ],
        "tenant": rng.choice(TENANTS, count).tolist(),
        "year": rng.integers(2010, 2030, count, np.int16),
        "tags": [own.tolist() for own in tags],
    }


@functools.cache
def _first_rows(count: int) -> Rows:
    rng = np.random.default_rng(count)
    return make_rows(rng, rng.permutation(count))


def _batches(stored: int, count: int, size: int = BATCH) -> Iterator[Rows]:
    """Rows to upsert, made beforehand. Half of each batch's keys are new, from `stored` on."""
    rng, half = np.random.default_rng(0), size // 2
    new = stored + np.arange(count * half).reshape(count, half)
    ids = (np.r_[rng.choice(min(stored, LARGE), half, replace=False), own] for own in new)
    return iter([make_rows(rng, rng.permutation(own)) for own in ids])


@contextlib.contextmanager
def _durable_server() -> Iterator[tuple[ts.Client, ts.Client, Path]]:
    """Clients on the local socket and over TCP, and a folder on the same disk."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("--device", "cpu", "--memory", "6GiB", "--data-dir", f"{folder}/ours") as server,
        ts.connect(f"local:{server.socket}") as c,
    ):
        wait_until(server.is_serving, 600)
        yield c, server.client, Path(folder)


def _create(c: ts.Client, name: str, count: int) -> ts.Table:
    """A table with its key index and its shadow, which every write must then keep up."""
    table = c.create_table(name, _first_rows(count), key="id")
    table.get([0])
    table.search(np.ones(WIDTH))
    wait_until(
        lambda: c.stat(table["id"].name).derived and (count == SMALL or c.stat(table["vec"].name).derived)
    )
    return table


def _scaling() -> list[Figure]:
    calls, rng = (ROUNDS + 1) * CALLS, np.random.default_rng(1)
    with _durable_server() as (c, _, _):
        tables = {count: _create(c, f"rows {count}", count) for count in (LARGE, SMALL)}
        upserts, deletes = [], []
        for count, table in tables.items():
            batches = list(_batches(count, calls))
            rows = iter(batches)
            upserts.append(timer(lambda table=table, rows=rows: table.upsert(next(rows)), CALLS))
            keys = iter(rng.permutation(count + calls * BATCH // 2)[: calls * BATCH].reshape(calls, BATCH))
            deletes.append(
                timer(lambda table=table, keys=keys: _assert(table.delete(next(keys)) == BATCH), CALLS)
            )
        times = {"upsert": interleaved(ROUNDS, *upserts)}
        assert tables[SMALL].get(batches[-1]["id"])["title"] == batches[-1]["title"], (
            "the table lacks the last write"
        )
        times["delete"] = interleaved(ROUNDS, *deletes)
    return [
        figure(
            f"`{verb}` of {BATCH} rows",
            large / small,
            "times the time",
            SCALING_GOAL,
            "lower",
            large_ms=1e3 * large,
            small_ms=1e3 * small,
            group="scaling",
        )
        for verb, (large, small) in times.items()
    ]


def _assert(holds: bool) -> None:
    assert holds, "a request had the wrong effect"


def _against_databases() -> list[Figure]:
    rows = _first_rows(LARGE)
    with _durable_server() as (c, tcp, folder), postgres(rows) as pg:
        table, lance = _create(c, "docs", LARGE), Lance(folder / "lance", rows)
        with pg.searchers() as by_postgres:
            peers = lance.searchers() | by_postgres
            figures = [result for own in FILTERS for result in _search(c, tcp, peers, own)]
        return [
            *figures,
            _get(table, lance, pg),
            *(_upsert(table, lance, pg, size) for size in (BATCH, 10 * BATCH)),
        ]


def _search(c: ts.Client, tcp: ts.Client, searchers: dict[str, Any], own: Filter) -> list[Figure]:
    rng, rows = np.random.default_rng(2), _first_rows(LARGE)

    def by_table(table: ts.Table, query: Array) -> tuple[Any, Any, Any]:
        hits = table.search(query, K, columns=["title"], where=own.where, params={"tenants": TENANTS[:2]})
        return hits["id"], hits["title"], hits["score"]

    def by_hand(c: ts.Client, query: Array) -> tuple[Any, Any, Any]:
        best, at = ts.topk(ts.score(_part("values/vec"), query, metric="cosine"), K, mask=own.by_hand())
        spans = _part("text-spans")[at]
        text, _ = ts.gather_ragged(_part("text"), starts := spans[:, 0, 0], spans[:, 0, 1] - starts)
        ids, text, best = c.run(_part("values/id")[at], text, best)
        return ids, [title.decode() for title in text.tobytes().split(b"\xff")[:-1]], best

    ours = {
        "table": functools.partial(by_table, c.table("docs")),
        "hand": functools.partial(by_hand, c),
        "tcp": functools.partial(by_table, tcp.table("docs")),
        "tcp_hand": functools.partial(by_hand, tcp),
    }
    sql = {name: own.postgres_sql if own.postgres_sql and "pg" in name else own.sql for name in searchers}
    peers = {name: functools.partial(search, k=K, where=sql[name]) for name, search in searchers.items()}
    query, passing = rng.standard_normal(WIDTH, np.float32), np.flatnonzero(own.passes(rows))
    vectors = rows["vec"][passing].astype(np.float64)
    best = passing[np.argsort(-(vectors @ query) / np.linalg.norm(vectors, axis=1))[:K]]
    for name, search in (ours | peers).items():
        ids, titles, _ = search(query)
        assert (list(ids), list(titles)) == (list(rows["id"][best]), [rows["title"][at] for at in best]), (
            f"{name} is wrong"
        )

    def timed(searches: dict[str, Any]) -> dict[str, Any]:
        return {
            name: lambda run=run: run(rng.standard_normal(WIDTH, np.float32))
            for name, run in searches.items()
        }

    alone, times = race(timed(ours), {}, SECONDS), race(timed({"table": ours["table"]} | peers), {}, SECONDS)
    name = f"`{own.where}`, which keeps {len(passing) / LARGE:.0%}"
    details = {f"{kind}_ms": ms for kind, ms in alone.items()}
    return [
        figure(
            f"By hand: {name}",
            alone["table"] / alone["hand"],
            "times the time",
            BY_HAND_GOAL,
            "lower",
            group="by hand",
            **details,
        ),
        _against_peers(f"Search where {name}", times, SEARCH_GOAL),
    ]


def _get(table: ts.Table, lance: Lance, pg: Postgres) -> Figure:
    rng, rows = np.random.default_rng(3), _first_rows(LARGE)
    getters = {
        "table": lambda ids: table.get(ids, ["title"])["title"],
        "LanceDB": lance.titles,
        "pgvector": pg.titles,
    }
    for name, get in getters.items():
        assert sorted(get(rows["id"][:K])) == sorted(rows["title"][:K]), f"{name} is wrong"
    timers = (timer(lambda get=get: get(rng.integers(LARGE, size=K)), CALLS) for get in getters.values())
    return _against_peers(f"The titles of {K} keys", _milliseconds(getters, timers), None)


def _upsert(table: ts.Table, lance: Lance, pg: Postgres, size: int) -> Figure:
    """PostgreSQL's two ways share one table, so they take turns in one sequence of batches."""
    calls, contenders = (ROUNDS + 1) * CALLS, {"table": table.upsert} | lance.upserters() | pg.upserters()
    before, added = (table.count(), lance.count(), pg.count()), calls * size // 2
    shared = _batches(before[2], 2 * calls, size)
    batches = {name: shared if "pg" in name else _batches(before[0], calls, size) for name in contenders}
    timers = (
        timer(lambda run=run, own=batches[name]: run(next(own)), CALLS) for name, run in contenders.items()
    )
    times = _milliseconds(contenders, timers)
    assert np.subtract((table.count(), lance.count(), pg.count()), before).tolist() == [
        added,
        added,
        2 * added,
    ]
    return _against_peers(f"Durable upsert of {size:,} rows, half of them new", times, UPSERT_GOAL)


def _milliseconds(names: Iterable[str], timers: Iterable[Callable[[], float]]) -> dict[str, float]:
    return {name: 1e3 * seconds for name, seconds in zip(names, interleaved(ROUNDS, *timers), strict=True)}


def _against_peers(name: str, times: dict[str, float], goal: float | None) -> Figure:
    best = {
        f"{peer.lower()}_ms": fastest(times, {name: None for name in times if name.startswith(peer)})[1]
        for peer in ("LanceDB", "pgvector")
    }
    return figure(
        name,
        min(best.values()) / times["table"],
        "times the peer",
        goal,
        table_ms=times["table"],
        group="peers",
        **best,
    )
