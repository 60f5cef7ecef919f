"""Bad requests get a typed refusal, and stalled callers hold nothing for long."""

import base64
import contextlib
import gzip
import io
import json
import random
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import pytest

import tensorsift as ts
from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift.v1 import service_pb2 as pb
from tensorsift_server.cli.bootstrap.process import allow_open_files
from tensorsift_server.rpc.admission import STALL_SECONDS
from tensorsift_server.rpc.http.listener import MAX_CONNECTIONS
from tests.service.faults.fuzzing import corrupt
from tests.support import http
from tests.support.servers import Server, wait_until

MIB = 1 << 20
GZIP = [("Content-Encoding", "gzip")]
DOWNLOAD = b'{"outputs": [{"stored": "x"}]}'


def whole(body, encoding="json"):
    return http.head("Run", f"Content-Length: {len(body)}", encoding=encoding) + body


def is_closed(sock):
    """Whether the server has closed or reset the connection, even if a reply is still unread."""
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(0))


@pytest.fixture(scope="module", autouse=True)
def stalled():
    """A server of its own, with callers who stall while the other tests run, and how long each lasts."""
    with Server("--device", "cpu", http=True) as server, contextlib.ExitStack() as held:
        server.client.put("x", ts.full(12 * MIB, 1, "uint8"))
        idle, began = server.used_bytes(), time.monotonic()
        openings = {
            "silent": b"",
            "in its headers": http.head("Run")[:-10],
            "between requests": whole(b"{}"),
            "in its body": whole(bytes(MIB))[:-1],
            "not reading JSON": whole(DOWNLOAD),
            "not reading protobuf": whole(
                pb.RunRequest(outputs=[{"stored": "x"}]).SerializeToString(), "proto"
            ),
            "not reading small replies": b"GET /console.css HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1500,
        }
        sockets = {
            name: held.enter_context(http.open_socket(server, data)) for name, data in openings.items()
        }
        wait_until(lambda: server.used_bytes() > idle + 40 * MIB)

        def lifetimes():
            seconds = {}
            while seconds.keys() != sockets.keys() and time.monotonic() < began + 3 * STALL_SECONDS:
                ended = [name for name, sock in sockets.items() if is_closed(sock)]
                ended += ["in its body"] * len(select.select([sockets["in its body"]], [], [], 0)[0])
                seconds = dict.fromkeys(ended, time.monotonic() - began) | seconds
                time.sleep(0.2)
            return {name: seconds.get(name) for name in sockets}

        yield server, idle, sockets, held.enter_context(ThreadPoolExecutor(1)).submit(lifetimes)


@pytest.fixture(scope="module", autouse=True)
def slow(stalled):
    """The replies to an upload and a download that move at 30 kB/s for longer than a stall is allowed."""
    server, body = stalled[0], b" " * (2 * MIB) + b"{}"

    def crawl():
        request, stop = io.BytesIO(whole(body)), time.monotonic() + STALL_SECONDS + 2
        with (
            http.open_socket(server) as up,
            http.open_socket(server, whole(DOWNLOAD)) as down,
            HTTPResponse(down) as response,
        ):
            response.begin()
            downloaded = b""
            while time.monotonic() < stop:
                up.sendall(request.read(3000))
                downloaded += response.read(3000)
                time.sleep(0.1)
            up.sendall(request.read())
            return http.read_reply(up).checked(), downloaded + response.read()

    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(crawl)


@pytest.fixture(scope="module")
def small():
    with Server("--device", "cpu", "--memory", "256MiB", http=True) as server:
        yield server
        wait_until(lambda: server.used_bytes() < MIB)
        server.check_log()


def floats(count):
    return b'{"outputs": [{"tensor": {"floats": [' + b"0," * count + b"0]}}]}"


