"""Batch searches, a backup, updates and row reads on one table at once, and what slicing costs a search."""

import asyncio
import contextlib
import functools
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tensorsift as ts
from benchmarks.record import Figure, Trial, figure
from benchmarks.timing import race
from tensorsift_kernels import counters
from tensorsift_kernels.backend import Metric
from tensorsift_kernels.query_groups import QueryGroup
from tensorsift_kernels.view import FLOAT32, INT64
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.ir.context import Context, Scan
from tensorsift_server.ir.dtypes import array_of

ROWS, WIDTH, QUERIES, K = 1 << 20, 128, 256, 10
MEMORY = "640MiB"  # The table takes four fifths of it.
LOAD_SECONDS, RACE_SECONDS = 20, 15
READ_GOAL_MS, UPDATE_GOAL_MS, SLICING_GOAL = 25, 100, 1.05
TABLE = ts.Value("table")


def trials() -> Iterator[Trial]:
    for storage in ("in memory", "on disk"):
        yield f"Mixed load, {storage}", functools.partial(mixed_load, storage)
    yield "Slicing", slicing


def _vectors(seed: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)


def _search(c: ts.Client, rng: np.random.Generator, _: Path) -> None:
    """The rows must give their scores, which they would not if any came from another version."""
    queries = rng.standard_normal((QUERIES, WIDTH), np.float32)
    best, at = ts.topk(ts.score(TABLE, queries), K)
    scores, rows = c.run(best, TABLE[at])
    np.testing.assert_allclose(np.einsum("qd,qkd->qk", queries, rows), scores, rtol=1e-4)


def _back_up(c: ts.Client, _: np.random.Generator, folder: Path) -> None:
    """Each is a new file, on the data folder's disk. Freeing an old one would time the file system."""
    command = [sys.executable, "-m", "tensorsift_server", "get", "--all", "--server", c.address]
    subprocess.run(
        [*command, "-o", folder / f"{time.time_ns()}.safetensors"], check=True, capture_output=True
    )


def _update(c: ts.Client, rng: np.random.Generator, _: Path) -> None:
    c.put("table", ts.scatter(TABLE, [rng.integers(ROWS)], rng.standard_normal(WIDTH, np.float32)))


def _read(c: ts.Client, rng: np.random.Generator, _: Path) -> None:
    assert c.run(ts.gather(TABLE, [rng.integers(ROWS)])).any()


def _repeat(call: Callable[..., None], address: str, folder: Path, seed: int, end: float) -> list[float]:
    """Make calls one after another until the Unix time `end`, and return the milliseconds of each."""
    rng, times = np.random.default_rng(seed), []
    with ts.connect(address) as c:
        c.info()
        while (start := time.time()) < end:
            call(c, rng, folder)
            times.append((time.time() - start) * 1e3)
    return times


def mixed_load(storage: str) -> list[Figure]:
    """Each caller is a process of its own, which calls again as soon as it has an answer."""
    callers = [_search, _search, _back_up, _update, _update, _read]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        on_disk = ["--data-dir", str(folder / "data")] if storage == "on disk" else []
        c = stack.enter_context(ts.local("--device", "cpu", "--memory", MEMORY, *on_disk))
        c.put("table", _vectors(0, ROWS))
        pool = stack.enter_context(ProcessPoolExecutor(len(callers), multiprocessing.get_context("spawn")))
        for warming in [pool.submit(_repeat, _read, c.address, folder, 0, time.time() + 5) for _ in callers]:
            warming.result()
        end = time.time() + LOAD_SECONDS
        running = [pool.submit(_repeat, call, c.address, folder, at, end) for at, call in enumerate(callers)]
        times: dict[object, list[float]] = {call: [] for call in callers}
        for call, future in zip(callers, running, strict=True):
            times[call] += future.result()
    rows = [
        ("Row read", _read, READ_GOAL_MS),
        ("One-row update", _update, UPDATE_GOAL_MS),
        (f"Search of {QUERIES} queries", _search, None),
        ("Backup", _back_up, None),
    ]
    figures = []
    for label, call, goal in rows:
        median, p99 = np.percentile(times[call], [50, 99]).tolist()
        details = {
            "group": "load",
            "calls": len(times[call]),
            "median_ms": median,
            "slowest_ms": max(times[call]),
        }
        figures.append(figure(f"{label}, {storage}", p99, "ms at p99", goal, "lower", **details))
    return figures


class _AlwaysWanted:
    """A `Latch` that a commit seems always to want, so that its job pauses after every slice."""

    is_wanted = True

    def notify(self, on_wanted: object) -> None:
        pass

    def suspend(self, job_class: int) -> None:
        pass

    def try_resume(self, job_class: int) -> bool:
        return False

    async def resume(self, job_class: int) -> None:
        pass


def slicing() -> list[Figure]:
    """One batch search as a job of a device, against the same kernel called directly."""
    with contextlib.closing(DevicePool(["cpu"], 1 << 30)) as pool:
        device = pool.host
        cx = Context(device.backend, device.memory, device.memory)
        table, queries = cx.upload(_vectors(0, ROWS)), cx.upload(_vectors(1, QUERIES))
        scans = {
            name: Scan(
                table,
                queries,
                Metric.DOT,
                True,
                *(cx.empty(t, (QUERIES, K)) for t in (FLOAT32, INT64)),
                [QueryGroup(QUERIES)],
            )
            for name in ("direct", "alone", "paused")
        }

        def search(name: str) -> None:
            device.backend.search(cx.launch, *scans[name])

        def as_job(name: str, latch: _AlwaysWanted | None) -> None:
            asyncio.run(device.run(functools.partial(search, name), table.nbytes * QUERIES, cx.launch, latch))

        pauses = counters.OPTIMISATIONS["job.paused"]
        jobs = {"alone": lambda: as_job("alone", None), "paused": lambda: as_job("paused", _AlwaysWanted())}
        times = race({"direct": lambda: search("direct"), **jobs}, {}, RACE_SECONDS)
        assert counters.OPTIMISATIONS["job.paused"] > pauses, "the search never paused"
        for name in jobs:
            assert np.array_equal(array_of(scans[name].indices), array_of(scans["direct"].indices))
    cases = (
        ("A lone batch search", "alone", SLICING_GOAL),
        ("The same, paused after every slice", "paused", None),
    )
    return [
        figure(
            label,
            times[name] / times["direct"],
            "times the kernel's time",
            goal,
            "lower",
            direct_ms=times["direct"],
        )
        for label, name, goal in cases
    ]
