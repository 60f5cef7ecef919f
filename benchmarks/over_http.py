"""Calls over HTTP against the same over gRPC, refusals, and the console on a huge tensor and a small one."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from typing import Any

import numpy as np
from google.protobuf import json_format

import tensorsift as ts
from benchmarks.record import Figure, Trial, figure
from benchmarks.timing import interleaved, timer
from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift_server.rpc.codec import json_decode
from tests.support import http
from tests.support.browser import chromium
from tests.support.servers import Server, wait_until

ROWS, WIDTH, ROUNDS = 100_000, 384, 7
HUGE, SMALL = (10 << 18, 1024), (256, 1024)  # 10 GiB and 1 MiB of float32.
CONSOLE_GOAL = 1.25
#: Goes to a tensor's page, and gives the seconds until the frame that shows its values has been drawn.
OPEN_TENSOR = """name => new Promise(resolve => {
  const began = performance.now();
  const observer = new MutationObserver(() => {
    if (!document.querySelector(".values")) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve((performance.now() - began) / 1000)));
  });
  observer.observe(document.body, {childList: true, subtree: true});
  location.hash = `#/tensor?name=${name}`;
})"""


def trials() -> Iterator[Trial]:
    return iter([("calls", _calls), ("refusals", _refusals), ("console", _console)])


@contextlib.contextmanager
def _server(*flags: str) -> Iterator[Server]:
    with Server("--device", "cpu", *flags, http=True) as server:
        wait_until(server.is_serving, 600)
        yield server


def _calls() -> list[Figure]:
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((ROWS, WIDTH), np.float32)
    keys = [f"doc {number}" for number in range(ROWS)]
    gather = {
        "gather": {
            "x": {"stored": "docs/values/vec"},
            "indices": {"tensor": {"shape": [32], "ints": list(range(32))}},
        }
    }
    batch = [
        {"name": "id", "strings": keys[:100]},
        {"name": "vec", "tensor": {"shape": [100, WIDTH], "floats": vectors[:100].ravel().tolist()}},
    ]
    query = {"floats": rng.standard_normal(WIDTH).tolist()}
    cases = {
        "Get 10 rows by key": (
            "GetRows",
            {"table": "docs", "keys": {"strings": keys[:10]}, "readable": True},
        ),
        "Search under a filter": (
            "SearchRows",
            {"table": "docs", "query": query, "where": "year >= 2020", "readable": True},
        ),
        "Gather 32 vectors, as bytes": ("Apply", {"op": gather}),
        "Gather 32 vectors, readable": ("Apply", {"op": gather, "readable": True}),
        "Upsert 100 vectors, readable": ("UpsertRows", {"table": "docs", "columns": batch}),
    }
    with _server() as server, contextlib.closing(HTTPConnection(server.url.removeprefix("http://"))) as link:
        rows = {"id": keys, "year": rng.integers(2000, 2027, ROWS), "vec": vectors}
        server.client.create_table("docs", rows, key="id")
        figures = [_compare(server, link, name, *case) for name, case in cases.items()]
    body, kind = json.dumps({"columns": batch}).encode(), http.MESSAGES["UpsertRowsRequest"]
    ours, stock = interleaved(
        ROUNDS,
        timer(lambda: json_decode.to_binary(body, kind, lambda _: None), 3),
        timer(lambda: json_format.Parse(body, kind()).SerializeToString(), 3),
    )
    return [*figures, figure("Parsing that upsert's JSON", stock / ours, "times protobuf's own parser", None)]


def _compare(server: Server, link: HTTPConnection, name: str, method: str, document: Any) -> Figure:
    """Each call is timed from a request in memory to a parsed reply."""
    request_type, reply_type = (http.MESSAGES[method + side] for side in ("Request", "Response"))
    message, path = json_format.ParseDict(document, request_type()), http.path_of(method)
    stub = server.channel.unary_unary(path, request_type.SerializeToString, reply_type.FromString)

    def post(body: bytes, encoding: str) -> bytes:
        link.request("POST", path, body, {"Content-Type": f"application/{encoding}"})
        response = link.getresponse()
        assert response.status == 200, response.read()
        return response.read()

    calls: list[Callable[[], Any]] = [
        lambda: stub(message),
        lambda: reply_type.FromString(post(message.SerializeToString(), "proto")),
        lambda: json.loads(post(json.dumps(document).encode(), "json")),
    ]
    assert calls[0]() == calls[1]() == json_format.ParseDict(calls[2](), reply_type())
    grpc_ms, proto_ms, json_ms = (
        1e3 * own for own in interleaved(ROUNDS, *(timer(call, 20) for call in calls))
    )
    times = {"grpc_ms": grpc_ms, "proto_ms": proto_ms, "json_ms": json_ms}
    return figure(name, json_ms / grpc_ms, "times gRPC's time", None, "lower", group="calls", **times)


def _refusals() -> list[Figure]:
    bodies = {
        "Refusing 100,000 nested lists": b"[" * 100_000,
        "Refusing 16 MiB of nested lists": b"[" * MAX_MESSAGE_BYTES,
        "Refusing a body of 17 MiB, which is sent all the same": bytes(17 << 20),
    }

    def refuse(body: bytes) -> None:
        assert http.post(server, "Run", body).status in (400, 429)

    with _server() as server:
        seconds = interleaved(
            ROUNDS, *(timer(functools.partial(refuse, body), 1) for body in bodies.values())
        )
    return [figure(name, 1e3 * own, "ms", None, "lower") for name, own in zip(bodies, seconds, strict=True)]


def _console() -> list[Figure]:
    with _server("--memory", "11GiB") as server, chromium() as browser:
        row = np.random.default_rng(0).standard_normal(HUGE[1], np.float32)
        for name, shape in ("huge", HUGE), ("small", SMALL):
            server.client.put(name, ts.full(shape, row, "float32"))
        page = browser.new_page()
        page.goto(server.url)
        opens = (functools.partial(page.evaluate, OPEN_TENSOR, name) for name in ("huge", "small"))
        huge, small = interleaved(5 * ROUNDS, *opens)
    return [
        figure("Opening a tensor of 10 GiB in the console", 1e3 * huge, "ms", None, "lower"),
        figure("The same, against one of 1 MiB", huge / small, "times as long", CONSOLE_GOAL, "lower"),
    ]
