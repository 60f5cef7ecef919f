"""Senders are throttled while resident memory is past its ceiling."""

import asyncio
import errno
import mmap
import select
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorsift_server.device import resident_memory
from tensorsift_server.rpc import connections

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's MAP_POPULATE and TCP options")


def resident(nbytes):
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


async def watch_until(watched, condition):
    async with asyncio.timeout(30):
        while not condition():
            watched.watch()
            await asyncio.sleep(0.001)


def test_senders_are_throttled_until_the_memory_is_freed(monkeypatch):
    async def main():
        throttled = []
        watched = resident_memory.ResidentMemory(0, throttled.append)
        with resident(2 * resident_memory.SLACK_BYTES):
            await watch_until(watched, lambda: watched.is_over_ceiling)
            assert set(throttled) == {True}
        await watch_until(watched, lambda: not throttled[-1])
        assert not watched.is_over_ceiling

    monkeypatch.setattr(resident_memory, "SHRINK_SECONDS", 60)
    asyncio.run(main())


def test_the_event_loop_throttles_while_the_thread_cannot_run(monkeypatch):
    async def main():
        loop, throttled, may_run = asyncio.get_running_loop(), [], threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, may_run.wait, 10)
        watched = resident_memory.ResidentMemory(0, throttled.append)
        with resident(2 * resident_memory.SLACK_BYTES):
            watched.watch()
        assert throttled == [True]
        may_run.set()
        watched.stop_watching()
        await loop.shutdown_default_executor()
        assert throttled == [True, False]

    monkeypatch.setattr(resident_memory, "WATCH_SECONDS", 600)
    asyncio.run(main())


@pytest.mark.parametrize("failing", [True, False], ids=["throttling", "lifting"])
def test_a_lack_of_descriptors_leaves_nobody_throttled(failing):
    throttled, failures = [], {failing}

    def throttle(is_on):
        if is_on in failures:
            failures.remove(is_on)
            raise OSError(errno.EMFILE, "too many open files")
        throttled.append(is_on)

    async def main():
        watched = resident_memory.ResidentMemory(0, throttle)
        with resident(2 * resident_memory.SLACK_BYTES):
            await watch_until(watched, lambda: True in throttled)

    asyncio.run(main())  # Waits for the thread.
    assert (throttled[0], throttled[-1], failures) == (True, False, set())


def test_an_excess_that_lasts_is_allowed_for_until_it_goes(monkeypatch):
    async def main():
        throttled = []
        watched = resident_memory.ResidentMemory(0, throttled.append)
        for spells in (1, 2):
            with resident(2 * resident_memory.SLACK_BYTES):
                await watch_until(watched, lambda spells=spells: throttled.count(False) == spells)
                watched.watch()
                await asyncio.sleep(2 * resident_memory.WATCH_SECONDS)
                assert (throttled.count(False), throttled[-1]) == (spells, False)
            await watched.trim()

    monkeypatch.setattr(resident_memory, "SHRINK_SECONDS", 0.05)
    monkeypatch.setattr(resident_memory, "WATCH_SECONDS", 0.25)
    asyncio.run(main())


def test_a_throttled_connection_loses_nothing_and_is_opened_again():
    def clamp():
        return receiver.getsockopt(socket.SOL_TCP, socket.TCP_WINDOW_CLAMP)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
    ):
        before = clamp()
        connections.throttle(True)
        try:
            assert clamp() < before / 4
            sender.sendall(b"small")
            assert select.select([receiver], [], [], 30)[0]
            assert receiver.recv(8) == b"small"
        finally:
            connections.throttle(False)
        assert clamp() >= before
