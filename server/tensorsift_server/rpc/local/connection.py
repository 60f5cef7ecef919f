"""One connection to the local socket, with the methods of gRPC's context that the handlers use."""

from __future__ import annotations

import asyncio
import collections
import socket
import time
from collections.abc import Callable
from typing import Any

import grpc

from tensorsift import Error, InvalidArgument
from tensorsift._shared import frames
from tensorsift._shared.status import to_status
from tensorsift.v1 import service_pb2
from tensorsift_server.device.allocator import Lease
from tensorsift_server.execute.request import OVERDRAFT_BYTES
from tensorsift_server.plan.validate import reject_unknown_fields
from tensorsift_server.rpc.admission import WINDOW_BYTES, Admission
from tensorsift_server.rpc.codec.decode import parse
from tensorsift_server.rpc.context import TransportRpcContext
from tensorsift_server.rpc.local.spinner import Spinner

MAX_HEADER_BYTES = 16 << 10
JOINED_BYTES = 32 << 10  # Up to this size, copying a message takes less time than writing it in two parts.
#: The largest frame that is read with neither a read permit nor a charge. It covers a chunk.
FREE_FRAME_BYTES = 1280 << 10


class LocalConnection(asyncio.Protocol):
    """Reads frames ahead of its handler by at most a window. Losing the connection cancels the handler."""

    def __init__(self, admission: Admission, spinner: Spinner, task: asyncio.Task[Any], peer: str) -> None:
        #: When the handler began to wait for the rest of a frame, or last got bytes, on `Admission.clock`.
        self.last_progress = admission.clock
        self.header: service_pb2.LocalHeader | None = None
        #: If set, it is offered each message that the handler is waiting for, and returns whether it took it.
        self.shortcut: Callable[[bytes], bool] | None = None
        self._admission, self._task, self._peer = admission, task, peer
        self._loop, self._opened = asyncio.get_running_loop(), time.monotonic()
        self._transport: Any = None
        self._spinner, self._first = spinner, b""
        self._reader = frames.FrameReader()
        self._messages: collections.deque[Any] = collections.deque()
        self._queued = 0
        self._charge: Lease | None = None
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._is_paused = self._has_read_all = self._has_ended = False

    # asyncio's side

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(
            0
        )  # Each write is then tried at once, and awaited until it has gone.
        self.data_received(self._first)

    def data_received(self, data: bytes) -> None:
        if self._has_ended:
            return
        self.last_progress, arrived = self._admission.clock, time.monotonic()
        is_awaited = self._readable is not None and not self._readable.done()
        try:
            for kind, body in self._reader.feed(data):
                if is_awaited and self.shortcut and not (kind or self._messages) and self.shortcut(body):
                    self._spinner.after_reply(id(self), arrived)
                    continue
                if self._has_read_all:
                    raise InvalidArgument("BAD_FRAME", "a frame follows the last one")
                self._has_read_all, self._charge = kind == frames.END, None
                self._messages.append(grpc.aio.EOF if self._has_read_all else body)
                self._queued += frames.HEAD.size + len(body)
            if self._reader.wanted > FREE_FRAME_BYTES and not self._charge:
                self._charge = self._admission.host.charge(
                    self._reader.wanted, OVERDRAFT_BYTES // 2, is_shared=True
                )
        except Error as error:
            return self.fail(error)
        if is_awaited and self._messages:
            _complete(self._readable)
        if self._queued + (0 if is_awaited else self._reader.buffered) > WINDOW_BYTES and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        _complete(self._writable)
        self._writable = None

    def connection_lost(self, _: Exception | None) -> None:
        self.resume_writing()
        if not self._has_ended:
            self._end()
            self._task.cancel()

    # The listener's side

    @property
    def is_mid_frame(self) -> bool:
        """Whether the handler is waiting for the header, or for the rest of a frame."""
        is_awaited = self._readable is not None and not self._readable.done()
        return is_awaited and bool(self._reader.buffered or not self.header)

    async def attach(self, sock: socket.socket, data: bytes) -> None:
        """Take over a socket, of which `data` has been read."""
        self._first = data
        await self._loop.connect_accepted_socket(lambda: self, sock)

    async def read_header(self) -> service_pb2.LocalHeader:
        raw = await self.read()
        if raw is grpc.aio.EOF or len(raw) > MAX_HEADER_BYTES:
            raise InvalidArgument(
                "BAD_FRAME", f"start with a LocalHeader, of at most {MAX_HEADER_BYTES:,} bytes"
            )
        reject_unknown_fields(header := parse(service_pb2.LocalHeader.FromString, raw))
        self.header = header
        return header  # type: ignore[no-any-return]

    def fail(self, error: Error) -> None:
        """Send this status, and cancel the handler."""
        if not self._has_ended:
            self.refuse(error)
            self._task.cancel()

    def refuse(self, error: Error) -> None:
        _, _, ((_, status),) = to_status(error)
        self.finish(status)

    def finish(self, status: bytes = b"") -> None:
        """Send the last frame, unless one has been sent."""
        if not self._has_ended and not self._transport.is_closing():
            self._transport.write(frames.frame(status, frames.END))
        self._end()

    async def close(self, seconds: float) -> None:
        """Close the connection once the last frame has gone, or after this long."""
        try:
            if self._writable:
                await asyncio.wait([self._writable], timeout=seconds)
        finally:
            self.reset()

    def reset(self) -> None:
        if self._transport:
            self._transport.abort()

    def _end(self) -> None:
        self._has_ended, self._charge, self._reader = True, None, frames.FrameReader()
        self._messages, self.shortcut = collections.deque([grpc.aio.EOF]), None
        _complete(self._readable)

    # The handler's side

    def peer(self) -> str:
        return self._peer

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return (
            [("authorization", self.header.authorization)]
            if self.header and self.header.authorization
            else []
        )

    def time_remaining(self) -> float | None:
        if not (self.header and self.header.timeout_micros):
            return None
        return self._opened + self.header.timeout_micros / 1e6 - time.monotonic()

    async def read(self) -> Any:
        if not self._messages:
            if self._is_paused:
                self._is_paused = False
                self._transport.resume_reading()
            self.last_progress, self._readable = self._admission.clock, self._loop.create_future()
            await self._readable
        if (message := self._messages[0]) is not grpc.aio.EOF:
            self._queued -= frames.HEAD.size + len(self._messages.popleft())
        if self._is_paused and self._queued + self._reader.buffered <= WINDOW_BYTES:
            self._is_paused = False  # Only a connection that is being read is seen to close.
            self._transport.resume_reading()
        return message

    async def write(self, message: bytes) -> None:
        if self._has_ended or self._transport.is_closing():
            raise asyncio.CancelledError
        if not self.write_now(message) and self._writable:
            await asyncio.shield(self._writable)

    def write_now(self, message: bytes) -> bool:
        """Queue a message, and return whether all that is queued has gone."""
        if len(message) <= JOINED_BYTES:
            self._transport.write(frames.frame(message))
        else:
            self._transport.writelines((frames.HEAD.pack(frames.MESSAGE, len(message)), message))
        return not self._writable

    async def abort(self, _: grpc.StatusCode, __: str, trailers: tuple[tuple[str, bytes], ...]) -> None:
        self.finish(trailers[0][1])


class LocalRpcContext(TransportRpcContext):
    """The context of a call on the local socket."""

    is_local = True

    def __init__(self, admission: Admission, connection: LocalConnection, descriptors: list[int]) -> None:
        super().__init__(admission, connection)
        self.shared_descriptor = descriptors[0] if descriptors else None


def _complete(future: asyncio.Future[None] | None) -> None:
    if future and not future.done():
        future.set_result(None)
