import json
import os
import pty
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsift as ts
from tensorsift.v1 import service_pb2 as pb
from tests.support.metrics import growth, scrape, total
from tests.support.servers import COMMAND, Server, wait_until

MIB = 1 << 20


@pytest.fixture(scope="module")
def watched():
    with Server("--device", "cpu", "--memory", "256MiB", "--metrics-listen", "127.0.0.1:0") as server:
        yield server


def slow_upload(server, request_id, seconds=1.1):
    def messages():
        yield pb.RunStreamRequest(header=pb.RunRequest(request_id=request_id))
        time.sleep(seconds)

    list(server.stub.RunStream(messages()))


def slow_lines(server, request_id):
    lines = map(json.loads, server.log().splitlines())
    return [line for line in lines if line.get("request_id") == request_id]


def test_calls_are_counted_by_their_main_op(watched):
    c = watched.client

    def calls():
        table = c.put("table", np.ones((8, 4), np.float32))
        c.run(ts.gather(table, ts.topk(ts.score(table, np.ones(4, np.float32)), 2)[1]))
        for _ in range(3):
            c.run(ts.nonzero(table > 0))
        c.get("table")
        c.delete("table")

    grew = growth(watched, calls)
    ops = ["put", "score", "nonzero", "get", "delete"]
    assert [grew("tensorsift_call_seconds_count", op=op, device="cpu") for op in ops] == [1, 1, 3, 1, 1]
    assert grew("tensorsift_call_seconds_count") == 7
    assert grew("tensorsift_errors_total") == 0
    assert grew("tensorsift_phase_seconds_total") == pytest.approx(grew("tensorsift_call_seconds_sum"))


def test_bytes_memory_and_queue_wait(watched):
    c = watched.client
    grew = growth(watched, lambda: c.put("large", np.ones(40 * MIB, np.uint8)))
    assert 40 * MIB < grew("tensorsift_received_bytes_total") < 41 * MIB
    assert grew("tensorsift_memory_bytes", device="cpu", use="stored") == 40 * MIB
    assert grew("tensorsift_stored_tensors") == 1
    for size in (MIB // 2, 40 * MIB):
        c.run(c["large"][:size] > 0)  # From this, the client knows which method fits.
        grew = growth(watched, lambda size=size: c.run(c["large"][:size] > 0))
        assert size < grew("tensorsift_sent_bytes_total") < size + MIB
        assert grew("tensorsift_queue_seconds_count", device="cpu") == grew("tensorsift_call_seconds_count")
    assert total(scrape(watched), "tensorsift_memory_limit_bytes", device="cpu") == 256 * MIB
    c.delete("large")


def test_errors_are_counted_and_labels_hold_no_text_of_a_caller(watched):
    c = watched.client

    def calls():
        c.put("private-name", [1, 2])
        with pytest.raises(ts.NotFound):
            c.get("private-absent")
        with pytest.raises(ts.InvalidArgument):
            c.run(ts.nonzero([1]), device="private-device")
        with pytest.raises(ts.InvalidArgument):
            c.run(ts.gather(c["private-name"], [2]))
        slow_upload(watched, "private-id", 0)

    grew = growth(watched, calls)
    assert grew("tensorsift_errors_total") == 3
    assert grew("tensorsift_errors_total", op="get", code="NOT_FOUND", reason="NO_SUCH_TENSOR") == 1
    assert grew("tensorsift_errors_total", op="gather", device="cpu", reason="INDEX_OUT_OF_BOUNDS") == 1
    assert "private" not in scrape(watched)


def test_an_abandoned_call_is_counted(watched):
    watched.client.put("unread", np.ones(40 * MIB, np.uint8))
    header = pb.RunRequest(outputs=[{"stored": "unread"}])
    download = watched.stub.RunStream(iter([pb.RunStreamRequest(header=header)]))
    next(download)
    download.cancel()
    # The server learns of it either as a cancellation or as a write that fails.
    wait_until(
        lambda: total(scrape(watched), "tensorsift_errors_total", method="RunStream", device="cpu", op="get")
    )
    watched.client.delete("unread")


def test_a_slow_call_is_logged_with_where_its_time_went(watched):
    request_id = 'two\nlines "quoted"'
    slow_upload(watched, request_id)
    slow_upload(watched, "quick", 0)
    (line,) = slow_lines(watched, request_id)
    assert (line["level"], line["method"], line["code"]) == ("WARNING", "RunStream", "OK")
    assert line["phases"]["receive"] >= 1
    assert sum(line["phases"].values()) == pytest.approx(line["seconds"], abs=0.001)
    assert not slow_lines(watched, "quick")


def test_a_burst_of_slow_calls_does_not_flood_the_log(serve):
    server = serve("--memory", "8GiB")  # A small budget would end paused uploads to make room for others.
    with ThreadPoolExecutor(40) as threads:
        list(threads.map(lambda _: slow_upload(server, "burst"), range(40)))
    assert 1 <= len(slow_lines(server, "burst")) < 40


def test_sync_time_and_the_disk(watched, tmp_path):
    with Server("--device", "cpu", "--data-dir", tmp_path, "--metrics-listen", "127.0.0.1:0") as durable:
        grew = growth(durable, lambda: durable.client.get(durable.client.put("x", [1]).name))
        assert grew("tensorsift_sync_seconds_count") == 1
        assert total(scrape(durable), "tensorsift_disk_free_bytes") > 0
    assert total(scrape(watched), "tensorsift_sync_seconds_count") == 0


def test_a_terminal_gets_plain_lines():
    ours, theirs = pty.openpty()
    command = [*COMMAND, "serve", "--child", "--device", "cpu", "--listen", "127.0.0.1:0"]
    subprocess.run(command, input=b"", stderr=theirs, check=True)
    os.close(theirs)
    with open(ours, errors="replace") as terminal:
        assert re.match(r"\d{4}-\d\d-\d\d [\d:,]+ INFO \w", terminal.readline())


def test_a_taken_metrics_port_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        command = [*COMMAND, "serve", "--child", "--listen", "127.0.0.1:0", "--metrics-listen", address]
        ended = subprocess.run(command, input="", capture_output=True, text=True)
    assert ended.returncode == 1
    assert ended.stderr.splitlines()[-1].startswith(f"Error: cannot serve metrics on {address}")
