"""Conformance holds on every path, and for a repeated call, which a compiled plan may answer."""

import contextlib

import pytest

from tests.support.arrays import assert_same
from tests.support.paths import PATHS, connect


@pytest.fixture(scope="session")
def clients(server):
    """A client for each path."""
    with contextlib.ExitStack() as opened:
        yield {path: opened.enter_context(connect(server, path)) for path in PATHS}


@pytest.fixture
def run(clients, pytestconfig):
    """Runs a program that only reads on every path, and returns the result, on which they all agree."""
    # On the CPU, the second call compiles the program, and the last two are prepared.
    paths = [*PATHS, *PATHS[1:]] if pytestconfig.getoption("backend") == "cpu" else PATHS

    def run(program):
        first, *others = (clients[path].run(program) for path in paths)
        for other in others:
            for pair in (
                zip(first, other, strict=True) if isinstance(first, tuple | list) else [(first, other)]
            ):
                assert_same(*pair)
        return first

    return run
