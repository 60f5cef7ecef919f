"""Calls over slow links, broken connections and failing DNS."""

import asyncio
import contextlib
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensorsift as ts
from tensorsift import _retries
from tensorsift._calls import _program
from tensorsift._shared import wire
from tensorsift.v1 import service_pb2
from tests.service.faults.frames import SERVICE, Connection, framed
from tests.support.network import NameServer, Proxy
from tests.support.paths import RawPipeline
from tests.support.servers import Server, wait_until

MIB, SLOWEST = 1 << 20, 30_000


def plain_server(*flags, **options):
    return Server("--device", "cpu", *flags, **options)


def port_of(server):
    return server.address.rpartition(":")[2]


def succeeds(call, **options):
    try:
        call(**options)
    except (ts.Unavailable, ts.DeadlineExceeded):
        return False
    return True


# Each of these takes about 40 s of waiting, so they all run at once, in the background of the other tests.


def slow_upload(server, name, nbytes):
    """Upload so slowly that one message outlasts both the stall timeout and the keepalive of small calls."""
    with Proxy(server.address, SLOWEST) as proxy, ts.connect(proxy.address) as c:
        assert c.put(name, np.ones(nbytes, "u1")).shape == (nbytes,)
        assert proxy.bytes_up < 1.05 * nbytes, "it was sent again"


def a_streamed_upload_at_30_kb_a_second(server, full):
    slow_upload(server, "streamed", (5 if full else 1) * MIB + 1)


def an_inline_upload_at_30_kb_a_second(server, full):
    slow_upload(server, "inline", MIB)


def a_stock_clients_upload_at_30_kb_a_second(server, full):
    program, fields = _program((), {"stock": np.ones(MIB + 1, "u1")}, (), None, None)
    messages = [wire.encode_header(program.request(fields)), *program.chunks()]
    with Proxy(server.address, SLOWEST) as proxy, grpc.insecure_channel(proxy.address) as channel:
        (reply,) = channel.stream_stream(f"/{wire.SERVICE}/RunStream")(iter(messages))
    assert service_pb2.RunStreamResponse.FromString(reply).header.writes[0].name == "stock"


def a_download_at_30_kb_a_second(server, full):
    server.client.put("download", np.ones(nbytes := (8 if full else 1) * MIB, "u1"))
    with Proxy(server.address, SLOWEST) as proxy, ts.connect(proxy.address) as c:
        assert c.get("download").sum() == nbytes
        assert proxy.connections == 2  # The pipeline's, which refused the reply, and one for transfers.


def frozen_proxy(server, call):
    with Proxy(server.address) as proxy, ts.connect(proxy.address, timeout=1) as c:
        call(c, timeout=60)
        proxy.freeze()
        wait_until(lambda: succeeds(lambda: call(c)), 30)


def small_calls_leave_a_frozen_proxy(server, full):
    frozen_proxy(server, ts.Client.info)


def transfers_leave_a_frozen_proxy(server, full):
    frozen_proxy(server, lambda c, **options: c.put("frozen", np.zeros(2 * MIB, "u1"), **options))


def an_idle_client_leaves_a_frozen_proxy(server, full):
    with Proxy(server.address) as proxy, ts.connect(proxy.address) as c:
        c.info()
        proxy.freeze()
        time.sleep(30)
        c.info(timeout=5)
        assert proxy.connections == 2


def an_idle_connection_is_pinged_and_kept(server, full):
    with Proxy(server.address) as proxy, ts.connect(proxy.address) as c:
        c.info()
        for _ in range(8 if full else 3):
            before = proxy.bytes_up
            time.sleep(12)
            assert proxy.bytes_up > before
        c.info()
        assert proxy.connections == 1


def a_name_that_was_absent_is_found_within_5_seconds(server, full):
    with NameServer() as names, ts.connect(names.target(port_of(server))) as c:
        give_up = time.monotonic() + (80 if full else 30)
        while time.monotonic() < give_up:
            with pytest.raises(ts.Unavailable, match="does not resolve"):
                c.info()
        names.hosts = ["127.0.0.1"]
        c.info(timeout=5)


def a_client_outlasts_a_server_that_is_down_for_30_seconds(_, full):
    with plain_server() as first, ts.connect(first.address) as c:
        c.put("t", 1)
        first.process.kill()
        began, failures = time.monotonic(), 0
        while time.monotonic() < began + 30:
            with pytest.raises(ts.Unavailable):
                c.list()
            failures += 1
        assert failures > 3
        with plain_server(listen=first.address):
            assert c.list() == []  # Within its 3 s of retries.


