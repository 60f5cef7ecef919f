"""The `Pipeline` method, over gRPC and on the local socket, from stock clients and from the SDK."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import main_thread

import grpc
import numpy as np
import pytest

import tensorsift as ts
from tensorsift._replies import inline_array
from tensorsift._shared import wire
from tensorsift._shared.status import from_rpc
from tensorsift._transport import grpc_compat
from tensorsift.v1 import service_pb2 as pb
from tensorsift.v1.service_pb2_grpc import TensorServiceStub
from tensorsift_server.rpc.pipeline.stream import MAX_STREAMS
from tests.service.faults.frames import SERVICE, Connection, framed
from tests.service.faults.states import request_of
from tests.support.arrays import assert_same
from tests.support.metrics import growth, scrape, total
from tests.support.paths import PATHS, RawPipeline, connect
from tests.support.servers import Server, wait_until

T = ts.Value("t")
TABLE = np.arange(40_000, dtype="f4").reshape(-1, 4)
LOOK_UP = request_of(ts.gather(T, np.array([1])))
#: Minutes of work, in little memory.
#: Its rows are too short for a shadow, whose memory would outlast the call.
ENDLESS = ts.topk(ts.score(ts.Value("rows"), ts.Value("rows")), 1).indices[0]


def ids(*numbers):
    return [np.array(numbers, "i8").tobytes()]


def rows(response):
    return inline_array(response.outputs[0])


def prepared_server(*flags):
    server = Server("--device", "cpu", "--metrics-listen", "127.0.0.1:0", *flags)
    wait_until(server.is_serving, 600)
    server.client.run(store={"t": TABLE, "rows": ts.full((1 << 20, 8), 1, "f4")})
    return server


@pytest.fixture(scope="module")
def server():
    with prepared_server() as started:
        yield started
        started.check_log()


@pytest.fixture(params=PATHS[1:])
def path(request):
    return request.param


@pytest.fixture
def stream(server, path):
    with RawPipeline(server, path) as opened:
        opened.run(LOOK_UP, program=1)
        yield opened
    wait_until_idle(server)


def gauge(server, name):
    return total(scrape(server), f"tensorsift_{name}")


def wait_until_idle(server):
    wait_until(lambda: gauge(server, "calls_in_flight") == gauge(server, "device_calls") == 0, 10)


def test_a_prepared_program_takes_inputs_of_any_length(stream):
    for numbers in (3,), (9, 1, 4), (), (9, 1, 5), range(5000):
        response = stream.run(program=1, inputs=ids(*numbers))
        assert_same(rows(response), TABLE[list(numbers)])
        assert (response.device, list(response.etags)) == ("cpu", ["t"])
    stream.run(request_of(ts.gather(T, np.array([1]), 1)), program=1)
    assert_same(rows(stream.run(program=1, inputs=ids(2, 0))), TABLE[:, [2, 0]])


def test_a_prepared_program_keeps_its_options_but_not_its_guards(server, stream):
    etag = server.client.stat("t").etag
    request = request_of(ts.gather(T, np.array([1])), etags={"t": "stale"})
    request.readable = request.describe = True
    with pytest.raises(ts.Conflict):
        stream.run(request, program=2)
    for _ in range(3):
        response = stream.run(program=2, inputs=ids(2))
        assert (response.outputs[0].floats, response.reads[0].etag) == (TABLE[2].tolist(), etag)
        assert stream.run(program=1, inputs=ids(2), etags={"t": etag}).outputs
        with pytest.raises(ts.Conflict):
            stream.run(program=1, inputs=ids(2), etags={"t": "stale"})


def many_fields():
    return pb.RunRequest(outputs=[{"stored": "t"}] * 10_000)


BAD_CALLS = [
    ({"request": b"\x0a\xff"}, "BAD_MESSAGE"),
    ({"request": LOOK_UP, "inputs": ids(1)}, "BAD_MESSAGE"),
    ({"request": LOOK_UP.SerializeToString() + b"\xf8\x01\x01"}, "UNKNOWN_FIELD"),
    ({"request": LOOK_UP, "program": wire.MAX_PROGRAMS + 1}, "BAD_PROGRAM_NUMBER"),
    ({"request": many_fields(), "program": 2}, "PROGRAM_TOO_LARGE"),
    ({"request": request_of(ts.Value("rows"))}, "REPLY_TOO_LARGE"),
    ({"request": request_of(ts.Value("absent"))}, "NO_SUCH_TENSOR"),
    ({"request": request_of(ts.nonzero(np.ones(1 << 18)))}, "BAD_STREAM"),
    ({"program": 9}, "UNKNOWN_PROGRAM"),
    ({"program": 1}, "WRONG_INPUT_COUNT"),
    ({"program": 1, "inputs": [b"seven.."]}, "WRONG_BYTE_COUNT"),
    ({"program": 1, "inputs": ids(10_000)}, "INDEX_OUT_OF_BOUNDS"),
    ({"program": 1, "inputs": [bytes(wire.MAX_PIPELINED_BYTES + 8)]}, "CALL_TOO_LARGE"),
    ({"program": 1, "inputs": [bytes(wire.MAX_PIPELINED_BYTES // 2 + 8)]}, "REPLY_TOO_LARGE"),
    ({"program": 1, "inputs": ids(1), "request_id": "x" * 129}, "BAD_REQUEST_ID"),
    ({"program": 1, "inputs": ids(1), "etags": {"": "a"}}, "BAD_NAME"),
    ({"program": 1, "inputs": ids(1), "shared": {"output_bytes": 4096}}, "BAD_SHARED_MEMORY"),
    ({"program": 1, "inputs": ids(1), "timeout_micros": 1}, "DEADLINE_EXCEEDED"),
]


def test_a_bad_call_fails_alone(stream):
    for fields, reason in BAD_CALLS:
        bad, good = stream.start(**fields), stream.start(program=1, inputs=ids(7), timeout_micros=2**64 - 1)
        assert stream.reply(bad).error.reason == reason
        assert_same(rows(stream.result(good)), TABLE[[7]])
    call = pb.PipelineCall(tag=99, program=1, inputs=ids(1)).SerializeToString()
    for suffix, reason in (b"\x2a\x01\xff", "BAD_MESSAGE"), (b"\xf8\x01\x01", "UNKNOWN_FIELD"):
        stream.stream.send(wire.field_head(1, len(call + suffix)) + call + suffix)
        assert stream.reply(99).error.reason == reason


def test_a_failed_preparation_leaves_no_old_program(stream):
    assert stream.reply(stream.start(b"\x0a\xff", program=1)).error.reason == "BAD_MESSAGE"
    assert stream.reply(stream.start(program=1, inputs=ids(1))).error.reason == "UNKNOWN_PROGRAM"


BAD_MESSAGES = {
    "cut short": (b"\x0a\x09\x09", "BAD_MESSAGE"),
    "too many calls": (b"\x0a\x00" * (wire.MAX_BATCH + 1), "BAD_MESSAGE"),
    "too many fields": (b"\x0a\x00" * (4 << 20), "PROGRAM_TOO_LARGE"),
    "an unknown field": (b"\xf8\x01\x01", "UNKNOWN_FIELD"),
    "a tag in use": (pb.PipelineRequest(calls=[{"tag": 2}]).SerializeToString(), "DUPLICATE_TAG"),
}


@pytest.mark.parametrize("kind", BAD_MESSAGES)
def test_a_bad_message_ends_only_its_stream_and_stops_its_calls(server, path, stream, kind):
    message, reason = BAD_MESSAGES[kind]
    with RawPipeline(server, path) as other:
        other.run(LOOK_UP)
        other.start(request_of(ENDLESS))
        other.stream.send(message)
        with pytest.raises(ts.Error) as caught:
            other.read()
        assert caught.value.reason == reason
        wait_until_idle(server)
    assert stream.run(program=1, inputs=ids(1)).outputs


def test_a_slow_call_delays_no_other_and_can_be_cancelled_or_time_out(server, stream):
    cancelled, timed = (
        stream.start(request_of(ENDLESS)),
        stream.start(request_of(ENDLESS), timeout_micros=300_000),
    )
    for number in range(20):
        assert_same(rows(stream.run(program=1, inputs=ids(number))), TABLE[[number]])
        assert stream.run(request_of(store={"written": [number]})).writes
    with pytest.raises(ts.DeadlineExceeded):
        stream.result(timed)
    assert not stream.is_answered(cancelled)
    stream.cancel(cancelled)
    assert stream.reply(cancelled).error.code == grpc.StatusCode.CANCELLED.value[0]
    assert gauge(server, "device_calls") == 0  # The reply confirms that its kernel has stopped.
    both = pb.PipelineRequest(
        calls=[{"tag": 99, "request": request_of(store={"never": 1})}], cancels=[99, 98]
    )
    stream.stream.send(both)
    assert stream.reply(99).error.reason == "CANCELLED"
    assert "never" not in server.client


def test_calls_in_flight_are_limited(server, stream):
    """The first call has the name's lock, for which the others wait."""
    first = stream.start(request_of(store={"locked": ENDLESS}))
    stream.start(request_of(store={"locked": np.array([1])}), program=2)
    for batch in range(3):
        calls = [{"tag": 1000 * (batch + 1) + n, "program": 2, "inputs": ids(n)} for n in range(341)]
        stream.stream.send(pb.PipelineRequest(calls=calls))
    refused = stream.reply(3340).error
    assert (refused.reason, refused.HasField("retry_delay")) == ("QUEUE_FULL", True)
    assert stream.run(program=1, inputs=ids(1)).outputs
    stream.cancel(first)
    assert stream.result(3339).writes


