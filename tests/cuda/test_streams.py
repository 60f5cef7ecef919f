"""Memory, transfers and threads."""

import functools
import gc
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorsift_kernels.backend import NONZERO, DeviceError, DeviceFault
from tensorsift_kernels.cuda.runtime import driver
from tensorsift_kernels.view import UINT8, View
from tests.support import reference
from tests.support.arrays import any_bits, assert_same, coin
from tests.support.harness import Harness


def unguarded(backend, nbytes):
    return View(backend.allocate(nbytes), UINT8, (nbytes,))


@pytest.fixture
def runner(request, device):
    if request.config.getoption("backend") != "ptx":
        pytest.skip("it would break a real card's context, or depends on having the card alone")
    return device.backend


@pytest.mark.parametrize("stages", [0, 0.5, 1, 2, 5.25])
def test_transfers_of_any_size_and_the_host_array_is_free_at_once(device, rng, stages):
    arrays = [any_bits(rng, "u1", int(stages * device.backend.stage_bytes)) for _ in range(3)]
    views, host = [unguarded(device.backend, x.size) for x in arrays], np.empty_like(arrays[0])
    for x, view in zip(arrays, views, strict=True):
        host[:] = x
        device.backend.upload(host, view)
    host[:] = 0
    for x, view in zip(arrays, views, strict=True):
        assert_same(device.get(view), x)


def test_queued_work_keeps_a_dropped_buffer_until_it_has_run(device, rng):
    x, source, out = any_bits(rng, "u1", 5000), unguarded(device.backend, 5000), device.out("u1", (5000,))
    device.backend.upload(x, source)
    device.backend.synchronize()
    device.backend.copy(device.launch, source, out)
    buffer = weakref.ref(source.buffer)
    del source
    assert buffer() is not None
    assert_same(device.get(out), x)
    assert buffer() is None


def test_a_thread_that_never_waits_still_returns_memory(device):
    first = weakref.ref(device.backend.fill_bytes(unguarded(device.backend, 1)).buffer)
    for _ in range(2000):
        device.backend.fill_bytes(unguarded(device.backend, 1))
    assert first() is None


def test_a_thread_finishes_its_work_as_it_ends(device, rng):
    x, out = any_bits(rng, "u1", 5000), unguarded(device.backend, 5000)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(device.backend.upload, x, out).result()
    assert_same(device.get(out), x)


def test_threads_move_between_cards(cards):
    def work(seed):
        rng = np.random.default_rng(seed)
        x, mask = any_bits(rng, "u4", 9000), coin(rng, 9000)
        for card in [*cards, *cards]:
            own = Harness(card.backend)
            values, _ = card.backend.cond_take(own.launch, own.put(x), own.put(mask), NONZERO)
            assert_same(own.get(values), reference.cond_take(x, mask)[0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_memory_is_counted_and_returned_from_any_thread(runner, cards):
    runner.synchronize()
    gc.collect()
    before = runner.free_bytes()
    buffers = [runner.allocate(1 << 20)]
    assert buffers[0].address % 64 == 0
    assert runner.free_bytes() == before - (1 << 20)
    with ThreadPoolExecutor(1, initializer=cards[1].backend.synchronize) as pool:
        pool.submit(buffers.clear).result()
    assert runner.free_bytes() == before


def test_running_out_of_memory_is_no_fault(device):
    held = device.backend.allocate(16 << 20)
    for nbytes in (device.backend.free_bytes() + (8 << 20), 1 << 64):
        with pytest.raises(MemoryError):
            device.backend.allocate(nbytes)
    assert device.backend.allocate(1).address != held.address


@pytest.mark.parametrize("wait", ["cuStreamSynchronize", "cuEventSynchronize"])
def test_other_threads_run_during_a_wait(runner, device, monkeypatch, request, wait):
    """With no forced switches, the main thread can see a call in progress only if that releases the GIL."""
    in_progress, seen, call = [], set(), driver.call

    def recording_call(name, *arguments):
        in_progress.append(name)
        try:
            return call(name, *arguments)
        finally:
            in_progress.pop()

    def copy_and_wait():
        x, out = unguarded(runner, 16 << 20), unguarded(runner, 16 << 20)
        runner.copy(device.launch, x, out)
        if wait == "cuEventSynchronize":
            runner.download(out.sliced(0, 0, 1), np.empty(1, np.uint8))
        runner.synchronize()

    monkeypatch.setattr(driver, "call", recording_call)
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1000)
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(copy_and_wait)
        while not work.done():
            seen.update(in_progress)
            time.sleep(0.001)
    work.result()
    assert wait in seen


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("refuse-0", "cuLaunchKernel failed with CUDA error 701: too many resources"),
        ("unknown-error-0", "cuLaunchKernel failed.* 998"),
    ],
)
def test_a_failed_call_is_named_and_is_no_fault(runner, device, monkeypatch, tmp_path, fault, message):
    monkeypatch.setenv("EMULATED_GPU_FAULTS", str(tmp_path))
    (tmp_path / fault).touch()
    with pytest.raises(DeviceError, match=message) as failure:
        runner.copy(device.launch, unguarded(runner, 100), unguarded(runner, 100))
    assert not isinstance(failure.value, DeviceFault)


def test_the_runner_refuses_a_read_one_byte_past_a_buffer(runner, device):
    runner.copy(device.launch, View(runner.allocate(99), UINT8, (100,)), unguarded(runner, 100))
    with pytest.raises(DeviceFault, match="out of bounds"):
        runner.synchronize()


def test_the_runner_refuses_another_cards_memory(runner, cards):
    runner.copy(cards[0].launch, unguarded(cards[1].backend, 100), unguarded(runner, 100))
    with pytest.raises(DeviceFault, match="out of bounds"):
        runner.synchronize()
