"""Measures the cost of `--data-dir`, against a memory-only server and plain writes to the same disk.

python -m benchmarks.storage [FOLDER]
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import tensorsift as ts
from tests.support.servers import COMMAND, Server, wait_until

SHAPE = (1 << 18, 1024)  # 1 GiB of float32.
WRITERS, SECONDS = 32, 1.0
rng = np.random.default_rng(0)


def time_calls(work, count):
    """The milliseconds that each of `count` calls of `work` takes."""
    marks = [time.perf_counter()]
    for _ in range(count):
        work()
        marks.append(time.perf_counter())
    return np.diff(marks) * 1000


def plain_write(folder, nbytes, count):
    block = rng.bytes(min(nbytes, 2 << 20))
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        return np.median(
            time_calls(
                lambda: ([file.write(block) for _ in range(nbytes // len(block))], os.fsync(file)), count
            )
        )


async def commits_a_second(address):
    async def write(name):
        count = 0
        while time.monotonic() < stop:
            await c.put(name, np.zeros(16))
            count += 1
        return count

    async with ts.aio.connect(address) as c:
        stop = time.monotonic() + SECONDS
        return sum(await asyncio.gather(*(write(str(name)) for name in range(WRITERS)))) / SECONDS


def measure_writes(server, label):
    c, rows, process = server.client, np.ones((100, SHAPE[1]), np.float32), psutil.Process(server.process.pid)
    wait_until(server.is_serving, 600)
    print(f"{label}: small put, {np.median(time_calls(lambda: c.put('0', np.zeros(16)), 200)):.2f} ms")
    print(f"{label}: {WRITERS} writers, {asyncio.run(commits_a_second(server.address)):,.0f} commits/s")
    print(
        f"{label}: 1 GiB stored, {time_calls(lambda: c.put('t', ts.full(SHAPE, 1, 'float32')), 1)[0]:,.0f} ms"
    )
    before, count = process.io_counters(), 100
    call_ms = time_calls(
        lambda: c.put("t", ts.scatter(c["t"], rng.choice(SHAPE[0], 100, replace=False), rows)), count
    )
    after = process.io_counters()
    print(f"{label}: 100 rows updated, {np.median(call_ms):.2f} ms, p99 {np.percentile(call_ms, 99):.2f} ms")
    print(
        f"{label}: for {rows.nbytes:,} bytes, {(after.write_chars - before.write_chars) // count:,} written, "
        f"and {(after.write_bytes - before.write_bytes) // count:,} sent to the disk"
    )


def grow_chain(c, quarters):
    at = np.arange(0, SHAPE[0], 4)
    for _ in range(quarters):
        c.put("t", ts.scatter(c["t"], at, ts.full((len(at), SHAPE[1]), 2, "float32")))


def measure_checkpoint(c, folder):
    def read():
        c.run(ts.gather(c["t"], [5, 77_777]))

    idle, during = time_calls(read, 500), []
    old = max(folder.glob("tensors/*"), key=lambda path: path.stat().st_size)
    started = time.monotonic()
    c.put("t", ts.scatter(c["t"], [0], ts.full((1, SHAPE[1]), 3, "float32")))
    while old.exists():
        during.extend(time_calls(read, 10))
    print(f"checkpoint of 1 GiB: {time.monotonic() - started:.2f} s")
    for label, call_ms in (("idle", idle), ("during it", during)):
        print(f"reads {label}: median, p99 and most, {np.percentile(call_ms, [50, 99, 100]).round(2)} ms")


def measure_backup(server, folder):
    path = Path(folder, "backup.safetensors")
    for command in (["get", "--all", "-o", path], ["put", path]):
        started = time.monotonic()
        subprocess.run(
            [*COMMAND, *command, "--server", server.address], check=True, stdout=subprocess.DEVNULL
        )
        print(f"{command[0]} of 1 GiB: {time.monotonic() - started:.2f} s")


def evict(folder):
    """Drop the folder's files from the page cache, as a reboot would."""
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start_server(label, *flags):
    started = time.monotonic()
    server = Server("--device", "cpu", "--memory", "3GiB", *flags)
    print(f"{label}: started in {time.monotonic() - started:.2f} s")
    return server


def main(parent=None):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        for nbytes, count in ((128, 200), (409_600, 100), (1 << 30, 1)):
            print(f"write and fsync of {nbytes:,} bytes: {plain_write(folder, nbytes, count):.2f} ms")
        with start_server("in memory") as server:
            measure_writes(server, "in memory")
        with start_server("on disk", "--data-dir", folder) as server:
            measure_writes(server, "on disk")
            server.process.kill()
        with start_server("with 1 GiB and 100 updates", "--data-dir", folder) as server:
            server.process.kill()
        evict(folder)
        with start_server("the same, from the disk", "--data-dir", folder) as server:
            grow_chain(server.client, 4)
            server.process.kill()
        evict(folder)
        with start_server("with 1 GiB and 1 GiB of updates, from the disk", "--data-dir", folder) as server:
            wait_until(server.is_serving)
            measure_checkpoint(server.client, Path(folder))
            measure_backup(server, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
