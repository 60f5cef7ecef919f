"""The gRPC transport: admits each call, creates its `Request`, and turns errors into statuses."""

import functools
import logging
import re
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE
from grpc_reflection.v1alpha.reflection import SERVICE_NAME as REFLECTION_SERVICE

from tensorsift import Error, InvalidArgument, ResourceExhausted, Unavailable
from tensorsift._shared import wire
from tensorsift._shared.status import to_status
from tensorsift.v1 import service_pb2
from tensorsift_kernels.compiler.pool import CompileError
from tensorsift_server.device.allocator import RETRY_SECONDS, FullOfTensors
from tensorsift_server.execute.request import Request
from tensorsift_server.rpc.admission import Admission
from tensorsift_server.rpc.call_log import CallLog
from tensorsift_server.rpc.codec.encode import CALL_BYTES, MESSAGE_COPIES
from tensorsift_server.rpc.context import RpcContext
from tensorsift_server.rpc.health import Health
from tensorsift_server.rpc.reflection import reflect
from tensorsift_server.rpc.run_stream import run_stream
from tensorsift_server.rpc.service import Service
from tensorsift_server.telemetry.trace import TRACE, Trace

log = logging.getLogger(__name__)

#: Takes a call's first message. It returns the reply, or None if it has written a stream.
_Method = Callable[[bytes, Request, RpcContext], Awaitable[bytes | None]]


class _Cancelled(Error):
    """The error in metrics and logs for a call whose caller gave up, or whose deadline passed."""

    code = grpc.StatusCode.CANCELLED


class Routes(grpc.GenericRpcHandler):
    """The handler for each method of each service.

    All are registered as taking a stream, which looks the same on the wire. gRPC would otherwise read a
    unary call's message before its token was checked and it was admitted.
    """

    def __init__(self, service: Service, health: Health, admission: Admission, call_log: CallLog) -> None:
        handler = functools.partial(_handler, admission, service, call_log)
        self._routes = {f"/{HEALTH_SERVICE}/{name}": route for name, route in health.handlers().items()}
        self._routes[f"/{REFLECTION_SERVICE}/ServerReflectionInfo"] = grpc.stream_stream_rpc_method_handler(
            handler("ServerReflectionInfo", reflect)
        )
        for method in service_pb2.DESCRIPTOR.pool.FindServiceByName(wire.SERVICE).methods:
            name, route = method.name, f"/{wire.SERVICE}/{method.name}"
            if name == "RunStream":
                streaming = functools.partial(run_stream, service)
                self._routes[route] = grpc.stream_stream_rpc_method_handler(handler(name, streaming))
            else:
                unary = _unary(getattr(service, re.sub("(?<=.)(?=[A-Z])", "_", name).lower()))
                self._routes[route] = grpc.stream_unary_rpc_method_handler(handler(name, unary))

    def service(self, handler_call_details: Any) -> Any:
        return self._routes.get(handler_call_details.method)


def _unary(method: Callable[[bytes, Request], Awaitable[bytes]]) -> _Method:
    return lambda raw, request, _: method(raw, request)


def _handler(admission: Admission, service: Service, call_log: CallLog, name: str, method: _Method) -> Any:
    """Wrap a method in authentication, admission, error reporting and logging."""

    async def serve(rpc: RpcContext, trace: Trace) -> bytes | None:
        grant, reply = service.access.authenticate(rpc.authorization), None
        request = Request(admission.host, trace, grant, rpc.deadline())
        admission.enter()
        try:
            raw = await rpc.receive()
            if raw is grpc.aio.EOF:
                raise InvalidArgument("BAD_MESSAGE", "the call has no request")
            trace.received += len(raw)
            request.charge(CALL_BYTES + MESSAGE_COPIES * len(raw))
            reply = await method(raw, request, rpc)
            return reply
        finally:
            admission.leave()
            rpc.finish(request, len(reply or b""))

    def report(error: Error, trace: Trace, rpc: RpcContext) -> Any:
        if isinstance(error, FullOfTensors) and service.executor.store.is_freeing_expired():
            message = "the call needs the memory of expired tensors, which is being freed; try again"
            error = ResourceExhausted(error.reason, message, RETRY_SECONDS)
        admission.record_failure(error)
        call_log.finish(trace, error, rpc.peer)
        return to_status(error)

    async def handle(_: object, context: Any) -> bytes | None:
        TRACE.set(trace := Trace(name))
        rpc = RpcContext(admission, context)
        try:
            reply = await serve(rpc, trace)
        except BaseException as failure:
            try:
                if not isinstance(failure, Exception):
                    call_log.finish(trace, _Cancelled("CANCELLED", "the caller gave up or stalled"), rpc.peer)
                    raise
                status = report(_as_error(name, failure), trace, rpc)
            finally:
                _clear_frames(failure)
        else:
            trace.sent += len(reply or b"")
            call_log.finish(trace, None, rpc.peer)
            return reply
        await rpc.abort(status)
        return None

    return handle


def _as_error(method: str, failure: Exception) -> Error:
    if isinstance(failure, Error):
        return failure
    if isinstance(failure, MemoryError):
        return ResourceExhausted("MEMORY_FULL", "the machine is out of memory, although the budget is not")
    if isinstance(failure, grpc.aio.InternalError):  # Raised by a write to a caller that has gone.
        return Unavailable("CALLER_GONE", "the connection was lost")
    log.error("%s failed", method, exc_info=failure)
    if isinstance(failure, CompileError):
        return Error("COMPILE_FAILED", "a kernel could not be compiled; the server's log says why")
    return Error("INTERNAL", "the server has a bug; its log has the details")


def _clear_frames(failure: BaseException | None) -> None:
    """Free the call's tensors now. A traceback's frames hold them, in cycles that are collected late."""
    while failure is not None:
        traceback.clear_frames(failure.__traceback__)
        failure = failure.__context__
