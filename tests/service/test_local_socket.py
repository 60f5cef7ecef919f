"""The local socket, and the memory that its callers share with the server."""

import asyncio
import contextlib
import fcntl
import gc
import itertools
import mmap
import os
import pickle
import signal
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import tensorsift as ts
from tensorsift._shared import frames
from tensorsift._transport import shared_memory
from tensorsift.v1 import service_pb2 as pb
from tensorsift_server.cli.main import cli
from tests.service.faults.states import request_of
from tests.support.arrays import DTYPES, assert_same, awkward
from tests.support.metrics import growth, scrape, total
from tests.support.paths import RawPipeline, SocketCall, connect, exchange
from tests.support.servers import COMMAND, Server, socket_path, wait_until

T, MIB = ts.Value("t"), 1 << 20
TABLE = np.arange(MIB, dtype="f4").reshape(-1, 16)
#: Minutes of work, and a result of 4 MiB.
#: Its rows are too short for a shadow, whose memory would outlast the call.
ENDLESS = ts.topk(ts.score(ts.Value("rows"), ts.Value("rows")), 1).indices


@pytest.fixture(scope="module")
def server():
    with Server("--device", "cpu", "--metrics-listen", "127.0.0.1:0") as started:
        wait_until(started.is_serving, 600)
        started.client.run(store={"t": TABLE, "rows": ts.full((1 << 20, 8), 1, "f4")})
        yield started
        started.check_log()


@pytest.fixture
def c(server):
    with connect(server, "local") as client:
        yield client
    wait_until(lambda: "memfd:" not in Path(f"/proc/{server.process.pid}/maps").read_text(), 10)


def uses(server, action):
    grown = growth(server, action)
    return lambda counter: grown("tensorsift_optimisations_total", name=counter)


def is_shared(array):
    return isinstance(getattr(array.base, "base", None), shared_memory.Pages)


def shared_bytes(client):
    """The pages that the client's shared memory has."""
    return os.fstat(client._direct._memory.descriptor).st_blocks * 512


@contextlib.contextmanager
def memfd(nbytes, seals=fcntl.F_SEAL_SHRINK):
    with open(os.memfd_create("test", os.MFD_ALLOW_SEALING), "r+b") as file:
        file.truncate(nbytes)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        yield file.fileno()


def test_every_method_works_in_both_clients(server, c):
    async def awaited():
        async with connect(server, "local", ts.aio) as client:
            await client.put("huge", huge[::-1])
            assert_same(await client.get("huge"), huge[::-1])
            await client.put("large", TABLE.T)
            assert_same(await client.get("large"), TABLE.T)
            with pytest.raises(ts.NotFound):
                await client.stat("absent")
            with pytest.raises(ts.DeadlineExceeded):
                await client.run(ENDLESS, huge, timeout=0.3)
            return await client.list(), (await client.info()).ops

    huge = np.arange(17 * MIB, dtype="i4")  # More than an input may take of the shared memory.
    listed, ops = asyncio.run(awaited())
    assert ([h.etag for h in listed], ops) == ([h.etag for h in c.list()], c.info().ops)
    assert_same(c.run(c.put("huge", huge)), huge)
    assert c.explain(ENDLESS).outputs == [(np.int64, (1 << 20, 1))]
    assert "absent" not in c
    with pytest.raises(ts.DeadlineExceeded):
        c.run(ENDLESS, huge, timeout=0.3)
    c.run(delete=["huge", "large"])
    assert "rows" in CliRunner().invoke(cli, ["ls", "--server", c.address]).output
    wait_until(lambda: total(scrape(server), "tensorsift_calls_in_flight") == 0, 10)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_large_inputs_and_results_travel_in_shared_memory(server, c, rng, dtype):
    x = awkward(rng, dtype, (1500, 800)).T
    given = x if dtype.itemsize == 1 or dtype.kind == "V" else x.byteswap().view(dtype.newbyteorder())

    def round_trip():
        stored = c.put("x", given)
        got = c.run(stored, stored[1], stored[:0], stored.T[::-1], stored)
        for array, expected in zip(got, (x, x[1], x[:0], x.T[::-1], x), strict=True):
            assert_same(array, expected)
            assert array.flags.writeable
            assert is_shared(array) == (array.size == x.size)
        assert not np.shares_memory(got[0], got[-1])

    assert uses(server, round_trip)("request.shared_input") == 1


