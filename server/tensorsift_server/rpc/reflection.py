"""gRPC's reflection service. Its stock handler would read messages outside the budget."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensorsift._shared import wire
from tensorsift_server.execute.request import Request
from tensorsift_server.rpc.codec.decode import parse_small
from tensorsift_server.rpc.context import RpcContext

_SERVICES = (wire.SERVICE, wire.TABLE_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)


async def reflect(raw: bytes, request: Request, rpc: RpcContext) -> None:
    async def queries(message: Any) -> AsyncIterator[Any]:
        while message is not grpc.aio.EOF:
            yield parse_small(reflection_pb2.ServerReflectionRequest, message)
            message = await rpc.receive()

    servicer: Any = reflection.aio.ReflectionServicer(_SERVICES)
    async for reply in servicer.ServerReflectionInfo(queries(raw), rpc.context):
        await rpc.send(reply.SerializeToString())
