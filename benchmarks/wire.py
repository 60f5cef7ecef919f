"""Measures small calls and bulk transfers on loopback, against peers in the same run."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import numpy as np
import pyarrow as pa
from pyarrow import flight

import tensorsift as ts
from benchmarks.timing import interleaved, timer
from benchmarks.wire_peers.servers import BULK_BYTES
from tests.support.network import Proxy
from tests.support.servers import Server, wait_until

PEERS = Path(__file__).parent / "wire_peers"
KSERVE_PYTHON = os.environ.get("KSERVE_PYTHON", ".venv-kserve/bin/python")
TINY = np.random.default_rng(0).standard_normal((1, 64), np.float32)
LOAD_SECONDS = 1.5

MEMORY_PROBE = """if True:
    import sys, numpy as np, tensorsift as ts
    from tests.support.servers import peak_resident_bytes as peak
    c, x = ts.connect(sys.argv[1]), np.arange(64_000_000)
    before = peak()
    c.run(c.put("x", x))
    print((peak() - before) / x.nbytes)
"""
LONG_JOB = """if True:
    import sys, tensorsift as ts
    c = ts.connect(sys.argv[1])
    print(flush=True)
    while True:
        c.run(ts.topk(c["large"], 1000)[0][:, 0])
"""


def figure(name: str, value: float, unit: str, better: str, goal: float | None = None) -> dict:
    return {"name": name, "value": value, "unit": unit, "goal": goal, "better": better}


@contextlib.contextmanager
def child_process(*command: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def peer_server(*command: object) -> Iterator[int]:
    with child_process(*command) as process:
        yield int(process.stdout.readline())


def small_calls(c: ts.Client) -> Iterator[dict]:
    logits = np.random.default_rng(0).standard_normal((64, 50257), np.float32)
    np.testing.assert_array_equal(c.run(ts.topk(logits, 50))[0], np.sort(logits)[:, :-51:-1])
    rows = [TINY + n for n in range(64)]
    with (
        peer_server(sys.executable, PEERS / "servers.py", "echo") as echo_port,
        grpc.insecure_channel(f"127.0.0.1:{echo_port}") as channel,
        peer_server(KSERVE_PYTHON, PEERS / "kserve_topk.py") as kserve_port,
        child_process(KSERVE_PYTHON, PEERS / "kserve_topk.py", kserve_port) as kserve_client,
    ):

        def kserve(*job: int) -> float:
            print(*job, file=kserve_client.stdin, flush=True)
            return float(kserve_client.stdout.readline())

        bare, payload = channel.unary_unary("/Bare/Echo"), TINY.tobytes()
        tiny, echo, kserve_tiny, batch = interleaved(
            9,
            timer(lambda: c.run(ts.topk(TINY, 5)), 200),
            timer(lambda: bare(payload), 200),
            lambda: kserve(*TINY.shape, 5, 100),
            timer(lambda: c.run([ts.topk(row, 5) for row in rows]), 15),
        )
        inline, kserve_inline = interleaved(
            5, timer(lambda: c.run(ts.topk(logits, 50)), 3), lambda: kserve(*logits.shape, 50, 3)
        )
    yield figure("Tiny `topk` through the SDK", tiny * 1e6, "µs", "lower")
    yield figure("Tiny `topk`, times a bare grpcio echo's time", tiny / echo, "x", "lower", 1.4)
    yield figure("Tiny `topk`, times KServe's speed", kserve_tiny / tiny, "x", "higher", 1.5)
    yield figure("`topk` [64,50257] sent with the call", inline * 1e3, "ms", "lower")
    yield figure("The same, times KServe's speed", kserve_inline / inline, "x", "higher", 3)
    yield figure("64 tiny ops in one call, times the speed of 64 calls", 64 * tiny / batch, "x", "higher", 15)


def bulk(c: ts.Client) -> Iterator[dict]:
    """Each contender stores the array, then fetches it into a new one."""
    x = np.random.default_rng(0).random(BULK_BYTES // 4, np.float32)
    with (
        peer_server(sys.executable, PEERS / "servers.py", "socket") as socket_port,
        socket.create_connection(("127.0.0.1", socket_port)) as connection,
        peer_server(sys.executable, PEERS / "servers.py", "flight") as flight_port,
        flight.connect(f"grpc://127.0.0.1:{flight_port}") as flight_client,
    ):

        def by_socket() -> np.ndarray:
            connection.sendall(x)
            connection.sendall(connection.recv(1))
            connection.recv_into(back := np.empty_like(x), BULK_BYTES, socket.MSG_WAITALL)
            return back

        def by_flight() -> np.ndarray:
            table = pa.table({"x": x})
            writer, _ = flight_client.do_put(flight.FlightDescriptor.for_path("x"), table.schema)
            writer.write_table(table, max_chunksize=1 << 18)  # 1 MiB, as ours.
            writer.close()
            return flight_client.do_get(flight.Ticket(b"x")).read_all()["x"].to_numpy()

        transfers = lambda: c.run(c.put("bulk", x)), by_socket, by_flight
        for transfer in transfers:
            np.testing.assert_array_equal(transfer(), x)
        ours, raw, arrow = interleaved(7, *(timer(transfer, 1) for transfer in transfers))
    yield figure("64 MB up and down", 2 * BULK_BYTES / ours / 1e6, "MB/s", "higher")
    yield figure("The same, times a raw socket's speed", raw / ours, "x", "higher", 0.55)
    yield figure("The same, times Arrow Flight's speed", arrow / ours, "x", "higher", 1.2)


def high_latency(address: str) -> Iterator[dict]:
    """Transfers over a 100 ms round trip, each on a new connection, whose HTTP/2 window starts small."""

    def timed(transfer: Callable[[ts.Client], object]) -> float:
        with ts.connect(proxy.address) as c:
            return timer(lambda: transfer(c), 1)()

    x = np.ones(BULK_BYTES, np.uint8)
    with Proxy(address, delay=0.05) as proxy:
        up, down = interleaved(
            3, lambda: timed(lambda c: c.put("bulk", x)), lambda: timed(lambda c: c.get("bulk"))
        )
    yield figure("64 MB up, with a 100 ms round trip", BULK_BYTES / up / 1e6, "MB/s", "higher")
    yield figure("The same, times a download's speed", down / up, "x", "higher", 0.5)


def many_clients(address: str) -> Iterator[dict]:
    """The clients are tasks of one process, each with its own connection."""

    async def client(seconds: list[float]) -> None:
        async with ts.aio.connect(address) as c:
            await c.run(ts.topk(TINY, 5))
            end = time.perf_counter() + LOAD_SECONDS
            while (began := time.perf_counter()) < end:
                await c.run(ts.topk(TINY, 5))
                seconds.append(time.perf_counter() - began)

    async def load(count: int) -> list[float]:
        seconds: list[float] = []
        await asyncio.gather(*(client(seconds) for _ in range(count)))
        return seconds

    for count in (1, 8, 64):
        seconds, label = asyncio.run(load(count)), f"Tiny calls from {count} client{'s' * (count > 1)}"
        yield figure(label, len(seconds) / LOAD_SECONDS, "calls/s", "higher")
        for rank in (50, 99):
            yield figure(f"{label}, p{rank}", np.percentile(seconds, rank) * 1e3, "ms", "lower")


def beside_a_long_job(server: Server) -> Iterator[dict]:
    """The latency of tiny calls while other processes each repeat a `topk` of [64,1M] with k=1,000."""
    c = server.client
    c.put("large", np.random.default_rng(0).random((64, 1 << 20), np.float32))
    with contextlib.ExitStack() as long_jobs:
        for label, goal in (("one large `topk`", 5), ("two at once", None)):
            job = long_jobs.enter_context(child_process(sys.executable, "-c", LONG_JOB, server.address))
            job.stdout.readline()
            seconds = [timer(lambda: c.run(ts.topk(TINY, 5)), 1)() for _ in range(3000)]
            yield figure(
                f"Tiny calls beside {label}, p99", np.percentile(seconds, 99) * 1e3, "ms", "lower", goal
            )
    c.delete("large")


def fresh_server() -> Iterator[dict]:
    began = time.perf_counter()
    with Server("--device", "cpu") as server:
        wait_until(server.is_serving)
        yield figure("Ready after start, with kernels cached", time.perf_counter() - began, "s", "lower", 3)
        before = server.resident_bytes()
        client = float(subprocess.check_output([sys.executable, "-c", MEMORY_PROBE, server.address]))
        extra = (server.peak_resident_bytes() - before) / 512e6
    yield figure("Extra memory for 512 MB up and down, client", client, "x", "lower", 1.2)
    yield figure("Extra memory for 512 MB up and down, server", extra, "x", "lower", 1.2)


def measure() -> list[dict]:
    with Server("--device", "cpu") as server:
        wait_until(server.is_serving, 600)
        c = server.client
        figures = [*small_calls(c), *bulk(c), *high_latency(server.address)]
        figures += [*many_clients(server.address), *beside_a_long_job(server)]
    return [*figures, *fresh_server()]


if __name__ == "__main__":
    for result in measure():
        print(f"{result['name']:60}{result['value']:10.2f} {result['unit']:8}{result['goal'] or ''}")
