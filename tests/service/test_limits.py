"""Budgets, queues, deadlines and shutdown."""

import subprocess
import sys

import numpy as np
import psutil
import pytest

import tensorsift as ts
from tensorsift._calls import _program
from tensorsift._shared.status import from_rpc
from tensorsift.v1 import service_pb2
from tensorsift_server.device.device import MAX_QUEUED
from tests.support.servers import wait_until

MIB = 1 << 20


def scan(c, queries):
    """A search that is one kernel call and needs little memory. A million queries take many minutes."""
    table = c.put("table", ts.full((1 << 18, 64), 1, "float32"))
    return ts.topk(ts.score(table, ts.full((queries, 64), 1, "float32")), 1, index_dtype="int32")[1]


def as_request(*outputs):
    program, fields = _program(outputs, None, (), None, None)
    return service_pb2.RunRequest.FromString(program.request(fields))


def test_a_full_server_refuses_and_can_still_delete(serve):
    server = serve("--memory", "64MiB")
    c = server.client
    stored = [c.put(f"big{n}", np.full(30 * MIB, n, "u1")) for n in range(2)]
    with pytest.raises(ts.ResourceExhausted, match="--memory") as caught:
        c.put("more", np.zeros(30 * MIB, "u1"))
    assert caught.value.retry_after is None
    with pytest.raises(ts.ResourceExhausted):
        [c.put(f"small{n}", ts.full(100_000, 0, "uint8")) for n in range(100)]
    assert [c.run(handle[-1]) for handle in stored] == [0, 1]
    c.delete("big0")
    assert c.put("more", np.zeros(20 * MIB, "u1")).shape == (20 * MIB,)


def test_a_tiny_request_for_a_huge_result_is_refused(c):
    huge = ts.full((10**6, 10**6), 1, "float32")
    sized_by_data = ts.where(ts.reshape(ts.nonzero(ts.full(10**6, 1, "bool")), (-1, 1)) > 0, huge[0], 0)
    for program in (huge, ts.where_grad(True, huge, (), huge)[0], sized_by_data):
        with pytest.raises(ts.ResourceExhausted) as caught:
            c.run(program, timeout=60)
        assert caught.value.retry_after is None


def test_refused_calls_leave_no_memory_behind(serve, full):
    server = serve("--memory", "64MiB")
    wait_until(server.is_serving, 280)
    bad, resident = ts.gather(np.zeros(MIB, "u1"), [0, 1, MIB]), []
    for number in range(calls := 2000 if full else 500):
        with pytest.raises(ts.InvalidArgument):
            server.client.run(bad)
        if number in (200, calls - 1):
            resident.append(server.resident_bytes())
    assert resident[1] < resident[0] + 16 * MIB
    assert server.used_bytes() < MIB


def test_a_deadline_stops_the_kernel(c, server):
    endless = scan(c, 1 << 20)
    idle = server.used_bytes()
    with pytest.raises(ts.DeadlineExceeded):
        c.run(endless, timeout=2)
    wait_until(lambda: server.used_bytes() <= idle + sum(sum(t.derived.values()) for t in c.list()), 20)


def test_a_full_queue_refuses_long_calls_and_passes_small_ones(serve):
    server = serve()
    endless = as_request(scan(server.client, 1 << 16))
    calls = [server.stub.Run.future(endless) for _ in range(MAX_QUEUED + 1)]
    (refused,) = wait_until(lambda: [call for call in calls if call.done()])
    error = from_rpc(refused)
    assert (type(error), error.reason) == (ts.ResourceExhausted, "QUEUE_FULL")
    assert error.retry_after > 0
    assert server.client.run(ts.topk([1, 3], 1))[1] == 1
    assert sum(call.done() for call in calls) == 1
    for call in calls:
        call.cancel()
    assert not server.client.run(scan(server.client, 1), timeout=60).any()


def test_sigterm_lets_a_running_call_finish(serve):
    server = serve()
    program, idle = as_request(scan(server.client, 4096)), server.used_bytes()
    call = server.stub.Run.future(program)
    wait_until(lambda: server.used_bytes() > idle + MIB or call.done())
    server.process.terminate()
    assert call.result().outputs[0].data == bytes(4 * 4096)
    assert server.process.wait(60) == 0
    server.check_log()


UPLOAD = """if True:
    import sys, numpy as np, tensorsift as ts
    from tests.support.servers import peak_resident_bytes as peak
    c, x = ts.connect(sys.argv[1]), np.arange(int(sys.argv[2]) << 17)
    before = peak()
    c.put("x", x)
    print(peak() - before)
"""
DOWNLOAD = """if True:
    import sys, numpy as np, tensorsift as ts
    from tests.support.servers import peak_resident_bytes as peak
    c = ts.connect(sys.argv[1])
    before = peak()
    back = c.get("x")
    print(peak() - before)
    assert (back.dtype, back.shape) == (np.int64, (int(sys.argv[2]) << 17,))
    for number, part in enumerate(back.reshape(-1, 1 << 20)):
        assert np.array_equal(part, np.arange(number << 20, (number + 1) << 20))
"""


@pytest.mark.skipif(sys.platform != "linux" or psutil.virtual_memory().total < 8 << 30, reason="needs 8 GiB")
def test_a_large_tensor_goes_up_and_comes_back_with_no_second_copy(serve, full):
    server, mebibytes = serve("--memory", "4GiB"), 3072 if full else 768
    before = server.resident_bytes()
    client_extra = sum(
        int(subprocess.check_output([sys.executable, "-c", script, server.address, str(mebibytes)]))
        for script in (UPLOAD, DOWNLOAD)
    )
    server_extra = server.peak_resident_bytes() - before
    shares = [extra / (mebibytes * MIB) for extra in (client_extra, server_extra)]
    print("extra memory: client {:.3f}, server {:.3f}".format(*shares))
    assert all(0.99 <= share <= 1.2 for share in shares)
