"""Compares shards on Ray with a plain server, and extrapolates to a billion rows: `make bench-cluster`."""

import contextlib
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import click
import numpy as np
import psutil

import tensorsift as ts
from benchmarks.record import ROOT
from benchmarks.report import number
from tests.support.nodes import Nodes
from tests.support.servers import Server, wait_until

PAGE = ROOT / "docs" / "cluster.md"
ROWS, WIDTH, K, BATCH = 1_000_000, 128, 10, 64
#: Enough shards to separate the gateway's cost per shard from its cost per call, and enough rows to give each
#: of those shards a block.
MANY_SHARDS, TINY_ROWS = 8, 8192
BULK_ROWS = 1 << 17
BUILD_SECONDS = 10  # Ample for the shadows that a first search asks for. A gateway does not report them.
TARGET_ROWS, TARGET_NODES = 10**9, 64
SCAN, BATCH_SCAN, TINY = "Search, 1 query", f"Search, {BATCH} queries", f"Search of {TINY_ROWS:,} rows"


class Results(NamedTuple):
    #: Median milliseconds, by workload and number of shards. 0 shards means a plain server.
    times: dict[str, dict[int, float]]
    #: The gateway's CPU milliseconds for one search under load, by number of queries and of shards.
    gateway: dict[int, dict[int, float]]


@contextlib.contextmanager
def loaded_servers() -> Iterator[dict[int, Server]]:
    table = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
    with contextlib.ExitStack() as running:
        nodes = running.enter_context(contextlib.closing(Nodes(workers=3)))
        servers = {0: running.enter_context(Server("--device", "cpu"))}
        for shards in (1, 2, MANY_SHARDS):
            servers[shards] = running.enter_context(nodes.gateway(shards, "--device", "cpu"))
        for shards, server in servers.items():
            wait_until(server.is_serving, 600)
            server.client.put("tiny", table[:TINY_ROWS], sharded=True)
            if shards != MANY_SHARDS:
                server.client.put("table", table, sharded=True)
        for server in list(servers.values())[:-1]:
            server.client.run(ts.topk(ts.score(server.client["table"], table[0]), K))
        time.sleep(BUILD_SECONDS)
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
    times = {name: _time_interleaved(clients, *workload) for name, workload in workloads.items()}
    gateway = {
        count: {shards: _gateway_ms(server, call) for shards, server in servers.items() if shards}
        for count, call in {1: tiny, BATCH: functools.partial(search, "tiny", queries)}.items()
    }
    return Results(times, gateway)


def _time_interleaved(clients: Mapping[int, ts.Client], call: Callable, repeats: int) -> dict[int, float]:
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


def _gateway_ms(server: Server, call: Callable, calls: int = 200) -> float:
    process = psutil.Process(server.process.pid)
    call(server.client)
    with ThreadPoolExecutor(8) as threads:
        before = sum(process.cpu_times()[:2])
        list(threads.map(call, [server.client] * calls))
        return 1000 * (sum(process.cpu_times()[:2]) - before) / calls


def report(results: Results) -> str:
    times, gateway = results
    lines = [
        "| Milliseconds for a call | Plain server | 1 shard | 2 shards |",
        "|---|---:|---:|---:|",
        *(_row(name, row.values()) for name, row in times.items()),
        "",
        f"| The gateway's CPU, ms a search | 1 shard | 2 shards | {MANY_SHARDS} shards | Each more |",
        "|---|---:|---:|---:|---:|",
        *(_row(_queries(count), [*row.values(), _per_shard(row)]) for count, row in gateway.items()),
    ]
    return "\n".join(lines)


def estimate_table(results: Results) -> str:
    """For the terminal only. The page summarises it in a paragraph that is written by hand."""
    lines = [
        f"| Estimate for a billion rows on {TARGET_NODES} such nodes "
        f"| {' | '.join(f'{_queries(count)} a call' for count in results.gateway)} |",
        "|---|---:|---:|",
    ]
    estimates = [_estimate(results, SCAN, 1), _estimate(results, BATCH_SCAN, BATCH)]
    return "\n".join(
        [*lines, *(_row(name, [estimate[name] for estimate in estimates]) for name in estimates[0])]
    )


def _estimate(results: Results, workload: str, queries: int) -> dict[str, float]:
    """Extrapolate, assuming that a scan's time is linear in its rows, and the gateway's in the shards."""
    times, gateway = results.times, results.gateway[queries]
    round_trip, scale = times[TINY][1], TARGET_ROWS / TARGET_NODES / ROWS
    scan = scale * (times[workload][1] - round_trip)
    fan_out = gateway[1] + _per_shard(gateway) * (TARGET_NODES - 1)
    return {
        "A shard's scan, ms": scan,
        "The gateway's work, ms": fan_out,
        "Latency, ms": scan + fan_out + round_trip,
        "The shards' limit, queries/s": 1000 * queries / scan,
        "The gateway's limit, queries/s": 1000 * queries / fan_out,
    }


def _per_shard(gateway: Mapping[int, float]) -> float:
    return (gateway[MANY_SHARDS] - gateway[1]) / (MANY_SHARDS - 1)


def _queries(count: int) -> str:
    return "1 query" if count == 1 else f"{count} queries"


def _row(name: str, figures: Iterable[float]) -> str:
    return f"| {name} | {' | '.join(map(number, figures))} |"


def publish(text: str) -> None:
    block = re.compile(r"(<!-- cluster -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(block.sub(lambda found: f"{found[1]}{text}\n{found[2]}", PAGE.read_text()))


@click.command()
@click.option("--record", is_flag=True, help="Rewrite the figures in docs/cluster.md.")
def main(record: bool) -> None:
    with loaded_servers() as servers:
        results = measure(servers)
    click.echo(f"{report(results)}\n\n{estimate_table(results)}")
    if record:
        publish(report(results))


if __name__ == "__main__":
    main()
