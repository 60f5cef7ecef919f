"""The table of receipts, and its expiry in both journals."""

import asyncio
import contextlib
import sqlite3
import time

import pytest

import tensorsift as ts
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.store import receipts
from tensorsift_server.store.disk.journal import DiskJournal
from tensorsift_server.store.journal import Commit, MemoryJournal, Receipt
from tensorsift_server.store.receipts import EXPIRED_AT_ONCE, RECEIPT_SECONDS
from tensorsift_server.store.store import Store

NOW = 1e9
EXPIRED, LIVE, FUTURE = NOW - RECEIPT_SECONDS - 1, NOW - RECEIPT_SECONDS + 1, NOW + 10**6


@pytest.fixture
def db():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(receipts.CREATE_TABLE)
        yield connection


def key_of(number):
    return number.to_bytes(16, "little")


def fill(db, times):
    for number, made in enumerate(times):
        receipts.insert(db, key_of(number), b"reply", made)


@contextlib.asynccontextmanager
async def restored_store(journal):
    with contextlib.closing(DevicePool(["cpu"], 1 << 20)) as pool, contextlib.closing(journal):
        store = Store(journal, pool.host.memory)
        await store.restore(pool)
        yield store


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ([], []),
        ([LIVE, NOW], [0, 1]),
        ([EXPIRED, EXPIRED, LIVE], [2]),
        ([EXPIRED], []),
        ([FUTURE, EXPIRED, LIVE], [0, 2]),
    ],
)
def test_only_receipts_older_than_an_hour_expire(db, times, kept):
    fill(db, times)
    assert receipts.has_expired(db, NOW) == (len(kept) < len(times))
    assert receipts.delete_expired(db, NOW) == len(times) - len(kept)
    assert [number for number in range(len(times)) if receipts.find(db, key_of(number))] == kept


def test_a_backlog_expires_in_bounded_batches(db):
    fill(db, [EXPIRED] * (EXPIRED_AT_ONCE + 5) + [LIVE])
    assert [receipts.delete_expired(db, NOW) for _ in range(3)] == [EXPIRED_AT_ONCE, 5, 0]


def test_expiry_does_not_scan_live_receipts(db):
    """A server without a data folder runs it on the event loop, every second."""
    fill(db, [EXPIRED] * 3 + [LIVE] * 5000)
    instructions = []
    db.set_progress_handler(lambda: instructions.append(1), 1)
    assert receipts.delete_expired(db, NOW) == 3
    assert len(instructions) < 1000


@pytest.mark.parametrize("durable", [True, False], ids=["on-disk", "in-memory"])
def test_a_journal_keeps_each_receipt_for_its_own_hour(tmp_path, monkeypatch, durable):
    hours = 0
    for clock in time.time, time.monotonic:
        monkeypatch.setattr(time, clock.__name__, lambda clock=clock: clock() + hours * RECEIPT_SECONDS)

    async def run():
        nonlocal hours
        async with restored_store(DiskJournal(tmp_path) if durable else MemoryJournal()) as store:
            found = []
            for number in range(3):
                await store.commit(Commit([], {}, [], Receipt(key_of(number), b"%d" % number)))
                hours += 0.6
                await store.maintain()
                found.append([await store.journal.find_receipt(key_of(key)) for key in range(3)])
            return found

    assert asyncio.run(run()) == [[b"0", None, None], [None, b"1", None], [None, None, b"2"]]


@pytest.mark.parametrize("damaged", [None, b"not the reply"])
def test_a_damaged_receipt_is_not_mistaken_for_an_absent_one(tmp_path, damaged):
    async def commit():
        async with restored_store(DiskJournal(tmp_path)) as store:
            await store.commit(Commit([], {}, [], Receipt(key_of(1), b"reply")))

    async def find():
        async with restored_store(DiskJournal(tmp_path)) as store:
            await store.journal.find_receipt(key_of(1))

    asyncio.run(commit())
    with contextlib.closing(sqlite3.connect(tmp_path / "catalogue.db")) as db, db:
        db.execute("UPDATE receipts SET reply = ?", (damaged,))
    with pytest.raises(ts.DataLoss, match="its reply is damaged"):
        asyncio.run(find())