def test_prepared_programs_past_an_allowance_are_charged_until_their_stream_ends(server, path):
    before = server.used_bytes()
    with RawPipeline(server, path) as stream:
        for number in range(1, 81):  # Each is estimated at half a megabyte, and the allowance is 32 MiB.
            stream.start(pb.RunRequest(outputs=[{"stored": "absent"}] * 1000), program=number)
        assert stream.reply(stream.start(program=80)).error.reason == "NO_SUCH_TENSOR"
        wait_until_idle(server)
        assert 4 << 20 < server.used_bytes() - before < 16 << 20
    wait_until(lambda: server.used_bytes() <= before, 10)


def test_a_closed_side_still_gets_every_reply(stream):
    tags = [stream.start(request_of(ts.topk(ts.Value("rows")[:, 0], 3).indices)) for _ in range(3)]
    stream.stream.end()
    assert [rows(stream.result(tag)).tolist() for tag in tags] == [[0, 1, 2]] * 3
    assert not stream.read()


def test_a_request_id_is_applied_once_over_every_path(server, stream):
    server.client.put("log", [0])
    append = ts.concat([ts.Value("log"), np.array([7, 8])])
    etags = set()
    for path in PATHS * 2:
        with connect(server, path) as c:
            etags |= {c.put("log", append, request_id=f"once {id(stream)}").etag for _ in range(2)}
            with pytest.raises(ts.InvalidArgument, match="other inputs"):
                c.put("log", ts.concat([ts.Value("log"), np.array([7])]), request_id=f"once {id(stream)}")
    assert (len(etags), server.client.get("log").tolist()) == (1, [0, 7, 8])