IDS = np.random.default_rng(0).integers(0, len(TABLE), 30_000)
MASK = TABLE > 1000
#: Programs, their results, and how many of those their kernels write straight into the caller's memory.
DIRECT = {
    "gather": ([ts.gather(T, IDS)], [TABLE[IDS]], 1),
    "where": ([ts.where(T > 1000, abs(T), 0)], [np.where(MASK, TABLE, 0)], 1),
    "cond_take": (list(ts.cond_take(T, T > 1000)), [TABLE[MASK], np.flatnonzero(MASK)], 2),
    "nonzero": ([ts.nonzero(T > 1000)], [np.array(MASK.nonzero())], 1),
    "int32": ([ts.nonzero(T > 1000, index_dtype="i4")], [np.array(MASK.nonzero(), "i4")], 0),
    "by a mask": ([T[T[:, 0] > 1000]], [TABLE[MASK[:, 0]]], 1),
    "used as indices": (
        [at := ts.nonzero(T[:, 0] >= 0), T[at]],
        [np.arange(len(TABLE))[None], TABLE[None]],
        1,
    ),
    "scatter": ([ts.scatter(T, np.arange(len(TABLE)), TABLE[::-1])], [TABLE[::-1]], 1),
    "where_grad": (list(ts.where_grad(T > 1000, T, T, T)), [TABLE * MASK, TABLE * ~MASK], 2),
    "returned twice": ([twice := abs(T), twice], [TABLE, TABLE], 0),
}


@pytest.mark.parametrize("name", DIRECT)
def test_a_kernel_writes_to_shared_memory_only_what_nothing_else_reads(server, c, name):
    def run():
        for array, wanted in zip(c.run(outputs), expected, strict=True):
            assert_same(array, wanted)
            assert is_shared(array)

    outputs, expected, direct = DIRECT[name]
    run()
    assert uses(server, run)("step.lent_output") == direct


def test_a_write_with_a_large_result_is_applied_once(c):
    c.put("count", 0)
    counted = ts.scatter(ts.reshape(c["count"], 1), [0], 1, reduce="add")[0]
    for turn in 1, 2:
        assert_same(c.run(ts.cond_take(T, T > 1000).values, store={"count": counted}), TABLE[MASK])
        assert c.get("count") == turn


def test_pages_are_used_again_only_once_every_view_has_gone(c, rng):
    held = []
    for turn in range(60):
        ids = rng.integers(0, len(TABLE), rng.choice([4000, 9000, 30_000]))
        (rows := c.run(ts.gather(T, ids)))[0] = turn
        held = [*held[-3:], (rows[::2].T, np.r_[[[turn] * 16], TABLE[ids[2::2]]].T)]
        assert all(np.array_equal(*pair) for pair in held)
    assert is_shared(rows)
    assert shared_bytes(c) < 24 * MIB  # The results came to over 50.


def test_free_pages_go_back_to_the_system(c, monkeypatch):
    monkeypatch.setattr(shared_memory, "KEPT_BYTES", 10 * MIB)
    held = [c.get("t") for _ in range(10)]
    assert shared_bytes(c) >= 40 * MIB
    del held[:-1]
    assert shared_bytes(c) <= 14 * MIB
    descriptor = c._direct._memory.descriptor
    c.close()
    assert os.fstat(descriptor).st_blocks * 512 == 4 * MIB
    mapping = f" {os.fstat(descriptor).st_ino} "
    assert mapping in Path("/proc/self/maps").read_text()
    assert_same(held.pop(), TABLE)
    assert mapping not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("limit", ["MAX_RESULTS", "MAX_SHARED_BYTES", "PAGE_BYTES"])
def test_with_no_free_pages_bytes_travel_on_the_socket(c, monkeypatch, limit):
    monkeypatch.setattr(
        shared_memory, limit, {"MAX_RESULTS": 1, "MAX_SHARED_BYTES": 6 * MIB, "PAGE_BYTES": 1}[limit]
    )
    held = [c.get("t") for _ in range(3)]
    held.append(c.run(c.put("copy", TABLE)))
    assert [is_shared(array) for array in held] == [limit != "PAGE_BYTES", False, False, False]
    assert all(np.array_equal(array, TABLE) for array in held)


def test_a_cancelled_call_keeps_its_pages_until_the_server_confirms(server, c):
    c.get("t")
    pipeline, memory = c._direct, c._direct._memory
    assert memory.has_kept(4 * MIB)
    server.process.send_signal(signal.SIGSTOP)
    try:
        with contextlib.suppress(ts.DeadlineExceeded):
            c.get("t", timeout=0.05)
        gc.collect()
        assert (len(pipeline.waiting), memory.has_kept(4 * MIB)) == (1, False)
    finally:
        server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: c.run(T[0, 0]) == 0 and not pipeline.waiting)
    assert memory.has_kept(4 * MIB)


