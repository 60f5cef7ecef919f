"""A recording makes its kernels' calls again, on whatever their buffers then hold."""

import numpy as np
import pytest

from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.cpu.runtime.recording import Recording
from tests.support.arrays import assert_same
from tests.support.harness import Harness

TABLE = np.arange(60_000, dtype="i4").reshape(1, -1, 6)


@pytest.fixture
def gather():
    """A harness, and a function that records a gather of 1,000 rows and returns its indices and output."""
    harness = Harness(CpuBackend(2))

    def record(recording):
        x, indices, out = harness.put(TABLE), harness.put(np.arange(1000)), harness.out("i4", (1, 1000, 6))
        with recording.of(harness.launch):
            harness.backend.gather(harness.launch, x, indices, out)
        return indices, out

    return harness, record


def test_a_replay_reads_new_data_and_stops_at_a_new_result(gather, rng):
    (harness, record), recording = gather, Recording()
    indices, out = record(recording)
    assert (len(recording.calls), recording.is_repeatable, harness.launch.wrap_kernel) == (1, True, None)
    for _ in range(2):
        harness.backend.upload((ids := rng.integers(0, 10_000, 1000)).view("u1"), indices)
        assert recording.replay()
        assert_same(harness.get(out), TABLE[:, ids])
    harness.backend.upload((ids + 10_000).view("u1"), indices)
    assert not recording.replay()
    harness.check_guards()


def test_a_loop_in_several_calls_is_not_repeatable(gather):
    (harness, record), recording = gather, Recording()
    harness.backend.split_bytes, harness.launch.spare_cores, harness.launch.slice_over.value = 256, 1, 1
    record(recording)
    assert len(recording.calls) > 1
    assert not recording.is_repeatable
