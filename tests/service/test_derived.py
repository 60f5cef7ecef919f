"""The ownership of derived structures, through a real `Store` and a structure that keeps row sums."""

import asyncio
import contextlib
import dataclasses
import threading

import numpy as np
import pytest

import tensorsift as ts
from tensorsift_kernels.backend import DeviceError, Reduce
from tensorsift_kernels.view import INT64
from tensorsift_server.device.allocator import Evictable
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.ir.dtypes import array_of
from tensorsift_server.ir.patch import appended, scattered, to_patch
from tensorsift_server.plan.program import Expiry, ReadWriteSet
from tensorsift_server.store.disk.journal import DiskJournal
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.journal import Commit, MemoryJournal
from tensorsift_server.store.store import Change, Store
from tests.support.in_process import in_event_loop
from tests.support.injection import STEPS, inject
from tests.support.servers import wait_until

BUDGET = 8 << 20
TABLE = np.arange(4000).reshape(1000, 4)


class RowSums(DerivedStructure):
    """The sum of each row of an int64 matrix. `before_update` lets a test fail or stall an update."""

    def __init__(self, entry, kind="row sums", before_update=lambda: None):
        device, view = entry.device, entry.view
        super().__init__(cx := Context(device.backend, Evictable(device.memory), device.memory), view)
        self.kind, self.updates, self._before_update = kind, 0, before_update
        self.memory, self._width = cx.empty(INT64, view.shape[:1]), view.shape[1]
        self.build(cx, view, view.nbytes)

    @staticmethod
    def bytes_for(view, backend):
        return view.shape[0] * INT64.size

    def build(self, cx, view, traffic):
        array_of(self.memory)[:], self.is_built = array_of(view).sum(1), True
        return True

    def tolist(self):
        return array_of(self.memory).tolist()

    def update(self, cx, view, patch):
        self._before_update()
        if (sums := self.memory) is None or view.shape[1:] != (self._width,):
            return False
        if view.shape[0] > sums.size:
            self.memory = cx.empty(INT64, view.shape[:1])
            array_of(self.memory)[: sums.size] = array_of(sums)
        array_of(self.memory)[patch.rows.positions] = array_of(view)[patch.rows.positions].sum(1)
        self.updates += 1
        return True


class Writer:
    """Writes to a store as a call does: under the name's lock, with `prepare` and then `commit`."""

    def __init__(self, store, device):
        self.store, self.device = store, device
        self.cx = Context(device.backend, device.memory, device.memory)

    def entry(self, name="t"):
        return self.store.catalogue.get(name)

    def attach(self, name="t", **options):
        """Returns the bytes that the structure takes. Only the entry refers to it."""
        structure = RowSums(self.entry(name), **options)
        assert self.store.attach_derived(self.entry(name), structure)
        self.device.memory.may_evict(structure)
        return structure.memory.buffer.capacity

    def fill_the_budget(self, but=0):
        """Take all the room but so many bytes, and give it back."""
        memory = self.device.memory
        memory.lease(1, sized=lambda _: memory.room() - but)

    def check_sums(self, updates):
        structure = self.entry().derived["row sums"]
        assert structure.tolist() == array_of(self.entry().view).sum(1).tolist()
        assert structure.updates == updates

    def lock(self, name):
        return self.store.lock(ReadWriteSet(frozenset(), frozenset([name])))

    async def write(self, make_value, name="t", expiry=None, commit=None):
        unlock = await self.lock(name)
        try:
            old = self.store.catalogue.find(name)
            changes = [Change(name, make_value(old), self.device, expiry, old)]
            await (commit or self.store.commit)(Commit(*await self.store.prepare(changes), [], None))
        finally:
            unlock()

    async def put(self, array, name="t", **options):
        await self.write(lambda _: self.cx.upload(array), name, **options)

    async def set_rows(self, rows, value, **options):
        """Rows past the end are appended."""

        def make_patch(old):
            cx, length, width = self.cx, old.view.shape[0], TABLE.shape[1]
            added = max(0, rows[-1] + 1 - length)
            longer = appended(cx, old.view, (length + added, width), cx.empty(INT64, (added, width)))
            values = cx.upload(np.full((len(rows), width), value))
            return to_patch(cx, scattered(cx, longer, np.array(rows), values, Reduce.REPLACE), old.view)

        await self.write(make_patch, **options)

    async def reshape(self, shape, **options):
        def make_patch(old):
            return to_patch(self.cx, old.view.reshaped(shape), old.view)

        await self.write(make_patch, **options)

    async def delete(self, name="t"):
        unlock = await self.lock(name)
        await self.store.commit(Commit([], {}, [name], None))
        unlock()


@contextlib.contextmanager
def open_writer(folder=None):
    with (
        contextlib.closing(DevicePool(["cpu"], BUDGET)) as pool,
        contextlib.closing(DiskJournal(folder) if folder else MemoryJournal()) as journal,
    ):
        store = Store(journal, pool.host.memory)
        asyncio.run(store.restore(pool))
        yield Writer(store, pool.host)


