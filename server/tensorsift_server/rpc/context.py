"""One gRPC call: reads and writes its messages under admission control."""

from __future__ import annotations

import asyncio
import math
import time
from typing import Any

import grpc

from tensorsift import Error
from tensorsift._shared.status import to_status
from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift_server.execute.request import Request
from tensorsift_server.rpc import grpc_compat
from tensorsift_server.rpc.admission import WINDOW_BYTES, Admission
from tensorsift_server.rpc.codec.encode import SMALL_BYTES

FRAMING_BYTES = 512  # An upper bound on what HTTP/2 adds to a small call.
PROGRESS_BYTES = 4 << 10  # Less than this does not end a stall, so that empty chunks cannot hold memory.


class RpcContext:
    """Wraps gRPC's context of one call, and implements `admission.Transfer`."""

    __slots__ = (
        "_aborting",
        "_admission",
        "_credited",
        "_has_read",
        "_last_progress",
        "_moved",
        "_request",
        "_task",
        "abort_error",
        "began",
        "context",
        "has_permit",
        "is_slow",
    )

    #: Whether the call came on the local socket, and the descriptor of any memory that it shares.
    is_local = False
    shared_descriptor: int | None = None

    def __init__(self, admission: Admission, context: Any) -> None:
        self.context = context
        #: The error with which admission ended the call, if it did.
        self.abort_error: Error | None = None
        self.has_permit = self.is_slow = False
        self.began = self._last_progress = admission.clock
        self._admission = admission
        self._aborting: asyncio.Task[None] | None = None
        #: The handler's task, once it has begun to write.
        self._task: asyncio.Task[Any] | None = None
        #: Set by `finish`, until gRPC has sent the reply.
        self._request: Request | None = None
        self._has_read = False
        #: Bytes since the last progress, and bytes on the connection during the current message.
        self._moved = self._credited = 0

    def peer(self) -> str:
        return self.context.peer()  # type: ignore[no-any-return]

    def authorization(self) -> list[str]:
        """The values of the call's `authorization` headers."""
        return [value for key, value in self.context.invocation_metadata() or () if key == "authorization"]

    def deadline(self) -> float:
        """When the caller stops waiting, on the clock of `time.monotonic`."""
        seconds: float | None = self.context.time_remaining()
        return math.inf if seconds is None else time.monotonic() + seconds

    async def receive(self, has_permit: bool = False) -> Any:
        """The next message, or `grpc.aio.EOF`."""
        admission = self._admission
        if self.is_slow:
            admission.watch_memory()
        elif not (has_permit or admission.try_acquire_permit()):
            await admission.wait_for_permit(is_first_read=not self._has_read)
            self._last_progress = admission.clock
        if self._moved >= PROGRESS_BYTES:
            self._last_progress, self._moved = admission.clock, 0
        self.has_permit, self._has_read = not self.is_slow, True
        self.began, self._credited = admission.clock, 0
        admission.reading.add(self)
        try:
            raw = await self.context.read()
        except grpc.aio.AbortError as abort:
            abort.__traceback__ = None
        finally:
            admission.reading.discard(self)
            if self.has_permit:
                self.has_permit = False
                admission.release_permit()
        if self.abort_error:
            raise self.abort_error
        if raw is not grpc.aio.EOF:
            self._moved += len(raw)
            if len(raw) > WINDOW_BYTES:
                admission.watch_memory()
            elif admission.meter.watched and len(raw) <= SMALL_BYTES:
                admission.meter.discount(self.peer(), len(raw) + FRAMING_BYTES)
        return raw

    def credit(self, nbytes: int, transfers: int) -> None:
        """Count as progress the bytes that its connection, which has this many slow transfers, has moved.

        Bytes beyond what all their messages could hold must belong to other calls, and do not count.
        """
        self._credited += nbytes
        if self._credited <= (transfers + 1) * MAX_MESSAGE_BYTES:
            self._moved += nbytes
        if self._moved >= PROGRESS_BYTES:
            self._last_progress, self._moved = self._admission.clock, 0

    async def send(self, message: bytes, handler: asyncio.Task[Any] | None = None) -> None:
        """`handler` is the task to end if this stalls, unless it is the current one."""
        self._watch_write(handler)
        try:
            await self.context.write(message)
        finally:
            self._admission.writing.discard(self)

    def finish(self, request: Request, reply_bytes: int) -> None:
        """Release the request's charges once its reply has been sent.

        gRPC sends a unary reply after the handler has returned, but in the same task.
        """
        self._request = request
        if reply_bytes > SMALL_BYTES:
            self._watch_write().add_done_callback(self._close)
            return
        if self._admission.meter.watched:
            self._admission.meter.discount(self.peer(), reply_bytes)
        self._close()

    def stalled_seconds(self) -> float:
        return self._admission.clock - self._last_progress

    def end(self, error: Error) -> None:
        """End a read by sending the status. Cancelling the read would leak a newly arrived message."""
        self._admission.reading.discard(self)
        self.abort_error = error
        self._aborting = asyncio.create_task(_abort(self.context, to_status(error)))

    async def abort(self, status: tuple[Any, ...]) -> None:
        """Fail the call with this status, unless `end` has failed it. The handler must then return."""
        aborting, self._aborting, self.abort_error = self._aborting, None, None
        await (aborting or _abort(self.context, status))

    def reset(self) -> None:
        """End a write whose caller has stopped reading."""
        self._admission.writing.discard(self)
        if self._task:
            grpc_compat.reset_call(self._task)

    def _watch_write(self, handler: asyncio.Task[Any] | None = None) -> asyncio.Task[Any]:
        self._task, self._credited = handler or asyncio.current_task(), 0
        self.began = self._last_progress = self._admission.clock
        assert self._task
        self._admission.writing.add(self)
        return self._task

    def _close(self, _: object = None) -> None:
        self._admission.writing.discard(self)
        if self._request:
            self._request.release()
        self._task = self._request = None


class TransportRpcContext(RpcContext):
    """The context of a call on a transport of our own, which unlike gRPC can reset it."""

    def reset(self) -> None:
        self._admission.writing.discard(self)
        self.context.reset()


async def _abort(context: Any, status: tuple[Any, ...]) -> None:
    try:
        await context.abort(*status)
    except grpc.aio.AbortError as abort:
        abort.__traceback__ = None  # The call keeps the error, and that cycle would keep the call's buffers.
    except grpc.aio.InternalError:
        pass  # The caller has gone.
