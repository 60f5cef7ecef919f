"""Tests here talk to a real server, whose one device is the backend under test."""

import contextlib

import pytest

from tests.support.servers import Server


@pytest.fixture(scope="session")
def backend_server(pytestconfig, tmp_path_factory):
    """Makes a server on the backend under test."""
    backend, env = pytestconfig.getoption("backend"), {}
    if backend == "ptx":
        from tests.cuda.backends import emulated_environment

        env = emulated_environment(1, tmp_path_factory.mktemp("faults"))
    device = "cpu" if backend == "cpu" else "cuda:0"
    return lambda *flags, **options: Server("--device", device, *flags, env=env, **options)


@pytest.fixture(scope="session")
def server(backend_server):
    with backend_server(http=True) as shared:
        yield shared
        shared.check_log()


@pytest.fixture
def serve(backend_server):
    """Starts servers of the test's own."""
    with contextlib.ExitStack() as started:
        yield lambda *flags, **options: started.enter_context(backend_server(*flags, **options))
