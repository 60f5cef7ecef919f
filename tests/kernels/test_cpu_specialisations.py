"""The CPU backend's list of specialisations."""

from tensorsift_kernels.cpu.backend import CpuBackend

MAX_SPECIALISATIONS = 145  # Each adds about a second of one core to a first start.


def test_specialisations_are_few_and_distinct():
    listed = CpuBackend().specialisations()
    assert len(listed) == len({spec.path for spec in listed}) <= MAX_SPECIALISATIONS
