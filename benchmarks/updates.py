"""Checks that a small write to a stored table costs the same whatever the table's size."""

import functools
from collections.abc import Iterator

import numpy as np

import tensorsift as ts
from benchmarks.data import Data
from benchmarks.record import Figure, Trial, figure
from benchmarks.runners import server
from benchmarks.timing import race

ROWS, WIDTH = 100, 128
TABLE_BYTES = {"large": 1 << 30, "small": 10 << 20}
SECONDS = 0.5
GOAL = 2


def trials() -> Iterator[Trial]:
    for verb in ("Updating", "Appending"):
        name = f"{verb} {ROWS} rows, 1 GiB against 10 MiB"
        yield name, functools.partial(measure, name, verb == "Appending")


def measure(name: str, appends: bool) -> list[Figure]:
    c, d = server(), Data(name)
    heights = {table: nbytes // (4 * WIDTH) for table, nbytes in TABLE_BYTES.items()}
    last = {}

    def write(table: str) -> None:
        rows = d.rng.random((ROWS, WIDTH), np.float32)
        at = np.arange(-ROWS, 0) if appends else d.rng.choice(heights[table], ROWS, replace=False)
        c.put(table, ts.concat([c[table], rows]) if appends else ts.scatter(c[table], at, rows))
        last[table] = at, rows

    for table, height in heights.items():
        c.put(table, ts.full((height, WIDTH), 1, "float32"))
    times = race({table: functools.partial(write, table) for table in heights}, {}, SECONDS)
    for table, (at, rows) in last.items():
        assert np.array_equal(c.run(ts.gather(c[table], at)), rows), "the table lacks the last write"
    c.run(delete=list(heights))
    details = {f"{table}_ms": ms for table, ms in times.items()}
    return [figure(name, times["large"] / times["small"], "times the time", GOAL, "lower", **details)]
