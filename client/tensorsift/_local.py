"""A private server in a child process."""

import argparse
import contextlib
import importlib.util
import os
import secrets
import subprocess
import sys
import tempfile

from tensorsift._client import Client
from tensorsift._errors import FailedPrecondition

_READY = "listening on "
_STOP_SECONDS = 30
_MAX_PATH_BYTES = 100  # A socket's path cannot be much longer. The client then uses the port.


def local(*serve_flags: str | os.PathLike[str]) -> Client:
    """Start a private server on a free loopback port, and return a client of it.

    The client uses the server's local socket and shared memory. Its `address` is the port's, for others.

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
    flags = list(map(str, serve_flags))
    if not (path := _socket_among(flags)):
        path = os.path.join(tempfile.gettempdir(), f"tensorsift-{secrets.token_hex(8)}")
        path = path if len(os.fsencode(path)) <= _MAX_PATH_BYTES and path.isprintable() else ""
        flags += ["--socket", path] if path else []
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TENSORSIFT_") or name == "TENSORSIFT_CACHE_DIR"
    }
    with tempfile.TemporaryFile("a+") as log:
        server = subprocess.Popen(
            [*command, *flags],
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
    return _LocalClient(line.removeprefix(_READY).strip(), path, server)


def _socket_among(flags: list[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--socket", nargs="?")
    return parser.parse_known_args(flags)[0].socket or ""


class _LocalClient(Client):
    """A client that owns its server. Only the process that started the server stops it, not a fork."""

    def __init__(self, address: str, socket: str, server: subprocess.Popen[str]) -> None:
        super().__init__(f"local:{os.path.abspath(socket)}" if socket else address, None, None, None)
        self.address = address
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
