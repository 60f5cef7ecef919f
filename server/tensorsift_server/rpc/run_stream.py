"""The `RunStream` method: a program whose inputs and outputs travel in chunks."""

import grpc

from tensorsift._shared import wire
from tensorsift.v1 import service_pb2
from tensorsift_server.execute.call import Result
from tensorsift_server.execute.request import Request
from tensorsift_server.execute.transfer import chunks
from tensorsift_server.rpc.admission import WINDOW_BYTES
from tensorsift_server.rpc.codec import encode
from tensorsift_server.rpc.codec.upload import Upload
from tensorsift_server.rpc.context import RpcContext
from tensorsift_server.rpc.service import Service


async def run_stream(service: Service, raw: bytes, request: Request, rpc: RpcContext) -> None:
    """`raw` is the stream's header."""
    executor, access = service.executor, service.access
    call, streamed = await service.decode_call(service_pb2.RunStreamRequest, raw, request)
    call.reply = encode.STREAMED
    request.charge(WINDOW_BYTES)
    with executor.open_stream(call, streamed) as stream:
        upload = Upload(call, streamed, executor.pool.host.memory, stream.sinks)
        while (raw := await rpc.receive()) is not grpc.aio.EOF:
            request.trace.received += len(raw)
            await upload.feed(raw)
            del raw  # Free the chunk, which the budget does not count.
        upload.finish()
        request.grant = access.authenticate(rpc.authorization)  # It may have changed during the upload.
        access.authorise(request.grant, call.program, call.etags)
        await _send(service, await service.run_call(call, stream), request, rpc)


async def _send(service: Service, result: Result, request: Request, rpc: RpcContext) -> None:
    async def write(message: bytes) -> None:
        await rpc.send(message)
        request.trace.sent += len(message)

    try:
        await write(encode.stream_header(result))
        async for position, parts in chunks(result, service.executor.pool.host):
            service.access.authenticate(rpc.authorization)  # Withdrawing a token ends its downloads.
            await write(wire.encode_chunk(position, *parts))
    finally:
        result.close()
