"""Placement, moves and device loss, on a server with the CPU and two emulated GPUs."""

import os
import subprocess

import numpy as np
import pytest

import tensorsift as ts
from tensorsift.v1 import service_pb2 as pb
from tests.cuda.backends import emulated_environment
from tests.support import http
from tests.support.arrays import assert_same
from tests.support.servers import COMMAND, Server, wait_until

X = np.arange(4000, dtype="f4").reshape(-1, 8)


@pytest.fixture
def server(tmp_path):
    with Server(env=emulated_environment(2, tmp_path), http=True) as started:
        yield started
        started.check_log()


def test_a_program_runs_where_most_of_its_bytes_are(server):
    c = server.client
    assert [device.name for device in c.info().devices] == ["cpu", "cuda:0", "cuda:1"]
    table, ids = c.put("table", X, device="cuda:1"), c.put("ids", [3, 1, 4], device="cuda:0")
    rows = ts.gather(table, ids)
    assert (c.put("rows", rows).device, c.put("named", rows, device="cpu").device) == ("cuda:1", "cpu")
    assert c.explain(ts.topk(X, 1)).device == "cpu"
    assert server.stub.Apply(pb.ApplyRequest(op={"abs": {"x": {"stored": "ids"}}})).device == "cuda:0"
    for name in ("rows", "named"):
        assert_same(c.get(name), X[[3, 1, 4]])
    assert (c.stat("table").device, c.stat("ids").device) == ("cuda:1", "cuda:0")


def test_a_download_reads_each_tensor_where_it_is_and_keeps_its_snapshot(server):
    c, devices = server.client, {"a": "cuda:0", "b": "cuda:1", "c": "cpu"}
    for name, device in devices.items():
        c.put(name, np.ones((24, 1 << 20), "u1"), device=device)
    header = {"outputs": [{"stored": name} for name in devices]}
    replies = server.stub.RunStream(iter([pb.RunStreamRequest(header=header)]))
    next(replies)
    for name in devices:
        c.put(name, ts.scatter(c[name].reshape(-1, 64), [-1, -9], 2))
    assert server.used_bytes() < 80 << 20
    assert sum(reply.chunk.data.count(1) for reply in replies) == 72 << 20


def test_an_operand_from_elsewhere_may_be_given_twice(server):
    c = server.client
    for x in (X, c.put("x", X, device="cuda:1")):
        assert_same(c.run(ts.where(X > 9, x, x), device="cuda:0"), X)


def test_a_tensor_stays_on_its_device_until_a_caller_moves_it(server):
    c = server.client
    table = c.put("table", X[:4], device="cuda:0")
    assert c.put("table", X[:5]).device == "cuda:0"
    assert c.put("table", ts.concat([table, c.put("more", X[5:], device="cuda:1")])).device == "cuda:0"
    for device in ("cuda:1", "cpu", "cuda:0"):
        assert c.put("table", table, device=device).device == device
        assert_same(c.get("table"), X)
    moved = c.put("table", ts.scatter(table, [0], 7), device="cuda:1")
    assert (moved.device, c.run(table[0, 0])) == ("cuda:1", 7)


def test_large_tensors_cross_devices_and_the_wire_in_pieces(server):
    c, x = server.client, np.arange(2_200_000)
    c.put("x", c.put("x", x, device="cuda:0"), device="cuda:1")
    assert_same(c.get("x"), x)
    used = {device.name: device.memory_used for device in c.info().devices}
    assert max(used["cpu"], used["cuda:0"]) < 1 << 20 < x.nbytes <= used["cuda:1"]


def test_the_shortest_queue_breaks_a_tie(server):
    c = server.client
    c.put("x", ts.full((1 << 14, 64), 1, "float32"), device="cuda:0")
    score = {"op": {"score": {"table": {"stored": "x"}, "queries": {"stored": "x"}}}, "outputs": ["s"]}
    best = {"op": {"topk": {"x": {"value": "s"}, "k": 1}}, "outputs": ["v", ""]}
    c.put("ballast", np.zeros(64 << 20, "u1"), device="cuda:1")  # With equal queues, more room would win.
    assert c.explain(ts.topk(X, 1), device="cuda").device == "cuda:0"
    long = server.stub.Run.future(pb.RunRequest(nodes=[score, best], outputs=[{"value": "v"}]))
    wait_until(lambda: c.explain(ts.topk(X, 1), device="cuda").device == "cuda:1")
    long.cancel()
    server.process.kill()


def test_a_failed_device_is_taken_out_and_the_rest_go_on(server, tmp_path):
    c = server.client
    lost, kept = c.put("lost", X, device="cuda:0"), c.put("kept", X, device="cuda:1")
    wait_until(server.is_serving, 600)
    (tmp_path / "0").touch()
    with pytest.raises(ts.DataLoss, match="'lost' was on cuda:0"):
        c.run(ts.where(True, kept, lost), device="cuda:1")
    assert [device.name for device in c.info().devices if device.fault] == ["cuda:0"]
    assert "cuda:0 has failed" in server.log()
    assert http.send(server, "GET", "/healthz")[::2] == (503, b"a device has failed\n")
    wait_until(lambda: not server.is_serving())
    assert "FAILED" in subprocess.check_output([*COMMAND, "info", "--server", c.address], text=True)
    with pytest.raises(ts.FailedPrecondition, match="cuda:0 has failed"):
        c.put("new", X, device="cuda:0")
    assert_same(c.run(abs(kept)), X)
    assert c.put("new", X, device="cuda").device == "cuda:1"
    assert_same(c.run(c.put("lost", X)), X)


def test_an_error_that_is_not_sticky_fails_only_its_call(server, tmp_path):
    c = server.client
    table = c.put("table", X, device="cuda:0")
    wait_until(server.is_serving, 600)
    (refusing := tmp_path / "refuse-0").touch()
    for value in (ts.scatter(table, [0], 7), abs(table)):
        with pytest.raises(ts.Error, match="cuda:0 could not run this call") as failure:
            c.put("table", value)
        assert failure.value.reason == "DEVICE_ERROR"
    refusing.unlink()
    assert not any(device.fault for device in c.info().devices)
    assert server.is_serving()
    assert_same(c.run(abs(table)), X)


def test_the_log_says_how_to_use_the_gpu(server):
    assert server.client.put("x", X).device == "cpu"
    assert "--device cuda" in server.log()


def test_a_call_that_meets_a_fault_is_retried_elsewhere(tmp_path):
    with Server("--device", "cuda", env=emulated_environment(2, tmp_path)) as server:
        c = server.client
        chosen = c.explain(ts.topk(X, 1)).device
        (tmp_path / chosen[-1]).touch()
        assert_same(c.run(ts.gather(X, [2, 0, 1])), X[[2, 0, 1]])
        assert [device.name for device in c.info().devices if device.fault] == [chosen]
        with pytest.raises(ts.FailedPrecondition, match="no cpu"):
            c.run(ts.topk(X, 1), device="cpu")


@pytest.mark.parametrize(("cards", "words"), [(0, "nvidia-smi"), (1, "the usable GPUs are cuda:0")])
def test_an_absent_gpu_is_refused_at_start(tmp_path, cards, words):
    flags = ["serve", "--listen", "127.0.0.1:0", "--device", "cuda:1"]
    env = os.environ | emulated_environment(cards, tmp_path)
    done = subprocess.run([*COMMAND, *flags], env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert words in done.stderr
