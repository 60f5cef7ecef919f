"""The boundary between gRPC and the service: admission on the way in, and errors on the way out."""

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
from tensorsift_server.rpc.admission import CALL_BYTES, MESSAGE_COPIES, Admission, RpcContext
from tensorsift_server.rpc.auth import Access, Grant
from tensorsift_server.rpc.call_log import Monitor
from tensorsift_server.rpc.health import Health, reflect
from tensorsift_server.rpc.service import Service
from tensorsift_server.telemetry.trace import TRACE, Trace

log = logging.getLogger(__name__)

_Method = Callable[[bytes, RpcContext, Grant], Awaitable[bytes | None]]


class _Cancelled(Error):
    """Stands in metrics and logs for a call whose caller gave up, or whose deadline passed."""

    code = grpc.StatusCode.CANCELLED


class Routes(grpc.GenericRpcHandler):
    """Every method of every service.

    All are registered as taking a stream, which looks the same on the wire. gRPC would otherwise read a
    unary call's message before we could check its token and admit it.
    """

    def __init__(self, service: Service, health: Health, guard: Callable[[str, _Method], Any]) -> None:
        self._routes = {f"/{HEALTH_SERVICE}/{name}": one for name, one in health.handlers().items()}
        self._routes[f"/{REFLECTION_SERVICE}/ServerReflectionInfo"] = grpc.stream_stream_rpc_method_handler(
            guard("ServerReflectionInfo", reflect)
        )
        for method in service_pb2.DESCRIPTOR.pool.FindServiceByName(wire.SERVICE).methods:
            implementation = getattr(service, re.sub("(?<=.)(?=[A-Z])", "_", method.name).lower())
            kind = (
                grpc.stream_stream_rpc_method_handler
                if method.name == "RunStream"
                else grpc.stream_unary_rpc_method_handler
            )
            self._routes[f"/{wire.SERVICE}/{method.name}"] = kind(guard(method.name, implementation))

    def service(self, handler_call_details: Any) -> Any:
        return self._routes.get(handler_call_details.method)


def guarded(admission: Admission, access: Access, monitor: Monitor, name: str, method: _Method) -> Any:
    async def serve(rpc: RpcContext, trace: Trace) -> bytes | None:
        grant, reply = access.authenticate(rpc.context), None
        admission.enter()
        try:
            raw = await rpc.receive()
            if raw is grpc.aio.EOF:
                raise InvalidArgument("BAD_MESSAGE", "the call has no request")
            trace.received += len(raw)
            rpc.charge(CALL_BYTES + MESSAGE_COPIES * len(raw))
            reply = await method(raw, rpc, grant)
            return reply
        finally:
            admission.leave()
            rpc.finish(len(reply or b""))

    def report(error: Error, trace: Trace, context: Any) -> Any:
        admission.note(error)
        monitor.finish(trace, error, context)
        return to_status(error)

    async def handle(_: object, context: Any) -> bytes | None:
        TRACE.set(trace := Trace(name))
        rpc = RpcContext(admission, context)
        try:
            reply = await serve(rpc, trace)
        except BaseException as failure:
            try:
                if not isinstance(failure, Exception):
                    monitor.finish(trace, _Cancelled("CANCELLED", "the caller gave up or stalled"), context)
                    raise
                status = report(_as_error(name, failure), trace, context)
            finally:
                _clear(failure)
        else:
            trace.sent += len(reply or b"")
            monitor.finish(trace, None, context)
            return reply
        await rpc.abort(status)
        return None

    return handle


def is_worth_logging(record: logging.LogRecord) -> bool:
    """A filter for gRPC's log, which has a traceback for each reply whose caller left while it was sent."""
    failure = record.exc_info[1] if record.exc_info else None
    return not (isinstance(failure, grpc.aio.InternalError) and "SendMessageOperation" in str(failure))


def _as_error(method: str, failure: Exception) -> Error:
    if isinstance(failure, Error):
        return failure
    if isinstance(failure, MemoryError):
        return ResourceExhausted("MEMORY_FULL", "the machine is out of memory, although the budget is not")
    if isinstance(failure, grpc.aio.InternalError):  # How a write to a caller that has gone fails.
        return Unavailable("CALLER_GONE", "the connection was lost")
    log.error("%s failed", method, exc_info=failure)
    if isinstance(failure, CompileError):
        return Error("COMPILE_FAILED", "a kernel could not be compiled; the server's log says why")
    return Error("INTERNAL", "the server has a bug; its log has the details")


def _clear(failure: BaseException | None) -> None:
    """Free the call's tensors now. A traceback's frames hold them, in cycles that are collected late."""
    while failure is not None:
        traceback.clear_frames(failure.__traceback__)
        failure = failure.__context__
