"""A blocking connection to a local socket, and its pipeline. It starts no threads."""

from __future__ import annotations

import contextlib
import math
import os
import select
import socket
import threading
import time
from collections.abc import Generator, Iterable

from tensorsift._actions import Pipelined, Reply, Unary
from tensorsift._errors import Error
from tensorsift._shared import frames
from tensorsift._shared.status import connection_lost, timed_out
from tensorsift._transport.blocking_pipeline import BlockingPipeline
from tensorsift._transport.loan import Loan
from tensorsift._transport.local_socket import (
    SEND_FLAGS,
    LocalConnection,
    LocalPipeline,
    framed,
    read_some,
    status_error,
)
from tensorsift._transport.pipeline import Pipeline

LONGEST_WAIT_SECONDS = 3600.0


class BlockingLocal(LocalConnection):
    """Thread-safe."""

    def unary(self, action: Unary) -> bytes:
        (reply,) = self.stream([action.request], action.timeout, action.method)
        return reply

    def stream(
        self, messages: Iterable[bytes], timeout: float | None, method: str = "RunStream"
    ) -> Generator[bytes, None, None]:
        """The replies of a call, which closing this cancels."""
        deadline, reader = _deadline(timeout), frames.FrameReader()
        with self._calling(method, timeout) as sock:
            with contextlib.suppress(ConnectionError):  # The server's last frame says why.
                for raw in framed(messages):
                    unsent = memoryview(raw)
                    while unsent:
                        self._wait(sock, select.POLLOUT, deadline)
                        with contextlib.suppress(BlockingIOError):
                            unsent = unsent[sock.send(unsent, SEND_FLAGS) :]
            while True:
                self._wait(sock, select.POLLIN, deadline)
                if (data := read_some(sock)) == b"":
                    raise connection_lost(self.address)
                for kind, body in reader.feed(data or b""):
                    if kind == frames.MESSAGE:
                        yield body
                    elif error := status_error(body, self.address):
                        raise error
                    else:
                        return

    def close(self) -> None:
        self._close()

    def _open_pipeline(self) -> Pipeline:
        return _SocketPipeline(self)

    def _wait(self, sock: socket.socket, events: int, deadline: float) -> None:
        (poll := select.poll()).register(sock, events)
        poll.poll(_milliseconds(deadline, self.address))


class _SocketPipeline(BlockingPipeline, LocalPipeline):
    SPIN_SECONDS = 200e-6

    def __init__(self, connection: BlockingLocal) -> None:
        super().__init__(connection.address)
        self._dial(connection)
        #: A byte in this pair tells the reader that the socket has refused some bytes.
        self._wakers = self._own(*socket.socketpair())
        self._writing = threading.Lock()
        self._events, self._readable = select.poll(), [(self._socket.fileno(), select.POLLIN)]
        self._events.register(self._socket, select.POLLIN)
        self._events.register(self._wakers[0], select.POLLIN)

    def call(self, action: Pipelined, loan: Loan | None = None) -> Reply:
        return super().call(action, Loan(self._memory, action) if self._needs_loan(action) else None)

    def close(self, error: Error | None) -> None:
        LocalPipeline.close(self, error)

    def _send(self) -> None:
        while self._outbox and self._writing.acquire(False):  # Its holder looks at the outbox again.
            try:
                is_blocked = bool(self._unsent)
                with self._lock:
                    self._frame(self._outbox)
                if not is_blocked and not self._write():
                    self._wakers[1].send(b"\0", SEND_FLAGS)
            finally:
                self._writing.release()

    def _poll(self, deadline: float) -> bool:
        poll = self._events.poll
        while not (events := poll(0)) and time.monotonic() < self._spins_until:
            os.sched_yield()  # The server may be waiting for this core.
        events = events or poll(1000 * max(0, min(deadline - time.monotonic(), LONGEST_WAIT_SECONDS)))
        if events and events != self._readable:
            self._resume_sending()
        if events:
            self._read()
        return bool(events)

    def _resume_sending(self) -> None:
        with self._writing:
            read_some(self._wakers[0])
            self._events.modify(self._socket, select.POLLIN | (0 if self._write() else select.POLLOUT))
        self._send()

    def receive(self, raw: bytes) -> None:
        with self._lock:
            super().receive(raw)


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _milliseconds(deadline: float, address: str) -> float:
    """How long to poll. Raises if the deadline has passed."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise timed_out(address)
    return 1000 * min(seconds, LONGEST_WAIT_SECONDS)
