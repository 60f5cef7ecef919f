"""The CUDA kernels against PyTorch, CuPy and the card's copy bandwidth, on tensors that are on the card."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
import numpy as np
import torch

import tensorsift as ts
from benchmarks.case import Case
from benchmarks.computing import polynomial
from benchmarks.data import Data, M
from benchmarks.ops import computing, indexing, ranking, selecting
from benchmarks.record import Figure, Trial, figure
from benchmarks.runners import InProcess
from benchmarks.timing import fastest, race
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor

N = 64 * M
SECONDS, PROFILED_CALLS = 1.0, 5
BANDWIDTH_GOAL, PEER_GOAL, SEARCH_GOAL = 0.8, 1.5, 2
SEARCH_TABLE, SEARCH_K = (M, 128), 10


class Workload(NamedTuple):
    """A case, its peers, and its goals as ratios to the copy bandwidth and to the fastest peer."""

    build: Callable[[Data], Case]
    #: The peers take the case's inputs on the card. `cupy` takes the CuPy module before them.
    pytorch: Callable[..., Any]
    cupy: Callable[..., Any] | None
    bandwidth_goal: float | None
    peer_goal: float | None


def _cond_take(density: float) -> Workload:
    return Workload(
        lambda d: selecting.cond_take(d.values(N), d.coin(N, density)),
        lambda x, mask: (x.index_select(0, at := mask.nonzero().view(-1)), at),
        lambda cupy, x, mask: (x.take(at := cupy.flatnonzero(mask)), at),
        BANDWIDTH_GOAL if density >= 0.5 else None,
        PEER_GOAL,
    )


def _nonzero(dtype: str, density: float) -> Workload:
    def build(d: Data) -> Case:
        return selecting.nonzero(d.sparse((8192, 8192), dtype, density))

    return Workload(build, torch.nonzero, lambda cupy, x: cupy.nonzero(x), None, PEER_GOAL)


def _topk(shape: tuple[int, int], k: int) -> Workload:
    def partitioned(cupy: Any, x: Any) -> Any:
        at = cupy.argpartition(x, -k, 1)[:, -k:]
        at = cupy.take_along_axis(at, cupy.take_along_axis(x, at, 1).argsort(1)[:, ::-1], 1)
        return cupy.take_along_axis(x, at, 1), at

    return Workload(
        lambda d: ranking.topk(d.values(shape), k, 1), lambda x: x.topk(k), partitioned, None, PEER_GOAL
    )


def _search(count: int, dtype: str) -> Workload:
    """A search workload. In bfloat16, PyTorch also rounds the queries and the scores."""

    def build(d: Data) -> Case:
        table, queries = d.values(SEARCH_TABLE, dtype), d.values((count, SEARCH_TABLE[1]))

        def check(scores: Array, rows: Array) -> bool:
            exact = as_tensor(queries).cuda().double() @ as_tensor(table).cuda().double().T
            wanted = exact.topk(SEARCH_K).values, exact.gather(1, as_tensor(rows).cuda())
            distinct = (np.diff(np.sort(rows)) > 0).all()
            return distinct and all(np.allclose(scores, expected.cpu(), 1e-5) for expected in wanted)

        return Case([table, queries], lambda *given: ts.topk(ts.score(*given), SEARCH_K), {}, check)

    def pytorch(table: torch.Tensor, queries: torch.Tensor) -> Any:
        return (queries.to(table.dtype) @ table.T).topk(SEARCH_K)

    return Workload(build, pytorch, None, None, SEARCH_GOAL)


def _scatter(shape: tuple[int, ...], count: int, reduce: Any) -> Workload:
    """Both sides make an updated copy. PyTorch applies the updates of one target in no fixed order."""

    def build(d: Data) -> Case:
        updates = d.values((count, *shape[1:]))
        return indexing.scatter(d.values(shape), d.indices(count, shape[0]), updates, 0, reduce)

    def pytorch(x: torch.Tensor, at: torch.Tensor, updates: torch.Tensor) -> Any:
        return x.index_add(0, at, updates) if reduce else x.index_copy(0, at, updates)

    return Workload(build, pytorch, None, None, None)


def _scatter_elements(d: Data) -> Case:
    shape = 8192, 2048
    return indexing.scatter_elements(
        d.values((8192, 8192)), d.indices(shape, 8192), d.values(shape), 1, "add"
    )


def _embedding_bag(bag: int) -> Workload:
    def build(d: Data) -> Case:
        return indexing.embedding_bag(
            d.values((M, 128)), d.indices(2 * M, M), np.arange(0, 2 * M, bag), "sum"
        )

    def pytorch(table: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor) -> Any:
        return torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum")

    return Workload(build, pytorch, None, None, None)


def _along(name: str, axis: int) -> Workload:
    """`sum` or `cumsum`."""
    build = computing.cumsum if name == "cumsum" else functools.partial(computing.reduce, name)
    return Workload(
        lambda d: build(d.values((8192, 8192)), axis),
        lambda x: getattr(x, name)(axis),
        lambda cupy, x: getattr(x, name)(axis),
        None,
        None,
    )


WORKLOADS = {
    "where 64M": Workload(
        lambda d: selecting.where(d.coin(N), d.values(N), d.values(N)),
        torch.where,
        lambda cupy, *operands: cupy.where(*operands),
        BANDWIDTH_GOAL,
        None,
    ),
    "gather 524,288 rows of [1M,128]": Workload(
        lambda d: indexing.gather(d.values((M, 128)), d.indices(M // 2, M), 0),
        lambda x, at: x.index_select(0, at),
        lambda cupy, x, at: x.take(at, 0),
        BANDWIDTH_GOAL,
        None,
    ),
    **{f"cond_take 64M, {density:.0%} kept": _cond_take(density) for density in (0.01, 0.5, 0.99)},
    **{
        f"nonzero [8192,8192] {dtype}, {density:.0%}": _nonzero(dtype, density)
        for dtype in ("bool", "float32")
        for density in (0.01, 0.5)
    },
    "a chain of five ops on 64M": Workload(
        lambda d: polynomial(d, "float32", N),
        lambda a, b, c: torch.addcmul(c, a, b).mul_(a).sub_(b).mul_(0.5),
        lambda cupy, a, b, c: ((a * b + c) * a - b) * 0.5,
        None,
        None,
    ),
    **{
        f"{name} [8192,8192] axis={axis}": _along(name, axis) for name in ("sum", "cumsum") for axis in (0, 1)
    },
    "isin 16M in 1M": Workload(
        lambda d: computing.isin(d.indices(16 * M, 2 * M) << 30, d.indices(M, 2 * M) << 30),
        torch.isin,
        lambda cupy, *operands: cupy.isin(*operands),
        None,
        None,
    ),
    "scatter 524,288 rows to [1M,128]": _scatter((M, 128), M // 2, None),
    "scatter add 524,288 rows to [1M,128]": _scatter((M, 128), M // 2, "add"),
    "scatter add 16M to [64M]": _scatter((N,), 16 * M, "add"),
    "scatter_elements add [8192,2048] to [8192,8192]": Workload(
        _scatter_elements, lambda x, at, updates: x.scatter_add(1, at, updates), None, None, None
    ),
    **{
        f"embedding_bag of 2M rows of [1M,128], in bags of {bag}": _embedding_bag(bag) for bag in (4, 32, 512)
    },
    "topk [512,131072] k=50": _topk((512, 131072), 50),
    "topk [1M,64] k=8": _topk((M, 64), 8),
    "topk [1,64M] k=100": _topk((1, N), 100),
    "topk [1,64M] k=100,000": _topk((1, N), 100_000),
    **{
        f"search [1M,128] {dtype}, batch of {count}": _search(count, dtype)
        for dtype in ("float32", "bfloat16")
        for count in (1, 8, 64, 512)
    },
}


def trials() -> Iterator[Trial]:
    try:
        runner = InProcess("cuda")
    except ts.Error as error:
        raise click.ClickException(f"the GPU benchmark needs a card: {error}") from None
    if not torch.cuda.is_available():
        raise click.ClickException("the GPU benchmark needs a build of PyTorch with CUDA")
    return ((name, functools.partial(measure, runner, name)) for name in WORKLOADS)


def measure(runner: InProcess, name: str) -> list[Figure]:
    """Compare wall times, each taken until the card is idle.

    Time on the host is the part of that in which the card is idle. The peers' caching allocators reuse their
    outputs.
    """
    import cupy  # CuPy is installed only where there is a card.

    def waited(run: Callable[..., Any], *operands: Any) -> Callable[[], object]:
        return lambda: (run(*operands), torch.cuda.synchronize())

    workload = WORKLOADS[name]
    case = workload.build(Data(name))
    kernel, traffic = runner.checked(case)
    tensors = [as_tensor(array).cuda() for array in case.inputs]
    source = torch.randint(256, (traffic // 2,), dtype=torch.uint8, device="cuda")
    peers = {
        "PyTorch": waited(workload.pytorch, *tensors),
        "CuPy": workload.cupy and waited(workload.cupy, cupy, *map(cupy.asarray, case.inputs)),
    }
    times = race({"kernel": kernel, "copy": waited(torch.empty_like(source).copy_, source)}, peers, SECONDS)
    (peer, peer_ms), kernel_ms = fastest(times, peers), times["kernel"]
    card_ms, peer_card_ms = _card_ms(kernel), _card_ms(peers[peer])
    details = {"kernel_ms": kernel_ms, "card": runner.device.backend.description}
    return [
        figure(
            f"{name}: speed",
            peer_ms / kernel_ms,
            "times the peer",
            workload.peer_goal,
            peer=peer,
            peer_ms=peer_ms,
            **details,
        ),
        figure(f"{name}: on the card", card_ms, "ms", None, "lower", peer_ms=peer_card_ms),
        figure(
            f"{name}: on the host",
            max(0.0, kernel_ms - card_ms),
            "ms",
            None,
            "lower",
            peer_ms=max(0.0, peer_ms - peer_card_ms),
        ),
        figure(
            f"{name}: bandwidth",
            times["copy"] / kernel_ms,
            "of a copy's",
            workload.bandwidth_goal,
            copy_ms=times["copy"],
            **details,
        ),
    ]


def _card_ms(run: Callable[[], object]) -> float:
    """A call's kernels, copies and fills, by the card's own clock, whichever library queued them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            run()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    if not events:
        raise click.ClickException("PyTorch's profiler saw no work on the card; it needs CUPTI")
    return sum(event.device_time_total for event in events) / (1e3 * PROFILED_CALLS)
