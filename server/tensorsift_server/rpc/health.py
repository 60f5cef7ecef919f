"""gRPC's health and reflection services. Their stock handlers would read messages outside any budget."""

import traceback
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensorsift import Error, InvalidArgument
from tensorsift._shared import wire
from tensorsift._shared.status import to_status
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.device.resident_memory import ResidentMemory
from tensorsift_server.rpc.admission import Admission, RpcContext
from tensorsift_server.rpc.auth import Grant
from tensorsift_server.rpc.codec.decode import parsed

MAX_REQUEST_BYTES = 2048
MAX_WATCHERS = 256
_SERVICES = (wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)


class Health:
    """It needs no token, so it has a place of its own to read in, and takes nothing from other calls."""

    def __init__(self, host: CachingAllocator, heap: ResidentMemory) -> None:
        self.servicer = health.aio.HealthServicer()
        self.admission = Admission(host, heap, MAX_WATCHERS, free_places=1, may_pay=False)

    def handlers(self) -> dict[str, Any]:
        encode = health_pb2.HealthCheckResponse.SerializeToString
        return {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, response_serializer=encode),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, response_serializer=encode),
        }

    async def _check(self, _: object, context: Any) -> Any:
        """It never waits and is never refused: with no place to read in, it answers for the whole server."""
        rpc, request = RpcContext(self.admission, context), health_pb2.HealthCheckRequest()
        try:
            if self.admission.take_place():
                request = _small(type(request), await rpc.receive(has_place=True))
        except Error as error:
            status = _refusal(error)
        else:
            return await self.servicer.Check(request, context)
        return await rpc.abort(status)

    async def _watch(self, _: object, context: Any) -> None:
        rpc = RpcContext(self.admission, context)
        try:
            self.admission.enter()
            try:
                await self.servicer.Watch(_small(health_pb2.HealthCheckRequest, await rpc.receive()), context)
            finally:
                self.admission.leave()
        except Error as error:
            status = _refusal(error)
        else:
            return
        await rpc.abort(status)


async def reflect(raw: bytes, rpc: RpcContext, grant: Grant) -> None:
    async def requests(message: Any) -> AsyncIterator[Any]:
        while message is not grpc.aio.EOF:
            yield _small(reflection_pb2.ServerReflectionRequest, message)
            message = await rpc.receive()

    servicer: Any = reflection.aio.ReflectionServicer(_SERVICES)
    async for reply in servicer.ServerReflectionInfo(requests(raw), rpc.context):
        await rpc.send(reply.SerializeToString())


def _refusal(error: Error) -> tuple[Any, ...]:
    """Send it outside the `except` block. The call would otherwise keep the error, and its message too."""
    traceback.clear_frames(error.__traceback__)
    return to_status(error)


def _small(message_type: Any, raw: Any) -> Any:
    if raw is grpc.aio.EOF or len(raw) > MAX_REQUEST_BYTES:
        raise InvalidArgument("BAD_MESSAGE", f"send a request, of at most {MAX_REQUEST_BYTES} bytes")
    return parsed(message_type.FromString, raw)