def test_each_call_is_counted_and_a_slow_one_is_logged(server, path):
    def calls():
        with connect(server, path) as c:
            for length in range(1, 11):
                c.run(ts.gather(T, np.arange(length)))
            with pytest.raises(ts.InvalidArgument):
                c.run(ts.gather(T, np.array([10**6])))
            with pytest.raises(ts.DeadlineExceeded):
                c.put("slow", ENDLESS, request_id=f"slow on {path}", timeout=1.1)
        wait_until_idle(server)

    grown = growth(server, calls)
    assert grown("tensorsift_call_seconds_count", method="Pipeline", op="gather", device="cpu") == 11
    assert grown("tensorsift_call_seconds_bucket", method="Pipeline", le="1.0") == 11
    assert grown("tensorsift_call_seconds_count") == 12
    assert grown("tensorsift_errors_total", method="Pipeline", reason="INDEX_OUT_OF_BOUNDS") == 1
    assert grown("tensorsift_errors_total", method="Pipeline", code="CANCELLED") == 1
    assert grown("tensorsift_sent_bytes_total", method="Pipeline") > 55 * 16
    assert grown("tensorsift_received_bytes_total", method="Pipeline") > 55 * 8
    (line,) = (json.loads(line) for line in server.log().splitlines() if f"slow on {path}" in line)
    assert (line["method"], line["op"], line["code"]) == ("Pipeline", "score", "CANCELLED")
    assert line["peer"].startswith("local:pid " if path == "local" else "ipv4:")


