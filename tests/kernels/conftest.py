"""The `device` fixture. A test that takes it runs on each setting of the backend under test."""

import functools

import pytest

from tensorsift_kernels.cpu.backend import CpuBackend
from tests.support.harness import Harness

# Threads, and whether thresholds are lowered so that small inputs are split and streamed.
CPU_SETTINGS = {"cpu1": (1, False), "cpu2": (2, False), "cpu3-eager": (3, True)}


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        backend = metafunc.config.getoption("backend")
        metafunc.parametrize("device", list(CPU_SETTINGS) if backend == "cpu" else [backend], indirect=True)


@functools.cache
def make_backend(setting, level):
    if setting not in CPU_SETTINGS:
        from tests.cuda.backends import cuda_backend

        return cuda_backend(setting)
    threads, eager = CPU_SETTINGS[setting]
    backend = CpuBackend(threads, level)
    if eager:
        backend.split_bytes, backend.part_bytes, backend.stream_bytes = 256, 1 << 14, 1024
    return backend


@pytest.fixture
def device(request):
    harness = Harness(make_backend(request.param, request.config.getoption("level")))
    yield harness
    harness.check_guards()
