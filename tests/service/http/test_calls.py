"""Calls over HTTP give what gRPC gives, and the port's other routes tell the truth."""

import gzip
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensorsift as ts
from tensorsift._shared.dtypes import CODE_OF
from tensorsift.v1 import service_pb2 as pb
from tensorsift.v1 import table_pb2
from tensorsift_server.cli.main import cli
from tensorsift_server.rpc.http import replies
from tensorsift_server.rpc.paging import MAX_SCANNED
from tests.service.test_limits import as_request, scan
from tests.support import http
from tests.support.arrays import DTYPES, any_bits, assert_same, edge_values
from tests.support.paths import exchange
from tests.support.servers import wait_until

MANUAL = (Path(__file__).parents[3] / "docs/http.md").read_text()


def health(server):
    reply = http.send(server, "GET", "/healthz")
    return reply.status, reply.body.decode().strip()


def health_command(address):
    result = CliRunner().invoke(cli, ["health", "--server", address])
    return result.exit_code, result.output.strip()


def test_each_curl_command_prints_what_the_manual_says(server, c):
    def document(text):
        return json.loads(re.sub(r'"[0-9a-f]{24}"', '"etag"', text))

    wait_until(server.is_serving, 280)
    exchanges = re.findall(r"```sh\n(curl .*?)\n```\s*```(json|text)\n(.*?)\n```", MANUAL, re.DOTALL)
    assert len(exchanges) == MANUAL.count("\ncurl ") > 5
    for command, kind, expected in exchanges:
        env = os.environ | {"URL": server.url, "no_proxy": "*"}
        printed = subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=env).stdout
        parse = document if kind == "json" else str.split
        assert parse(printed) == parse(expected), command


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("encoding", http.ENCODINGS)
def test_tensors_go_up_and_come_back_exactly(server, c, rng, encoding, dtype):
    for x in edge_values(dtype), any_bits(rng, dtype, (3, 9000)):
        sent = {"dtype": CODE_OF[dtype], "shape": x.shape, "data": x.tobytes()}
        exchange(server, encoding, "Run", [pb.RunRequest(writes=[{"name": "x", "value": {"tensor": sent}}])])
        assert_same(c.get("x"), x)
        for readable in False, True:
            asked = pb.RunRequest(outputs=[{"stored": "x"}], readable=readable)
            (ours,), (theirs,) = (exchange(server, path, "Run", [asked]) for path in (encoding, "grpc"))
            ours, theirs = (pb.RunResponse.FromString(raw).outputs[0] for raw in (ours, theirs))
            # As text, NaN equals NaN, and -0.0 is not 0.0. JSON has no sign for NaN.
            assert str(ours).replace("-nan", "nan") == str(theirs).replace("-nan", "nan")
        exchange(server, encoding, "Run", [pb.RunRequest(writes=[{"name": "y", "value": {"tensor": ours}}])])
        with np.errstate(invalid="ignore"):
            assert str(c.get("y").tolist()) == str(x.tolist())


@pytest.mark.parametrize("encoding", http.ENCODINGS)
def test_tables_give_what_grpc_gives(server, c, encoding):
    texts = ['"\\\n\0\u2028<b>', "", None, "😀é\x01" * 40_000]
    rows = {
        "id": np.uint64([2**64 - 1, 0, 2**53 + 1, 7]),
        "text": texts,
        "tags": [["a", '"'], [], None, ["b"]],
        "when": np.array(["2020-01-02T03:04:05", "NaT", "1900", "2262"], "M8[us]"),
        "vec": np.float32([[1, 0], [0, 1], [1, 1], [-0.0, 3]]),
    }
    c.create_table("t", rows, key="id")
    zero = table_pb2.Param(int_value=0)
    for readable in False, True:
        for method, fields in [
            ("ListRows", {}),
            ("GetRows", {"keys": {"tensor": {"uints": [2**53 + 1, 2**64 - 1]}}}),
            (
                "SearchRows",
                {"query": {"floats": [1, 2]}, "where": "id != n", "params": {"n": zero}},
            ),
        ]:
            asked = getattr(table_pb2, f"{method}Request")(table="t", readable=readable, **fields)
            assert exchange(server, encoding, method, [asked]) == exchange(server, "grpc", method, [asked])


