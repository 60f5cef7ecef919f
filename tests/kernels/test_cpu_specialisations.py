"""What the CPU backend has to compile."""

from tensorsift_kernels.cpu.backend import CpuBackend

MOST_SPECIALISATIONS = 140  # Each adds about a second of one core to a first start.


def test_specialisations_are_few_and_distinct():
    listed = CpuBackend().specialisations()
    assert len(listed) == len({one.path for one in listed}) <= MOST_SPECIALISATIONS
