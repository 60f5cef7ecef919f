"""Whatever callers do, memory stays within the budget and a fixed overhead, and others are served."""

import asyncio
import collections
import contextlib
import itertools
import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorsift as ts
from tensorsift._calls import _program
from tensorsift._shared import wire
from tensorsift._shared.status import from_rpc
from tensorsift.v1 import service_pb2 as pb
from tensorsift.v1 import tensor_pb2
from tensorsift_server.rpc.admission import STALL_SECONDS
from tests.service.faults.frames import SERVICE, Connection, framed
from tests.support.servers import Server, error_of, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

MIB = 1 << 20
BUDGET = 128 * MIB
OVERHEAD = 512 * MIB  # As docs/operations.md states it.
LARGE = wire.MAX_MESSAGE_BYTES - 1024
LEVEL_SECONDS = 60  # In a shorter run, memory may not have reached its steady state.
UINT8 = tensor_pb2.DTYPE_UINT8


def start():
    server = Server("--device", "cpu", "--memory", BUDGET)
    wait_until(server.is_serving, 280)
    return server


def request(*outputs, store=None):
    program, fields = _program(outputs, store, (), None, None)
    return program.request(fields)


def field(number, content):
    return bytes([number << 3 | 2]) + wire.varint(len(content)) + content


def upload_header(nbytes):
    streamed = {"streamed": True, "name": "x", "tensor": {"dtype": UINT8, "shape": [nbytes]}}
    last = {"op": {"slice": {"x": {"value": "x"}, "subscripts": [{"index": -1}]}}, "outputs": ["last"]}
    header = {"inputs": [streamed], "nodes": [last], "outputs": [{"value": "last"}]}
    return pb.RunStreamRequest(header=header).SerializeToString()


def outcome(call, *arguments):
    try:
        call(*arguments, timeout=120)
    except grpc.RpcError as failure:
        return "RESET" if failure.code() is grpc.StatusCode.CANCELLED else from_rpc(failure).reason
    return "OK"


@pytest.fixture(scope="module")
def shared():
    with start() as server:
        print(f"idle: {server.resident_bytes() / MIB:.0f} MiB resident")
        yield server
        server.check_log()