def test_readable_rows_count_text_by_its_bytes_and_numbers_at_their_longest(server, c):
    text = "é" * (3 << 20)
    c.create_table(
        "t", {"id": [1, 2, 3], "text": [text] * 3, "bytes": np.zeros((3, 1 << 20), "u1")}, key="id"
    )

    def rows(column, limit):
        query = {"table": "t", "columns": {"names": [column]}, "limit": limit, "readable": True}
        return http.post(server, "ListRows", query)

    assert json.loads(rows("text", 2).checked())["columns"][1]["strings"] == [text] * 2
    assert rows("bytes", 1).status == 200
    assert rows("text", 3).error().reason == rows("bytes", 2).error().reason == "REPLY_TOO_LARGE"


def test_a_write_is_applied_once_across_transports(server, c):
    c.put("n", [0])
    one = {"tensor": {"ints": [1]}}
    add = {"binary": {"x": {"stored": "n"}, "y": one, "function": "BINARY_FUNCTION_ADD"}}
    nodes, writes = [{"op": add, "outputs": ["sum"]}], [{"name": "n", "value": {"value": "sum"}}]
    for path in "json", "proto", "grpc":
        exchange(server, path, "Run", [pb.RunRequest(nodes=nodes, writes=writes, request_id="over http")])
    assert c.get("n").tolist() == [1]


def test_a_body_may_be_gzipped_chunked_or_announced(server, c):
    body = json.dumps({"outputs": [{"tensor": {"ints": [7]}}], "readable": True}).encode()
    expected = http.call(server, "Run", body)
    assert expected["outputs"][0]["ints"] == ["7"]
    assert http.call(server, "Run", gzip.compress(body), [("Content-Encoding", "gzip")]) == expected
    for spaces in (1 << 18) - len(body), 3 << 20:  # It is inflated 256 KiB at a time.
        assert (
            http.call(server, "Run", gzip.compress(b" " * spaces + body), [("Content-Encoding", "gzip")])
            == expected
        )
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:9], body[9:], b""))
    with http.open_socket(server, http.head("Run", "Transfer-Encoding: chunked") + chunks) as sock:
        assert json.loads(http.read_reply(sock).body) == expected
        sock.sendall(http.head("Run", f"Content-Length: {len(body)}", "Expect: 100-continue"))
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(body)
        assert json.loads(http.read_reply(sock).body) == expected


def test_every_error_has_a_status():
    statuses = {kind.__name__: replies.refusal(kind("R", "m")).status for kind in ts.Error.__subclasses__()}
    expected = {
        "NotFound": 404,
        "Conflict": 409,
        "ResourceExhausted": 429,
        "Unavailable": 503,
        "DataLoss": 500,
    }
    assert statuses.items() >= expected.items()


def test_a_timeout_or_a_lost_connection_stops_the_kernel(server, c):
    def is_idle():
        return server.used_bytes() <= idle + sum(sum(t.derived.values()) for t in c.list())

    endless, idle = as_request(scan(c, 1 << 18)), server.used_bytes()
    with pytest.raises(ts.DeadlineExceeded):
        exchange(server, "json", "Run", [endless], [("Connect-Timeout-Ms", "300")])
    wait_until(is_idle, 20)
    raw = endless.SerializeToString()
    with http.open_socket(server, http.head("Run", f"Content-Length: {len(raw)}", encoding="proto") + raw):
        wait_until(lambda: not is_idle())
    wait_until(is_idle, 20)


