"""What the blocking and asyncio connections to a local socket share. Each call has a socket of its own."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import weakref
from collections.abc import Iterable, Iterator

from tensorsift._actions import Pipelined
from tensorsift._errors import Error, ResourceExhausted, Unreachable
from tensorsift._shared import frames, wire
from tensorsift._shared.status import connection_lost, from_status
from tensorsift._transport.loan import INLINE_BYTES
from tensorsift._transport.pipeline import Pipeline, take_batch
from tensorsift._transport.pool import Connection
from tensorsift._transport.shared_memory import SharedMemory
from tensorsift.v1 import service_pb2

PREFIX = "local:"
RECEIVE_BYTES = 1 << 20
BUFFER_BYTES = 2 << 20  # The send buffer to ask for. The system may grant less.
SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_END = frames.frame(b"", frames.END)
_CAUSES: dict[type[OSError], str] = {
    FileNotFoundError: "no socket is there; check the path, and that the server has --socket",
    ConnectionRefusedError: "nothing listens there; check that the server is running",
    PermissionError: "this user may not use it; run as the server's user",
}


def is_local(address: str) -> bool:
    """Whether the address is a socket's. `local:50051` is a host and a port."""
    return address.startswith(PREFIX) and not address.removeprefix(PREFIX).isdecimal()


class LocalConnection(Connection):
    def __init__(self, address: str, is_bulk: bool, authorization: str) -> None:
        super().__init__(address, is_bulk)
        self._authorization = authorization
        self._sockets: set[socket.socket] = set()

    def dial(
        self, method: str, timeout: float | None = None, memory: SharedMemory | None = None
    ) -> socket.socket:
        """A non-blocking socket on which a call of this method has begun."""
        micros = 0 if timeout is None else math.ceil(timeout * 1e6)
        header = service_pb2.LocalHeader(
            method=method, authorization=self._authorization, timeout_micros=micros
        )
        sock = socket.socket(socket.AF_UNIX)
        _SOCKETS.add(sock)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
            sock.connect(self.address.removeprefix(PREFIX))
            raw = frames.frame(header.SerializeToString())
            if memory:
                socket.send_fds(sock, [raw], [memory.descriptor])
            else:
                sock.send(raw, SEND_FLAGS)
        except OSError as error:
            sock.close()
            cause = _CAUSES.get(type(error)) or str(error.strerror or error).lower()
            raise Unreachable("UNAVAILABLE", f"cannot reach a server at {self.address}: {cause}") from None
        return sock

    @contextlib.contextmanager
    def _calling(self, method: str, timeout: float | None) -> Iterator[socket.socket]:
        """The socket of a call that is not pipelined. Closing it cancels the call."""
        with self.dial(method, timeout) as sock:
            self._sockets.add(sock)
            try:
                yield sock
            finally:
                self._sockets.discard(sock)

    def _close(self) -> None:
        for sock in self._sockets.copy():
            shut_down(sock)
        for pipeline in self._pipelines:
            assert isinstance(pipeline, LocalPipeline)
            pipeline.close(connection_lost(self.address))


class LocalPipeline(Pipeline):
    """A pipeline's socket and shared memory."""

    _max_call_bytes = wire.MAX_PIPELINED_BYTES

    def _dial(self, connection: LocalConnection) -> None:
        with contextlib.suppress(OSError):  # Large tensors then travel in chunks.
            self._memory = SharedMemory()
        (self._socket,) = self._own(connection.dial("Pipeline", None, self._memory))
        self._frames, self._unsent = frames.FrameReader(), bytearray()
        if self._memory:
            weakref.finalize(self, _retire, weakref.ref(self._memory)).atexit = False
        _PIPELINES.add(self)

    def _own(self, *sockets: socket.socket) -> tuple[socket.socket, ...]:
        """Close these sockets once the pipeline has been dropped, when no thread can be using them."""
        for sock in sockets:
            sock.setblocking(False)
            _SOCKETS.add(sock)
            weakref.finalize(self, sock.close)
        return sockets

    def close(self, error: Error | None) -> None:
        shut_down(self._socket)
        self.end(error)

    def _finish(self) -> None:
        self.close(None)

    def _needs_loan(self, action: Pipelined) -> bool:
        """Whether the call uses shared memory. If a fork has retired that, the call needs a new pipeline."""
        if not (action.output_bytes or action.program.input_bytes > INLINE_BYTES):
            return False
        if (memory := self._memory) and memory.is_retired:
            self.is_open = False
        self._check_open()
        return True

    def _frame(self, messages: list[bytes]) -> None:
        """Move these messages to the unsent bytes."""
        while messages:
            self._unsent += frames.frame(take_batch(messages))

    def _write(self) -> bool:
        """Send what the socket takes, and return whether nothing is left."""
        try:
            del self._unsent[: self._socket.send(self._unsent, SEND_FLAGS)]
        except BlockingIOError:
            pass
        except OSError:  # `_read` reports how the connection ended.
            self._unsent.clear()
        return not self._unsent

    def _read(self) -> None:
        """Handle whatever has arrived."""
        try:
            if (data := read_some(self._socket)) == b"":
                self.close(connection_lost(self.address))
            for kind, body in self._frames.feed(data) if data else ():
                if kind == frames.END:
                    self.close(status_error(body, self.address))
                else:
                    self.receive(body)
        except BaseException:  # Such as KeyboardInterrupt. Some replies may have been lost.
            self.close(connection_lost(self.address))
            raise


def framed(messages: Iterable[bytes]) -> Iterator[bytes]:
    """The frames of a call that is not pipelined."""
    for message in messages:
        if len(message) > wire.MAX_MESSAGE_BYTES:
            problem = "the program is too large for one message, even without its inputs; split it"
            raise ResourceExhausted("MESSAGE_TOO_LARGE", problem)
        yield frames.frame(message)
    yield _END


def read_some(sock: socket.socket) -> bytes | None:
    """The bytes that have arrived: None if there are none yet, and empty if the connection has ended."""
    try:
        return sock.recv(RECEIVE_BYTES)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def status_error(status: bytes, address: str) -> Error | None:
    """The error in a connection's last frame."""
    return (from_status(status) or connection_lost(address)) if status else None


def shut_down(sock: socket.socket) -> None:
    """End a connection, and wake the threads that wait on it."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _retire(memory: weakref.ref[SharedMemory]) -> None:
    if alive := memory():
        alive.retire()


def _leave_to_parent() -> None:
    """Close a forked child's copies of the sockets, or the server would not see the parent's end."""
    for sock in list(_SOCKETS):
        if (descriptor := sock.detach()) >= 0:
            os.close(descriptor)
    for pipeline in list(_PIPELINES):
        pipeline.is_open, pipeline.waiting, pipeline._memory = False, {}, None


_SOCKETS: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_PIPELINES: weakref.WeakSet[LocalPipeline] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
