"""Look-ups of rows by id, against Redis's `MGET` of the same rows, and the fixed costs of a call.

Both sides take an array of ids, and give a writable array of rows. Redis is timed as redis-py comes, with its
connection pool, and with a connection for each caller. The faster counts.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc
import numpy as np
import psutil
import redis
import redis.asyncio
import uvloop

import tensorsift as ts
from benchmarks.data import Data, M, empty
from benchmarks.record import Figure, Trial, figure
from benchmarks.timing import interleaved, timer
from benchmarks.wire import PEERS, TINY, peer_server
from tensorsift._calls import _program
from tensorsift._shared.dtypes import Array
from tensorsift._shared.wire import SERVICE
from tensorsift._transport.grpc_async import AsyncGrpc
from tensorsift._transport.grpc_blocking import BlockingGrpc
from tensorsift._transport.grpc_compat import RECEIVED, SENT, RawStream
from tensorsift._transport.pipeline import BATCH_CALLS
from tests.support.paths import connect
from tests.support.servers import Server, wait_until

REDIS_SERVER = os.path.abspath(os.environ.get("REDIS_SERVER", "build/redis/bin/redis-server"))
WIDTH, IDS, CALLERS = 128, 32, 32
ROUNDS, ROUND_SECONDS = 15, 0.25
TABLE = ts.Value("table")

#: Takes ids, and returns their rows.
Lookup = Callable[[Array], Any]


class Servers(NamedTuple):
    """Both servers, each with the table."""

    table: Array
    ours: Server
    #: The arguments of a Redis client, for "pipeline" (TCP) and "local".
    redis: dict[str, dict[str, Any]]


@contextlib.contextmanager
def _redis_server() -> Iterator[dict[str, dict[str, Any]]]:
    assert redis.utils.HIREDIS_AVAILABLE
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        flags = "--bind", "127.0.0.1", "--port", str(port), "--unixsocket", f"{folder}/socket", "--save", ""
        with subprocess.Popen([REDIS_SERVER, *flags], stdout=subprocess.DEVNULL, cwd=folder) as process:
            try:
                wait_until(lambda: os.path.exists(f"{folder}/socket"))
                yield {
                    "pipeline": {"host": "127.0.0.1", "port": port},
                    "local": {"unix_socket_path": f"{folder}/socket"},
                }
            finally:
                process.kill()


@contextlib.contextmanager
def _servers() -> Iterator[Servers]:
    table = Data("look-ups").values((M, WIDTH))
    with Server("--device", "cpu", "--memory", "2GiB") as ours, _redis_server() as settings:
        wait_until(ours.is_serving, 600)
        ours.client.put("table", table)
        with redis.Redis(**settings["local"]) as client:
            for first in range(0, M, 4096):
                client.mset({row: table[row].tobytes() for row in range(first, first + 4096)})
        yield Servers(table, ours, settings)


def _rows(values: list[bytes]) -> Array:
    return np.ndarray((len(values), WIDTH), np.float32, bytearray().join(values))


def _ids(varied: bool) -> Iterator[Array]:
    """New ids for each call: 32 of them, or from 1 to 63."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 2 * IDS, 1 << 16) if varied else np.full(1 << 16, IDS)
    return itertools.cycle(np.split(rng.integers(0, M, lengths.sum()), lengths.cumsum()[:-1]))


def _against_redis(name: str, rates: list[float], floor: float | None, goal: float | None) -> Figure:
    ours, *peers = rates
    details = {"rate": ours, "peer_rate": max(peers), "pooled_rate": peers[0], "group": "redis"}
    return figure(
        name, ours / max(peers), "times Redis", goal, **details, **({"floor": floor} if floor else {})
    )


def _blocking(servers: Servers, path: str, callers: int) -> list[float]:
    """Calls a second: ours, then Redis's. One caller's rate is that of its median call."""
    ids = _ids(varied=False)

    def rate(lookups: list[Lookup]) -> float:
        def caller(lookup: Lookup) -> int:
            return sum(1 for _ in iter(lambda: time.perf_counter() < end, False) if len(lookup(next(ids))))

        if callers == 1:
            return 1 / timer(lambda: lookups[0](next(ids)), 1000)()
        end = (began := time.perf_counter()) + 2 * ROUND_SECONDS
        return sum(threads.map(caller, lookups)) / (time.perf_counter() - began)

    with contextlib.ExitStack() as opened, ThreadPoolExecutor(callers) as threads:
        c = opened.enter_context(connect(servers.ours, path))
        pooled = opened.enter_context(redis.Redis(**servers.redis[path]))
        own = [
            opened.enter_context(redis.Redis(**servers.redis[path], single_connection_client=True))
            for _ in range(callers)
        ]
        contenders: list[list[Lookup]] = [
            [lambda at: c.run(ts.gather(TABLE, at))] * callers,
            *(
                [lambda at, r=r: _rows(r.mget(at.tolist())) for r in clients]
                for clients in ([pooled] * callers, own)
            ),
        ]
        for lookups, at in itertools.product(contenders, itertools.islice(ids, 4)):
            assert np.array_equal(lookups[0](at), servers.table[at])
        return interleaved(ROUNDS, *(functools.partial(rate, lookups) for lookups in contenders))


