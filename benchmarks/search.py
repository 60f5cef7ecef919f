"""The fused search, `topk` of `score`, against Faiss, BLAS, and gathering the masked rows first."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import faiss
import numpy as np
import torch

import tensorsift as ts
from benchmarks.case import Case
from benchmarks.data import Data, M
from benchmarks.record import Figure, Trial, figure
from benchmarks.runners import in_process, remote, server
from benchmarks.timing import fastest, race
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor
from tensorsift_kernels.scheduling import usable_cores

ROWS, WIDTH, K = M, 128, 10
SECONDS = 0.5
BLOCK = 64  # BLAS peers keep the best score of each block of rows, and score the best K blocks again.
CHUNK = 16384  # They also run on this many rows at a time, so that the scores stay in the cache.
CLIENTS, LOAD_SECONDS = 32, 2.0

_QUANTISERS = {"float16": faiss.ScalarQuantizer.QT_fp16, "bfloat16": faiss.ScalarQuantizer.QT_bf16}
_THREADS = ThreadPoolExecutor(usable_cores(), initializer=faiss.omp_set_num_threads, initargs=(1,))


class Search(NamedTuple):
    """A search workload. `floor` and `goal` are speed-ups over the fastest peer; `density` is the mask's."""

    floor: float
    goal: float
    queries: int = 1
    dtype: str = "float32"
    metric: Any = "dot"
    density: float | None = None


SEARCHES = {
    "1 query, l2": Search(1, 1.2, metric="l2"),
    "1 query, float16": Search(1.1, 1.4, dtype="float16"),
    "1 query, bfloat16": Search(1.1, 1.4, dtype="bfloat16"),
    "1 query": Search(1, 1.2),
    "1 query, 1% mask": Search(1.5, 2.5, density=0.01),
    "1 query, 10% mask": Search(2, 3, density=0.1),
    "1 query, 50% mask": Search(1.3, 1.7, density=0.5),
    "8 queries": Search(2.5, 4, 8),
    "32 queries": Search(1.4, 2, 32),
    "64 queries": Search(1.1, 1.5, 64),
}


def trials() -> Iterator[Trial]:
    for name in SEARCHES:
        yield name, functools.partial(_against_peers, name)
    yield "mask speed-up", _mask_speed_up
    yield "clients", _clients


def _against_peers(name: str) -> list[Figure]:
    search = SEARCHES[name]
    case = _case(search)
    kernel, _ = in_process().checked(case)
    with remote(case) as calls:
        times = race({"kernel": kernel, "fetched": calls["fetched"]}, case.peers, SECONDS)
    peer, peer_ms = fastest(times, case.peers)
    details = {"peer": peer, "peer_ms": peer_ms, "kernel_ms": times["kernel"], "fetched_ms": times["fetched"]}
    return [
        figure(name, peer_ms / times["kernel"], "times the peer", search.goal, floor=search.floor, **details)
    ]


def _mask_speed_up() -> list[Figure]:
    names = "1 query", "1 query, 1% mask"
    times = race({name: in_process().checked(_case(SEARCHES[name]))[0] for name in names}, {}, SECONDS)
    return [
        figure("A scan with a 1% mask, against one with none", times[names[0]] / times[names[1]], "times", 15)
    ]


def _clients() -> list[Figure]:
    c, queries = server(), Data("clients").values((CLIENTS, WIDTH))
    table = c.put("table", _table("float32"))
    searches = [ts.topk(ts.score(table, query), K) for query in queries]
    alone = [c.run(search) for search in searches]

    async def count_answers(number: int) -> int:
        count, stop = 0, time.perf_counter() + LOAD_SECONDS
        async with ts.aio.connect(c.address) as client:
            while time.perf_counter() < stop:
                got = await client.run(searches[number])
                assert all(map(np.array_equal, got, alone[number])), "a merged search gave other bits"
                count += 1
        return count

    async def rate(clients: int) -> float:
        start = time.perf_counter()
        return sum(await asyncio.gather(*map(count_answers, range(clients)))) / (time.perf_counter() - start)

    single, many = asyncio.run(rate(1)), asyncio.run(rate(CLIENTS))
    c.delete("table")
    return [
        figure("1 client", single, "queries a second", None),
        figure(f"{CLIENTS} clients", many, "queries a second", None),
        figure(f"{CLIENTS} clients, against 1", many / single, "times", 4),
    ]


@functools.lru_cache(1)
def _table(dtype: str) -> Array:
    return Data("table").values((ROWS, WIDTH), dtype)


def _case(search: Search) -> Case:
    d, table, is_l2 = Data(str(search)), _table(search.dtype), search.metric == "l2"
    queries = d.values((search.queries, WIDTH))
    mask = None if search.density is None else d.coin(ROWS, search.density)
    peers = _faiss_peers(search, queries, mask)
    if search.dtype == "float32":  # On 16-bit floats, BLAS would round the queries and the scores.
        peers |= _blas_peers(table, queries, mask, is_l2)

    def program(table: ts.Value, queries: ts.Value, mask: ts.Value | None = None) -> Any:
        return ts.topk(ts.score(table, queries, metric=search.metric), K, largest=not is_l2, mask=mask)

    def check(scores: Array, rows: Array) -> bool:
        want_scores, want_rows = _exact(table, queries, mask, is_l2)
        return np.allclose(scores, want_scores, 1e-5) and np.array_equal(np.sort(rows), np.sort(want_rows))

    return Case([table, queries] + ([] if mask is None else [mask]), program, peers, check)


