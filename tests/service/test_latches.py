"""Who waits for whom: readers and commits on latches, and jobs on a device's workers."""

import asyncio
import contextlib
import functools
import threading

import pytest

from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.launch import Launch
from tensorsift_server.device import device as devices
from tensorsift_server.device.scheduler import EXPRESS, EXPRESS_BYTES, SLICE, class_of
from tensorsift_server.store.latches import Latches
from tests.support.in_process import in_event_loop
from tests.support.servers import wait_until

LONG, LONGER = SLICE + 1, SLICE + 2


async def settled(work):
    """A task of `work`, after it has run as far as it can."""
    task = asyncio.ensure_future(work)
    for _ in range(10):
        await asyncio.sleep(0)
    return task


async def commit(latches, names):
    async with latches.exclusive(names):
        pass


def test_each_class_is_four_times_the_last():
    sizes = [EXPRESS_BYTES * n + extra for n in (1, 4, 16) for extra in (0, 1)]
    assert list(map(class_of, sizes)) == [EXPRESS, LONG, LONG, LONGER, LONGER, LONGER + 1]


@in_event_loop
async def test_only_shorter_readers_pass_a_waiting_commit():
    latches = Latches()
    first = await latches.open({"t"}, LONGER)
    writing = await settled(commit(latches, ["t"]))
    short, shorter_still = await latches.open({"t"}, LONG), await latches.open({"t"})
    elsewhere, as_long = await latches.open({"u"}, LONGER), await settled(latches.open({"t", "u"}, LONGER))
    assert not latches.may_continue(shorter_still, LONGER)
    for reader in first, shorter_still:
        reader.close()
    as_short = await settled(latches.open({"t"}, LONG))
    assert [task.done() for task in (writing, as_long, as_short)] == [False] * 3
    short.close()
    await asyncio.gather(writing, as_long, as_short)
    assert not elsewhere.is_wanted


@in_event_loop
async def test_a_commit_passes_a_parked_reader_which_then_waits_only_while_it_applies():
    latches, told = Latches(), []
    reader = await latches.open({"t"}, SLICE)
    reader.notify(lambda: told.append(reader.is_wanted))
    async with contextlib.AsyncExitStack() as applying:
        entering = await settled(applying.enter_async_context(latches.exclusive(["t"])))
        reader.suspend(LONG)
        assert (told, (await settled(entering)).done()) == ([True], False)
        reader.may_park = True
        reader.suspend(LONG)
        await entering
        resuming = await settled(reader.resume(EXPRESS))
        assert not resuming.done()
    await resuming


@in_event_loop
async def test_commits_to_its_names_in_turn_do_not_starve_a_reader():
    latches = Latches()
    async with latches.exclusive(["a"]):
        opening = await settled(latches.open({"a", "b"}))
        later = await settled(commit(latches, ["b"]))
    reader = await opening
    assert not (await settled(later)).done()
    reader.close()
    await later


@in_event_loop
async def test_a_cancelled_reader_or_commit_holds_nobody_up():
    latches = Latches()
    holder = await latches.open({"a"})
    writing = await settled(commit(latches, ["a"]))
    gone, staying = await settled(latches.open({"a", "b"})), await settled(latches.open({"a"}))
    later = await settled(commit(latches, ["b"]))
    gone.cancel()
    await later
    writing.cancel()
    assert latches.readers == {holder, await staying}


class Spinner:
    """A job that runs until it is told to end, and pauses whenever its slice does."""

    def __init__(self, device, traffic):
        self.launch, self.started, self.end = Launch(device.memory), threading.Event(), threading.Event()
        self.task = asyncio.create_task(device.run(self._spin, traffic, self.launch))

    def _spin(self):
        self.started.set()
        _scratch = self.launch.alloc.lease(100)
        while not self.end.wait(0.001):
            self.launch.pause()


@pytest.fixture
def device(monkeypatch):
    """It has two workers for long jobs."""
    monkeypatch.setattr(devices, "usable_cores", lambda: 2)
    with contextlib.closing(devices.Device(CpuBackend(), 1 << 20)) as opened:
        yield opened


@in_event_loop
async def test_a_job_passes_longer_ones_but_not_those_of_its_own_class(device):
    jobs = [Spinner(device, 1 << 40) for _ in range(3)]
    for traffic in 1 << 25, 1 << 50:
        await device.run(lambda: None, traffic)
    assert [job.started.is_set() for job in jobs] == [True, True, False]
    jobs[0].end.set()
    assert await asyncio.to_thread(jobs[2].started.wait, 30)
    for job in jobs:
        job.end.set()
    await asyncio.gather(*(job.task for job in jobs))


@pytest.mark.usefixtures("no_collections")
@in_event_loop
async def test_a_paused_job_can_be_cancelled_and_gives_back_its_worker_and_memory(device):
    paused, release = Spinner(device, 1 << 40), threading.Event()
    await asyncio.to_thread(paused.started.wait, 30)
    started = threading.Barrier(3)
    hogs = [
        asyncio.create_task(device.run(lambda: (started.wait(30), release.wait(30)), 1 << 25))
        for _ in range(2)
    ]
    await asyncio.to_thread(started.wait, 30)
    paused.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await paused.task
    del paused
    await asyncio.to_thread(wait_until, lambda: not device.memory.used, 10)
    release.set()
    await asyncio.gather(*hogs)
    both = threading.Barrier(2)
    await asyncio.gather(*(device.run(functools.partial(both.wait, 30), 1 << 25) for _ in range(2)))
