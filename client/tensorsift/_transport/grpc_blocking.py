"""A blocking gRPC connection, and its pipeline."""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
from collections.abc import Generator, Iterator

import grpc

from tensorsift._actions import Unary
from tensorsift._errors import Error
from tensorsift._forks import FORK_GUARD
from tensorsift._shared.status import connection_lost, from_rpc
from tensorsift._transport.blocking_pipeline import BlockingPipeline
from tensorsift._transport.grpc_channel import PIPELINE, GrpcConnection
from tensorsift._transport.grpc_compat import ENDED, RECEIVED, SENT, WOKEN, RawStream, Status
from tensorsift._transport.pipeline import BATCH_CALLS, Pipeline, take_batch

STOP_SECONDS = 1.0


class BlockingGrpc(GrpcConnection):
    """Its methods raise gRPC's own errors. Thread-safe."""

    _api = grpc

    def unary(self, action: Unary) -> bytes:
        return self._methods[action.method](action.request, action.timeout, self.metadata)  # type: ignore[no-any-return]

    def stream(
        self, messages: Iterator[bytes], timeout: float | None, method: str = "RunStream"
    ) -> Generator[bytes, None, None]:
        """The replies of a call, which closing this cancels."""
        replies = self._methods[method](messages, timeout, self.metadata)
        try:
            yield from replies
        finally:
            replies.cancel()

    def close(self) -> None:
        for pipeline in self._pipelines:
            assert isinstance(pipeline, _StreamPipeline)
            pipeline.stop()
        self.channel.close()

    def _open_pipeline(self) -> Pipeline:
        return _StreamPipeline(self)


class _StreamPipeline(BlockingPipeline):
    SPIN_SECONDS = 500e-6

    def __init__(self, connection: BlockingGrpc) -> None:
        super().__init__(connection.address)
        self._stream = RawStream(connection.channel, PIPELINE, connection.metadata)
        self._is_sending = self._has_read_all = self._is_spinning = False
        self._is_receiving = True
        self._status: Status | None = None
        self._alarm = _Alarm(self._stream)
        self._free = weakref.finalize(self, _free, self._stream, self._alarm, os.getpid())
        self._free.atexit = False  # A daemon thread may be reading. `FORK_GUARD` stops it first.
        FORK_GUARD.open_stream(self)

    def close(self, error: Error | None) -> None:
        self.end(error)
        self._stream.cancel()

    def stop(self) -> None:
        """Close the stream, and free it once its reader has left."""
        self.close(connection_lost(self.address))
        if self._reading.acquire(timeout=STOP_SECONDS):
            try:
                self._free()
            finally:
                self._reading.release()
        FORK_GUARD.close_stream(self)

    def _finish(self) -> None:
        self.close(None)

    def _send(self) -> None:
        with self._lock:
            if self._is_sending or not self._outbox:
                return
            self._is_sending, batch = True, take_batch(self._outbox)
        self._stream.send(batch)

    def _poll(self, deadline: float) -> bool:
        stream = self._stream
        if not stream.due:
            self.end(connection_lost(self.address))
            return False
        if not self._is_receiving:  # Asking only now keeps it out of the last call's time.
            self._is_receiving = True
            stream.receive()
        if deadline < self._alarm.rings_at:
            self._alarm.set(deadline)
        if not (self._is_spinning or self._is_sending) and time.monotonic() < self._spins_until:
            os.sched_yield()  # gRPC's threads may be waiting for this core.
            self._is_spinning = True
            stream.wake()
        kind, value = stream.next_event()
        if kind == WOKEN and self._is_spinning:
            self._is_spinning = False
            return True
        if kind == SENT:
            self._is_sending = False
            if not self._woken or len(self._outbox) >= BATCH_CALLS:
                self._send()
        elif kind == RECEIVED and value is not None:
            self._is_receiving = False
            with self._lock:
                self.receive(value)
        elif kind in (RECEIVED, ENDED):
            self._has_read_all |= kind == RECEIVED
            self._status = value or self._status
            if self._has_read_all and (status := self._status):
                self.end(None if status.code() is grpc.StatusCode.OK else from_rpc(status, self.address))
        return kind != WOKEN


class _Alarm:
    """Wakes a stream's reader at its deadline, which gRPC's wait for an event cannot be given."""

    def __init__(self, stream: RawStream) -> None:
        self.rings_at = math.inf
        self._stream, self._lock = stream, threading.Lock()
        self._timer: threading.Timer | None = None

    def set(self, when: float) -> None:
        """Ring at this time, and not at a later one. Calls with the same timeout seldom need to set it."""
        if (seconds := when - time.monotonic()) <= 0:
            return self._stream.wake()
        with self._lock:
            self.stop()
            self.rings_at, self._timer = when, threading.Timer(seconds, self._ring)
            self._timer.name, self._timer.daemon = "tensorsift-deadline", True
            self._timer.start()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _ring(self) -> None:
        with self._lock:
            self.rings_at = math.inf
        self._stream.wake()


def _free(stream: RawStream, alarm: _Alarm, owner: int) -> None:
    """Take a stream's remaining events, without which gRPC keeps it. A forked child must leave it alone."""
    if os.getpid() == owner:
        alarm.stop()
        stream.cancel()
        while stream.due:
            stream.next_event()
