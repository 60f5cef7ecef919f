"""gRPC's health service. Its stock handlers would read messages outside the budget."""

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from tensorsift import Error, InvalidArgument
from tensorsift._shared.status import to_status
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.device.resident_memory import ResidentMemory
from tensorsift_server.errors import clear_frames
from tensorsift_server.rpc.admission import Admission
from tensorsift_server.rpc.codec.decode import parse_small
from tensorsift_server.rpc.context import RpcContext

MAX_WATCHERS = 256


class Health:
    """Health checks need no token, so they have their own admission, and take no permit from other calls."""

    def __init__(self, host: CachingAllocator, resident: ResidentMemory) -> None:
        self.servicer = health.aio.HealthServicer()
        self.admission = Admission(host, resident, MAX_WATCHERS, free_permits=1, may_charge=False)

    def handlers(self) -> dict[str, Any]:
        encode = health_pb2.HealthCheckResponse.SerializeToString
        return {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, response_serializer=encode),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, response_serializer=encode),
        }

    async def check_server(self, rpc: RpcContext) -> bytes:
        """`Check` on the local socket, where a request is read with no permit."""
        request = parse_small(health_pb2.HealthCheckRequest, await rpc.context.read())
        if request.service:
            raise InvalidArgument("BAD_MESSAGE", "the local socket checks the whole server; name no service")
        return (await self.servicer.Check(request, None)).SerializeToString()  # type: ignore[no-any-return]

    async def _check(self, _: object, context: Any) -> Any:
        """Never waits or refuses: with no read permit, it skips the request and answers for the server."""
        rpc, request = RpcContext(self.admission, context), health_pb2.HealthCheckRequest()
        try:
            if self.admission.try_acquire_permit():
                request = parse_small(type(request), await rpc.receive(has_permit=True))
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
                await self.servicer.Watch(
                    parse_small(health_pb2.HealthCheckRequest, await rpc.receive()), context
                )
            finally:
                self.admission.leave()
        except Error as error:
            status = _refusal(error)
        else:
            return
        await rpc.abort(status)


def _refusal(error: Error) -> tuple[Any, ...]:
    """The error's status. Send it outside the `except` block, or the call keeps the error and its request."""
    clear_frames(error)
    return to_status(error)