def _tasks(servers: Servers, path: str, varied: bool = False) -> list[float]:
    """The same for asyncio tasks, on uvloop."""
    ids = _ids(varied)

    async def rate(lookups: list[Callable[[Array], Awaitable[Array]]]) -> float:
        async def caller(lookup: Callable[[Array], Awaitable[Array]]) -> int:
            calls = 0
            while time.perf_counter() < end:
                await lookup(next(ids))
                calls += 1
            return calls

        assert np.array_equal(await lookups[0](at := next(ids)), servers.table[at])
        end = (began := time.perf_counter()) + ROUND_SECONDS
        return sum(await asyncio.gather(*map(caller, lookups))) / (time.perf_counter() - began)

    async def mget(client: redis.asyncio.Redis, at: Array) -> Array:
        return _rows(await client.mget(at.tolist()))

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        c, pooled = connect(servers.ours, path, ts.aio), redis.asyncio.Redis(**servers.redis[path])
        own = [
            redis.asyncio.Redis(**servers.redis[path], single_connection_client=True) for _ in range(CALLERS)
        ]
        contenders = [
            [lambda at: c.run(ts.gather(TABLE, at))] * CALLERS,
            *([functools.partial(mget, r) for r in clients] for clients in ([pooled] * CALLERS, own)),
        ]
        try:
            return interleaved(
                ROUNDS, *(lambda lookups=lookups: runner.run(rate(lookups)) for lookups in contenders)
            )
        finally:
            for close in (c.close, pooled.aclose, *(client.aclose for client in own)):
                runner.run(close())


