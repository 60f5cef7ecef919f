"""The boundary between gRPC and the service: admission on the way in, and errors on the way out."""

import logging
import re
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from tensorsift import _wire
from tensorsift._errors import Error, InvalidArgument, ResourceExhausted, Unavailable, to_status
from tensorsift.v1 import service_pb2
from tensorsift_kernels.compiler.workshop import CompileError
from tensorsift_server.pool.trace import TRACE, Trace
from tensorsift_server.rpc.access import Access, Grant
from tensorsift_server.rpc.admission import Admission
from tensorsift_server.rpc.monitor import Monitor
from tensorsift_server.rpc.service import Service

log = logging.getLogger(__name__)

_Method = Callable[[bytes, Any, Grant], Awaitable[bytes | None]]


class _Cancelled(Error):
    """Stands in metrics and logs for a call whose caller gave up, or whose deadline passed."""

    code = grpc.StatusCode.CANCELLED


def handlers(service: Service, admission: Admission, access: Access, monitor: Monitor) -> dict[str, Any]:
    """One for each method of the schema.

    All are registered as taking a stream, which looks the same on the wire. gRPC would otherwise read a
    unary call's message before we could check its token and admit it.
    """
    found: dict[str, Any] = {}
    for method in service_pb2.DESCRIPTOR.pool.FindServiceByName(_wire.SERVICE).methods:
        implementation = getattr(service, re.sub("(?<=.)(?=[A-Z])", "_", method.name).lower())
        kind = (
            grpc.stream_stream_rpc_method_handler
            if method.name == "RunStream"
            else grpc.stream_unary_rpc_method_handler
        )
        found[method.name] = kind(_guarded(method.name, implementation, admission, access, monitor))
    return found


def _guarded(name: str, method: _Method, admission: Admission, access: Access, monitor: Monitor) -> Any:
    async def serve(context: Any, trace: Trace) -> bytes | None:
        grant = access.authenticate(context)
        admission.enter()
        try:
            raw = await admission.first_message(context)
            if raw is grpc.aio.EOF:
                raise InvalidArgument("BAD_MESSAGE", "the call has no request")
            trace.received += len(raw)
            _paid = admission.charge(len(raw))
            return await method(raw, context, grant)
        finally:
            admission.leave()

    def report(error: Error, trace: Trace, context: Any) -> Any:
        monitor.finish(trace, error, context)
        return to_status(error)

    async def handle(_: object, context: Any) -> bytes | None:
        TRACE.set(trace := Trace(name))
        try:
            reply = await serve(context, trace)
        except BaseException as failure:
            try:
                if not isinstance(failure, Exception):
                    monitor.finish(trace, _Cancelled("CANCELLED", "the caller gave up"), context)
                    raise
                status = report(_as_error(name, failure), trace, context)
            finally:
                _clear(failure)
        else:
            trace.sent += len(reply or b"")
            monitor.finish(trace, None, context)
            return reply
        await context.abort(*status)
        return None

    return handle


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
