"""The calls of one stream. A compiled plan answers a call at once, and any other gets a task of its own."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from google.protobuf.unknown_fields import UnknownFieldSet

from tensorsift import Error, InvalidArgument, ResourceExhausted
from tensorsift._shared.wire import MAX_PIPELINED_BYTES
from tensorsift.v1 import service_pb2
from tensorsift_kernels import counters
from tensorsift_kernels.view import View
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.reply import LentMemory
from tensorsift_server.execute.request import Grant, Request
from tensorsift_server.ir.dtypes import bytes_of
from tensorsift_server.plan.validate import check_count, reject_unknown_fields
from tensorsift_server.rpc.admission import RETRY_SECONDS, Admission
from tensorsift_server.rpc.call_log import CallLog
from tensorsift_server.rpc.codec import decode, encode, pipelined
from tensorsift_server.rpc.codec.prepared import Prepared
from tensorsift_server.rpc.failures import Cancelled, Failures, timed_out
from tensorsift_server.rpc.pipeline.outbox import Outbox
from tensorsift_server.rpc.pipeline.programs import Allowance, PreparedPrograms
from tensorsift_server.rpc.pipeline.run import LENT_FROM_BYTES, CallPages, encode_lent, run
from tensorsift_server.rpc.pipeline.shared_memory import SharedMemory
from tensorsift_server.rpc.service import Service
from tensorsift_server.telemetry.trace import TRACE, Trace

METHOD = "Pipeline"
MAX_IN_FLIGHT = 1024
UNPAID_BYTES = 1024  # A call whose reply is this small returns its memory before the reply is sent.
MAX_TIMEOUT_SECONDS = 1e8  # A longer timeout is no limit.

#: Decodes and authorises a call. It gives the positions of its streamed inputs too, or else its response.
_Decoder: TypeAlias = Callable[[Request], Awaitable[bytes | tuple[Call, set[int]]]]


class Common(NamedTuple):
    """What the streams of one server share."""

    service: Service
    admission: Admission
    call_log: CallLog
    failures: Failures
    allowance: Allowance


@dataclass(slots=True)
class _Running:
    """A call that has a task."""

    request: Request
    task: asyncio.Task[None] | None = None
    has_begun: bool = False
    #: What its caller gets, once it has been told to stop.
    stopped_by: Error | None = None

    def stop(self, error: Error) -> None:
        if not self.stopped_by:
            self.stopped_by = error
            if self.task and self.has_begun:  # Otherwise the task would never run, and so never reply.
                self.task.cancel()


class Calls:
    """Starts a stream's calls, and puts one reply for each in the outbox."""

    def __init__(
        self,
        common: Common,
        outbox: Outbox,
        memory: SharedMemory | None,
        authenticate: Callable[[], Grant],
        peer: Callable[[], str],
    ) -> None:
        self.running: dict[int, _Running] = {}
        self._service, self._admission, self._call_log, self._failures, allowance = common
        self._outbox, self._memory, self._authenticate, self._peer = outbox, memory, authenticate, peer
        self._programs = PreparedPrograms(self._service.compiler, allowance)
        self._device = self._service.executor.pool.host.name
        self._is_closed = False

    def start(self, call: Any, grant: Grant | Error, arrived: float) -> None:
        """Start a shallow `PipelineCall`, or fail it with `grant` if that is an error."""
        if (tag := call.tag) in self.running:  # No reply could tell the two apart, so this ends the stream.
            raise InvalidArgument("DUPLICATE_TAG", f"two unanswered calls have the tag {tag}")
        trace = None
        try:
            if isinstance(grant, Error) or not self._answer(tag, call, grant, arrived):
                self._start(tag, call, grant, arrived, trace := Trace(METHOD))
        except Exception as failure:
            error = self._failures.report(failure, trace or Trace(METHOD), self._peer)
            self._outbox.add(pipelined.failure(tag, error))

    def cancel(self, tag: int) -> None:
        if running := self.running.get(tag):
            running.stop(Cancelled("CANCELLED", "the call was cancelled"))

    def close(self) -> None:
        """Stop every call, and send no more replies."""
        self._is_closed, self._memory = True, None
        self._programs.clear()
        for tag in self.running:
            self.cancel(tag)

    def _start(self, tag: int, call: Any, grant: Grant | Error, arrived: float, trace: Trace) -> None:
        raw, number, inputs, etags = call.request, call.program, call.inputs[:], call.etags[:]
        if raw:  # However this call fails, later ones must not run the number's old program.
            self._programs.forget(number)
        if isinstance(grant, Error):
            raise type(grant)(grant.reason, grant.message, grant.retry_after)
        reject_unknown_fields(call)
        request_id, shared, timeout = call.request_id, call.shared, call.timeout_micros
        trace.received = len(raw) + sum(map(len, inputs + etags)) + len(request_id)
        if trace.received > MAX_PIPELINED_BYTES:
            problem = f"the call has {trace.received:,} bytes, and a pipeline takes {MAX_PIPELINED_BYTES:,}"
            raise InvalidArgument("CALL_TOO_LARGE", f"{problem}; use Run or RunStream")
        deadline = arrived + timeout / 1e6 if timeout else math.inf
        pages = CallPages(shared, self._memory) if shared else None
        decoder: _Decoder
        if raw or not number:
            if inputs or etags or request_id:
                raise InvalidArgument(
                    "BAD_MESSAGE", "inputs, request_id and etags need a prepared program, and no request"
                )
            if number:
                self._programs.add(number, raw)
            decoder = functools.partial(self._decode, raw, pages is None)
        else:
            prepared = self._programs.get(number)
            counters.count("request.prepared")
            check_count("etags", etags)
            guards = pipelined.guards_of(request_id, etags) if request_id or etags else ("", {})
            decoder = functools.partial(self._bind, prepared, prepared.inputs(inputs), *guards)
        self._spawn(tag, Request(self._admission.host, trace, grant, deadline), decoder, pages)

    def _answer(self, tag: int, call: Any, grant: Grant, arrived: float) -> bool:
        """Reply at once, if the call has nothing but inputs and its program's compiled plan can run."""
        if not ((prepared := self._programs.by_number.get(call.program)) and (compiled := prepared.compiled)):
            return False
        inputs, timeout, lent = call.inputs[:], call.timeout_micros, None
        if call.request or call.request_id or call.etags or UnknownFieldSet(call):
            return False
        if timeout and arrived + timeout / 1e6 <= time.monotonic():
            return False
        if grant.prefix and not all(name.startswith(grant.prefix) for name in prepared.program.stored):
            return False
        if shared := call.shared:
            if (pages := CallPages(shared, self._memory)).input_offsets:
                return False
            lent = pages.lent
        if not (outputs := compiled.run(inputs)):
            return False
        if lent:
            views = [_copied_to(lent, view) for view in outputs.views]
            reply = pipelined.reply(tag, *encode_lent(views, compiled.response, lent))
            sent = len(reply) + sum(view.nbytes for view in views if lent.holds(view))
        else:
            sent = len(reply := pipelined.compiled_reply(tag, outputs, compiled.response))
        self._outbox.add_unpaid(reply)
        self._call_log.finish_inline(
            METHOD, prepared.program.main_op, self._device, arrived, inputs, sent, self._peer
        )
        return True

    async def _decode(self, raw: bytes, may_answer: bool, request: Request) -> bytes | tuple[Call, set[int]]:
        if may_answer and (response := self._service.repeated.answer(raw, request)):
            return response
        return await self._service.decode_call(service_pb2.RunRequest, raw, request)

    async def _bind(
        self,
        prepared: Prepared,
        inputs: list[decode.Input],
        request_id: str,
        etags: dict[str, str],
        request: Request,
    ) -> tuple[Call, set[int]]:
        self._service.authorise(call := prepared.call(request, request_id, etags))
        return call, decode.add_inputs(call, inputs, self._admission.host)

    def _spawn(self, tag: int, request: Request, decoder: _Decoder, pages: CallPages | None) -> None:
        if len(self.running) >= MAX_IN_FLIGHT:
            problem = f"{MAX_IN_FLIGHT} calls are in flight on this stream; try again"
            raise ResourceExhausted("QUEUE_FULL", problem, RETRY_SECONDS)
        token = TRACE.set(request.trace)
        try:
            request.charge(encode.CALL_BYTES + encode.MESSAGE_COPIES * request.trace.received)
            self._admission.enter()
            running = self.running[tag] = _Running(request)
            running.task = asyncio.create_task(self._serve(tag, running, decoder, pages))
        except Error:
            request.release()
            raise
        finally:
            TRACE.reset(token)

    async def _serve(self, tag: int, running: _Running, decoder: _Decoder, pages: CallPages | None) -> None:
        request, trace, timer = running.request, running.request.trace, None
        running.has_begun = True
        if (seconds := request.deadline - time.monotonic()) <= 0:
            running.stopped_by = running.stopped_by or timed_out()
        elif seconds < MAX_TIMEOUT_SECONDS:
            timer = asyncio.get_running_loop().call_later(seconds, lambda: running.stop(timed_out()))
        try:
            if running.stopped_by:
                raise asyncio.CancelledError
            reply = pipelined.reply(tag, *await self._run(request, decoder, pages))
        except (Exception, asyncio.CancelledError) as failure:
            error = self._failures.report(failure, trace, self._peer)
            reply = pipelined.failure(tag, (isinstance(error, Cancelled) and running.stopped_by) or error)
        else:
            trace.sent += len(reply)
            self._call_log.finish(trace, None, self._peer)
        finally:
            if timer:
                timer.cancel()
            running.task = None
            del self.running[tag], decoder, pages
            self._admission.leave()
        if self._is_closed or len(reply) <= UNPAID_BYTES:
            request.release()
        if not self._is_closed:
            self._outbox.add(reply, request)
            self._outbox.wake()

    async def _run(
        self, request: Request, decoder: _Decoder, pages: CallPages | None
    ) -> tuple[bytes, list[int]]:
        if isinstance(decoded := await decoder(request), bytes):
            return decoded, []
        return await run(self._service, *decoded, pages, self._authenticate)


def _copied_to(lent: LentMemory, output: View) -> View:
    """A copy of a large output in the lent pages, if they have room, or else the output itself."""
    if output.nbytes < LENT_FROM_BYTES or not (copy := lent.empty(output.dtype, output.shape)):
        return output
    bytes_of(copy)[:] = bytes_of(output)
    return copy
