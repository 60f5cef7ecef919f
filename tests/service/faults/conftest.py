import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.faults.disk import Disk
from tests.service.faults.forking import ForkedServer, ForkServer


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    """disk.c as a shared library to preload, or None where it cannot be built."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return None
    library = tmp_path_factory.mktemp("shim") / "disk.so"
    source = Path(__file__).with_name("disk.c")
    subprocess.run(["cc", "-O1", "-Wall", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


@pytest.fixture(scope="session")
def fork_server(shim):
    with contextlib.closing(ForkServer(shim)) as opened:
        yield opened


@pytest.fixture
def start(fork_server):
    """Starts a server on a folder or a `Disk`. Leaving its `with` block, or the test, kills it."""
    with contextlib.ExitStack() as started:
        yield lambda *arguments, **options: started.enter_context(
            ForkedServer(fork_server, *arguments, **options)
        )


@pytest.fixture
def disk(shim, tmp_path):
    if not shim:
        pytest.skip("simulating a disk takes Linux and a C compiler (cc)")
    return Disk(tmp_path)
