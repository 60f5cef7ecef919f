"""Exact searches by Faiss and BLAS, each a function from queries to their best scores and rows.

Whatever does not depend on the queries is done beforehand: rows are normalised for a cosine, and have their
norms for L2, and a mask is packed into bits or made a bias.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import faiss
import numpy as np
import torch

from benchmarks.data import aligned_copy
from benchmarks.search_tables import K, table_of
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor
from tensorsift_kernels.scheduling import usable_cores

Searcher = Callable[[Array], tuple[Any, Any]]

BLOCK = 64  # BLAS peers keep the best score of each block of rows, and score the best K blocks again.
CHUNK = 16384  # They also run on this many rows at a time, so that the scores stay in the cache.
THREADS = ThreadPoolExecutor(usable_cores(), initializer=faiss.omp_set_num_threads, initargs=(1,))
_QUANTISERS = {"float16": faiss.ScalarQuantizer.QT_fp16, "bfloat16": faiss.ScalarQuantizer.QT_bf16}


class Peers:
    """The peers for one table and metric. On 16-bit floats, they may also keep a float32 copy."""

    def __init__(self, name: str, dtype: str, metric: str) -> None:
        self._dtype, self._is_l2 = dtype, metric == "l2"
        self.rows = table_of(name, dtype).astype(np.float32, copy=False)
        if metric == "cosine":
            self.rows = self.rows / np.linalg.norm(self.rows, axis=1, keepdims=True)
        if self.rows is not table_of(name, dtype):
            self.rows = aligned_copy(self.rows)
        self.indexes = {dtype: self._indexes(dtype) for dtype in {dtype, "float32"}}

    def searchers(self, count: int, mask: Array | None = None) -> dict[str, Searcher]:
        """By name, for batches of `count` queries."""
        own, wide = self.by_faiss(mask, self._dtype), self.by_faiss(mask) | self._by_blas(count, mask)
        return wide if self._dtype == "float32" else own | {f"{name}, float32": wide[name] for name in wide}

    def by_faiss(self, mask: Array | None, dtype: str = "float32") -> dict[str, Searcher]:
        whole, *partitions = self.indexes[dtype]
        starts = np.cumsum([0] + [partition.ntotal for partition in partitions[:-1]]).tolist()

        def make_search(index: faiss.Index, start: int) -> Searcher:
            bits = (
                None if mask is None else np.packbits(mask[start : start + index.ntotal], bitorder="little")
            )
            options = None if bits is None else faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))

            def run(queries: Array) -> tuple[Array, Array]:
                scores, rows = index.search(queries, K, params=options)
                return scores, rows + start

            return run

        jobs = list(map(make_search, partitions, starts))

        def search_partitions(queries: Array) -> tuple[Array, Array]:
            scores, rows = map(np.hstack, zip(*THREADS.map(lambda job: job(queries), jobs), strict=True))
            best = np.argsort(scores if self._is_l2 else -scores)[:, :K]
            return np.take_along_axis(scores, best, 1), np.take_along_axis(rows, best, 1)

        return {"Faiss": make_search(whole, 0), "Faiss, a share a thread": search_partitions}

    def _indexes(self, dtype: str) -> list[faiss.Index]:
        """A flat index of the whole table, and one for each core's share of it."""
        kind, d = faiss.METRIC_L2 if self._is_l2 else faiss.METRIC_INNER_PRODUCT, self.rows.shape[1]
        indexes = []
        for rows in (self.rows, *np.array_split(self.rows, usable_cores())):
            is_wide = dtype == "float32"
            indexes.append(
                faiss.IndexFlat(d, kind)
                if is_wide
                else faiss.IndexScalarQuantizer(d, _QUANTISERS[dtype], kind)
            )
            indexes[-1].add(rows)
        return indexes

    def _by_blas(self, count: int, mask: Array | None) -> dict[str, Searcher]:
        table, rows, (n, d) = self.rows, as_tensor(self.rows), self.rows.shape
        bias = as_tensor(np.einsum("ij,ij->i", table, table) / -2) if self._is_l2 else None
        if mask is not None:
            bias = as_tensor(np.where(mask, np.float32(0), -np.inf)) + (0 if bias is None else bias)
        whole = n - n % BLOCK  # The rows after these are always scored again.
        last = torch.arange(whole, n).expand(count, -1)

        def make_scan(multiply: Callable[[Array, slice, Array], object], chunk: int) -> Searcher:
            buffer, maxima = np.empty(count * chunk, np.float32), torch.empty(count, whole // BLOCK)

            def run(queries: Array) -> tuple[Any, Any]:
                for start in range(0, whole, chunk):
                    part = slice(start, min(start + chunk, whole))
                    multiply(
                        queries, part, scores := buffer[: count * (part.stop - start)].reshape(count, -1)
                    )
                    biased = as_tensor(scores) if bias is None else as_tensor(scores).add_(bias[part])
                    maxima[:, start // BLOCK : part.stop // BLOCK] = biased.view(count, -1, BLOCK).amax(2)
                at = (maxima.topk(K).indices[..., None] * BLOCK + torch.arange(BLOCK)).view(count, -1)
                at = torch.cat([at, last], 1)
                candidates = rows.index_select(0, at.view(-1)).view(count, -1, d)
                rescored = torch.bmm(candidates, as_tensor(queries)[..., None])[..., 0]
                best = (rescored if bias is None else rescored + bias[at]).topk(K)
                return best.values, at.gather(1, best.indices)

            return run

        libraries = {
            "NumPy": lambda queries, part, out: np.matmul(queries, table[part].T, out=out),
            "PyTorch": lambda queries, part, out: torch.mm(
                as_tensor(queries), rows[part].T, out=as_tensor(out)
            ),
        }
        peers = {f"BLAS of {name}": make_scan(multiply, whole) for name, multiply in libraries.items()}
        peers |= {
            f"BLAS of {name}, in chunks": make_scan(multiply, CHUNK) for name, multiply in libraries.items()
        }
        if mask is not None and not self._is_l2:
            kept = rows.new_empty(0)

            def gather_first(queries: Array) -> tuple[Any, Any]:
                at = as_tensor(np.flatnonzero(mask))
                torch.index_select(rows, 0, at, out=kept)
                best = as_tensor(queries @ kept.numpy().T).topk(K)
                return best.values, at[best.indices]

            peers["Gathering first"] = gather_first
        return peers


peers_for = functools.lru_cache(1)(Peers)
