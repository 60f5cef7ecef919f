"""The tables that the search benchmarks use, and queries for them."""

import functools
import time
from collections.abc import Callable

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import tensorsift as ts
from benchmarks.data import Data, M, aligned_copy
from benchmarks.runners import server
from tensorsift._shared.dtypes import Array

K = 10
GAUSSIAN, WORDS = "Gaussian", "Words"
MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
BUILD_SECONDS = 60


@functools.lru_cache(2)
def table_of(name: str, dtype: str = "float32") -> Array:
    if dtype != "float32":
        return aligned_copy(table_of(name).astype(dtype))
    if name == GAUSSIAN:
        return Data("table").values((M, 128))
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "np") as file:
        return aligned_copy(file.get_tensor("embeddings.word_embeddings.weight"))


def query_source(name: str, count: int) -> Callable[[], Array]:
    """Gives new queries at each call: Gaussian ones, or the vectors of random words."""
    rng, table = Data(name).rng, table_of(name)
    if name == GAUSSIAN:
        pool = rng.standard_normal((1 << 14, table.shape[1]), np.float32)
    else:
        pool = table[rng.choice(len(table), 1 << 14, replace=False)]
    batches = np.split(pool, len(pool) // count)
    return lambda: batches[rng.integers(len(batches))]


def store_with_shadow(table: Array) -> float:
    """Store "table", and return the seconds from its first search until its shadow is ready."""
    c = server()
    c.run(ts.topk(ts.score(c.put("table", table), table[-1]), K))
    start = time.perf_counter()
    while not c.stat("table").derived:
        assert time.perf_counter() < start + BUILD_SECONDS, "no shadow was built"
        time.sleep(0.005)
    return time.perf_counter() - start
