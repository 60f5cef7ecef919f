"""A pipeline's stream: reading its calls, writing its replies, and ending it.

An idle stream is always reading, so it takes no read permit. Resident memory is checked each tick instead.
"""

from __future__ import annotations

import asyncio
import functools
import math
import random
import time

import grpc

from tensorsift import Error, ResourceExhausted, Unavailable
from tensorsift_server.device.allocator import Lease
from tensorsift_server.execute.request import OVERDRAFT_BYTES, Grant
from tensorsift_server.rpc.admission import RETRY_SECONDS, Admission
from tensorsift_server.rpc.call_log import CallLog
from tensorsift_server.rpc.codec import pipelined
from tensorsift_server.rpc.codec.encode import MESSAGE_COPIES
from tensorsift_server.rpc.context import RpcContext
from tensorsift_server.rpc.failures import Failures
from tensorsift_server.rpc.pipeline.calls import Calls, Common
from tensorsift_server.rpc.pipeline.outbox import FREE_BYTES, FULL_BYTES, Outbox
from tensorsift_server.rpc.pipeline.programs import Allowance
from tensorsift_server.rpc.pipeline.shared_memory import SharedMemory
from tensorsift_server.rpc.service import Service
from tensorsift_server.telemetry.trace import Trace

MAX_STREAMS = 4096
#: A gRPC stream is drained after a time in this range, so that a load balancer can place its successor.
LIFETIME_SECONDS = 20.0, 30.0
GRACE_SECONDS = 5.0  # How long a draining stream still starts calls.
CALLS_PER_TURN = 16  # After this many calls of one message, other streams get the event loop.


class Pipelines:
    """Every open stream. Not thread-safe: use it from the event loop."""

    def __init__(self, service: Service, admission: Admission, call_log: CallLog, failures: Failures) -> None:
        self.streams: set[_Stream] = set()
        self._common = Common(service, admission, call_log, failures, Allowance(admission.host))
        self._is_stopping = False

    async def serve(self, rpc: RpcContext, _: Trace) -> None:
        """Serve one stream. Metrics count its calls, and the stream itself only if it gets an error."""
        self._common.service.access.authenticate(rpc.authorization)
        if self._is_stopping:
            raise Unavailable("NOT_STARTED", "the server is stopping")
        if len(self.streams) >= MAX_STREAMS:
            problem = f"{MAX_STREAMS:,} pipelines are open; use Run, or try again"
            raise ResourceExhausted("TOO_MANY_PIPELINES", problem, RETRY_SECONDS)
        self.streams.add(stream := _Stream(self._common, rpc))
        try:
            await stream.serve()
        finally:
            self.streams.remove(stream)

    def tick(self) -> None:
        """Recycle old streams, and while memory is short, end those that may hold part of a message."""
        admission = self._common.admission
        is_short = bool(self.streams) and admission.is_short_of_resident_memory()
        for stream in self.streams:
            if is_short or admission.clock >= stream.drained_at + GRACE_SECONDS:
                stream.stop()
            elif admission.clock >= stream.recycled_at:
                stream.drain()

    def stop(self) -> None:
        """Start no more calls. Each stream ends as soon as it has answered those under way."""
        self._is_stopping = True
        for stream in self.streams:
            stream.stop()


