"""Senders are throttled while resident memory is past its ceiling."""

import asyncio
import errno
import mmap
import multiprocessing
import select
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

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


def run_in_new_process(scenario, *arguments, **constants):
    """A watcher measures its whole process. In pytest's, what other tests free would offset `resident`."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(run_with_constants, (scenario, arguments, constants)).get(60)


def run_with_constants(scenario, arguments, constants):
    with mock.patch.multiple(resident_memory, **constants):
        return asyncio.run(scenario(*arguments))  # Waits for the watcher's thread.


async def exceed_and_free():
    throttled = []
    watched = resident_memory.ResidentMemory(0, throttled.append)
    with resident(2 * resident_memory.SLACK_BYTES):
        await watch_until(watched, lambda: watched.is_over_ceiling)
        while_over = set(throttled)
    await watch_until(watched, lambda: not throttled[-1])
    return while_over, watched.is_over_ceiling


def test_senders_are_throttled_until_the_memory_is_freed():
    while_over, is_still_over = run_in_new_process(exceed_and_free, SHRINK_SECONDS=60)
    assert while_over == {True}
    assert not is_still_over


async def exceed_while_the_thread_waits():
    loop, throttled, may_run = asyncio.get_running_loop(), [], threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    loop.run_in_executor(None, may_run.wait, 10)
    watched = resident_memory.ResidentMemory(0, throttled.append)
    with resident(2 * resident_memory.SLACK_BYTES):
        watched.watch()
    by_the_loop = throttled.copy()
    may_run.set()
    watched.stop_watching()
    return by_the_loop, throttled


def test_the_event_loop_throttles_while_the_thread_cannot_run():
    by_the_loop, in_all = run_in_new_process(exceed_while_the_thread_waits, WATCH_SECONDS=600)
    assert (by_the_loop, in_all) == ([True], [True, False])


async def exceed_without_descriptors(failing):
    throttled, failures = [], {failing}

    def throttle(is_on):
        if is_on in failures:
            failures.remove(is_on)
            raise OSError(errno.EMFILE, "too many open files")
        throttled.append(is_on)

    watched = resident_memory.ResidentMemory(0, throttle)
    with resident(2 * resident_memory.SLACK_BYTES):
        await watch_until(watched, lambda: True in throttled)
    return throttled, failures


@pytest.mark.parametrize("failing", [True, False], ids=["throttling", "lifting"])
def test_a_lack_of_descriptors_leaves_nobody_throttled(failing):
    throttled, failures = run_in_new_process(exceed_without_descriptors, failing, WATCH_SECONDS=0.25)
    assert (throttled[0], throttled[-1], failures) == (True, False, set())


async def exceed_for_long_twice():
    throttled, states = [], []
    watched = resident_memory.ResidentMemory(0, throttled.append)
    for spells in (1, 2):
        with resident(2 * resident_memory.SLACK_BYTES):
            await watch_until(watched, lambda spells=spells: throttled.count(False) == spells)
            watched.watch()
            await asyncio.sleep(2 * resident_memory.WATCH_SECONDS)
            states.append((throttled.count(False), throttled[-1]))
        await watched.trim()
    return states


def test_an_excess_that_lasts_is_allowed_for_until_it_goes():
    states = run_in_new_process(exceed_for_long_twice, SHRINK_SECONDS=0.05, WATCH_SECONDS=0.25)
    assert states == [(1, False), (2, False)]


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
