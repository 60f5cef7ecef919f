"""What survives a restart, and the cost of durability in disk writes, space and waiting."""

import asyncio
import contextlib
import time

import numpy as np
import psutil
import pytest

import tensorsift as ts
from tensorsift_server.store.disk.data_dir import DataDir
from tensorsift_server.store.disk.database import Database
from tensorsift_server.store.disk.journal import DiskJournal
from tensorsift_server.store.journal import Commit, Receipt
from tensorsift_server.store.receipts import RECEIPT_SECONDS
from tests.service.faults.states import local_pool, local_store, recovered, request_of, served
from tests.support.arrays import assert_same
from tests.support.in_process import InProcess
from tests.support.servers import error_of, wait_until


def folder_bytes(folder):
    total = 0
    for path in set(folder.rglob("*")) - {folder / "reserve"}:
        with contextlib.suppress(FileNotFoundError):  # A checkpoint has just removed it.
            total += path.stat().st_size
    return total


def test_without_a_folder_the_log_says_so(start):
    server = start(None)
    assert "tensors live in memory only" in server.log()
    assert not server.client.info().durable


def test_expiry_runs_on_while_the_server_is_down(start, tmp_path):
    with start(tmp_path) as server:
        server.client.put("kept", [1], ttl=1000)
        server.client.put("brief", np.ones(100_000), ttl=0.3)
    time.sleep(0.3)
    assert list(served(start(tmp_path))) == ["kept"]
    assert not list(tmp_path.glob("tensors/*"))


def test_a_request_id_is_still_known(start, tmp_path):
    with start(tmp_path) as server:
        c = server.client
        etag = c.put("log", [0]).etag
        longer = ts.concat([c["log"], [1]])
        guarded, with_output = (
            request_of(store={"log": longer}, etags={"log": etag}),
            request_of(longer, store={"log": longer}),
        )
        reply = server.stub.Run(guarded)
        server.stub.Run(with_output)
    server = start(tmp_path)
    assert server.stub.Run(guarded) == reply
    assert isinstance(error_of(server.stub.Run, with_output), ts.AlreadyApplied)
    assert server.client.get("log").tolist() == [0, 1, 1]


def test_a_request_id_is_kept_for_an_hour(tmp_path, monkeypatch):
    async def run(store):
        journal, clocks = store.journal, (time.time, time.monotonic)
        await store.restore(local_pool())
        found, receipt = [], Receipt(bytes(range(16)), b"reply")
        for hours in (0.9, 1.8, 2.0):
            with monkeypatch.context() as later:
                for clock in clocks:
                    later.setattr(
                        time, clock.__name__, lambda now=clock, by=hours: now() + by * RECEIPT_SECONDS
                    )
                if not found:
                    await store.commit(Commit([], {}, [], receipt))
                await journal.maintain()
                found.append(await journal.find_receipt(receipt.key))
        return found

    with local_store(tmp_path) as store:
        assert asyncio.run(run(store)) == [b"reply", b"reply", None]


@pytest.mark.skipif(
    not hasattr(psutil.Process, "io_counters"), reason="the system does not count a process's I/O"
)
def test_an_update_writes_about_its_own_size(start, tmp_path, rng, full):
    server, shape, updates = start(tmp_path, "--memory", "3GiB"), (1 << (18 if full else 13), 1024), 10
    c, rows = server.client, np.ones((100, 1024), np.float32)
    c.put("table", ts.full(shape, 0, "float32"))
    written = psutil.Process(server.pid).io_counters().write_chars
    for _ in range(updates):
        c.put("table", ts.scatter(c["table"], rng.choice(shape[0], 100, replace=False), rows))
    written = psutil.Process(server.pid).io_counters().write_chars - written
    assert 1 < written / (updates * rows.nbytes) < 2.3  # Once to SQLite's log, and once to the database.
    c.delete("table")


def test_checkpoints_bound_the_folder_and_an_idle_one_shrinks(start, tmp_path, rng):
    table, largest = np.zeros((1024, 256), np.int32), 0
    with start(tmp_path) as server:
        c = server.client
        c.put("table", table)
        for number in range(150):  # The patches total 37 times the table.
            at = rng.choice(len(table), 250, replace=False)
            table[at] = number
            c.put("table", ts.scatter(c["table"], at, table[at]))
            largest = max(largest, folder_bytes(tmp_path))
        assert largest < 4.5 * table.nbytes + (5 << 20)  # The 5 MiB are for SQLite's log.
        c.run(store={str(number): ts.full((60_000,), 1, "uint8") for number in range(300)})
        c.run(delete=map(str, range(300)))
        wait_until(lambda: (tmp_path / "catalogue.db").stat().st_size < 8 << 20)
    assert np.array_equal(start(tmp_path).client.get("table"), table)


def test_a_shortened_table_restarts_as_it_was_and_frees_its_space(start, tmp_path):
    table = np.arange(3 << 20, dtype="i4").reshape(-1, 256)
    with start(tmp_path) as server:
        c = server.client
        t = c.put("t", table)
        c.put("t", ts.concat([ts.scatter(t, [3, 9000, 11_000], -1), table[:2000]]))
        c.put("t", ts.concat([t.reshape(-1)[: 9000 * 256 + 5], ts.full(7, -2, "int32")]))  # It cuts a row.
    table[[3, 9000]] = -1
    expected = np.concatenate([table.reshape(-1)[: 9000 * 256 + 5], np.full(7, -2, "i4")])
    with start(tmp_path) as server:
        c = server.client
        assert np.array_equal(c.get("t"), expected)
        c.put("t", c["t"][:400_000])
        wait_until(lambda: folder_bytes(tmp_path / "tensors") == 1_600_000)
    assert np.array_equal(start(tmp_path).client.get("t"), expected[:400_000])


