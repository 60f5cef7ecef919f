"""The handlers of every listener: each admits a call, creates its `Request`, and reports its error."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE
from grpc_reflection.v1alpha.reflection import SERVICE_NAME as REFLECTION_SERVICE

from tensorsift import InvalidArgument
from tensorsift._shared import wire
from tensorsift._shared.status import to_status
from tensorsift.v1 import service_pb2
from tensorsift_server.execute.request import Request
from tensorsift_server.rpc.admission import Admission
from tensorsift_server.rpc.call_log import CallLog
from tensorsift_server.rpc.codec.encode import CALL_BYTES, MESSAGE_COPIES
from tensorsift_server.rpc.context import RpcContext
from tensorsift_server.rpc.failures import Failures
from tensorsift_server.rpc.health import Health
from tensorsift_server.rpc.pipeline.stream import Pipelines
from tensorsift_server.rpc.reflection import reflect
from tensorsift_server.rpc.run_stream import run_stream
from tensorsift_server.rpc.service import Service
from tensorsift_server.rpc.table_service import TableService
from tensorsift_server.telemetry.trace import TRACE, Trace

#: Takes a call's first message. It returns the reply, or None if it has written a stream.
Method = Callable[[bytes, Request, RpcContext], Awaitable[bytes | None]]
#: Serves one call. It returns the reply, or None if it has written a stream or sent a status.
Handler = Callable[[RpcContext], Awaitable[bytes | None]]


class Routes(grpc.GenericRpcHandler):
    """The handler for each method of each service.

    All are registered as taking a stream, which looks the same on the wire. gRPC would otherwise read a
    unary call's message before its token was checked and it was admitted.
    """

    def __init__(
        self, service: Service, tables: TableService, health: Health, admission: Admission, call_log: CallLog
    ) -> None:
        self._service, self._admission, self._call_log = service, admission, call_log
        self._failures = Failures(service.executor.store, admission, call_log)
        self.pipelines = Pipelines(service, admission, call_log, self._failures)
        #: The handlers of both services and of the health check, by the names of their methods.
        self.handlers: dict[str, Handler] = {
            "Pipeline": self._reporting("Pipeline", self.pipelines.serve),
            "RunStream": self.admitting("RunStream", functools.partial(run_stream, service)),
        }
        streaming = set(self.handlers)  # Their replies are streams.
        self.handlers["WriteStream"] = self.admitting("WriteStream", tables.write_stream)
        self.handlers["Check"] = health.check_server
        #: The unary methods by their paths, each with its descriptor.
        self.unary: dict[str, tuple[Any, Method]] = {}
        self._routes = {f"/{HEALTH_SERVICE}/{name}": route for name, route in health.handlers().items()}
        self._route(
            f"/{REFLECTION_SERVICE}/ServerReflectionInfo",
            self.admitting("ServerReflectionInfo", reflect),
            True,
        )
        for path, methods in (wire.SERVICE, service), (wire.TABLE_SERVICE, tables):
            for method in service_pb2.DESCRIPTOR.pool.FindServiceByName(path).methods:
                if (name := method.name) not in self.handlers:
                    unary = _unary(getattr(methods, re.sub("(?<=.)(?=[A-Z])", "_", name).lower()))
                    self.unary[f"/{path}/{name}"] = method, unary
                    self.handlers[name] = self.admitting(name, unary)
                self._route(f"/{path}/{name}", self.handlers[name], name in streaming)

    def service(self, handler_call_details: Any) -> Any:
        return self._routes.get(handler_call_details.method)

    def _route(self, path: str, handler: Handler, streams: bool) -> None:
        async def handle(_: object, context: Any) -> bytes | None:
            return await handler(RpcContext(self._admission, context))

        register = grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler
        self._routes[path] = register(handle)

    def admitting(self, name: str, method: Method) -> Handler:
        """Wrap a method in authentication, admission, error reporting and logging."""
        admission, access, call_log = self._admission, self._service.access, self._call_log

        async def serve(rpc: RpcContext, trace: Trace) -> bytes | None:
            grant, reply = access.authenticate(rpc.authorization), None
            request = Request(admission.host, trace, grant, rpc.deadline())
            admission.enter()
            try:
                raw = await rpc.receive()
                if raw is grpc.aio.EOF:
                    raise InvalidArgument("BAD_MESSAGE", "the call has no request")
                trace.received += len(raw)
                request.charge(CALL_BYTES + MESSAGE_COPIES * len(raw))
                reply = await method(raw, request, rpc)
            finally:
                admission.leave()
                rpc.finish(request, len(reply or b""))
            trace.sent += len(reply or b"")
            call_log.finish(trace, None, rpc.peer)
            return reply

        return self._reporting(name, serve)

    def _reporting(self, name: str, serve: Callable[[RpcContext, Trace], Awaitable[bytes | None]]) -> Handler:
        async def handle(rpc: RpcContext) -> bytes | None:
            TRACE.set(trace := Trace(name))
            try:
                return await serve(rpc, trace)
            except BaseException as failure:
                if name == "Pipeline" and not isinstance(
                    failure, Exception
                ):  # Its caller has finished with it.
                    raise
                status = to_status(self._failures.report(failure, trace, rpc.peer))
                if not isinstance(failure, Exception):
                    raise
            await rpc.abort(status)
            return None

        return handle


def _unary(method: Callable[[bytes, Request], Awaitable[bytes]]) -> Method:
    return lambda raw, request, _: method(raw, request)
