"""Each system call that a commit makes on the disk fails in turn, and then the power is cut."""

import errno
import itertools

import grpc
import numpy as np
import pytest

import tensorsift as ts
from tensorsift._shared.status import from_rpc
from tests.service.faults.disk import FOREVER, Disk, Kind
from tests.service.faults.forking import StartFailed
from tests.service.faults.states import Ledger, after_crashes, recovered, same_array, same_state, served
from tests.support.servers import error_of, wait_until

FAILURES = {"once": (1, errno.EIO), "from-then-on": (FOREVER, errno.EIO), "full": (FOREVER, errno.ENOSPC)}
QUICK = [("replace", "once"), ("update", "from-then-on")]


def pytest_generate_tests(metafunc):
    if "step" in metafunc.fixturenames:
        cases = itertools.product(Ledger.STEPS, FAILURES) if metafunc.config.getoption("full") else QUICK
        metafunc.parametrize(("step", "failure"), list(cases))


def attempt(ledger, server):
    """Send the pending step, and return its error's reason, or None if it succeeded."""
    try:
        return ledger.send(server)
    except grpc.RpcError as failure:
        return from_rpc(failure).reason


def test_each_call_of_a_commit_fails_in_turn(start, disk, rng, step, failure):
    for nth in itertools.count():
        # A new server has an empty log and short chains, so the calls are the same each time.
        with start(disk) as server:
            ledger = Ledger(f"{nth}/", nth, updated=2)
            server.client.run(delete=[handle.name for handle in server.client.list()])
            ledger.step(server, "toggle")
            ledger.propose(server.client, step)
            disk.fail(nth, *FAILURES[failure])
            reason = attempt(ledger, server)
            if not disk.heal():
                break
            assert reason in (None, "DISK_FULL", "DISK_FAILED", "WRITE_IN_DOUBT")
            assert reason != "WRITE_IN_DOUBT" or failure != "once"
            ledger.check(served(server))
            for found in after_crashes(disk, rng):
                ledger.check(found, may_have_pending=reason == "WRITE_IN_DOUBT")
            if reason:
                ledger.send(server)
            ledger.step(server, "append")
        disk.lose_power()
        ledger.check(recovered(disk.copy_after_power_loss(disk.path.with_name("copy"))))
    assert {Kind.WRITE, Kind.SYNC} <= set(disk.failed)
    print(f"{nth} calls failed in turn")


@pytest.mark.parametrize("failure", ["once", "from-then-on"])
def test_each_call_of_a_checkpoint_fails_in_turn(start, disk, rng, full, failure):
    table, rows = rng.integers(1000, size=(300, 128)), np.arange(120)
    for nth in itertools.count(0, 1 if full else 25):
        with start(disk) as server:
            c = server.client
            c.put("t", table)
            for _ in range(3):
                c.put("t", ts.scatter(c["t"], rows, table[rows]))
            (first_file,) = list(disk.path.glob("tensors/*"))
            ledger = Ledger("t", 0)
            ledger.state = served(server)
            disk.fail(nth, *FAILURES[failure])
            ledger.expect({"t": (ts.scatter(c["t"], [0], table[:1]), table)})  # This starts the checkpoint.
            reason = attempt(ledger, server)
            controls = disk.controls
            wait_until(lambda: controls.calls > controls.fail_from or not first_file.exists())  # noqa: B023
            server.stop()
        has_failed = disk.heal()
        for found in after_crashes(disk, rng):
            ledger.check(found, may_have_pending=reason == "WRITE_IN_DOUBT")
        if not has_failed:
            break
    print(f"{nth} calls failed in turn")


def test_each_call_of_a_first_start_fails_in_turn(start, disk, rng, full, tmp_path):
    failed = set()
    for nth in itertools.count(0, 1 if full else 12):
        (tmp_path / str(nth)).mkdir()
        disk = Disk(tmp_path / str(nth))
        disk.fail(nth, FOREVER, errno.EIO)
        try:
            start(disk).close()
            break
        except StartFailed as failure:
            log = str(failure)
        assert "as a data folder" in log
        assert all(found == {} for found in after_crashes(disk, rng))
        failed.add(disk.failed[0])
    assert not full or {Kind.WRITE, Kind.SYNC, Kind.RENAME} <= failed
    print(f"{nth} calls failed in turn")


def test_nothing_is_built_on_pages_that_a_failed_sync_dropped(start, disk):
    ledger = Ledger("", 0)
    with start(disk) as server:
        ledger.step(server)
        ledger.propose(server.client, "update")
        disk.fail(0, FOREVER, errno.EIO, [Kind.SYNC])
        assert attempt(ledger, server) == "WRITE_IN_DOUBT"
        ledger.check(served(server))
    disk.heal()
    with start(disk) as server:
        ledger.send(server)
        ledger.step(server, "update")
    disk.lose_power()
    ledger.check(served(start(disk)))


def test_a_commit_in_doubt_keeps_its_files(start, disk):
    ledger = Ledger("", 0)
    with start(disk) as server:
        ledger.step(server)
        ledger.step(server, "replace")
        calls = disk.controls.calls
        ledger.step(server, "replace")
        last_sync = disk.controls.calls - calls - 3  # The count of commits and an unlink follow it.
        ledger.propose(server.client, "replace")
        disk.fail(last_sync, FOREVER, errno.EIO, [Kind.SYNC, Kind.WRITE])
        assert attempt(ledger, server) == "WRITE_IN_DOUBT"
    disk.heal()
    assert ledger.check(served(start(disk)), may_have_pending=True)


@pytest.mark.parametrize("size", [1 << 20, 60_000], ids=["files", "database"])
@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EDQUOT], ids=["disk", "quota"])
def test_a_full_disk_refuses_writes_and_lets_deletes_make_room(start, disk, size, error):
    disk.controls.error_when_full = error
    disk.controls.capacity, value = 14 << 20, np.arange(size, dtype=np.uint32).astype(np.uint8)
    with start(disk) as server:
        c = server.client
        for count, nbytes in enumerate((size, 100)):  # The small ones take the last bytes.
            with pytest.raises(ts.ResourceExhausted, match="disk is full") as refusal:  # noqa: PT012
                for number in range(1000):
                    c.put(f"{count}/{number}", value[:nbytes])
        assert (refusal.value.reason, refusal.value.retry_after) == ("DISK_FULL", None)
        before, first = served(server), c["0/0"]
        with pytest.raises(ts.ResourceExhausted):
            c.run(store={"0/0": ts.concat([first, first]), "new": value}, delete=["0/1"])
        assert same_state(served(server), before)
        assert same_array(before["0/0"].array, value)
    with start(disk) as server:
        c = server.client
        assert same_state(served(server), before)
        c.run(delete=[handle.name for handle in c.list("0/")][1:])
        c.put("new", value)
        before = served(server)
    disk.lose_power()
    assert same_state(served(start(disk)), before)


def test_a_write_that_does_not_fit_fails_alone(start, disk):
    server, ledger = start(disk), Ledger("a/", 0)
    ledger.step(server)
    large = Ledger("b/", 1, rows=2000, updated=1800)
    large.step(server)
    disk.controls.capacity = sum(path.stat().st_size for path in disk.path.rglob("*")) + (400 << 10)
    disk.controls.sync_microseconds = 30_000
    large.propose(server.client, "update")
    calls = [server.stub.Run.future(large.pending) for _ in range(3)]
    for _ in range(3):
        ledger.step(server, "update")
    assert {error_of(call.result).reason for call in calls} == {"DISK_FULL"}
    found = served(server)
    assert not ledger.check(found)
    assert not large.check(found)
