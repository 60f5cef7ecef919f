"""Keys, chains of elementwise ops, reductions and `cumsum`, beside the libraries that do the same."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

import tensorsift as ts
from benchmarks.case import Case
from benchmarks.data import Data, M, aligned_copy
from benchmarks.ops import computing
from benchmarks.record import Figure, Trial, figure
from benchmarks.runners import in_process, remote, server
from benchmarks.timing import fastest, interleaved, race, timer
from tensorsift._shared.dtypes import Array

GOAL, REDUCTION_FLOOR, INDEXED_GOAL = 2, 0.9, 1.5
STORED_KEYS, WANTED_KEYS = 10_000_000, 1000


def _ids(d: Data, count: int, kind: str) -> Array:
    """Distinct int64s, in a random order."""
    if kind == "random":
        return d.rng.permutation(np.unique(d.rng.integers(1 << 63, size=count + 100))[:count])
    return d.rng.permutation(count) << (36 if kind == "high-bit" else 0)


def _keys_and_wanted(d: Data, n: int, m: int, kind: str) -> tuple[Array, Array]:
    """Half of the wanted ids are among the keys."""
    ids = _ids(d, 2 * n, kind)
    return aligned_copy(ids[:n]), aligned_copy(d.rng.choice(ids, m))


def _index_of(d: Data, n: int, m: int, kind: str) -> Case:
    return computing.index_of(*_keys_and_wanted(d, n, m, kind))


def _isin(d: Data, n: int, m: int, kind: str) -> Case:
    return computing.isin(*_keys_and_wanted(d, n, m, kind)[::-1])


def polynomial(d: Data, dtype: str, count: int = 16 * M) -> Case:
    return computing.chain(
        "((a * b + c) * a - b) * half",
        lambda a, b, c: ((a * b + c) * a - b) * 0.5,
        lambda out, a, b, c: torch.addcmul(c, a, b, out=out).mul_(a).sub_(b).mul_(0.5),
        *(d.values(count, dtype) for _ in range(3)),
    )


def _normalised(d: Data) -> Case:
    return computing.chain(
        "a - b / sqrt(c * c + half)",
        lambda a, b, c: a - b / ts.sqrt(c * c + 0.5),
        lambda out, a, b, c: torch.addcdiv(
            a, b, torch.mul(c, c, out=out).add_(0.5).sqrt_(), value=-1, out=out
        ),
        *(d.values(16 * M) for _ in range(3)),
    )


def _softplus(d: Data) -> Case:
    return computing.chain(
        "log(exp(a * b) + half) - c",
        lambda a, b, c: ts.log(ts.exp(a * b) + 0.5) - c,
        lambda out, a, b, c: torch.mul(a, b, out=out).exp_().add_(0.5).log_().sub_(c),
        *(d.values(16 * M) for _ in range(3)),
    )


def _leaky(d: Data) -> Case:
    mask, scaled = torch.empty(16 * M, dtype=torch.bool), torch.empty(16 * M)

    def in_place(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        return (
            torch.where(torch.gt(a, b, out=mask), a, torch.mul(b, 0.5, out=scaled), out=out).add_(c).mul_(c)
        )

    return computing.chain(
        "(where(a > b, a, b * half) + c) * c",
        lambda a, b, c: (ts.where(a > b, a, b * 0.5) + c) * c,
        in_place,
        *(d.values(16 * M) for _ in range(3)),
    )


def _rerank(d: Data) -> Case:
    return computing.rerank(
        d.values((M, 128)), aligned_copy(d.rng.integers(M, size=(64, 1000))), d.values((64, 128))
    )


#: By name: how to make the case, and its goal.
JOBS: dict[str, tuple[Callable[[Data], Case], float | None]] = {
    **{
        f"index_of, {m // M}M {kind} ids in {n // M}M": (
            functools.partial(_index_of, n=n, m=m, kind=kind),
            GOAL,
        )
        for n, m, kind in [(M, M, "random"), (M, M, "high-bit"), (M, M, "small"), (8 * M, M, "random")]
    },
    **{
        f"isin, {m // M}M {kind} ids in {n:,}": (functools.partial(_isin, n=n, m=m, kind=kind), GOAL)
        for n, m, kind in [
            (M, M, "random"),
            (M, M, "small"),
            (1000, 8 * M, "random"),
            (1000, 8 * M, "small"),
            (5, 8 * M, "random"),
        ]
    },
    **{
        f"((a * b + c) * a - b) * 0.5, 16M {dtype}": (functools.partial(polynomial, dtype=dtype), GOAL)
        for dtype in ("float32", "float64", "bfloat16")
    },
    "a - b / sqrt(c * c + 0.5), 16M float32": (_normalised, GOAL),
    "log(exp(a * b) + 0.5) - c, 16M float32": (_softplus, GOAL),
    "(where(a > b, a, b * 0.5) + c) * c, 16M float32": (_leaky, GOAL),
    "Rerank 1,000 rows of [1M,128] for each of 64 queries": (_rerank, None),
}

#: Shapes of about 16M elements, each with an axis: long and short rows, and wide and narrow columns.
LAYOUTS = [
    ((16 * M,), 0),
    ((4096, 4096), 1),
    ((4096, 4096), 0),
    ((M // 8, 128), 1),
    ((M // 8, 128), 0),
    ((5 * M, 3), 1),
    ((5 * M, 3), 0),
    ((3, 5 * M), 0),
    ((16_000, 33, 31), 1),
]
REDUCTIONS = {
    "sum": ("float32", "float64", "bfloat16", "int32", "bool"),
    "max": ("float32", "float16", "int64", "uint8"),
    "min": ("float64", "int32"),
    "any": ("bool",),
    "all": ("float32",),
    "cumsum": ("float32", "float64", "bfloat16", "int64"),
}


def trials() -> Iterator[Trial]:
    yield "index_of by the key index", _indexed
    for name in JOBS:
        yield name, functools.partial(_job, name)
    for name, dtypes in REDUCTIONS.items():
        for dtype, (shape, axis) in itertools.product(dtypes, LAYOUTS):
            label = f"{name} {dtype}{list(shape)} axis={axis}".replace(", ", ",")
            yield label, functools.partial(_reduction, label, name, dtype, shape, axis)


def _job(name: str) -> list[Figure]:
    make, goal = JOBS[name]
    case = make(Data(name))
    kernel, _ = in_process().checked(case)
    with remote(case) as calls:
        times = race({"kernel": kernel, "fetched": calls["fetched"]}, case.peers, 1.5)
    peer, peer_ms = fastest(times, case.peers)
    details = {"peer": peer, "peer_ms": peer_ms, "kernel_ms": times["kernel"], "fetched_ms": times["fetched"]}
    return [figure(name, peer_ms / times["kernel"], "times the peer", goal, group="jobs", **details)]


def _reduction(label: str, name: str, dtype: str, shape: tuple[int, ...], axis: int) -> list[Figure]:
    """`any` and `all` get the input that takes longest: one that no element decides."""
    x = Data(label).values(shape, dtype)
    if name in ("any", "all"):
        x[...] = name == "all"
    case = computing.cumsum(x, axis) if name == "cumsum" else computing.reduce(name, x, axis)
    kernel, _ = in_process().checked(case)
    times = race({"kernel": kernel}, case.peers, 0.2)
    peer, peer_ms = fastest(times, case.peers)
    details = {"peer": peer, "peer_ms": peer_ms, "kernel_ms": times["kernel"], "group": "reductions"}
    return [figure(label, peer_ms / times["kernel"], "times the peer", REDUCTION_FLOOR, **details)]


def _indexed() -> list[Figure]:
    """Whole calls with new ids each time. The gather reads the keys themselves: the shortest rows."""
    c, d, figures = server(), Data("indexed"), []
    for kind in ("random", "high-bit"):
        keys = _ids(d, STORED_KEYS, kind)
        stored, rows = c.put("keys", keys), d.rng.integers(STORED_KEYS, size=(1200, WANTED_KEYS))
        began = time.perf_counter()
        assert np.array_equal(c.run(ts.index_of(stored, keys[rows[0]])), rows[0])
        scanned = time.perf_counter()
        while not (derived := c.stat("keys").derived):
            time.sleep(0.005)
        built = time.perf_counter()
        assert np.array_equal(c.run(ts.index_of(stored, keys[rows[1]])), rows[1])
        with ts.connect(c.address) as tcp:
            for path, client in ("TCP", tcp), ("the local socket", c):
                calls = ((ts.index_of, keys[rows]), (ts.gather, rows))
                found, gathered = interleaved(9, *(timer(_caller(client, *call), 100) for call in calls))
                name = f"{WANTED_KEYS:,} {kind} ids in a stored 10M, on {path}"
                figures.append(
                    figure(
                        name,
                        found / gathered,
                        "times a gather's time",
                        INDEXED_GOAL,
                        "lower",
                        index_of_ms=found * 1e3,
                        gather_ms=gathered * 1e3,
                    )
                )
    c.delete("keys")
    return [
        *figures,
        figure("The first call, which scans", (scanned - began) * 1e3, "ms", None, "lower"),
        figure("Building the index, after that call", (built - scanned) * 1e3, "ms", None, "lower"),
        figure("The index's memory", derived["key index"] / STORED_KEYS, "bytes a key", None, "lower"),
    ]


def _caller(client: ts.Client, op: Callable[..., ts.Value], batches: Array) -> Callable[[], object]:
    upcoming, stored = itertools.cycle(batches), client["keys"]
    return lambda: client.run(op(stored, next(upcoming)))