@pytest.fixture
def small(shared):
    """A half-full server. The test fails if the server exceeds its documented memory, or leaks any."""
    shared.client.put("table", ts.full(BUDGET // 2, 1, "uint8"))
    Path(f"/proc/{shared.process.pid}/clear_refs").write_text("5")
    yield shared
    print(f"peak: the budget and {(shared.peak_resident_bytes() - BUDGET) / MIB:.0f} MiB")
    shared.client.run(delete=[handle.name for handle in shared.client.list()])
    assert shared.peak_resident_bytes() < BUDGET + OVERHEAD
    wait_until(lambda: shared.used_bytes() < 64 << 10, 10)


@pytest.fixture
def raw_connection(small):
    with contextlib.closing(Connection(small.address)) as connection:
        yield connection


@pytest.fixture(scope="module", autouse=True)
def stalled():
    """A server of its own, with transfers that stall while the other tests run, and how long they last."""
    with (
        start() as server,
        contextlib.closing(Connection(server.address)) as connection,
        ThreadPoolExecutor(1) as thread,
    ):
        table = server.client.put("table", ts.full(20 * MIB, 1, "uint8"))
        calls = [
            ("Run", framed(bytes(MIB))[:-1], False),
            ("RunStream", framed(upload_header(MIB)) + framed(wire.encode_chunk(0, b"x")), False),
            ("Run", framed(request(table[:MIB])), True),
            ("RunStream", framed(wire.encode_header(request(table))), True),
        ]
        streams = {connection.call(SERVICE + method, data, end) for method, data, end in calls}
        began = time.monotonic()
        connection.pump()
        wait_until(lambda: server.used_bytes() > 26 * MIB, 10)
        server.client.put("table", ts.full(20 * MIB, 2, "uint8"))  # A download keeps the old one.
        assert server.used_bytes() > 46 * MIB

        def lifetimes():
            seconds = {}
            while seconds.keys() != streams and time.monotonic() < began + 3 * STALL_SECONDS:
                connection.pump()
                seconds = dict.fromkeys(connection.ended, time.monotonic() - began) | seconds
            return [seconds.get(stream) for stream in sorted(streams)]

        yield server, thread.submit(lifetimes)


#: Requests of the largest size, which grow many times over as they are decoded.
EXPANDING = {
    "empty inputs": (lambda: b"\x12\x00" * (LARGE // 2), "PROGRAM_TOO_LARGE"),
    "empty operands": (lambda: field(1, field(1, b"\xc2\x01\x00" * (LARGE // 3))), "PROGRAM_TOO_LARGE"),
    "unknown fields": (lambda: b"\x78\x00" * (LARGE // 2), "PROGRAM_TOO_LARGE"),
    "extents": (lambda: field(2, field(2, field(2, b"\x01" * LARGE))), "RANK_TOO_LARGE"),
    "small numbers": (lambda: field(3, field(1, field(4, b"\x01" * LARGE))), "MEMORY_FULL"),
    "wide text": (lambda: field(8, "😀".encode() + b"x" * LARGE), "MEMORY_FULL"),
}


@pytest.mark.parametrize("kind", EXPANDING)
def test_a_message_that_would_expand_is_refused_before_it_is_parsed(small, kind):
    make, reason = EXPANDING[kind]
    run = make()
    assert outcome(small.channel.unary_unary(SERVICE + "Run"), run) == reason
    as_chunk = small.channel.stream_stream(SERVICE + "RunStream")(iter([upload_header(1), field(1, run)]))
    assert isinstance(error_of(list, as_chunk), ts.InvalidArgument)
    if kind == "unknown fields":
        assert outcome(small.channel.unary_unary(SERVICE + "GetServerInfo"), run) == reason


def test_many_concurrent_large_calls(small, full):
    table, data = small.client["table"], {"dtype": UINT8, "shape": [LARGE], "data": bytes(LARGE)}
    numbers = {"shape": [MIB // 2], "ints": [1] * (MIB // 2)}
    readable = pb.RunRequest(readable=True).SerializeToString()
    run, stream = (
        small.channel.unary_unary(SERVICE + "Run"),
        small.channel.stream_stream(SERVICE + "RunStream"),
    )
    chunk = wire.encode_chunk(0, bytes(LARGE))
    downloads = [
        (run, pb.RunRequest(outputs=[{"tensor": data}]).SerializeToString()),
        (run, pb.RunRequest(outputs=[{"tensor": numbers}]).SerializeToString()),
        (run, request(table[:LARGE])),
        (run, request(table[: MIB // 2]) + readable),
        (run, request(*[table[: 16 << 10]] * 1000)),
    ]
    calls = [
        (run, pb.RunRequest(inputs=[{"tensor": data}]).SerializeToString()),
        *downloads,
        (lambda header, timeout: list(stream(iter([header, chunk]), timeout)), upload_header(LARGE)),
        (small.channel.unary_unary("/grpc.health.v1.Health/Check"), bytes(LARGE)),
    ]

    def reason_of(call):
        reason = outcome(*call)
        return "TRANSFER_STALLED" if reason == "RESET" and call in downloads else reason

    with ThreadPoolExecutor(64) as threads:
        reasons = collections.Counter(threads.map(reason_of, calls * (200 if full else 40)))
    print(reasons)
    assert reasons["OK"]
    assert reasons["MEMORY_FULL"]
    assert set(reasons) <= {"OK", "MEMORY_FULL", "QUEUE_FULL", "TRANSFER_STALLED", "BAD_MESSAGE"}


@pytest.mark.parametrize("path", [SERVICE + "Run", "/grpc.health.v1.Health/Check"])
def test_senders_who_stop_inside_a_message_hold_up_nobody(small, raw_connection, path):
    unfinished = framed(bytes(LARGE))[:-1]
    for _ in range(100):
        raw_connection.call(path, unfinished)
    raw_connection.pump()
    assert small.is_serving()
    assert small.client.run(small.client["table"][0], timeout=STALL_SECONDS / 3) == 1
    raw_connection.pump()


@pytest.mark.parametrize("method", ["Run", "RunStream", "ListTensors"])
def test_callers_who_read_no_replies_hold_up_nobody(small, raw_connection, method):
    c = small.client
    c.run(store={f"{number:01000}": 1 for number in range(1000 * (method == "ListTensors"))})
    messages = {
        "Run": request(c["table"][: 8 * MIB]),
        "RunStream": wire.encode_header(request(c["table"])),
        "ListTensors": b"",
    }
    for _ in range(100):
        raw_connection.call(SERVICE + method, framed(messages[method]), end=True)
    raw_connection.pump()
    wait_until(lambda: raw_connection.pump() or raw_connection.ended)
    assert small.is_serving()

    def has_room():
        with contextlib.suppress(ts.ResourceExhausted):
            return c.put("more", ts.full(BUDGET // 3, 1, "uint8")).etag

    wait_until(has_room, STALL_SECONDS / 2)


def test_an_upload_that_only_trickles_gives_its_memory_to_others(small):
    messages = queue.Queue()
    messages.put(upload_header(BUDGET // 3))
    call = small.channel.stream_stream(SERVICE + "RunStream")(iter(messages.get, None))
    wait_until(lambda: small.used_bytes() > 0.8 * BUDGET)
    wanted = request(store={"more": ts.full(BUDGET // 3, 1, "uint8")})
    run = small.channel.unary_unary(SERVICE + "Run")
    wait_until(lambda: messages.put(wire.encode_chunk(0, b"x")) or outcome(run, wanted) == "OK", 15)
    messages.put(None)
    error = error_of(list, call)
    assert (error.reason, type(error)) == ("TRANSFER_STALLED", ts.ResourceExhausted)


def test_memory_freed_by_small_tensors_is_not_held_twice():
    budget = 4 * BUDGET
    with Server("--device", "cpu", "--memory", budget) as server:
        c, idle, names = server.client, server.resident_bytes(), [str(number) for number in range(900)]
        for batch in range(0, len(names), 100):
            c.run(store=dict.fromkeys(names[batch : batch + 100], ts.full(MIB // 2, 1, "uint8")))
        c.run(delete=[name for name in names if not name.endswith("99")])
        c.put("large", ts.full(budget * 7 // 8, 1, "uint8"))
        wait_until(lambda: server.resident_bytes() < idle + budget + 64 * MIB, 10)


def test_small_calls_pass_while_a_long_program_is_planned(small):
    nodes = [
        {"op": {"concat": {"values": [{"tensor": {"shape": [1], "ints": [n]}}] * 3}}, "outputs": [""]}
        for n in range(4096)
    ]
    call, passed = small.stub.Run.future(pb.RunRequest(nodes=nodes)), []
    while not call.done():
        small.client.stat("table")
        passed.append(time.monotonic())
    assert call.result().device == "cpu"
    assert max(np.diff(passed)) < (passed[-1] - passed[0]) / 2


def test_an_asyncio_upload_that_is_cut_off_learns_why(small):
    async def put_many():
        async with ts.aio.connect(small.address) as c:
            puts = [c.put("x", np.zeros(BUDGET, "u1")) for _ in range(20)]
            return await asyncio.gather(*puts, return_exceptions=True)

    assert {error.reason for error in asyncio.run(put_many())} == {"MEMORY_FULL"}


async def offer(server, call, rate, seconds):
    """Start calls at a fixed rate (an open loop) while checking health and memory, and count outcomes."""
    reasons, resident, waits = collections.Counter(), [], []
    async with grpc.aio.insecure_channel(server.address) as channel:

        async def run_call(number):
            try:
                await call(channel, number)
                reasons["OK"] += 1
            except grpc.RpcError as failure:
                # This is how grpc.aio reports a call that was refused while it was writing.
                cut_off = failure.details() == "Internal error from Core"
                reasons["CUT_OFF" if cut_off else from_rpc(failure).reason] += 1

        async def watch():
            while True:
                asked = time.monotonic()
                reply = await health_pb2_grpc.HealthStub(channel).Check(
                    health_pb2.HealthCheckRequest(), timeout=10
                )
                assert reply.status == reply.SERVING
                waits.append(time.monotonic() - asked)
                resident.append(server.resident_bytes())
                await asyncio.sleep(0.1)

        async with asyncio.TaskGroup() as tasks:
            watcher, began = tasks.create_task(watch()), time.monotonic()
            for number in range(int(rate * seconds)):
                await asyncio.sleep(began + number / rate - time.monotonic())
                tasks.create_task(run_call(number))
            watcher.cancel()
    tenths = [round(part.max(initial=0) / MIB) for part in np.array_split(np.array(resident), 10)]
    print(f"{dict(reasons)}; MiB by tenth {tenths}; health checks", np.percentile(waits, [50, 99, 100]))
    assert seconds < LEVEL_SECONDS or max(tenths[5:]) < max(tenths[:5]) + 32
    return reasons


@pytest.mark.timeout(900)
def test_ten_times_the_load_that_memory_can_carry(small, full):
    """Each upload holds its buffer for half a second, which fixes how many a second can be served."""
    sizes, hold_seconds = [6 * MIB, 8 * MIB, 10 * MIB], 0.5
    capacity, seconds = (BUDGET // 2) / np.mean(sizes) / hold_seconds, 600 if full else 3
    chunk = wire.encode_chunk(0, bytes(MIB))

    async def upload(channel, number):
        async def messages():
            yield upload_header(size := sizes[number % len(sizes)])
            await asyncio.sleep(hold_seconds)
            for message in itertools.repeat(chunk, size // MIB):
                yield message

        assert len([reply async for reply in channel.stream_stream(SERVICE + "RunStream")(messages())]) == 2

    reasons = asyncio.run(offer(small, upload, 10 * capacity, seconds))
    assert set(reasons) <= {"OK", "MEMORY_FULL", "QUEUE_FULL", "TRANSFER_STALLED", "CUT_OFF"}
    assert capacity * seconds / 4 < reasons["OK"] < reasons.total() / 4


def test_ten_times_the_load_that_the_cpu_can_carry(small, full):
    c = small.client
    table = c.put("vectors", ts.full((1 << 15, 64), 1, "float32"))
    search = request(ts.topk(ts.score(table, ts.full((1024, 64), 1, "float32")), 1)[1])
    run, began, done = small.channel.unary_unary(SERVICE + "Run"), time.monotonic(), 0
    while time.monotonic() < began + 0.5:
        done += bool(run(search))
    capacity = done / (time.monotonic() - began)

    async def call(channel, _):
        await channel.unary_unary(SERVICE + "Run")(search, timeout=None if full else 2)

    reasons = asyncio.run(offer(small, call, 10 * capacity, LEVEL_SECONDS if full else 2))
    assert set(reasons) <= {"OK", "MEMORY_FULL", "QUEUE_FULL", "DEADLINE_EXCEEDED"}
    assert 0 < reasons["OK"] < reasons.total()
    assert not full or reasons["QUEUE_FULL"] > reasons.total() / 2


def test_stalled_transfers_are_cancelled_and_their_pins_released(stalled):
    server, lifetimes = stalled
    assert all(seconds and seconds > STALL_SECONDS for seconds in lifetimes.result()), lifetimes.result()
    wait_until(lambda: server.used_bytes() < 21 * MIB, 10)
    server.check_log()
