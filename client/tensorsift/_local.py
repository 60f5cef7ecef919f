"""A private server in a child process."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile

from tensorsift._client import Client
from tensorsift._errors import FailedPrecondition

_READY = "listening on "
_STOP_SECONDS = 30


def local(*serve_flags: str | os.PathLike[str]) -> Client:
    """Start a private server on a free loopback port, and return a client of it.

    `serve_flags` are flags of `tensorsift serve`. The server stops when the client is closed, or when this
    process exits. It inherits no `TENSORSIFT_*` environment variable but `TENSORSIFT_CACHE_DIR`, so it cannot
    pick up another server's data or tokens.

    >>> with ts.local("--memory", "64MiB", "--device", "cpu") as client:
    ...     client.list()
    []
    """
    if importlib.util.find_spec("tensorsift_server") is None:
        raise FailedPrecondition("NO_SERVER", "only the SDK is installed; local() needs all of tensorsift")
    command = [sys.executable, "-P", "-m", "tensorsift_server", "serve", "--listen", "127.0.0.1:0", "--child"]
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TENSORSIFT_") or name == "TENSORSIFT_CACHE_DIR"
    }
    with tempfile.TemporaryFile("a+") as log:
        server = subprocess.Popen(
            [*command, *map(str, serve_flags)],
            stdin=subprocess.PIPE,  # With --child, the server stops when this pipe closes.
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=environment,
            start_new_session=True,  # Ctrl-C in a notebook or a shell must not stop the server.
        )
        assert server.stdout
        try:
            line = server.stdout.readline()
        except BaseException:
            _stop(server)
            raise
        if not line.startswith(_READY):
            _stop(server)
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2]
            raise FailedPrecondition("NO_SERVER", f"the server did not start: {last_line}")
    return _LocalClient(line.removeprefix(_READY).strip(), server)


class _LocalClient(Client):
    """A client that owns its server. Only the process that started the server stops it, not a fork."""

    def __init__(self, address: str, server: subprocess.Popen[str]) -> None:
        super().__init__(address, None, None, None)
        self._server = server
        self._owner = os.getpid()

    def close(self) -> None:
        super().close()
        if os.getpid() == self._owner and self._server.returncode is None:
            _stop(self._server)


def _stop(server: subprocess.Popen[str]) -> None:
    server.terminate()
    with server:
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        server.kill()
