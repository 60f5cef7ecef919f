"""Lets a unary method take and return JSON."""

import asyncio
from typing import Any

from tensorsift.v1 import service_pb2, table_pb2
from tensorsift_server.execute.engine import Engine
from tensorsift_server.execute.request import Request
from tensorsift_server.rpc.codec import json_decode, json_encode
from tensorsift_server.rpc.context import RpcContext
from tensorsift_server.rpc.handlers import Method
from tensorsift_server.rpc.http.call import check_size

#: A larger request, or one with more objects, is converted off the event loop. These take a few ms.
INLINE_BYTES, INLINE_OBJECTS = 48 << 10, 64
#: The JSON of a reply up to this size, in binary, is within what every call is charged.
WHOLE_BYTES = 4 << 10
CHUNK_CHARACTERS = 16 << 10
_MESSAGES = vars(service_pb2) | vars(table_pb2)


def json_method(descriptor: Any, method: Method, engine: Engine) -> Method:
    """The same method with both of its messages converted."""
    request_type, reply_type = _MESSAGES[descriptor.input_type.name], _MESSAGES[descriptor.output_type.name]

    async def to_binary(body: bytes, request: Request) -> bytes:
        scratch = Request(engine.pool.host.memory, request.trace)
        try:
            if len(body) <= INLINE_BYTES and body.count(b"{") <= INLINE_OBJECTS:
                raw = json_decode.to_binary(body, request_type, scratch.charge)
            else:
                raw = await engine.offload(json_decode.to_binary, body, request_type, scratch.charge)
        finally:
            scratch.release()
        check_size(len(raw), "as protobuf, the request")
        if len(raw) > len(body):
            request.charge(len(raw))
        return raw

    async def call(body: bytes, request: Request, rpc: RpcContext) -> bytes | None:
        binary = await method(await to_binary(body, request), request, rpc)
        assert binary is not None
        chunks = json_encode.chunks(reply_type.FromString(binary), CHUNK_CHARACTERS)
        if len(binary) <= WHOLE_BYTES:
            return b"".join(chunks)
        del binary  # The method has charged for two copies, and reading a field makes one.
        request.trace.enter("send")
        for chunk in chunks:
            await rpc.send(chunk)
            request.trace.sent += len(chunk)
            await asyncio.sleep(0)  # Let other calls run.
        return None

    return call
