"""Listens on the local socket, and runs the handler of each connection's method."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import resource
import socket
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorsift import DeadlineExceeded, Error, FailedPrecondition, ResourceExhausted, Unimplemented
from tensorsift_server.device.device import Device
from tensorsift_server.errors import quoted
from tensorsift_server.rpc.admission import RETRY_SECONDS, STALL_SECONDS, Admission
from tensorsift_server.rpc.failures import timed_out
from tensorsift_server.rpc.handlers import Handler
from tensorsift_server.rpc.local.connection import LocalConnection, LocalRpcContext
from tensorsift_server.rpc.local.spinner import Spinner
from tensorsift_server.rpc.pipeline.calls import MAX_TIMEOUT_SECONDS

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
FILES_PER_CONNECTION = 6  # Each takes up to three descriptors, and half are left for everything else.
BUFFER_BYTES = 2 << 20  # The send buffer to ask for. The system may grant less.
LINGER_SECONDS = 2.0  # How long a caller has to take a connection's last frame.
_CREDENTIALS = struct.Struct("iII")


class LocalListener:
    """The socket at one path, until `close`. Not thread-safe: use it from the event loop."""

    def __init__(
        self, path: Path, admission: Admission, host: Device, handlers: Mapping[str, Handler]
    ) -> None:
        self._path, self._admission, self._handlers = path.absolute(), admission, handlers
        self._socket, self._spinner = _listen(path), Spinner(host)
        self._inode = self._path.stat().st_ino
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_connections = min(MAX_CONNECTIONS, max_files // FILES_PER_CONNECTION)
        self._accepting: asyncio.Task[None] | None = None
        #: Each connection's task, and the connection once its first bytes have come.
        self._connections: dict[asyncio.Task[Any], LocalConnection | None] = {}

    def start(self) -> None:
        self._accepting = asyncio.create_task(self._accept())

    def reap_stalled(self) -> None:
        """End the connections that have stopped inside a frame. Call it every tick."""
        for connection in filter(None, self._connections.values()):
            if connection.is_mid_frame and self._admission.clock - connection.last_progress > STALL_SECONDS:
                connection.fail(
                    DeadlineExceeded("TRANSFER_STALLED", f"no bytes came for {STALL_SECONDS:g} s")
                )

    async def stop(self, seconds: float) -> None:
        """Refuse new connections, and give the calls under way this long to finish."""
        if self._accepting:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
        self.close()
        for task, connection in self._connections.items():
            if not (connection and connection.header):
                task.cancel()
        if self._connections:
            _, late = await asyncio.wait(self._connections, timeout=seconds)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    def close(self) -> None:
        """Remove the socket, unless another server has taken its place."""
        if self._socket.fileno() >= 0:
            with contextlib.suppress(OSError):
                if self._path.stat().st_ino == self._inode:
                    self._path.unlink()
            self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError as error:
                log.error("cannot accept a connection on %s: %s", self._path, error.strerror)
                await asyncio.sleep(1)
            else:
                self._connections[task := asyncio.create_task(self._serve(sock))] = None
                task.add_done_callback(self._connections.pop)

    async def _serve(self, sock: socket.socket) -> None:
        task, is_refused = asyncio.current_task(), len(self._connections) > self._max_connections
        assert task
        async with contextlib.AsyncExitStack() as held:
            held.enter_context(contextlib.suppress(OSError))  # The caller left, or sent nothing in time.
            held.enter_context(sock)
            async with asyncio.timeout(RETRY_SECONDS if is_refused else STALL_SECONDS):
                data, descriptors = await _receive_first(sock)
            for descriptor in descriptors:
                held.callback(os.close, descriptor)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
            connection = self._connections[task] = LocalConnection(
                self._admission, self._spinner, task, _peer(sock)
            )
            held.push_async_callback(connection.close, LINGER_SECONDS)
            await connection.attach(sock, data)
            try:
                if is_refused:
                    problem = f"{self._max_connections:,} connections to the local socket are open; try again"
                    raise ResourceExhausted("QUEUE_FULL", problem, RETRY_SECONDS)
                await self._call(connection, LocalRpcContext(self._admission, connection, descriptors))
            except Error as error:
                connection.refuse(error)

    async def _call(self, connection: LocalConnection, rpc: LocalRpcContext) -> None:
        method = (await connection.read_header()).method
        if not (handler := self._handlers.get(method)):
            raise Unimplemented(
                "UNKNOWN_METHOD", f"{quoted(method)} is not one of {', '.join(self._handlers)}"
            )
        seconds = connection.time_remaining()
        try:
            async with asyncio.timeout(
                seconds if seconds is not None and seconds < MAX_TIMEOUT_SECONDS else None
            ):
                if (reply := await handler(rpc)) is not None:
                    await connection.write(reply)
        except TimeoutError:
            raise timed_out() from None
        connection.finish()


async def _receive_first(sock: socket.socket) -> tuple[bytes, list[int]]:
    """A connection's first bytes, and the descriptors that came with them."""
    loop = asyncio.get_running_loop()
    while True:
        with contextlib.suppress(BlockingIOError):
            return socket.recv_fds(sock, 4096, 1)[:2]
        readable = asyncio.Event()
        loop.add_reader(sock.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(sock.fileno())


def _peer(sock: socket.socket) -> str:
    if not hasattr(socket, "SO_PEERCRED"):
        return "local"
    pid, _, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return f"local:pid {pid}"


def _listen(path: Path) -> socket.socket:
    """A listening socket that only this user may use. It replaces one that a dead server left behind."""
    sock = socket.socket(socket.AF_UNIX)
    sock.setblocking(False)
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                try:
                    probe.connect(str(path))
                except ConnectionRefusedError:
                    path.unlink()
        sock.bind(str(path))
        path.chmod(0o600)  # Nobody can connect before `listen`.
        sock.listen(socket.SOMAXCONN)
    except OSError as error:
        sock.close()
        cause = str(error.strerror or "the path is too long for a socket").lower()
        if os.path.lexists(path):
            cause = "another server is using it" if path.is_socket() else "a file that is no socket is there"
        raise FailedPrecondition("CANNOT_LISTEN", f"cannot listen on {path}: {cause}") from None
    return sock
