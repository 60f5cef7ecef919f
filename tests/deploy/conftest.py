"""Tests here run the CPU image through docker-compose.yml. `make test-deploy` fetches their tools."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from tests.deploy.engine import TOOLS, Stack, open_engine


@pytest.fixture(scope="session", autouse=True)
def _tools():
    folders = [TOOLS / "conda/bin", TOOLS / "debian/usr/bin", Path(sys.executable).parent]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.pathsep.join(map(str, folders)), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def engine(_tools):
    with contextlib.closing(open_engine()) as opened:
        opened.build()
        yield opened


@pytest.fixture(scope="session")
def stack(engine):
    with Stack(engine, TENSORSIFT_MEMORY_LIMIT="2g") as shared:
        shared.up()
        yield shared