class _Stream:
    """One stream. A second task reads, and the handler's task writes the replies that it leaves."""

    def __init__(self, common: Common, rpc: RpcContext) -> None:
        self._rpc, self._admission = rpc, common.admission
        lifetime = math.inf if rpc.is_local else random.uniform(*LIFETIME_SECONDS)
        #: On `Admission.clock`.
        self.recycled_at, self.drained_at = self._admission.clock + lifetime, math.inf
        memory = None if (descriptor := rpc.shared_descriptor) is None else SharedMemory(descriptor)
        authorization, peer = rpc.authorization(), rpc.peer()
        self._authenticate = functools.partial(common.service.access.authenticate, lambda: authorization)
        self._outbox = Outbox(self._admission.host)
        self._calls = Calls(common, self._outbox, memory, self._authenticate, lambda: peer)
        #: Whether the stream ends once its calls have been answered, and whether it has ended.
        self._is_stopping = self._has_ended = False
        self._handler, self._is_sending = asyncio.current_task(), False
        self._failure: Exception | None = None

    def drain(self) -> None:
        """Ask the caller to move to a new stream."""
        if self.drained_at == math.inf:
            self.drained_at = self._admission.clock
            self._outbox.add(pipelined.DRAINING)
            self._outbox.wake()

    def stop(self) -> None:
        self.drain()
        self._is_stopping = True
        self._outbox.wake()

    async def serve(self) -> None:
        outbox, reader = self._outbox, asyncio.create_task(self._read())
        if self._rpc.is_local:
            self._rpc.context.shortcut = self._start_and_reply
        try:
            while not self._failure:
                if outbox.nbytes and not self._is_sending:
                    await self._send()
                elif self._is_stopping and not (self._calls.running or self._is_sending):
                    return
                else:
                    await outbox.woken()
            raise self._failure
        except asyncio.CancelledError:  # The caller has gone, or has stalled.
            reader.cancel()  # Otherwise the stream's end ends its read. Cancelling that could leak a message.
            raise
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None
        finally:
            self._has_ended, self._failure, self._handler = True, None, None
            self._calls.close()
            outbox.clear()

    async def _send(self) -> None:
        self._is_sending = True
        await self._rpc.send(self._outbox.take(), self._handler)
        self._is_sending = False
        self._outbox.sent()

    async def _read(self) -> None:
        outbox = self._outbox
        try:
            while (raw := await self._rpc.context.read()) is not grpc.aio.EOF and not self._has_ended:
                is_alone = await self._start(raw) == 1
                del raw
                if is_alone and 0 < outbox.nbytes <= FREE_BYTES and not (self._is_sending or self._has_ended):
                    await self._send()  # It saves a switch of tasks, and the next call waits for this.
                if outbox.nbytes or self._is_stopping:
                    outbox.wake()
                    await asyncio.sleep(0)  # The replies go out before the next read is set up.
        except asyncio.CancelledError:  # The task would keep it, and with it a message and its charge.
            return
        except Exception as failure:
            self._failure = None if self._has_ended else failure
        self._is_stopping = True
        self._outbox.wake()

    def _start_and_reply(self, raw: bytes) -> bool:
        """Handle a short message from the local socket with no switch of tasks, if the stream is idle."""
        arrived, outbox = time.monotonic(), self._outbox
        if outbox.nbytes or len(raw) > FREE_BYTES or self._failure:
            return False
        try:
            calls, cancels = pipelined.parse_message(raw)
            if cancels or len(calls) > CALLS_PER_TURN:
                return False
            grant = self._admit(None)
            for call in calls:
                self._calls.start(call, grant, arrived)
        except Error as error:
            self._failure = error
        if self._failure or outbox.nbytes > FULL_BYTES:
            outbox.wake()
        elif outbox.nbytes:
            if self._rpc.context.write_now(outbox.take()):
                outbox.sent()
            else:  # The writer adds an empty message, and waits until both have gone.
                outbox.wake()
        return True

    async def _start(self, raw: bytes) -> int:
        """Start a message's calls, and return their number."""
        arrived, outbox = time.monotonic(), self._outbox
        calls, cancels = pipelined.parse_message(raw)
        charge = self._charge(len(raw)) if len(raw) > FREE_BYTES else None
        grant = self._admit(charge)
        for number, call in enumerate(calls, 1):
            if outbox.nbytes >= FULL_BYTES or (number % CALLS_PER_TURN == 1 and number > 1):
                outbox.wake()
                await asyncio.sleep(0)
                await outbox.wait_for_room()
                if self._has_ended:
                    break
                grant = self._admit(charge)
            self._calls.start(call, grant, arrived)
        for tag in cancels:
            self._calls.cancel(tag)
        return len(calls)

    def _charge(self, nbytes: int) -> Lease | Error:
        """Count a large message while its calls wait for room."""
        try:
            return self._admission.host.charge(MESSAGE_COPIES * nbytes, OVERDRAFT_BYTES // 2, is_shared=True)
        except Error as error:
            return error.with_traceback(None)

    def _admit(self, charge: Lease | Error | None) -> Grant | Error:
        """The grant for calls that start now, or the error that refuses them."""
        try:
            grant = self._authenticate()
        except Error as error:
            self.stop()
            return error.with_traceback(None)
        if self._is_stopping:
            return Unavailable("NOT_STARTED", "this stream is ending; send the call on a new one")
        return charge if isinstance(charge, Error) else grant