def test_a_search_of_names_is_paged_and_scans_a_bounded_number(server, c):
    names = [f"n/{number:05}" for number in range(MAX_SCANNED + 10)]
    c.run(store=dict.fromkeys([*names, "n/Straße", "other/strasse"], 1))
    c.create_table("Tab", {"id": [1]}, key="id")

    def pages(**query):
        found, token = [], ""
        while not found or token:
            reply = http.call(server, "ListTensors", query | {"pageToken": token})
            found.append([tensor["name"] for tensor in reply.get("tensors", [])])
            token = reply.get("nextPageToken")
        return found

    assert pages(prefix="n/", contains="STRASSE") == [[], ["n/Straße"]]
    assert pages(prefix="n/000", contains="99", pageSize=1) == [["n/00099"]]
    assert sum(pages(contains="77", pageSize=7), []) == [name for name in names if "77" in name]  # noqa: RUF017
    assert [http.call(server, "ListTables", {"contains": text}) for text in ("tA", "x")] == [
        {"tables": ["Tab"]},
        {},
    ]


def test_server_info_counts_the_calls_of_every_transport(server, c):
    def totals():
        calls = http.call(server, "GetServerInfo", {})["calls"]
        return np.array(
            [sum(int(bucket["count"]) for bucket in calls["buckets"]), int(calls.get("failed", 0))]
        )

    stored, before = c.put("x", np.arange(1000)), totals()
    for _ in range(5):  # The later ones are answered by a compiled plan.
        c.run(stored[:2])
    for path in "json", "proto", "grpc", "local":
        with pytest.raises(ts.NotFound):
            exchange(server, path, "GetTensor", [pb.GetTensorRequest(name="absent")])
    assert (totals() - before).tolist() == [9, 4]
    info = http.call(server, "GetServerInfo", {})
    assert [info["grpcPort"], info["httpPort"]] == [
        int(own.rpartition(":")[2]) for own in (server.address, server.url)
    ]
    (device,) = c.info().devices
    assert device.memory_by_use["stored"] == 8000
    assert sum(device.memory_by_use.values()) - device.memory_by_use["pooled"] == device.memory_used


def test_host_names_are_chosen_by_a_flag(serve):
    server = serve("--http-host", "Tensors", "--http-host", "*.svc", http=True)
    allowed = ["tensors:80", "TENSORS.", "a.b.svc", "localhost:1", "[::1]:80", "192.0.2.1"]
    for host in [
        *allowed,
        "tensors.invalid",
        "a.svc.invalid",
        "a b.svc",
        "tensors@site.invalid",
        "[tensors]",
    ]:
        assert http.send(server, "GET", "/", headers=[("Host", host)]).status == (
            200 if host in allowed else 403
        )
    proxied = [("Host", "tensors"), ("Origin", "https://tensors")]
    assert http.call(server, "ListTables", {}, proxied) == {}


def test_health_fails_until_the_kernels_are_ready(backend_server, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORSIFT_CACHE_DIR", str(tmp_path / "file"))
    with backend_server(http=True) as server:
        assert health(server)[0] == 503
        wait_until(lambda: "could not be compiled" in health(server)[1])
        for address in server.address, f"local:{server.socket}":
            status, line = health_command(address)
            assert (status, line.split(",")[0]) == (1, "Error: the server is compiling kernels")


def test_a_stopping_server_says_so_refuses_new_calls_and_finishes_the_rest(serve):
    server = serve(http=True)
    wait_until(lambda: health(server) == (200, "ok"), 280)
    assert health_command(server.address) == health_command(f"local:{server.socket}") == (0, "ok")
    x = np.arange(1 << 20)
    server.client.put("x", x)
    idle, body = server.used_bytes(), b'{"outputs": [{"stored": "x"}], "readable": true}'
    with (
        http.open_socket(server) as _unused,
        http.open_socket(server, http.head("Run", f"Content-Length: {len(body)}") + body) as sock,
    ):
        wait_until(lambda: server.used_bytes() > idle + x.nbytes)
        server.process.terminate()
        wait_until(lambda: health(server) == (503, "the server is stopping"))
        error = http.post(server, "ListTensors", {}).error()
        assert (type(error), error.reason, error.retry_after > 0) == (ts.Unavailable, "STOPPING", True)
        reply = http.read_reply(sock)
        assert json.loads(reply.body)["outputs"][0]["ints"] == list(map(str, x))
        assert server.process.wait(10) == 0
    assert health_command(server.address)[0] == 1
    server.check_log()