def test_a_result_outlives_its_client_and_its_server():
    with ts.local("--device", "cpu") as c:
        result = c.run(c.put("t", TABLE))
        with ts.connect(c.address) as remote, pickle.loads(pickle.dumps(c)) as copy:
            assert c.address.startswith("127.0.0.1:")
            assert (is_shared(result), is_shared(remote.get("t")), is_shared(copy.get("t"))) == (
                True,
                False,
                True,
            )
    assert not os.path.exists(copy.address.removeprefix("local:"))
    del c, copy
    result += 1
    assert_same(result, TABLE + 1)


FORKING = """
import os, sys, numpy as np, tensorsift as ts
c, pipe, back = ts.connect(sys.argv[1]), os.pipe(), os.pipe()
fetch = lambda value: c.run(ts.full(1 << 20, value, "i4"))
kept, dropped, written = fetch(1), fetch(2), fetch(3)
if not os.fork():
    written[:] = 30
    del kept
    own = fetch(4)
    os.write(back[1], b".")
    os.close(pipe[1])
    os.read(pipe[0], 1)  # Until the parent has died.
    print("child", [np.unique(x).tolist() for x in (dropped, written, own)], flush=True)
    del own
    c.close()
    sys.stdin.read()
    os._exit(0)
os.read(back[0], 1)
seen = np.unique(written).tolist()
written[:] = 300
del dropped
later = [fetch(5) for _ in range(4)]
print("parent", seen, [np.unique(x).tolist() for x in (kept, written, *later[-1:])], flush=True)
c.run(ts.topk(ts.score(c["rows"], c["rows"]), 1).indices)
"""


def test_a_fork_makes_results_private_and_a_killed_caller_leaks_nothing(server, c):
    process, used = psutil.Process(server.process.pid), server.used_bytes()
    descriptors = process.num_fds()
    command = [sys.executable, "-c", FORKING, c.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "parent [3] [[1], [300], [5]]\n"
            wait_until(lambda: total(scrape(server), "tensorsift_device_calls") == 1)
        finally:
            parent.kill()
        assert parent.stdout.readline() == "child [[2], [30], [4]]\n"
        # The child lives on, and must not keep its parent's connection open.
        wait_until(lambda: process.num_fds() <= descriptors and server.used_bytes() == used, 10)


def shared_request(*outputs, **options):
    """A request whose inputs are all marked as streamed."""
    request = request_of(*outputs, **options)
    for given in request.inputs:
        given.streamed, given.tensor.data = True, b""
    return request


def test_a_caller_that_rewrites_its_memory_during_calls_harms_nobody(server, c):
    """The ids and the outputs keep changing to huge numbers, and their pages keep vanishing."""
    ids, stop = np.zeros(50_000, "i8"), threading.Event()
    rows, at = ts.gather(T, ids), ts.nonzero(T[:, 0] >= 0)
    requests = [
        shared_request(rows, at, T[at], store={"ids": ids}),
        shared_request(ts.cond_take(rows, rows >= 0), ts.embedding_bag(T, ids, ts.full(1, 0, "i8"))[0]),
    ]

    def rewrite():
        words = np.frombuffer(memory, "i8")
        while not stop.is_set():
            words[len(ids) :] = 1 << 60
            for value in 1 << 60, 3, 3, 3:
                words[: len(ids) : 1000] = value
            memory.madvise(mmap.MADV_REMOVE, MIB, 4 * MIB)

    with memfd(32 * MIB) as descriptor, RawPipeline(server, "local", descriptor=descriptor) as stream:
        memory, reasons = mmap.mmap(descriptor, 0), []
        (thread := threading.Thread(target=rewrite)).start()
        try:
            for turn in range(40):
                (request := requests[turn % 2]).request_id = f"rewritten {turn}"
                offsets = [0] * len(request.inputs)
                reply = stream.reply(
                    stream.start(
                        request,
                        shared={"input_offsets": offsets, "output_offset": MIB, "output_bytes": 31 * MIB},
                    )
                )
                reasons.append(reply.error.reason)
                if reply.response.writes:  # What was stored is what was checked.
                    assert c.get("ids").max() <= 3
        finally:
            stop.set()
            thread.join()
    assert "" in reasons
    assert set(reasons) <= {"", "INDEX_OUT_OF_BOUNDS", "BAD_OFFSETS"}
    assert_same(c.get("t"), TABLE)


@pytest.mark.parametrize(
    "pages",
    [
        {"input_offsets": [MIB - 4]},
        {"input_offsets": [2**64 - 1]},
        {"input_offsets": [0], "output_offset": 4096, "output_bytes": MIB},
        {"input_offsets": [0], "output_offset": 2**64 - 4096, "output_bytes": 8192},
        {"input_offsets": [0], "output_offset": 1, "output_bytes": 4096},
    ],
)
def test_pages_outside_the_memory_fail_their_call(server, pages):
    request = shared_request(ts.gather(T, np.zeros(1, "i8")))
    with memfd(MIB) as descriptor, RawPipeline(server, "local", descriptor=descriptor) as stream:
        assert stream.reply(stream.start(request, shared=pages)).error.reason == "BAD_SHARED_MEMORY"
        assert stream.run(request, shared={"input_offsets": [MIB - 8]}).outputs[0].data == TABLE[0].tobytes()


@pytest.mark.parametrize("kind", ["unsealed", "read-only", "empty", "too large", "a file"])
def test_memory_that_could_crash_the_server_is_refused(server, kind):
    nbytes = {"empty": 0, "too large": frames.MAX_SHARED_BYTES + 1}.get(kind, MIB)
    seals = {"unsealed": 0, "read-only": fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE}.get(
        kind, fcntl.F_SEAL_SHRINK
    )
    with memfd(nbytes, seals) as descriptor, open(__file__) as file:
        stream = RawPipeline(server, "local", descriptor=file.fileno() if kind == "a file" else descriptor)
        with stream, pytest.raises(ts.InvalidArgument, match="cannot use the shared memory"):
            stream.read()


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "BAD_FRAME"),
        (frames.HEAD.pack(0, 16 * MIB + 1), "BAD_FRAME"),
        (frames.frame(b"\x0a\xff"), "BAD_MESSAGE"),
        (frames.frame(b"", frames.END) * 2, "BAD_FRAME"),
    ],
)
def test_a_bad_frame_ends_only_its_connection(server, c, raw, reason):
    c.run(T[0])
    pipeline = c._direct
    with contextlib.closing(SocketCall(server, "Pipeline")) as call:
        call.socket.sendall(raw)
        with pytest.raises(ts.InvalidArgument) as caught:
            call.read()
    assert caught.value.reason == reason
    assert c.run(T[0, 1]) == 1
    assert c._direct is pipeline


