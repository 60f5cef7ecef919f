"""The main workloads: kernels and whole calls, against the fastest peer and the copy limit.

The copy limit is the time of the fastest copy that reads and writes as many bytes as the workload.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.case import Case
from benchmarks.data import Data, M, aligned_copy
from benchmarks.ops import indexing, ranking, selecting
from benchmarks.record import Figure, Trial, figure
from benchmarks.runners import in_process, remote
from benchmarks.timing import fastest, race

SECONDS = 0.5
AT_THE_LIMIT = 0.9  # A kernel with this share of the copy limit has nothing left to gain.


class Workload(NamedTuple):
    name: str
    #: The least acceptable speed-up over the fastest peer, and the goal. None means `AT_THE_LIMIT`.
    floor: float
    goal: float | None
    build: Callable[[Data], Case]


def _cond_take(density: float, d: Data) -> Case:
    return selecting.cond_take(d.values(16 * M), d.coin(16 * M, density))


def _nonzero(shape: tuple[int, ...], dtype: str, density: float, d: Data) -> Case:
    return selecting.nonzero(d.sparse(shape, dtype, density))


def _where(dtype: str, d: Data) -> Case:
    return selecting.where(d.coin(16 * M), d.values(16 * M, dtype), d.values(16 * M, dtype))


def _masked_fill(condition: np.ndarray, x: np.ndarray) -> Case:
    return selecting.where(condition, x, aligned_copy(np.array(-1e9, np.float32)))


def _topk(
    shape: tuple[int, int], k: int, axis: int = 1, dtype: str = "float32", order: str = "random"
) -> Callable[[Data], Case]:
    return lambda d: ranking.topk(d.rows(shape, dtype, axis, order), k, axis)


def _causal_mask() -> np.ndarray:
    return aligned_copy(np.broadcast_to(np.tri(512, dtype=bool), (8, 1, 512, 512)))


#: The headline figure is the geometric mean over these workloads.
HEADLINE = [
    *(
        Workload(f"cond_take 16M, {density:.0%} kept", floor, goal, functools.partial(_cond_take, density))
        for density, floor, goal in ((0.01, 1.3, 3), (0.5, 3, 6), (0.99, 3, 6))
    ),
    *(
        Workload(
            f"nonzero {label} {dtype}, {density:.0%}",
            floor,
            goal,
            functools.partial(_nonzero, shape, dtype, density),
        )
        for label, shape, floor, goal in (
            ("[4096,4096]", (4096, 4096), 2.5, 6),
            ("[256,256,256]", (256, 256, 256), 2.5, 6),
            ("[4M,4]", (4 * M, 4), 1, 3),
        )
        for dtype in ("bool", "float32")
        for density in (0.01, 0.5)
    ),
    Workload("where 16M", 3, None, functools.partial(_where, "float32")),
    Workload("where 16M float16", 3, None, functools.partial(_where, "float16")),
    Workload(
        "where [8,1,512,512], [8,12,512,512], scalar",
        1.4,
        None,
        lambda d: _masked_fill(_causal_mask(), d.values((8, 12, 512, 512))),
    ),
    Workload("where [1M,1], [1M,4], scalar", 1, 3, lambda d: _masked_fill(d.coin((M, 1)), d.values((M, 4)))),
    Workload(
        "gather 65,536 rows of [1M,128]",
        1,
        1.8,
        lambda d: indexing.gather(d.values((M, 128)), d.indices(65536, M), 0),
    ),
    Workload(
        "gather 1,024 columns of [4096,4096]",
        1.5,
        3,
        lambda d: indexing.gather(d.values((4096, 4096)), d.indices(1024, 4096), 1),
    ),
    Workload(
        "gather_nd 262,144 pairs in [512,512,64]",
        1,
        1.8,
        lambda d: indexing.gather_nd(d.values((512, 512, 64)), d.indices((262144, 2), 512)),
    ),
    Workload("topk [64,50257] k=50", 2, 5, _topk((64, 50257), 50)),
    Workload("topk [1,10M] k=100", 2, 5, _topk((1, 10**7), 100)),
    Workload("topk axis 0 of [4096,1024] k=16", 2, 5, _topk((4096, 1024), 16, axis=0)),
    Workload("topk [16384,64] k=8", 2.5, 6, _topk((16384, 64), 8)),
    Workload("topk [1,1M] k=100,000", 2.5, 6, _topk((1, 10**6), 100_000)),
    Workload("topk [64,128256] float16 k=50", 4, 8, _topk((64, 128256), 50, dtype="float16")),
    Workload("topk [64,128256] bfloat16 k=50", 4, 8, _topk((64, 128256), 50, dtype="bfloat16")),
    Workload("topk [1,10M] ascending k=100", 4, 8, _topk((1, 10**7), 100, order="ascending")),
]
_OTHERS: dict[str, Callable[[Data], Case]] = {
    "topk [64,50257] int64 k=50": _topk((64, 50257), 50, dtype="int64"),
    "topk [64,50257] float64 k=50": _topk((64, 50257), 50, dtype="float64"),
    "topk [64,50257] all equal k=50": _topk((64, 50257), 50, order="constant"),
    "where_grad 16M": lambda d: selecting.where_grad(d.coin(16 * M), d.values(16 * M), (16 * M,), (16 * M,)),
    "where_grad [8,12,512,512] and scalar": lambda d: selecting.where_grad(
        _causal_mask(), d.values((8, 12, 512, 512)), (8, 12, 512, 512), ()
    ),
    "gather_elements [4096,1024] of [4096,4096]": lambda d: indexing.gather_elements(
        d.values((4096, 4096)), d.indices((4096, 1024), 4096), 1
    ),
    "gather_elements all of [64,50257]": lambda d: indexing.gather_elements(
        d.values((64, 50257)), d.indices((64, 50257), 50257), 1
    ),
    "scatter add 65,536 rows to [50257,128]": lambda d: indexing.scatter(
        d.values((50257, 128)), d.indices(65536, 50257), d.values((65536, 128)), 0, "add"
    ),
    "scatter add 4M to [1M]": lambda d: indexing.scatter(
        d.values(M), d.indices(4 * M, M), d.values(4 * M), 0, "add"
    ),
    "scatter_nd 262,144 pairs in [512,512,64]": lambda d: indexing.scatter_nd(
        d.values((512, 512, 64)), d.indices((262144, 2), 512), d.values((262144, 64)), None
    ),
    "scatter_elements add [4096,1024] to [4096,4096]": lambda d: indexing.scatter_elements(
        d.values((4096, 4096)), d.indices((4096, 1024), 4096), d.values((4096, 1024)), 1, "add"
    ),
    "embedding_bag 8,192 bags of 32 in [1M,64]": lambda d: indexing.embedding_bag(
        d.values((M, 64)), d.indices(262144, M), aligned_copy(np.arange(0, 262144, 32)), "sum"
    ),
}
#: Workloads so small that the fixed cost of a call dominates.
_SMALL: dict[str, Callable[[Data], Case]] = {
    "cond_take 1,024": lambda d: selecting.cond_take(d.values(1024), d.coin(1024)),
    "gather 1,024 of 1,024": lambda d: indexing.gather(d.values(1024), d.indices(1024, 1024), 0),
    "topk [1,1024] k=10": _topk((1, 1024), 10),
}
GROUPS = {
    "headline": HEADLINE,
    "others": [Workload(name, 1, 2, build) for name, build in _OTHERS.items()],
    "small": [Workload(name, 0, 0, build) for name, build in _SMALL.items()],
}


def trials() -> Iterator[Trial]:
    for group, workloads in GROUPS.items():
        for workload in workloads:
            yield workload.name, functools.partial(measure, workload, group)


def measure(workload: Workload, group: str) -> list[Figure]:
    case = workload.build(Data(workload.name))
    kernel, traffic = in_process().checked(case)
    copies = in_process().copies(traffic)
    with remote(case) as calls:
        ours = {"kernel": kernel, "call": calls["call"], "fetched": calls["fetched"]}
        times = race(ours | copies, case.peers, SECONDS)
        # A download churns the caches and the allocator, which would slow the peer that comes next.
        times |= race({"tcp": calls["tcp"]}, {}, 0)
    (peer, peer_ms), (_, copy_ms) = fastest(times, case.peers), fastest(times, copies)
    goal = AT_THE_LIMIT * peer_ms / copy_ms if workload.goal is None else workload.goal
    details = {f"{name}_ms": times[name] for name in ("kernel", *calls)}
    details |= {"peer": peer, "peer_ms": peer_ms, "copy_ms": copy_ms, "floor": workload.floor, "group": group}
    return [figure(workload.name, peer_ms / times["kernel"], "times the peer", goal or None, **details)]