@pytest.fixture(params=["in-memory", "on-disk"])
def writer(request, tmp_path):
    """Its store holds `TABLE` as "t"."""
    with open_writer(tmp_path / "data" if request.param == "on-disk" else None) as opened:
        asyncio.run(opened.put(TABLE))
        yield opened


def raising(error_type, *arguments):
    def fail():
        raise error_type(*arguments)

    return fail


@in_event_loop
async def test_the_budget_counts_structures_until_it_needs_their_room(writer):
    memory = writer.device.memory
    await writer.put(TABLE, "u")
    used, retained = memory.used, memory.retained
    nbytes = writer.attach() + writer.attach(kind="other") + writer.attach("u")
    assert nbytes >= 3 * 8 * len(TABLE)
    assert (memory.used, memory.retained) == (used + nbytes, retained)
    assert list(writer.entry().derived) == ["row sums", "other"]

    structures = [*writer.entry().derived.values(), *writer.entry("u").derived.values()]
    with pytest.raises(ts.ResourceExhausted):
        writer.fill_the_budget(but=-1)  # Evicting them would not help.
    for kept in 3, 2, 0:
        writer.fill_the_budget(but=nbytes // 3 * kept)
        assert sum(structure.is_ready for structure in structures) == kept
        assert (memory.used - used, memory.derived) == (nbytes // 3 * kept,) * 2


@in_event_loop
async def test_a_structure_replaces_another_of_its_kind(writer):
    writer.attach()
    used = writer.device.memory.used
    writer.attach()
    assert (len(writer.entry().derived), writer.device.memory.used) == (1, used)


@pytest.mark.parametrize("inline", [True, False], ids=["on-the-loop", "on-a-worker"])
@in_event_loop
async def test_every_kind_of_patch_keeps_a_structure_in_step(writer, inline):
    await writer.set_rows([0], 0)  # Loads the kernel, which an inline job must not wait for.
    writer.device.runs_inline = inline
    writer.attach()
    first = writer.entry()
    await writer.set_rows([3, 7], -1)
    assert (writer.entry().lease, first.derived) == (first.lease, {})
    writer.check_sums(updates=1)

    await writer.set_rows([5, *range(1000, 1500)], 2)  # It outgrows its buffer.
    assert writer.entry().lease is not first.lease
    writer.check_sums(updates=2)

    parked = writer.store.latches.open_parked({"t": writer.entry().view})
    await writer.set_rows([9], 3)
    assert parked.images
    writer.check_sums(updates=3)


@in_event_loop
async def test_a_new_expiry_keeps_a_structure_and_does_not_wait_for_readers(writer):
    writer.attach()
    async with writer.store.read("t"):
        await writer.reshape(TABLE.shape, expiry=Expiry(ttl=3600))
    assert writer.entry().expires
    writer.check_sums(updates=0)
    await writer.set_rows([1], 1)
    writer.check_sums(updates=1)


@in_event_loop
async def test_a_structure_that_declines_a_patch_is_dropped(writer):
    used = writer.device.memory.used
    writer.attach()
    await writer.reshape((2000, 2))
    assert writer.entry().derived == {}
    wait_until(lambda: writer.device.memory.used == used, 10)  # The worker may still hold its job.


@pytest.mark.parametrize(
    "fail",
    [raising(ValueError), raising(ts.ResourceExhausted, "MEMORY_FULL", "no room"), raising(DeviceError)],
    ids=["bug", "no-memory", "device"],
)
@in_event_loop
async def test_a_failing_update_drops_only_its_structure(writer, fail, caplog):
    writer.attach(kind="failing", before_update=fail)
    writer.attach()
    await writer.set_rows([3], -1)
    assert not writer.store.pending_names()
    assert array_of(writer.entry().view)[3].tolist() == [-1] * 4
    assert list(writer.entry().derived) == ["row sums"]
    writer.check_sums(updates=1)
    assert len(caplog.records) == 1


@in_event_loop
async def test_a_failing_update_frees_its_memory(writer):
    used = writer.device.memory.used
    writer.attach(before_update=raising(ValueError))
    await writer.set_rows([3], -1)
    wait_until(lambda: writer.device.memory.used == used, 10)


@pytest.mark.parametrize("ending", ["replace", "delete", "expire"])
@in_event_loop
async def test_the_end_of_a_tensor_frees_its_structures_though_its_entry_is_kept(writer, ending):
    writer.attach()
    if ending == "expire":
        await writer.reshape(TABLE.shape, expiry=Expiry(ttl=3600))
    old, memory = writer.entry(), writer.device.memory
    used, nbytes = memory.used, old.derived["row sums"].memory.buffer.capacity
    if ending == "replace":
        await writer.put(TABLE)
        assert writer.entry().derived == {}
        used += writer.entry().capacity + writer.entry().bookkeeping.capacity
    elif ending == "delete":
        await writer.delete()
    else:
        await writer.reshape(TABLE.shape, expiry=Expiry(at=1.0))
        await writer.store.maintain()
    assert (old.derived, memory.used) == ({}, used - nbytes)
    assert memory.derived == 0


@pytest.mark.parametrize("change", ["patch", "replace", "delete"])
@in_event_loop
async def test_only_the_current_version_accepts_a_structure(writer, change):
    old = writer.entry()
    structure = RowSums(old)
    changes = {"patch": lambda: writer.set_rows([0], 1), "replace": lambda: writer.put(TABLE)}
    await changes.get(change, writer.delete)()
    assert not writer.store.attach_derived(old, structure)
    assert old.derived == {}
    assert change == "delete" or writer.entry().derived == {}


@in_event_loop
async def test_a_commit_under_way_refuses_new_structures_but_lets_the_old_be_evicted(writer):
    started, resume = threading.Event(), threading.Event()
    old = writer.entry()
    late = RowSums(old, "late")
    writer.attach(before_update=lambda: (started.set(), resume.wait(100)))
    commit = asyncio.create_task(writer.set_rows([0], 1))
    try:
        assert await asyncio.to_thread(started.wait, 150)
        assert writer.entry() is old
        assert not writer.store.attach_derived(old, late)
        writer.fill_the_budget(but=late.memory.buffer.capacity)
    finally:
        resume.set()
    await commit
    assert writer.entry().derived == {}


@pytest.mark.parametrize("rows", [[0], range(1000, 1500)], ids=["in-place", "copied"])
@in_event_loop
async def test_a_structure_does_not_change_under_a_reader(writer, rows):
    recorded = asyncio.Event()
    record = writer.store.journal.record

    async def record_and_tell(commit):
        update_memory = await record(commit)
        recorded.set()
        return update_memory

    async def commit_under_a_reader(commit):
        async with writer.store.read("t") as entry:
            committing = asyncio.create_task(writer.store.commit(commit))
            await recorded.wait()
            assert not (await asyncio.wait([committing], timeout=0.1))[0]
            assert entry.derived["row sums"].tolist() == TABLE.sum(1).tolist()
        await committing

    writer.store.journal.record = record_and_tell
    writer.attach()
    await writer.set_rows(rows, 1, commit=commit_under_a_reader)
    writer.check_sums(updates=1)


@pytest.mark.parametrize("is_committed", [True, False])
@in_event_loop
async def test_a_two_phase_commit_updates_a_structure_only_when_it_commits(writer, is_committed):
    async def two_phases(commit):
        await writer.store.prepare_txn("t1", commit)
        writer.attach()  # The prepared patch is not in memory yet.
        await (writer.store.commit_txn if is_committed else writer.store.abort_txn)("t1")

    await writer.set_rows([2], -1, commit=two_phases)
    writer.check_sums(updates=int(is_committed))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("step", [step for step in STEPS if step != "catalogue.remove"])
def test_a_pending_commit_drops_its_structures_and_accepts_none(tmp_path, step, when):
    async def run(writer, switch):
        await writer.put(TABLE)
        writer.attach()
        inject(writer.store, step, when, switch)
        switch.touch()
        await writer.set_rows([2], -1)
        assert writer.store.pending_names() == {"t"}
        assert not writer.store.attach_derived(writer.entry(), RowSums(writer.entry()))
        switch.unlink()
        await writer.store.maintain()
        assert (writer.store.pending_names(), writer.entry().derived) == (frozenset(), {})
        writer.attach()
        await writer.set_rows([3], -1)
        writer.check_sums(updates=1)

    with open_writer(tmp_path / "data") as writer:
        asyncio.run(run(writer, tmp_path / "switch"))


@in_event_loop
async def test_a_commit_to_a_tensor_without_structures_runs_no_more_jobs(writer, monkeypatch):
    jobs, run = [], writer.device.run_now
    monkeypatch.setattr(writer.device, "run_now", lambda *arguments: jobs.append(1) or run(*arguments))
    await writer.put(TABLE, "u")
    writer.attach("u")
    await writer.set_rows([0], 1)
    assert len(jobs) == 1  # The patch itself.
    await writer.set_rows([0], 1, name="u")
    assert len(jobs) == 3


def test_structures_are_not_written_to_disk(tmp_path):
    async def write(writer, has_structure):
        await writer.put(TABLE)
        if has_structure:
            writer.attach()
        await writer.set_rows([2], -1)

    sizes = []
    for has_structure in False, True:
        with open_writer(folder := tmp_path / str(has_structure)) as writer:
            asyncio.run(write(writer, has_structure))
        sizes.append({path.name: path.stat().st_size for path in folder.rglob("*")})
    assert sizes[0] == sizes[1]
    with open_writer(folder) as writer:
        assert writer.entry().derived == {}


@in_event_loop
async def test_a_subclass_that_copies_the_fields_of_an_entry_can_own_structures(writer):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Labelled(Entry):
        label: str = dataclasses.field(kw_only=True)

    fields = {field.name: getattr(writer.entry(), field.name) for field in dataclasses.fields(Entry)}
    writer.store.catalogue.publish(Labelled(**fields, label="copy"))
    writer.attach()
    await writer.set_rows([0], 1)
    writer.check_sums(updates=1)