def test_a_table_that_is_shortened_during_its_checkpoint_restarts_as_it_was(tmp_path):
    table = np.arange(2 << 20, dtype="i4").reshape(-1, 1024)

    async def run(local, t):
        await local.store.restore(local.pool)
        await local.run(store={"t": table})
        checkpoints = local.store.journal._checkpoints
        read = checkpoints._read

        async def shorten_and_read(*arguments):
            await local.run(store={"t": t[:600]})
            return await read(*arguments)

        checkpoints._read = shorten_and_read
        for _ in range(4):  # The last starts a checkpoint, which reads 2 MiB at a time.
            await local.run(store={"t": ts.scatter(t, np.arange(700), t[:700])})
        (running,) = checkpoints._running.values()
        await running
        await local.run(store={"t": ts.concat([t, -table[:300]])})

    with contextlib.closing(DiskJournal(tmp_path)) as journal:
        asyncio.run(run(InProcess(journal=journal), ts.Value("t")))
    assert_same(recovered(tmp_path)["t"].array, np.concatenate([table[:600], -table[:300]]))


def test_a_table_that_grew_to_fill_the_budget_fits_it_again(start, tmp_path):
    flags = ("--memory", "133MiB")  # A new tensor of 130 MiB is charged 136.
    with start(tmp_path, *flags) as server:
        c = server.client
        c.put("table", ts.full((123, 1 << 20), 1, "uint8"))
        for _ in range(7):
            c.put("table", ts.concat([c["table"], ts.full((1, 1 << 20), 2, "uint8")]))
    c = start(tmp_path, *flags).client
    assert c.run(c["table"][122:124, -1]).tolist() == [1, 2]
    c.delete("table")


def test_writers_of_different_names_share_a_sync(start, disk):
    server, writers = start(disk), 32
    disk.controls.sync_microseconds, syncs = 200_000, disk.controls.syncs
    for call in [server.stub.Run.future(request_of(store={str(name): [name]})) for name in range(writers)]:
        call.result()
    assert 0 < disk.controls.syncs - syncs <= writers // 4


@pytest.mark.parametrize("size", [10, 100_000], ids=["database", "file"])
def test_reads_go_on_while_a_write_waits_for_the_disk(start, disk, size):
    server = start(disk)
    c = server.client
    c.put("x", np.zeros(size))
    disk.controls.sync_microseconds, calls = 600_000_000, disk.controls.calls
    write = server.stub.Run.future(request_of(store={"x": np.ones(size)}))
    wait_until(lambda: disk.controls.calls > calls)
    for _ in range(20):
        assert not c.get("x", timeout=30).any()
    assert not write.done()


def test_calls_go_on_during_a_checkpoint(start, disk):
    table, rows = np.zeros((64, 1024)), np.arange(30)
    with start(disk) as server:
        c = server.client
        c.put("table", table)
        (first,) = disk.path.glob("tensors/*")
        disk.controls.file_sync_microseconds = 600_000_000
        for number in range(1, 4):
            table[rows] = number
            c.put("table", ts.scatter(c["table"], rows, table[rows]))
        wait_until(lambda: len(list(disk.path.glob("tensors/*"))) == 2)
        assert np.array_equal(c.get("table"), table)
        c.put("table", ts.scatter(c["table"], rows, table[rows]))
        # The chain's replay cost is now three times the table's size, so only this table's writers wait.
        overdue = server.stub.Run.future(request_of(store={"table": ts.scatter(c["table"], [0], table[:1])}))
        c.put("other", [1])
        assert np.array_equal(c.get("table"), table)
        assert first.exists()
        assert not overdue.done()


@pytest.mark.parametrize("turns", [0, 1, 2], ids=["not begun", "waiting", "running"])
def test_a_write_that_meets_the_folders_closing_is_answered_truly(tmp_path, turns):
    async def write_and_close():
        with contextlib.closing(DataDir(tmp_path)) as data_dir:
            database = Database(data_dir)
            insert = "INSERT INTO notes VALUES ('key', 'value')"
            write = asyncio.create_task(database.write(lambda db: db.execute(insert).rowcount))
            for _ in range(turns):
                await asyncio.sleep(0)
            database.close()
            calls = asyncio.gather(write, database.read(repr), database.write(repr), return_exceptions=True)
            return await asyncio.wait_for(calls, 10)

    outcomes = [getattr(outcome, "reason", outcome) for outcome in asyncio.run(write_and_close())]
    is_written = turns == 2
    assert outcomes == [1 if is_written else "DISK_FAILED", "DISK_FAILED", "DISK_FAILED"]
    with (
        contextlib.closing(DataDir(tmp_path)) as data_dir,
        contextlib.closing(Database(data_dir)) as database,
    ):
        assert database.connection.execute("SELECT count(*) FROM notes").fetchone() == (is_written,)
