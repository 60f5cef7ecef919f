"""Each step between a commit's sync and its publication fails in turn."""

import os
import shutil

import numpy as np
import platformdirs
import pytest

import tensorsift as ts
from tests.service.faults.states import Ledger, request_of, served
from tests.support.arrays import assert_same
from tests.support.injection import STEPS
from tests.support.servers import Server, error_of


def with_failing_commit(start, tmp_path, step, when):
    """A server whose last commit hit the failure. That commit adds, appends, replaces and deletes."""
    switch = tmp_path / "switch"
    server, ledger = start(tmp_path / "data", injected=[step, when, str(switch)]), Ledger("a/", 0)
    for kind in ("replace", "toggle", "append"):  # The append leaves room for the next.
        ledger.step(server, kind)
    c, old = server.client, {name: stored.array for name, stored in ledger.state.items()}
    c.put("other", [1])
    added = old["a/table"] + (np.arange(len(old["a/table"])) == 3)[:, None].astype("i4")
    writes = {
        "a/table": (ts.scatter(c["a/table"], [3], 1, reduce="add"), added),
        "a/log": (ts.concat([c["a/log"], [5]]), np.append(old["a/log"], np.int32(5))),
        "a/total": (np.int32([9]), np.int32([9])),
    }
    ledger.expect(writes, ["a/extra"])
    switch.touch()
    ledger.send(server)
    assert switch.stat().st_size
    return server, ledger, switch


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("step", STEPS)
def test_more_writes_and_a_restart_leave_just_what_was_acknowledged(start, tmp_path, step, when):
    server, ledger, switch = with_failing_commit(start, tmp_path, step, when)
    c = server.client
    for name in ("a/table", "a/log", "a/total", "a/extra"):
        for request in request_of(c[name]), request_of(store={name: [0]}), request_of(delete=[name]):
            assert error_of(server.stub.Run, request).reason == "COMMIT_PENDING"
    assert c.get("other").tolist() == [1]
    switch.unlink()
    c.get("a/table")  # The SDK retries until the commit is applied.
    ledger.check(served(server))
    request, reply = ledger.last
    assert server.stub.Run(request) == reply
    for kind in ("update", "append", "toggle", "update"):
        ledger.step(server, kind)
    server.close()
    ledger.check(served(start(tmp_path / "data")))


@pytest.mark.parametrize("step", STEPS)
def test_a_server_that_dies_with_a_pending_commit_has_it_after_a_restart(start, tmp_path, step):
    server, ledger, _ = with_failing_commit(start, tmp_path, step, "after")
    server.close()
    with start(tmp_path / "data") as server:
        ledger.check(served(server))
        ledger.step(server, "update")
    ledger.check(served(start(tmp_path / "data")))


def test_a_kernel_that_cannot_be_loaded_refuses_the_write_before_its_sync(start, tmp_path):
    warm = os.environ.get("TENSORSIFT_CACHE_DIR") or platformdirs.user_cache_dir("tensorsift")
    cache, table = shutil.copytree(warm, tmp_path / "cache"), np.zeros((1000, 3), "f4")
    blocks = [path.with_name(path.name + ".draft") for path in cache.glob("*/*/ops.gather/*put_rows*")]
    assert blocks
    for block in blocks:  # A folder in the way stops even root from caching the kernel again.
        block.with_suffix("").unlink()
        block.mkdir()
    flags = "--device", "cpu", "--data-dir", tmp_path / "data"
    with Server(*flags, env={"TENSORSIFT_CACHE_DIR": str(cache)}) as server:
        t = server.client.put("t", table)
        append = request_of(store={"t": ts.concat([t, [[7, 7, 7]]])})
        assert not error_of(server.stub.Run, append).reason.startswith(("COMMIT", "WRITE"))
        for block in blocks:
            block.rmdir()
        server.client.put("t", ts.scatter(t, [0], 1))
    table[0] = 1
    assert_same(start(tmp_path / "data").client.get("t"), table)
