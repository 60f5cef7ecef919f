"""Checks that time and memory grow at most linearly, by running workloads at one and ten times their size."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.case import Case
from benchmarks.data import Data, M, aligned_copy
from benchmarks.ops import indexing, ranking, selecting
from benchmarks.record import Figure, Trial, figure
from benchmarks.runners import in_process
from benchmarks.timing import race

GROWTH = 10
GOAL = 1.1 * GROWTH  # Timings vary, and buffers come in size classes.
SECONDS = 0.3
CACHE_TRAFFIC = (
    256 << 20
)  # Copied before each run, to evict the caches that only the small size would fit in.

#: Each function takes the data generator and the factor to scale the workload by.
WORKLOADS: dict[str, Callable[[Data, int], Case]] = {
    "cond_take 16M, 50% kept": lambda d, n: selecting.cond_take(d.values(16 * M * n), d.coin(16 * M * n)),
    "nonzero [4096,4096] float32, 1%": lambda d, n: selecting.nonzero(
        d.sparse((4096 * n, 4096), "float32", 0.01)
    ),
    "where 16M": lambda d, n: selecting.where(d.coin(16 * M * n), d.values(16 * M * n), d.values(16 * M * n)),
    "gather 1,024 columns of [4096,4096]": lambda d, n: indexing.gather(
        d.values((4096 * n, 4096)), d.indices(1024, 4096), 1
    ),
    "gather_nd 262,144 pairs in [512,512,64]": lambda d, n: indexing.gather_nd(
        d.values((512 * n, 512, 64)), d.indices((262144 * n, 2), (512 * n, 512))
    ),
    "topk [64,50257] k=50": lambda d, n: ranking.topk(d.values((64 * n, 50257)), 50, 1),
    "topk [1,10M] k=100": lambda d, n: ranking.topk(d.values((1, 10**7 * n)), 100, 1),
    "topk [1,1M] k=100,000": lambda d, n: ranking.topk(d.values((1, 10**6 * n)), 100_000 * n, 1),
    "scatter add 65,536 rows to [50257,128]": lambda d, n: indexing.scatter(
        d.values((50257 * n, 128)), d.indices(65536 * n, 50257 * n), d.values((65536 * n, 128)), 0, "add"
    ),
    "embedding_bag 8,192 bags of 32 in [1M,64]": lambda d, n: indexing.embedding_bag(
        d.values((M, 64)), d.indices(262144 * n, M), aligned_copy(np.arange(0, 262144 * n, 32)), "sum"
    ),
}


def trials() -> Iterator[Trial]:
    return ((name, functools.partial(measure, name)) for name in WORKLOADS)


def measure(name: str) -> list[Figure]:
    runner, kernels, peaks = in_process(), {}, {}
    allocator = runner.device.memory
    for size, factor in (("small", 1), ("large", GROWTH)):
        kernels[size], _ = runner.checked(WORKLOADS[name](Data(name), factor))
        allocator.peak = before = allocator.used
        kernels[size]()
        peaks[size] = allocator.peak - before
    times = race(kernels, {}, SECONDS, before_each=runner.copies(CACHE_TRAFFIC)["streaming copy"])
    details = {f"{size}_ms": ms for size, ms in times.items()}
    return [
        figure(f"{name}: time", times["large"] / times["small"], "times", GOAL, "lower", **details),
        figure(f"{name}: memory", peaks["large"] / peaks["small"], "times", GOAL, "lower"),
    ]