def test_a_caller_that_stops_reading_holds_bounded_memory_and_harms_nobody(server, path, stream):
    before = server.used_bytes()
    calls = [{"tag": tag, "program": 1, "inputs": ids(*range(2000))} for tag in range(2, 500)]
    message = pb.PipelineRequest(
        calls=[{"tag": 1, "program": 1, "request": LOOK_UP}, *calls]
    ).SerializeToString()
    if path == "local":
        (stalled := RawPipeline(server, path)).stream.send(message)
    else:
        (stalled := Connection(server.address)).call(SERVICE + "Pipeline", framed(message))
        stalled.pump()
    wait_until(lambda: server.used_bytes() > before + 2 * len(message) + (512 << 10))
    assert stream.run(program=1, inputs=ids(1)).outputs
    assert server.used_bytes() < before + 2 * len(message) + (4 << 20)  # The replies would be 16 MB.
    stalled.close()
    wait_until(lambda: server.used_bytes() <= before, 10)


def test_threads_and_tasks_each_get_their_own_reply(server, path):
    def caller(seed):
        rng = np.random.default_rng(seed)
        for turn in range(60):
            at = rng.integers(0, len(TABLE), rng.choice([1, 7, 300, 9000]))
            if turn % 20 == seed:
                yield (ENDLESS,), {"timeout": 0.01}, None
            else:  # More programs than a stream can have prepared.
                yield ([ts.gather(T, at), T[seed * 60 + turn]],), {}, [TABLE[at], TABLE[seed * 60 + turn]]

    def check(got, expected):
        assert (
            isinstance(got, ts.DeadlineExceeded)
            if expected is None
            else all(map(np.array_equal, got, expected))
        )

    def thread(seed):
        for outputs, options, expected in caller(seed):
            try:
                check(c.run(*outputs, **options), expected)
            except ts.DeadlineExceeded as error:
                check(error, expected)

    async def task(client, seed):
        for outputs, options, expected in caller(seed):
            check(*await asyncio.gather(client.run(*outputs, **options), return_exceptions=True), expected)

    async def tasks():
        async with connect(server, path, ts.aio) as client:
            await asyncio.gather(*(task(client, seed) for seed in range(8)))
            wait_until_idle(server)

    with connect(server, path) as c, ThreadPoolExecutor(8) as threads:
        list(threads.map(thread, range(8)))
        wait_until_idle(server)
    asyncio.run(tasks())


def test_the_sdk_stops_a_call_that_is_cancelled_interrupted_or_closed(server, path):
    def is_running():
        return gauge(server, "device_calls") == 1

    async def cancel():
        async with connect(server, path, ts.aio) as client:
            slow = asyncio.create_task(client.run(ENDLESS))
            await asyncio.to_thread(wait_until, is_running)
            assert_same(await client.run(T[3]), TABLE[3])
            slow.cancel()
            await asyncio.to_thread(wait_until_idle, server)
            assert_same(await client.run(T[3]), TABLE[3])

    asyncio.run(cancel())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with none.
    with connect(server, path) as c, ThreadPoolExecutor(1) as threads:
        threads.submit(
            lambda: wait_until(is_running) and signal.pthread_kill(main_thread().ident, signal.SIGINT)
        )
        with pytest.raises(KeyboardInterrupt):
            c.run(ENDLESS)
        wait_until_idle(server)
        slow = threads.submit(c.run, ENDLESS)
        wait_until(is_running)
        assert_same(c.run(T[3]), TABLE[3])
        with pytest.raises(ts.DeadlineExceeded):
            c.run(ENDLESS, timeout=0.05)
        c.close()
        assert slow.exception().reason == "CLIENT_CLOSED"
        wait_until_idle(server)


def test_a_dropped_client_leaves_no_stream(server, path):
    wait_until(lambda: gauge(server, "pipelines") <= 1)
    server.client.run(T[0])
    c = connect(server, path)
    c.run(T[0])
    assert gauge(server, "pipelines") == 2
    del c
    wait_until(lambda: gauge(server, "pipelines") <= 1, 10)