def _bare_stream(servers: Servers) -> Iterator[Figure]:
    """What gRPC alone takes to carry a look-up's bytes, with the SDK's settings and no other work."""
    ids = _ids(varied=False)

    def exchange() -> None:
        stream.send(bytes(8 * IDS))
        kinds = set()
        while not kinds >= {SENT, RECEIVED}:
            kinds.add(stream.next_event()[0])
        stream.receive()

    async def batches() -> float:
        calls, end = 0, (began := time.perf_counter()) + ROUND_SECONDS
        while time.perf_counter() < end:
            await awaited.read()
            await awaited.write(bytes(8 * IDS * BATCH_CALLS))
            calls += BATCH_CALLS
        return (time.perf_counter() - began) / calls

    async def open_awaited() -> tuple[AsyncGrpc, Any]:
        call = (connection := AsyncGrpc(address, False, "", None)).channel.stream_stream("/Bare/Rows")()
        for _ in range(CALLERS // BATCH_CALLS):
            await call.write(bytes(8 * IDS * BATCH_CALLS))
        return connection, call

    with (
        peer_server(sys.executable, PEERS / "servers.py", "echo") as port,
        contextlib.closing(BlockingGrpc(address := f"127.0.0.1:{port}", False, "", None)) as blocking,
        redis.Redis(**servers.redis["pipeline"], single_connection_client=True) as r,
        connect(servers.ours, "pipeline") as c,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        stream, (connection, awaited) = (
            RawStream(blocking.channel, "/Bare/Rows", None),
            runner.run(open_awaited()),
        )
        calls = (
            exchange,
            (lambda: _rows(r.mget(next(ids).tolist()))),
            (lambda: c.run(ts.gather(TABLE, next(ids)))),
        )
        bare, peer, ours, batched = interleaved(
            ROUNDS, *(timer(call, 500) for call in calls), lambda: runner.run(batches())
        )
        runner.run(connection.close())
    yield figure("A bare grpcio stream with one caller", peer / bare, "times Redis", None, bare_ms=bare * 1e3)
    yield figure("A look-up on `Pipeline`", ours / bare, "times the bare stream's time", None, "lower")
    yield figure("The bare stream with 32 calls in flight, for each call", batched * 1e6, "µs", None, "lower")


def _server_time(servers: Servers) -> Iterator[Figure]:
    """All the CPU time of the server's process, which bounds that of its Python."""
    process, ids, calls = psutil.Process(servers.ours.process.pid), _ids(varied=False), 2000

    async def load() -> float:
        async def caller() -> None:
            for _ in range(calls):
                await c.run(ts.gather(TABLE, next(ids)))

        async with connect(servers.ours, "local", ts.aio) as c:
            before = sum(process.cpu_times()[:2])
            await asyncio.gather(*(caller() for _ in range(CALLERS)))
            return (sum(process.cpu_times()[:2]) - before) / (calls * CALLERS)

    seconds = statistics.median(uvloop.run(load()) for _ in range(3))
    yield figure("The server's CPU time for each look-up, under load", seconds * 1e6, "µs", 50, "lower")


def _unary(servers: Servers) -> Iterator[Figure]:
    """A stock client, which sends bytes that it has ready."""
    requests = [
        _program((output,), None, (), None, None)[0].request({})
        for output in (ts.gather(TABLE, [7, 3, 5]), ts.topk(TINY, 5))
    ]
    run = servers.ours.channel.unary_unary(f"/{SERVICE}/Run")
    with (
        peer_server(sys.executable, PEERS / "servers.py", "echo") as port,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):
        echo = channel.unary_unary("/Bare/Echo")
        calls = [functools.partial(method, request) for method in (run, echo) for request in requests]
        lookup, topk, lookup_echo, topk_echo = interleaved(ROUNDS, *(timer(call, 200) for call in calls))
    for name, ratio in ("look-up of 3 rows", lookup / lookup_echo), ("`topk` of [1,64]", topk / topk_echo):
        yield figure(
            f"A stock client's `Run`: {name}", ratio, "times a bare grpcio echo's time", 1.2, "lower"
        )


def _small_calls(servers: Servers) -> Iterator[Figure]:
    """Calls that are not look-ups, from one caller on each path."""
    ids, row = _ids(varied=False), servers.table[:1]
    servers.ours.client.put("written", servers.table[:100_000])
    written, offsets = ts.Value("written"), np.arange(0, IDS, 8)
    jobs: dict[str, Callable[[ts.Client], object]] = {
        "Look-up": lambda c: c.run(ts.gather(TABLE, next(ids))),
        "`embedding_bag` of 32 rows": lambda c: c.run(ts.embedding_bag(TABLE, next(ids), offsets)),
        "`topk` of [1,64]": lambda c: c.run(ts.topk(TINY, 5)),
        "Update of one row": lambda c: c.put(
            "written", ts.scatter(written, next(ids)[:1] % 1000, row, reduce="add")
        ),
    }
    with contextlib.ExitStack() as opened:
        clients = [
            opened.enter_context(connect(servers.ours, path)) for path in ("unary", "pipeline", "local")
        ]
        for name, job in jobs.items():
            unary, pipeline, local = interleaved(7, *(timer(functools.partial(job, c), 200) for c in clients))
            yield figure(
                name, pipeline * 1e6, "µs", None, "lower", unary=unary * 1e6, local=local * 1e6, group="paths"
            )


def _large_results(servers: Servers) -> Iterator[Figure]:
    """The copy has a warm target. Each result is held until the next has come."""
    rows = (64 << 20) // (4 * WIDTH)
    source, target, held = servers.table[:rows], empty((rows, WIDTH), np.float32), [None]
    ids = itertools.cycle(np.random.default_rng(0).integers(0, M, (8, rows)))

    def fetch(output: ts.Value) -> None:
        held[0] = c.run(output)

    with connect(servers.ours, "local") as c:
        assert np.array_equal(c.run(TABLE[:rows]), source)
        assert np.array_equal(c.run(ts.gather(TABLE, at := next(ids))), servers.table[at])
        jobs = (
            (lambda: np.copyto(target, source)),
            (lambda: fetch(TABLE[:rows])),
            (lambda: fetch(ts.gather(TABLE, next(ids)))),
        )
        copy, *results = interleaved(ROUNDS, *(timer(job, 5) for job in jobs))
    for name, seconds in zip(("64 MB of stored rows", "64 MB of gathered rows"), results, strict=True):
        details = {"call_ms": seconds * 1e3, "copy_ms": copy * 1e3}
        yield figure(
            f"{name}, on the local socket", seconds / copy, "times `memcpy`'s time", 2, "lower", **details
        )


#: For each job: how to measure it, the least acceptable ratio to Redis, and the goal.
_JOBS: dict[str, tuple[Callable[[Servers], list[float]], float | None, float | None]] = {
    "32 asyncio tasks, TCP": (lambda s: _tasks(s, "pipeline"), 2, 3.5),
    "32 asyncio tasks, TCP, 1 to 63 ids": (lambda s: _tasks(s, "pipeline", varied=True), 2, 3.5),
    "32 threads, TCP": (lambda s: _blocking(s, "pipeline", CALLERS), 1.5, 3),
    "One caller, TCP": (lambda s: _blocking(s, "pipeline", 1), 0.4, 0.7),
    "32 asyncio tasks, local socket": (lambda s: _tasks(s, "local"), None, None),
    "32 threads, local socket": (lambda s: _blocking(s, "local", CALLERS), None, None),
    "One caller, local socket": (lambda s: _blocking(s, "local", 1), 0.9, 1.5),
}
_OTHERS = {
    "bare stream": _bare_stream,
    "server time": _server_time,
    "unary": _unary,
    "small calls": _small_calls,
    "large results": _large_results,
}


def trials() -> Iterator[Trial]:
    with contextlib.ExitStack() as started:
        servers = functools.cache(lambda: started.enter_context(_servers()))
        for name, (rates, floor, goal) in _JOBS.items():
            yield (
                name,
                lambda job=(name, rates, floor, goal): [_against_redis(job[0], job[1](servers()), *job[2:])],
            )
        for name, measure in _OTHERS.items():
            yield name, lambda measure=measure: list(measure(servers()))