def pipelines_are_recycled_and_no_call_is_lost_or_repeated(server, full):
    async def append(name):
        async with ts.aio.connect(server.address) as c:
            streams = []
            while len(set(streams)) < 2:
                await asyncio.sleep(0.01)
                assert (await c.run(appended(name)[-1], store={name: appended(name)})) == 1
                streams.append(c._direct)
            return len(streams)

    def appended(name):
        return ts.concat([ts.Value(name), [1]])

    server.client.run(store={"blocking": [1], "awaited": [1]})
    with (
        ts.connect(server.address) as c,
        RawPipeline(server, "pipeline") as stock,
        ThreadPoolExecutor(1) as threads,
    ):
        awaited, streams = threads.submit(asyncio.run, append("awaited")), []
        while len(set(streams)) < 2:
            time.sleep(0.01)
            assert c.run(appended("blocking")[-1], store={"blocking": appended("blocking")}) == 1
            streams.append(c._direct)
        assert len(c.get("blocking")) - 1 == len(streams)
        assert awaited.result() == len(c.get("awaited")) - 1
        assert stock.read()
        assert stock.is_draining
        assert not stock.read()  # A caller that ignores the request to move.


def local_callers_that_stall_are_ended(server, full):
    server.client.put("unread", np.ones(MIB // 2, "u1"))
    read = {"outputs": [{"stored": "unread"}]}
    with (
        RawPipeline(server, "local") as reader,
        RawPipeline(server, "local") as writer,
        RawPipeline(server, "local") as idle,
    ):
        reader.stream.send(
            service_pb2.PipelineRequest(calls=[{"tag": tag, "request": read} for tag in range(12)])
        )
        writer.stream.socket.sendall(b"\0\0\0\1\0half")
        with pytest.raises(ts.DeadlineExceeded, match="no bytes came"):
            writer.read()
        (hung_up := select.poll()).register(reader.stream.socket, select.POLLHUP)
        assert hung_up.poll(20_000)
        assert idle.run(service_pb2.RunRequest(**read)).outputs


def a_pipeline_that_is_not_read_is_reset(server, full):
    server.client.put("never read", np.ones(MIB // 2, "u1"))
    call = service_pb2.PipelineRequest(calls=[{"request": {"outputs": [{"stored": "never read"}]}}])
    with contextlib.closing(Connection(server.address)) as connection:
        stream = connection.call(SERVICE + "Pipeline", framed(call.SerializeToString()))
        wait_until(lambda: connection.pump() or stream in connection.ended)


def a_pipeline_leaves_a_frozen_proxy(server, full):
    frozen_proxy(server, lambda c, **options: c.run(ts.nonzero([1]), **options))


LONG = [
    pipelines_are_recycled_and_no_call_is_lost_or_repeated,
    local_callers_that_stall_are_ended,
    a_pipeline_that_is_not_read_is_reset,
    a_pipeline_leaves_a_frozen_proxy,
    a_streamed_upload_at_30_kb_a_second,
    an_inline_upload_at_30_kb_a_second,
    a_stock_clients_upload_at_30_kb_a_second,
    a_download_at_30_kb_a_second,
    small_calls_leave_a_frozen_proxy,
    transfers_leave_a_frozen_proxy,
    an_idle_client_leaves_a_frozen_proxy,
    an_idle_connection_is_pinged_and_kept,
    a_name_that_was_absent_is_found_within_5_seconds,
    a_client_outlasts_a_server_that_is_down_for_30_seconds,
]


@pytest.fixture(scope="module", autouse=True)
def running(full):
    with plain_server("--memory", "64MiB") as server, ThreadPoolExecutor(len(LONG)) as threads:
        yield {scenario: threads.submit(scenario, server, full) for scenario in LONG}
        server.check_log()


def test_uploads_that_share_a_slow_link_are_sent_once_and_hold_up_nobody(serve):
    server, count, nbytes = serve("--memory", "128MiB"), 24, 2 * MIB

    def upload(number):
        with ts.connect(proxy.address) as c:
            c.put(str(number), np.full(nbytes, number, "u1"))

    with Proxy(server.address, 12.5e6) as proxy, ThreadPoolExecutor(count) as threads:
        uploads = [threads.submit(upload, number) for number in range(count)]
        wait_until(lambda: proxy.bytes_up > 4 * MIB)
        assert len(server.client.list()) < count
        for future in uploads:
            future.result()
        assert proxy.bytes_up < 1.25 * count * nbytes  # A few may be refused as they begin.


def lose_a_reply(proxy, c, seconds_down):
    """Once the append has been applied, cut the link for this long."""
    wait_until(lambda: len(c.get("log")) == 2)
    proxy.is_up = proxy.drops_replies = False
    proxy.cut()
    time.sleep(seconds_down)
    proxy.is_up = True


def blocking(address, proxy, **options):
    with ts.connect(address) as client:
        client.get("log")
        proxy.drops_replies = True
        client.put("log", ts.concat([client["log"], [1]]), **options)


def awaited(address, proxy, **options):
    async def append():
        async with ts.aio.connect(address) as client:
            await client.get("log")
            proxy.drops_replies = True
            await client.put("log", ts.concat([client["log"], [1]]), **options)

    asyncio.run(append())


@pytest.mark.parametrize("append", [blocking, awaited])
def test_a_write_in_doubt_is_retried_through_an_outage(c, append):
    c.put("log", [0])
    with Proxy(c.address) as proxy, ThreadPoolExecutor(1) as threads:
        outage = threads.submit(lose_a_reply, proxy, c, _retries.UNAVAILABLE_SECONDS + 1)
        append(proxy.address, proxy)
        outage.result()
    assert c.get("log").tolist() == [0, 1]


@pytest.mark.parametrize("append", [blocking, awaited])
def test_a_write_left_in_doubt_gives_the_id_that_repeats_it_once(c, append):
    c.put("log", [0])
    with Proxy(c.address) as proxy, pytest.raises(ts.DeadlineExceeded, match="in doubt") as caught:
        append(proxy.address, proxy, timeout=0.5)
    assert caught.value.request_id in str(caught.value)
    c.put("log", ts.concat([c["log"], [1]]), request_id=caught.value.request_id)
    assert c.get("log").tolist() == [0, 1]


def test_a_write_that_was_never_sent_is_not_in_doubt():
    with socket.socket() as unused, NameServer() as names:
        unused.bind(("127.0.0.1", 0))
        for address, words in (
            (f"127.0.0.1:{unused.getsockname()[1]}", "nothing listens"),
            (
                names.target(1),
                "does not resolve",
            ),
        ):
            with ts.connect(address, timeout=1) as c, pytest.raises(ts.Unavailable, match=words) as caught:
                c.put("x", 1)
            assert caught.value.request_id is None


@pytest.fixture(scope="module")
def replicas():
    """Three servers on the same port of three loopback addresses. Each stores its own number."""
    with contextlib.ExitStack() as started:
        servers = [started.enter_context(plain_server())]
        for host in ("127.0.0.2", "127.0.0.3"):
            servers.append(started.enter_context(plain_server(listen=f"{host}:{port_of(servers[0])}")))
        for number, server in enumerate(servers):
            server.client.put("who", number)
        yield servers


def test_clients_of_one_name_spread_over_its_addresses(replicas):
    def who():
        with ts.connect(names.target(port_of(replicas[0]))) as c:
            return int(c.get("who"))

    with NameServer() as names:
        names.hosts = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
        assert {who() for _ in range(50)} == {0, 1, 2}


def test_reads_spread_over_a_list_of_replicas_and_avoid_one_that_is_down(replicas):
    with Proxy(replicas[0].address) as proxy:
        addresses = [proxy.address, replicas[1].address, replicas[2].address]
        with ts.connect(addresses) as c:
            assert sorted(int(c.get("who")) for _ in range(30)) == sorted([0, 1, 2] * 10)
            proxy.is_up = False
            proxy.cut()
            assert {int(c.get("who")) for _ in range(30)} == {1, 2}
            with pytest.raises(ts.Unavailable):
                c.put("written", 1, timeout=0.5)
            assert not any("written" in replica.client for replica in replicas)
            proxy.is_up = True
            wait_until(lambda: c.get("who") == 0, 10)


def test_a_burst_of_small_reads_all_succeeds(c):
    async def burst():
        async with ts.aio.connect(c.address) as client:
            return await asyncio.gather(*(client.run(ts.gather(table, [n])) for n in range(3000)))

    table = c.put("t", np.arange(3000))
    assert np.concatenate(asyncio.run(burst())).tolist() == list(range(3000))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("scenario", LONG, ids=lambda scenario: scenario.__name__)
def test_over_a_long_time(running, scenario):
    running[scenario].result()