BODIES = {
    "cut short": (lambda: b'{"outputs": [', (), 400, "BAD_MESSAGE"),
    "not text": (lambda: bytes(range(128, 256)), (), 400, "BAD_MESSAGE"),
    "deep lists": (lambda: b"[" * 100_000, (), 400, "BAD_MESSAGE"),
    "deep objects": (lambda: b'{"nodes":' * 50_000, (), 400, "BAD_MESSAGE"),
    "deep and closed": (lambda: b'{"deletes":' + b"[" * 900 + b"]" * 900 + b"}", (), 400, "BAD_MESSAGE"),
    "only brackets": (lambda: b"[" * MAX_MESSAGE_BYTES, (), 400, "PROGRAM_TOO_LARGE"),
    "brackets and quotes": (lambda: b"[" * MIB + b'"' + b'\\"' * MIB, (), 400, "PROGRAM_TOO_LARGE"),
    "a long number": (lambda: b'{"device": ' + b"9" * MIB + b"}", (), 400, "BAD_MESSAGE"),
    "many numbers": (lambda: floats(2_000_001), (), 400, "PROGRAM_TOO_LARGE"),
    "many extents": (lambda: floats(20_000).replace(b"floats", b"shape"), (), 400, "PROGRAM_TOO_LARGE"),
    "beyond the budget": (lambda: floats(1_900_000) + b" " * (10 * MIB), (), 429, "MEMORY_FULL"),
    "too large as protobuf": (
        lambda: floats(1_700_000).replace(b"floats", b"ints").replace(b"0", b"-1"),
        (),
        429,
        "MESSAGE_TOO_LARGE",
    ),
    "too large": (lambda: b" " * MAX_MESSAGE_BYTES + b"{}", (), 429, "MESSAGE_TOO_LARGE"),
    "too large inflated": (lambda: gzip.compress(bytes(40 * MIB), 1), GZIP, 429, "MESSAGE_TOO_LARGE"),
    "not gzip": (lambda: b"{}", GZIP, 400, "BAD_MESSAGE"),
    "part of a gzip": (lambda: gzip.compress(b"{}")[:-4], GZIP, 400, "BAD_MESSAGE"),
    "more after a gzip": (lambda: gzip.compress(b"{}") * 2, GZIP, 400, "BAD_MESSAGE"),
    "brotli": (lambda: b"{}", [("Content-Encoding", "br")], 501, "BAD_HEADER"),
    "a bad timeout": (lambda: b"{}", [("Connect-Timeout-Ms", "-1")], 400, "BAD_HEADER"),
    "another version": (lambda: b"{}", [("Connect-Protocol-Version", "2")], 400, "BAD_HEADER"),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_bad_body_gets_a_typed_refusal(small, name):
    body, headers, status, reason = BODIES[name]
    reply = http.post(small, "Run", body(), headers)
    assert (reply.status, reply.error().reason) == (status, reason)
    assert len(reply.body) < 4096


def test_an_oversized_body_is_refused_before_it_is_sent_or_as_soon_as_it_shows(small):
    with http.open_socket(
        small, http.head("Run", f"Content-Length: {10**12}", "Expect: 100-continue")
    ) as sock:
        assert sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 429"
        assert http.read_reply(sock).error().reason == "MESSAGE_TOO_LARGE"
    with http.open_socket(small, http.head("Run", "Transfer-Encoding: chunked")) as sock:
        sock.sendall((b"100000\r\n" + bytes(MIB) + b"\r\n") * 17)
        assert http.read_reply(sock).error().reason == "MESSAGE_TOO_LARGE"


def test_a_token_is_checked_before_the_body_is_read(serve, tmp_path):
    (tmp_path / "tokens").write_text("s3cret")
    server = serve("--token-file", tmp_path / "tokens", http=True)
    with http.open_socket(server, http.head("Run", "Content-Length: 1000")) as sock:
        reply = http.read_reply(sock)
    assert (reply.status, reply.headers["WWW-Authenticate"], reply.error().reason) == (
        401,
        "Bearer",
        "NO_TOKEN",
    )
    assert (
        http.post(server, "Run", {}, [("Authorization", b"Bearer \xff\xfe")]).error().reason
        == "UNKNOWN_TOKEN"
    )
    with http.open_socket(server, http.head("Run", "Authorization: Bearer s3cret\0")) as sock:
        assert http.read_reply(sock).status == 400
    assert "s3cret" not in server.log()
    server.check_log()


@pytest.mark.parametrize(
    "path",
    ["/tensorsift.v1.TensorService/RunStream", "/../pyproject.toml", "/%2e%2e/errors.py", "/%ff<b>", "//"],
)
def test_any_other_path_is_unknown(small, path):
    for verb in "GET", "POST":
        reply = http.send(small, verb, path, headers=http.JSON)
        assert (reply.status, reply.error().reason) == (404, "UNKNOWN_METHOD")
        assert reply.headers["Content-Type"] == "application/json"


def test_broken_http_is_refused(small):
    chunked = http.head("Run", "Transfer-Encoding: chunked")
    for data in (
        b"\x16\x03\x01 x\r\n\r\n",
        http.head("Run", "X: " + "x" * 9000),
        http.head("Run", *["X: x"] * 99),
    ):
        with http.open_socket(small, data) as sock:
            assert http.read_reply(sock).status == 400
    with http.open_socket(small, chunked + b"1\r\n{\r\n") as sock:
        sock.settimeout(STALL_SECONDS / 3)
        http.call(small, "GetServerInfo", {})  # The handler is now reading.
        sock.sendall(b"zz\r\n")
        assert http.read_reply(sock).error().reason == "BAD_MESSAGE"


def test_mutated_requests_are_answered_or_refused(small, full):
    chooser, statuses = random.Random(0), set()
    body = b'{"op": {"topk": {"x": {"tensor": {"shape": [3], "floats": [1, 2.5, -3]}}, "k": 2}}}'
    request = http.head(
        "Apply", f"Content-Length: {len(body)}", "Connect-Timeout-Ms: 9999", "Connection: close"
    )
    for _ in range(10_000 if full else 200):
        statuses.add(http.post(small, "Apply", corrupt(chooser, body)).status)
        with http.open_socket(small, corrupt(chooser, request) + body) as sock:
            if select.select([sock], [], [], 0.005)[0] and (start := sock.recv(12)):
                statuses.add(int(start[-3:]))
    assert {200, 400} <= statuses <= {200, 400, 403, 404, 405, 415, 429, 501}


def test_a_reply_that_is_not_read_gives_way_to_calls_that_need_its_memory(serve):
    server = serve("--memory", "64MiB", http=True)
    server.client.put("x", ts.full(12 * MIB, 1, "uint8"))
    with http.open_socket(server, whole(DOWNLOAD)) as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
        assert server.used_bytes() > 30 * MIB
        server.client.put("y", ts.full(40 * MIB, 1, "uint8"), timeout=STALL_SECONDS / 2)
        wait_until(lambda: is_closed(sock), 5)
    server.check_log()


def test_many_large_bodies_at_once_stay_within_the_overhead(small, full):
    x = {"dtype": "DTYPE_UINT8", "shape": [15 * MIB], "data": bytes(15 * MIB)}
    raw, proto = (
        pb.RunRequest(inputs=[{"name": "x", "tensor": x}]).SerializeToString(),
        [("Content-Type", "application/proto")],
    )
    kinds = [(raw, proto), (gzip.compress(raw, 1), proto + GZIP)]

    def outcome(number):
        with contextlib.suppress(ConnectionError):  # A refusal may not wait for all of its body.
            reply = http.send(small, "POST", http.path_of("Run"), *kinds[number % 2])
            return reply.status == 200 or reply.error().reason

    with ThreadPoolExecutor(64) as threads:
        outcomes = set(threads.map(outcome, range(1000 if full else 64)))
    assert {True} <= outcomes <= {True, None, "QUEUE_FULL", "MEMORY_FULL", "TRANSFER_STALLED"}
    assert small.peak_resident_bytes() < (256 + 512) * MIB


def test_idle_connections_give_way_to_new_ones(small):
    allow_open_files()
    with contextlib.ExitStack() as held:
        busy = held.enter_context(http.open_socket(small, whole(b"{}")[:-1]))
        http.call(small, "GetServerInfo", {})
        idle = [held.enter_context(http.open_socket(small, b"GET /")) for _ in range(MAX_CONNECTIONS + 5)]
        assert http.call(small, "ListTables", {}) == {}
        assert is_closed(idle[0])
        assert not is_closed(idle[-1])
        busy.sendall(b"}")
        assert json.loads(http.read_reply(busy).checked()) == {"device": "cpu"}


def test_slow_transfers_are_not_taken_for_stalled(slow):
    uploaded, downloaded = map(json.loads, slow.result())
    assert uploaded == {"device": "cpu"}
    assert base64.b64decode(downloaded["outputs"][0]["data"]) == b"\1" * (12 * MIB)


def test_stalled_callers_are_dropped_and_their_memory_is_freed(stalled):
    server, idle, sockets, lifetimes = stalled
    assert {name: own for name, own in lifetimes.result().items() if not own or own < STALL_SECONDS} == {}
    assert http.read_reply(sockets["in its body"]).error().reason == "TRANSFER_STALLED"
    wait_until(lambda: server.used_bytes() <= idle, 10)
    server.check_log()