def test_an_asyncio_client_leaves_no_stream_with_each_event_loop(server, path):
    client = connect(server, path, ts.aio)
    for _ in range(5):
        assert asyncio.run(client.run(T[0, 1])) == 1
    wait_until(lambda: gauge(server, "pipelines") <= 2, 10)


def test_streams_do_not_delay_a_shutdown_and_reconnect_after_it():
    async def across_a_restart():
        with prepared_server() as first:
            blocking = [connect(first, path) for path in PATHS[1:]]
            awaited = [connect(first, path, ts.aio) for path in PATHS[1:]]
            idle, busy = ([RawPipeline(first, path) for path in PATHS[1:]] for _ in range(2))
            for client, other, stream in zip(blocking, awaited, idle, strict=True):
                assert client.run(T[0, 1]) == await other.run(T[0, 1]) == rows(stream.run(LOOK_UP))[0, 1] - 4
            tags = [stream.start(request_of(ENDLESS), timeout_micros=1_000_000) for stream in busy]
            wait_until(lambda: gauge(first, "device_calls") == 2)
            first.process.terminate()
            for stream in busy:
                assert stream.read()
                assert stream.is_draining
                assert stream.reply(stream.start(LOOK_UP)).error.reason == "NOT_STARTED"
            for stream, tag in zip(busy, tags, strict=True):
                assert stream.reply(tag).error.reason == "DEADLINE_EXCEEDED"
            assert await asyncio.to_thread(first.process.wait, 10) == 0  # Half of its grace.
            for stream in idle + busy:
                while stream.read():
                    assert stream.is_draining
                stream.close()
            assert not first.socket.exists()
            first.check_log()
        for client in blocking:
            with pytest.raises(ts.Unavailable) as caught:
                client.put("x", 1, timeout=0.1)
            assert caught.value.request_id is None
        with Server("--device", "cpu", listen=first.address, socket=first.socket):
            for client, other in zip(blocking, awaited, strict=True):
                client.put("t", TABLE + 1)
                assert client.run(T[0, 1]) == await other.run(T[0, 1]) == 2
                client.close()
                await other.close()

    asyncio.run(across_a_restart())


def test_the_sdk_uses_run_where_it_can_have_no_pipeline(server, monkeypatch):
    run = server.channel.unary_unary(f"/{wire.SERVICE}/Run")
    only_run = {"Run": grpc.unary_unary_rpc_method_handler(lambda raw, _: run(raw))}

    async def awaited():
        async with ts.aio.connect(address) as client:
            return [await client.run(T[0, 1]) for _ in range(3)]

    with ThreadPoolExecutor(2) as threads:
        proxy = grpc.server(threads, [grpc.method_handlers_generic_handler(wire.SERVICE, only_run)])
        address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
        proxy.start()
        with ts.connect(address) as c:
            assert [c.run(T[0, 1]) for _ in range(3)] == asyncio.run(awaited()) == [1] * 3
        proxy.stop(None)
    monkeypatch.setattr(grpc_compat, "cygrpc", object())
    with (
        ts.connect(server.address) as c,
        pytest.warns(RuntimeWarning, match="small calls are slower") as warned,
    ):
        assert [c.run(T[0, 1]) for _ in range(3)] == [1] * 3
    assert len(warned) == 1


def test_streams_are_limited_and_the_sdk_then_uses_run():
    async def ask(stream):
        await stream.write(pb.PipelineRequest(calls=[{"tag": 1, "request": LOOK_UP}]))
        return await stream.read()

    async def fill():
        async with grpc.aio.insecure_channel(server.address) as channel, ts.aio.connect(server.address) as c:
            streams = []
            for _ in range(MAX_STREAMS // 128):
                streams += [TensorServiceStub(channel).Pipeline() for _ in range(128)]
                for message in await asyncio.gather(*map(ask, streams[-128:])):
                    assert_same(rows(message.replies[0].response), TABLE[[1]])
            with pytest.raises(grpc.RpcError) as refused:
                await TensorServiceStub(channel).Pipeline().read()
            assert from_rpc(refused.value).reason == "TOO_MANY_PIPELINES"
            assert await c.run(T[0, 1]) == 1

    with Server("--device", "cpu") as server:
        with ts.connect(server.address) as c:
            c.put("t", TABLE)
        asyncio.run(fill())
        server.check_log()
