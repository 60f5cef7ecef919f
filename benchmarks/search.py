"""Whole calls of the fused search, `topk` of `score`, against Faiss and BLAS in the caller's process."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import tensorsift as ts
from benchmarks.data import Data
from benchmarks.record import Figure, Trial, figure
from benchmarks.runners import SOCKET, server
from benchmarks.search_peers import CHUNK, THREADS, peers_for
from benchmarks.search_tables import GAUSSIAN, WORDS, K, query_source, store_with_shadow, table_of
from benchmarks.timing import fastest, interleaved, race
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor
from tensorsift_kernels.cpu.runtime.target import supported_levels

SECONDS = 1.0
CLIENTS, LOAD_ROUNDS, LOAD_SECONDS = 32, 3, 1.5
#: By the number of queries: the floor and the goal, as speed-ups over the fastest peer.
TARGETS = {1: (2.5, 3.3), 8: (5, 7), 64: (2.5 if supported_levels()[0] == "avx512" else 1.5, 4)}
LOAD_FLOOR, LOAD_GOAL = 5, 10
TABLE = ts.Value("table")


class Search(NamedTuple):
    table: str
    dtype: str
    metric: Any
    queries: int
    density: float | None = None  #: Of its stored mask.

    def __str__(self) -> str:
        mask = f", {self.density:.0%} mask" if self.density else ""
        return f"{self.table}, {self.dtype}, {self.metric}, batch of {self.queries}{mask}"

    def program(self, queries: Array) -> Any:
        mask = ts.Value("mask") if self.density else None
        return ts.topk(
            ts.score(TABLE, queries, metric=self.metric), K, largest=self.metric != "l2", mask=mask
        )


def trials() -> Iterator[Trial]:
    searches = itertools.starmap(
        Search, itertools.product((GAUSSIAN, WORDS), ("float32", "float16"), ("dot", "cosine", "l2"), TARGETS)
    )
    for search in searches:
        yield str(search), functools.partial(_against_peers, search, "exact")
    masked = (Search(GAUSSIAN, "float32", "dot", 1, density) for density in (0.01, 0.1, 0.5))
    for search in (
        Search(GAUSSIAN, "bfloat16", "dot", 1),
        *masked,
        Search(GAUSSIAN, "float32", "dot", 64, 0.5),
    ):
        yield str(search), functools.partial(_against_peers, search, "others")
    for table in GAUSSIAN, WORDS:
        yield f"{table}, {CLIENTS} callers", functools.partial(_under_load, table)


def _against_peers(search: Search, group: str) -> list[Figure]:
    table, c = table_of(search.table, search.dtype), server()
    mask = search.density and Data("mask").coin(len(table), search.density)
    searchers = peers_for(*search[:3]).searchers(search.queries, mask)
    store_with_shadow(table)
    if search.density:
        c.put("mask", mask)
    new_queries = query_source(search.table, search.queries)
    scores = _exact_scores(table, queries := new_queries(), search.metric, mask)
    best = scores.topk(K, largest=search.metric != "l2").values.numpy()
    values, rows = c.run(search.program(queries))
    assert np.allclose(values, best, 1e-5, 1e-5), "tensorsift's scores are wrong"
    assert np.allclose(np.take_along_axis(scores.numpy(), rows, 1), best, 1e-5, 1e-5), "its rows are wrong"
    for name, run in searchers.items():  # Some round the queries, or the normalised rows.
        found = np.take_along_axis(scores.numpy(), np.asarray(run(queries)[1]), 1)
        assert np.allclose(found, best, 1e-2, 1e-2), f"{name} is wrong"
    del scores
    peers = {name: lambda run=run: run(new_queries()) for name, run in searchers.items()}
    with ts.connect(c.address) as tcp:
        clients = {"fetched": c, "tcp": tcp}
        ours = {name: lambda c=c: c.run(search.program(new_queries())) for name, c in clients.items()}
        times = race(ours, peers, SECONDS)
    c.run(delete=[handle.name for handle in c.list()])
    peer, peer_ms = fastest(times, peers)
    details = {"peer": peer, "peer_ms": peer_ms, "fetched_ms": times["fetched"], "tcp_ms": times["tcp"]}
    floor, goal = TARGETS[search.queries] if group == "exact" else (0, None)
    speed_up = peer_ms / times["fetched"]
    return [figure(str(search), speed_up, "times the peer", goal, floor=floor, group=group, **details)]


def _exact_scores(table: Array, queries: Array, metric: str, mask: Array | None) -> torch.Tensor:
    """In float64. Faiss will not do: on some CPUs it rounds queries to bfloat16."""
    prepare = torch.nn.functional.normalize if metric == "cosine" else lambda x: x
    own, chunks = prepare(as_tensor(queries).double()), as_tensor(table).split(CHUNK)
    chunks = (prepare(rows.double()) for rows in chunks)
    scores = torch.cat(
        [torch.cdist(own, rows) ** 2 if metric == "l2" else own @ rows.T for rows in chunks], 1
    )
    if mask is not None:
        scores.masked_fill_(~as_tensor(mask), np.inf if metric == "l2" else -np.inf)
    return scores


def _under_load(name: str) -> list[Figure]:
    """Each caller keeps a range of one column, of its own. The server computes that mask at every call."""
    table, c, new_query = table_of(name), server(), query_source(name, 1)
    store_with_shadow(table)
    column = c.put("column", prices := Data("prices").rng.random(len(table), np.float32))
    lows = (np.arange(CLIENTS) / (2 * CLIENTS)).tolist()
    peers = [
        peers_for(name, "float32", "dot").by_faiss((low <= prices) & (prices < low + 0.5)) for low in lows
    ]

    def search(caller: int, query: Array) -> Any:
        low = lows[caller]
        return ts.topk(ts.score(TABLE, query), K, mask=(column >= low) & (column < low + 0.5))

    async def rate(address: str) -> float:
        async def call_until(client: ts.aio.Client, caller: int, stop: float) -> int:
            first = await client.run(search(caller, queries[caller]))
            assert all(map(np.array_equal, first, alone[caller])), "a shared scan gave other bits"
            count = 1
            while time.perf_counter() < stop:
                await client.run(search(caller, new_query()))
                count += 1
            return count

        async with ts.aio.connect(address) as client:
            start = time.perf_counter()
            counts = await asyncio.gather(
                *(call_until(client, i, start + LOAD_SECONDS) for i in range(CLIENTS))
            )
            return sum(counts) / (time.perf_counter() - start)

    def peer_rate(kind: str, apply: Callable[..., Any]) -> float:
        start = time.perf_counter()
        return len(list(apply(lambda own: own[kind](new_query()), peers * 2))) / (time.perf_counter() - start)

    queries = [new_query() for _ in range(CLIENTS)]
    alone = [c.run(search(*pair)) for pair in enumerate(queries)]
    for (values, _), own, query in zip(alone, peers, queries, strict=True):
        assert np.allclose(values, own["Faiss"](query)[0], 1e-2), "tensorsift and Faiss disagree"
    local, tcp, *peer_rates = interleaved(
        LOAD_ROUNDS,
        lambda: asyncio.run(rate(f"local:{SOCKET}")),
        lambda: asyncio.run(rate(c.address)),
        functools.partial(peer_rate, "Faiss", THREADS.map),
        functools.partial(peer_rate, "Faiss, a share a thread", map),
    )
    c.run(delete=["table", "column"])
    rates = {"rate": local, "tcp_rate": tcp, "peer_rate": max(peer_rates)}
    speed_up, title = local / max(peer_rates), f"{name}, {CLIENTS} callers"
    return [figure(title, speed_up, "times Faiss", LOAD_GOAL, floor=LOAD_FLOOR, group="load", **rates)]
