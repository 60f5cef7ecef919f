"""An asyncio gRPC connection, and its pipeline."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from typing import Any

import grpc

from tensorsift._actions import Stream, Unary
from tensorsift._forks import DRAIN_SECONDS, FORK_GUARD
from tensorsift._shared.status import connection_lost, from_rpc
from tensorsift._transport.async_pipeline import AsyncPipeline
from tensorsift._transport.grpc_channel import PIPELINE, GrpcConnection
from tensorsift._transport.pipeline import Pipeline, take_batch

_WRITE_ERRORS = (asyncio.InvalidStateError, grpc.RpcError, grpc.aio.InternalError)


class AsyncGrpc(GrpcConnection):
    """Its methods raise gRPC's own errors."""

    _api = grpc.aio

    async def unary(self, action: Unary) -> bytes:
        method = self._methods[action.method]
        return await method(action.request, timeout=action.timeout, metadata=self.metadata)  # type: ignore[no-any-return]

    async def stream(self, action: Stream) -> None:
        stream = self._methods[action.method](timeout=action.timeout, metadata=self.metadata)
        status = _status_of(stream)
        try:
            try:
                for message in action.messages:
                    await stream.write(message)
                await stream.done_writing()
            except _WRITE_ERRORS:
                raise _failure(*await status) from None
            async for reply in stream:
                action.feed(reply)
        finally:
            stream.cancel()

    async def close(self) -> None:
        await self.channel.close()
        for pipeline in self._pipelines:
            assert isinstance(pipeline, _StreamPipeline)
            await asyncio.wait(pipeline.tasks)

    def _open_pipeline(self) -> Pipeline:
        return _StreamPipeline(self)


class _StreamPipeline(AsyncPipeline):
    """One task reads, and another writes."""

    def __init__(self, connection: AsyncGrpc) -> None:
        super().__init__(connection.address)
        #: None once it has ended, since gRPC's polling thread lasts as long as it does.
        self._stream = stream = connection.channel.stream_stream(PIPELINE)(metadata=connection.metadata)
        self._has_messages: asyncio.Future[None] | None = None
        self._is_finished, self._thread = False, threading.current_thread()
        self.tasks = [self.loop.create_task(work(stream)) for work in (self._read, self._write)]
        FORK_GUARD.open_stream(self)
        self.tasks[0].add_done_callback(self._on_end)

    def stop(self) -> None:
        """Cancel the stream. Any thread may call this."""
        self.is_open, cancelled = False, threading.Event()

        def cancel() -> None:
            if self._stream:
                self._stream.cancel()
            cancelled.set()

        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            if threading.current_thread() is self._thread or not self.loop.is_running():
                return cancel()
            self.loop.call_soon_threadsafe(cancel)
            cancelled.wait(DRAIN_SECONDS)

    def _queue(self, raw: bytes) -> None:
        self._outbox.append(raw)
        if self._has_messages:
            self._wake()

    def _finish(self) -> None:
        self._is_finished = True
        self._wake()

    def _wake(self) -> None:
        if self._has_messages and not self._has_messages.done():
            self._has_messages.set_result(None)
        self._has_messages = None

    async def _write(self, stream: Any) -> None:
        with contextlib.suppress(asyncio.CancelledError, *_WRITE_ERRORS):  # The reader reports the end.
            while not self._is_finished:
                if self._outbox:
                    await stream.write(take_batch(self._outbox))
                else:
                    self._has_messages = self.loop.create_future()
                    await self._has_messages
            await stream.done_writing()

    async def _read(self, stream: Any) -> None:
        status = _status_of(stream)
        try:
            with contextlib.suppress(grpc.RpcError):
                while (raw := await stream.read()) is not grpc.aio.EOF:
                    self.receive(raw)
            code, trailers, details = await status
            is_ok = code is grpc.StatusCode.OK
            self.end(None if is_ok else from_rpc(_failure(code, trailers, details), self.address))
        except asyncio.CancelledError:  # The channel or the event loop is closing.
            pass
        finally:
            stream.cancel()

    def _on_end(self, _: object) -> None:
        self._stream = None
        self.end(connection_lost(self.address))
        self._finish()
        FORK_GUARD.close_stream(self)


def _status_of(stream: Any) -> asyncio.Future[Any]:
    """Ask for a stream's status before writing.

    A write fails once the server has ended the call, and gRPC then replaces the status with INTERNAL.
    """
    return asyncio.gather(stream.code(), stream.trailing_metadata(), stream.details(), return_exceptions=True)


def _failure(code: grpc.StatusCode, trailers: Any, details: str) -> grpc.RpcError:
    if code is grpc.StatusCode.INTERNAL and not trailers:  # The write's failure arrived first.
        code, details = grpc.StatusCode.UNAVAILABLE, "the server ended the stream early"
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, details)
