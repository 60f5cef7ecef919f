"""The CPU backend's thread pool."""

import threading
import weakref

import pytest

from tensorsift_kernels.cpu.runtime.thread_pool import ThreadPool

TIMEOUT_SECONDS = 30


def test_helpers_join_in_and_their_failure_reaches_the_caller():
    caller, everyone = threading.current_thread(), threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def work():
        everyone.wait()
        if threading.current_thread() is not caller:
            raise KeyError("helper")

    with pytest.raises(KeyError, match="helper"):
        ThreadPool(2).run(work, 2)


def test_a_caller_that_fails_waits_for_its_helper():
    caller, both, done = threading.current_thread(), threading.Barrier(2, timeout=TIMEOUT_SECONDS), []

    def work():
        both.wait()
        if threading.current_thread() is caller:
            raise KeyError("caller")
        threading.Event().wait(0.05)
        done.append(True)

    with pytest.raises(KeyError, match="caller"):
        ThreadPool(1).run(work, 1)
    assert done


def test_a_busy_pool_neither_delays_a_caller_nor_keeps_its_work():
    pool, started, release = ThreadPool(1), threading.Barrier(3, timeout=TIMEOUT_SECONDS), threading.Event()
    other = threading.Thread(
        target=pool.run, args=(lambda: (started.wait(), release.wait(TIMEOUT_SECONDS)), 1)
    )
    other.start()
    started.wait()
    ran = []

    def work():
        ran.append(threading.current_thread())

    pool.run(work, 1)
    kept = weakref.ref(work)
    del work
    assert kept() is None
    release.set()
    other.join()
    assert ran == [threading.current_thread()]


def test_threads_end_with_the_pool():
    before = set(threading.enumerate())
    pool = ThreadPool(2)
    threads = set(threading.enumerate()) - before
    del pool
    for thread in threads:
        thread.join(TIMEOUT_SECONDS)
    assert [thread.is_alive() for thread in threads] == [False, False]
