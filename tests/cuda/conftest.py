"""These tests need the CUDA packages, so they are collected only with `--backend ptx` or `gpu`."""

import pytest

from tensorsift_kernels.compiler.pool import COMPILE_POOL
from tests.support.harness import Harness


def pytest_ignore_collect(config):
    return config.getoption("backend") == "cpu" or None


def pytest_collection_finish(session):
    """The `ptx` fixture needs every kernel. If a test uses it, compile them while the first tests run."""
    if any("ptx" in item.fixturenames for item in session.items):
        from tensorsift_kernels.cuda.backend import CudaBackend

        COMPILE_POOL.submit(CudaBackend.specialisations())


@pytest.fixture
def cards(request):
    """A harness for each card, on a backend of its own."""
    from tests.cuda.backends import cuda_backends

    harnesses = [Harness(backend) for backend in cuda_backends(request.config.getoption("backend"))]
    yield harnesses
    for harness in harnesses:
        harness.check_guards()


@pytest.fixture
def device(cards):
    return cards[0]
