"""Two-phase commits, as a shard makes them."""

import asyncio
import shutil

import numpy as np
import pytest

import tensorsift as ts
from tensorsift_kernels.backend import Reduce
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.patch import scattered, to_patch
from tensorsift_server.store.journal import Commit, MemoryJournal, Receipt
from tensorsift_server.store.store import Change, Store
from tests.service.faults.states import local_pool, local_store, recovered, same_state, snapshot_of

RECEIPT = Receipt(bytes(range(16)), b"reply")
ROWS = np.arange(40_000).reshape(-1, 4)


async def prepare(store):
    """Commit three tensors, then prepare a patch, a replacement, a new name, a delete and a note."""
    host = local_pool().host
    cx = Context(host.backend, host.memory, host.memory)

    def whole(name, array):
        return Change(name, cx.upload(array), host, None, store.catalogue.find(name))

    await store.restore(local_pool())
    first = await store.prepare(whole(name, ROWS) for name in ("patched", "replaced", "deleted"))
    await store.commit(Commit(*first, [], None, {"old": b"1"}))
    old = store.catalogue.get("patched")
    patch = to_patch(
        cx, scattered(cx, old.view, np.array([2]), cx.upload(-ROWS[:1]), Reduce.REPLACE), old.view
    )
    changes = [Change("patched", patch, host, None, old), whole("replaced", ROWS + 1), whole("new", ROWS[0])]
    commit = Commit(*await store.prepare(changes), ["deleted"], RECEIPT, {"old": None, "new": b"\xff"})
    before = snapshot_of(store)
    await store.prepare_txn("t1", commit)
    assert same_state(snapshot_of(store), before)
    arrays = {
        "patched": np.concatenate([ROWS[:2], -ROWS[:1], ROWS[3:]]),
        "replaced": ROWS + 1,
        "new": ROWS[0],
    }
    return before, {entry.name: (entry.info(), arrays[entry.name]) for entry in commit.entries}


async def check_decided(store, is_committed, states):
    assert store.prepared_txns() == []
    assert same_state(snapshot_of(store), states[is_committed])
    assert store.journal.notes == ({"new": b"\xff"} if is_committed else {"old": b"1"})
    assert await store.journal.find_receipt(RECEIPT.key) == (RECEIPT.reply if is_committed else None)


async def prepare_and_decide(store, is_committed):
    states = await prepare(store)
    assert store.prepared_txns() == ["t1"]
    for _ in range(2):
        await (store.commit_txn if is_committed else store.abort_txn)("t1")
    await check_decided(store, is_committed, states)
    return states


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_prepared_transaction_waits_for_its_decision(tmp_path, is_committed):
    with local_store(tmp_path) as store:
        states = asyncio.run(prepare_and_decide(store, is_committed))
    assert len(list(tmp_path.glob("tensors/*"))) == (2 if is_committed else 3)
    assert same_state(recovered(tmp_path), states[is_committed])


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_prepared_transaction_waits_without_a_data_folder_too(is_committed):
    asyncio.run(prepare_and_decide(Store(MemoryJournal(), local_pool().host.memory), is_committed))


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_restart_can_commit_or_abort_a_prepared_transaction(tmp_path, is_committed):
    with local_store(tmp_path / "live") as store:
        states = asyncio.run(prepare(store))
        crashed = shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    with pytest.raises(ts.FailedPrecondition, match="commits to settle"):
        recovered(crashed)

    async def restart(store):
        assert store.prepared_txns() == ["t1"]
        await (store.commit_txn if is_committed else store.abort_txn)("t1")
        await store.restore(local_pool())
        await check_decided(store, is_committed, states)

    with local_store(crashed) as store:
        asyncio.run(restart(store))
    assert same_state(recovered(crashed), states[is_committed])
