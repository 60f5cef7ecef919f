import gc
import zlib

import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["cpu", "ptx", "gpu"],
        default="cpu",
        help="what runs the kernels: the CPU backend, the CUDA backend on the PTX runner, or a real card",
    )
    parser.addoption("--full", action="store_true", help="run the long form of the fault tests")
    parser.addoption("--emulate-vnni", action="store_true", help="Test shadows as on a CPU with VNNI.")
    parser.addoption("--level", help="the CPU vector level to test; the default is the host's best")


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(scope="session")
def full(pytestconfig):
    return pytestconfig.getoption("full")


@pytest.fixture
def no_collections():
    """Memory must be returned without the help of the garbage collector."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def c(server):
    """A client of the folder's shared server, which holds no tensors."""
    yield server.client
    server.client.run(delete=[handle.name for handle in server.client.list()])