def _exact(table: Array, queries: Array, mask: Array | None, is_l2: bool) -> tuple[Array, Array]:
    """The reference results, in float64. Faiss will not do: on some CPUs it rounds queries to bfloat16."""
    query_tensor = as_tensor(queries).double()
    chunks = (rows.double() for rows in as_tensor(table).split(CHUNK))
    scores = torch.cat(
        [torch.cdist(query_tensor, rows) ** 2 if is_l2 else query_tensor @ rows.T for rows in chunks], 1
    )
    if mask is not None:
        scores.masked_fill_(~as_tensor(mask), np.inf if is_l2 else -np.inf)
    best = scores.topk(K, largest=not is_l2)
    return best.values.numpy(), best.indices.numpy()


@functools.lru_cache(1)
def _indexes(dtype: str, metric: str) -> list[faiss.Index]:
    """A flat index of the whole table, and one for each core's share of it."""
    kind = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
    wide = as_tensor(_table(dtype)).float().numpy()
    indexes = []
    for rows in (wide, *np.array_split(wide, usable_cores())):
        quantiser = _QUANTISERS.get(dtype)
        indexes.append(
            faiss.IndexFlat(WIDTH, kind)
            if quantiser is None
            else faiss.IndexScalarQuantizer(WIDTH, quantiser, kind)
        )
        indexes[-1].add(rows)
    return indexes


def _faiss_peers(search: Search, queries: Array, mask: Array | None) -> dict[str, Callable[[], Any]]:
    whole, *partitions = _indexes(search.dtype, search.metric)
    starts = np.cumsum([0] + [partition.ntotal for partition in partitions[:-1]]).tolist()

    def make_search(index: faiss.Index, start: int) -> Callable[[], tuple[Array, Array]]:
        bits = None if mask is None else np.packbits(mask[start : start + index.ntotal], bitorder="little")
        options = None if bits is None else faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))

        def run() -> tuple[Array, Array]:
            scores, rows = index.search(queries, K, params=options)
            return scores, rows + start

        return run

    jobs = list(map(make_search, partitions, starts))

    def search_partitions() -> tuple[Array, Array]:
        scores, rows = map(np.hstack, zip(*_THREADS.map(lambda job: job(), jobs), strict=True))
        best = np.argsort(scores if search.metric == "l2" else -scores)[:, :K]
        return np.take_along_axis(scores, best, 1), np.take_along_axis(rows, best, 1)

    return {"Faiss": make_search(whole, 0), "Faiss, a share a thread": search_partitions}


def _blas_peers(
    table: Array, queries: Array, mask: Array | None, is_l2: bool
) -> dict[str, Callable[[], Any]]:
    """Searches by matrix product. The rows' norms, or the mask as a bias of -inf, are precomputed."""
    count, rows, query_tensor = len(queries), as_tensor(table), as_tensor(queries)
    bias = as_tensor(np.einsum("ij,ij->i", table, table) / -2) if is_l2 else None
    if mask is not None:
        bias = as_tensor(np.where(mask, np.float32(0), -np.inf))

    def make_scan(multiply: Callable[[slice, Array], object], chunk: int) -> Callable[[], Any]:
        scores = np.empty((count, chunk), np.float32)
        maxima = torch.empty(ROWS // chunk, count, chunk // BLOCK)

        def run() -> Any:
            for number in range(ROWS // chunk):
                multiply(part := slice(number * chunk, (number + 1) * chunk), scores)
                biased = as_tensor(scores) if bias is None else as_tensor(scores).add_(bias[part])
                torch.amax(biased.view(count, -1, BLOCK), 2, out=maxima[number])
            blocks = maxima.transpose(0, 1).reshape(count, -1).topk(K).indices
            at = (blocks[..., None] * BLOCK + torch.arange(BLOCK)).view(count, -1)
            candidates = rows.index_select(0, at.view(-1)).view(count, -1, WIDTH)
            rescored = torch.bmm(candidates, query_tensor[..., None])[..., 0]
            best = (rescored if bias is None else rescored + bias[at]).topk(K)
            return best.values, at.gather(1, best.indices)

        return run

    libraries = {
        "NumPy": lambda part, out: np.matmul(queries, table[part].T, out=out),
        "PyTorch": lambda part, out: torch.mm(query_tensor, rows[part].T, out=as_tensor(out)),
    }
    peers = {f"BLAS of {name}": make_scan(multiply, ROWS) for name, multiply in libraries.items()}
    peers |= {
        f"BLAS of {name}, in chunks": make_scan(multiply, CHUNK) for name, multiply in libraries.items()
    }
    if mask is not None:
        kept = rows.new_empty(0)

        def gather_first() -> Any:
            at = as_tensor(np.flatnonzero(mask))
            torch.index_select(rows, 0, at, out=kept)
            best = as_tensor(queries @ kept.numpy().T).topk(K)
            return best.values, at[best.indices]

        peers["Gathering first"] = gather_first
    return peers