def test_connections_are_limited_to_a_share_of_the_open_files():
    limited = "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (120, 120)); "
    command = [sys.executable, "-c", limited + "runpy.run_module('tensorsift_server', run_name='__main__')"]
    with Server("--device", "cpu", command=command) as server, contextlib.ExitStack() as opened:
        streams = [opened.enter_context(RawPipeline(server, "local")) for _ in range(20)]
        assert all(stream.run(pb.RunRequest()).device for stream in streams)
        with connect(server, "local", timeout=0.3) as c:
            with pytest.raises(ts.Error, match="20 connections to the local socket are open"):
                c.put("x", 1)
            server.client.put("x", 2)
            streams[0].close()
            assert c.get("x", timeout=30) == 2


def test_a_header_names_a_method_and_its_deadline(server):
    with pytest.raises(ts.Unimplemented, match="'Watch' is not one of"):
        exchange(server, "local", "Watch", [])
    with contextlib.closing(SocketCall(server, "Run", timeout_micros=50_000)) as call:
        call.send(request_of(ENDLESS))
        with pytest.raises(ts.DeadlineExceeded):
            call.read()
    (reply,) = exchange(server, "local", "Apply", [pb.ApplyRequest(op={"abs": {"x": {"stored": "t"}}})])
    assert pb.ApplyResponse.FromString(reply).outputs[0].data == TABLE.tobytes()


def test_the_socket_is_private_and_replaces_only_a_dead_one(server, tmp_path):
    def refusal(path):
        command = [*COMMAND, "serve", "--listen", "127.0.0.1:0", "--device", "cpu", "--socket", path]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    assert stat.S_IMODE(server.socket.stat().st_mode) == 0o600
    (file := socket_path()).write_text("kept")
    causes = {server.socket: "another server", file: "no socket", tmp_path / ("x" * 120): "too long"}
    for process, words in zip(list(map(refusal, causes)), causes.values(), strict=True):
        assert words in process.communicate(timeout=60)[1].splitlines()[-1]
    assert file.read_text() == "kept"
    file.unlink()
    with ts.connect(f"local:{file}", timeout=0.1) as c:
        with pytest.raises(ts.Unavailable, match="no socket is there"):
            c.list()
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(file))
        with pytest.raises(ts.Unavailable, match="nothing listens there"):
            c.get("t")
        with Server("--device", "cpu", socket=file):
            assert c.list(timeout=30) == []


def test_frames_are_the_same_wherever_the_reads_end():
    """Even if a read holds just a body that looks like a frame."""
    sent = [(frames.MESSAGE, frames.frame(b"inner")), (frames.MESSAGE, b""), (frames.END, b"status")]
    data = b"".join(frames.frame(body, kind) for kind, body in sent)
    for cuts in itertools.combinations_with_replacement(range(len(data) + 1), 2):
        reader, reads = frames.FrameReader(), itertools.pairwise([0, *cuts, len(data)])
        assert [frame for start, stop in reads for frame in reader.feed(data[start:stop])] == sent
