"""Shards on Ray beside a plain server, and an estimate for a billion rows. Run `make bench-cluster`."""

import contextlib
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import click
import numpy as np
import psutil

import tensorsift as ts
from benchmarks.record import ROOT
from benchmarks.report import number
from tests.cluster.nodes import Nodes
from tests.servers import Server, wait_until

PAGE = ROOT / "docs" / "cluster.md"
ROWS, WIDTH, K, BATCH = 1_000_000, 128, 10, 64
#: Enough shards to tell the gateway's cost for each from its cost for a call, and a block of rows for each.
MANY_SHARDS, TINY_ROWS = 8, 8192
BULK_ROWS = 1 << 17
TARGET_ROWS, TARGET_NODES = 10**9, 64
SCAN, BATCH_SCAN, TINY = "Search, 1 query", f"Search, {BATCH} queries", f"Search of {TINY_ROWS:,} rows"


class Results(NamedTuple):
    #: By workload and count of shards, 0 being a plain server: the median milliseconds.
    times: dict[str, dict[int, float]]
    #: By count of shards: the gateway's milliseconds of CPU for one search, under load.
    gateway: dict[int, float]


@contextlib.contextmanager
def loaded_servers() -> Iterator[dict[int, Server]]:
    table = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
    with contextlib.ExitStack() as running:
        nodes = running.enter_context(contextlib.closing(Nodes(workers=3)))
        servers = {0: running.enter_context(Server("--device", "cpu"))}
        servers |= {shards: running.enter_context(nodes.gateway(shards)) for shards in (1, 2, MANY_SHARDS)}
        for shards, server in servers.items():
            wait_until(server.is_serving, 600)
            server.client.put("tiny", table[:TINY_ROWS], sharded=True)
            if shards != MANY_SHARDS:
                server.client.put("table", table, sharded=True)
        yield servers


def measure(servers: Mapping[int, Server]) -> Results:
    rng = np.random.default_rng(1)
    queries, at = rng.standard_normal((BATCH, WIDTH), np.float32), rng.integers(ROWS, size=1000)
    rows = rng.standard_normal((BULK_ROWS, WIDTH), np.float32)

    def search(name: str, queries: np.ndarray, c: ts.Client) -> object:
        return c.run(ts.topk(ts.score(c[name], queries), K))

    tiny, bulk = functools.partial(search, "tiny", queries[0]), f"{rows.nbytes >> 20} MiB"
    workloads = {
        SCAN: (functools.partial(search, "table", queries[0]), 20),
        BATCH_SCAN: (functools.partial(search, "table", queries), 5),
        TINY: (tiny, 100),
        "`gather` of 1,000 rows": (lambda c: c.run(ts.gather(c["table"], at)), 30),
        "`scatter` of 1,000 rows": (
            lambda c: c.put("table", ts.scatter(c["table"], at, rows[:1000])).shape,
            30,
        ),
        f"Upload of {bulk}": (lambda c: c.put("bulk", rows, sharded=True).shape, 3),
        f"Download of {bulk}": (lambda c: c.get("bulk"), 3),
    }
    clients = {shards: server.client for shards, server in servers.items() if shards != MANY_SHARDS}
    times = {name: _interleaved(clients, *workload) for name, workload in workloads.items()}
    return Results(times, {shards: _gateway_ms(server, tiny) for shards, server in servers.items() if shards})


def _interleaved(clients: Mapping[int, ts.Client], call: Callable, repeats: int) -> dict[int, float]:
    want = call(clients[0])
    for client in list(clients.values())[1:]:
        np.testing.assert_equal(call(client), want)
    seconds: dict[int, list[float]] = {shards: [] for shards in clients}
    for _ in range(repeats):
        for shards, client in clients.items():
            start = time.perf_counter()
            call(client)
            seconds[shards].append(time.perf_counter() - start)
    return {shards: 1000 * statistics.median(each) for shards, each in seconds.items()}


def _gateway_ms(server: Server, call: Callable, calls: int = 300) -> float:
    process = psutil.Process(server.process.pid)
    call(server.client)
    with ThreadPoolExecutor(8) as threads:
        before = sum(process.cpu_times()[:2])
        list(threads.map(call, [server.client] * calls))
        return 1000 * (sum(process.cpu_times()[:2]) - before) / calls


def report(results: Results) -> str:
    times, gateway = results
    per_shard = (gateway[MANY_SHARDS] - gateway[1]) / (MANY_SHARDS - 1)
    fan_out = gateway[1] + per_shard * (TARGET_NODES - 1)
    scale = TARGET_ROWS / TARGET_NODES / ROWS
    scan, batch_scan = (
        scale * (times[SCAN][1] - times[TINY][1]),
        scale * (times[BATCH_SCAN][1] - times[TINY][1]),
    )
    costs = ", ".join(f"{number(ms)} ms with {shards}" for shards, ms in gateway.items())
    lines = [
        "| Milliseconds | Plain server | 1 shard | 2 shards |",
        "|---|---:|---:|---:|",
        *(f"| {name} | {' | '.join(map(number, row.values()))} |" for name, row in times.items()),
        "",
        f"The gateway's CPU time for one search is {costs} shards: {number(per_shard)} ms for each shard.",
        "",
        "| **Estimate** for a billion rows on 64 such nodes | | From |",
        "|---|---:|---|",
        f"| A shard's scan, 1 query | {number(scan)} ms | {number(scale)} times the measured scan |",
        f"| The gateway's work for a call | {number(fan_out)} ms | its cost for a shard, 64 times |",
        f"| Latency of one search | {number(scan + fan_out + times[TINY][1])} ms | both, and a round trip |",
        f"| The shards' limit | {number(1000 * BATCH / batch_scan)} queries/s | {BATCH} to a scan |",
        f"| The gateway's limit | {number(1000 / fan_out)} calls/s | one core |",
    ]
    return "\n".join(lines)


def publish(text: str) -> None:
    block = re.compile(r"(<!-- cluster -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(block.sub(lambda found: f"{found[1]}{text}\n{found[2]}", PAGE.read_text()))


@click.command()
@click.option("--record", is_flag=True, help="Rewrite the figures in docs/cluster.md.")
def main(record: bool) -> None:
    with loaded_servers() as servers:
        text = report(measure(servers))
    click.echo(text)
    if record:
        publish(text)


if __name__ == "__main__":
    main()
