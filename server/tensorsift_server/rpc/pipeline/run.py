"""Runs one pipelined call as a transaction, with any inputs and outputs in shared memory."""

import asyncio
from collections.abc import Callable, Sequence

from tensorsift import InvalidArgument
from tensorsift._shared import wire
from tensorsift.v1 import service_pb2
from tensorsift_kernels import counters
from tensorsift_kernels.view import View
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.reply import LentMemory
from tensorsift_server.execute.request import Grant
from tensorsift_server.execute.transfer import moved_to
from tensorsift_server.plan.validate import reject_unknown_fields
from tensorsift_server.rpc.codec import decode, encode
from tensorsift_server.rpc.codec.decode_cost import CHEAP_FIELDS
from tensorsift_server.rpc.codec.upload import Upload
from tensorsift_server.rpc.pipeline.shared_memory import SharedMemory
from tensorsift_server.rpc.service import Service

LENT_FROM_BYTES = 128 << 10  # A smaller reply is faster on the socket, even if pages are lent.
MAX_PAGES_BYTES = 128 << 10  # The limit for an encoded `SharedPages`, which bounds the cost of parsing it.

_RAW = encode.UNARY._replace(max_bytes=wire.MAX_PIPELINED_BYTES)
_READABLE = encode.READABLE._replace(max_bytes=wire.MAX_PIPELINED_BYTES)
_LENT = encode.STREAMED._replace(max_bytes=LENT_FROM_BYTES)


class CallPages:
    """The pages of shared memory that one call may use."""

    def __init__(self, raw: bytes, memory: SharedMemory | None) -> None:
        if not memory or len(raw) > MAX_PAGES_BYTES:
            problem = "has too many input_offsets" if memory else "needs the local socket, and a memfd"
            raise InvalidArgument("BAD_SHARED_MEMORY", f"`shared` {problem}")
        reject_unknown_fields(pages := decode.parse(service_pb2.SharedPages.FromString, raw))
        self.memory, self.input_offsets = memory, pages.input_offsets[:]
        self.lent = memory.lend(pages.output_offset, pages.output_bytes) if pages.output_bytes else None


async def run(
    service: Service,
    call: Call,
    streamed: set[int],
    pages: CallPages | None,
    authenticate: Callable[[], Grant],
) -> tuple[bytes, list[int]]:
    """The call's serialised `RunResponse`, and its `output_offsets`."""
    offsets, lent = (pages.input_offsets, pages.lent) if pages else ([], None)
    if len(offsets) != len(streamed):
        problem = f"the call has {len(streamed)} streamed inputs and {len(offsets)} input_offsets"
        raise InvalidArgument("BAD_STREAM", f"{problem}; without shared memory, use RunStream")
    if call.reply.number_bytes:
        call.reply, lent = _READABLE, None
    else:
        call.reply = _LENT._replace(lent=lent) if lent else _RAW
    if not (pages and (lent or streamed)):
        result = await service.run_call(call)
        return await service.encode(call, result, result.response), []
    host = service.executor.pool.host
    inputs = {
        at: pages.memory.read(offset, call.inputs[at].nbytes)
        for at, offset in zip(sorted(streamed), offsets, strict=True)
    }
    with service.executor.open_stream(call, streamed) as stream:
        if inputs:
            await _copy_in(Upload(call, streamed, host.memory, stream.sinks), inputs)
            call.request.trace.received += sum(map(len, inputs.values()))
            call.request.grant = authenticate()  # It may have changed during the copy.
            service.access.authorise(call.request.grant, call.program, call.etags)
        result = await service.run_call(call, stream)
        if not lent:
            return await service.encode(call, result, result.response), []
        try:
            result = await moved_to(lent, result, host)
        finally:
            result.close()
    call.request.trace.sent += sum(output.nbytes for output in _views(result) if lent.holds(output))
    arguments = _views(result), result.response.SerializeToString(), lent
    if len(result.outputs) > CHEAP_FIELDS:
        return await service.executor.engine.offload(encode_lent, *arguments)
    return encode_lent(*arguments)


def encode_lent(outputs: Sequence[View], response: bytes, lent: LentMemory) -> tuple[bytes, list[int]]:
    """As `run` gives, for dense host views of which some may be in `lent`."""
    offsets = [output.offset * output.dtype.size if lent.holds(output) else -1 for output in outputs]
    counters.count("reply.shared_output", len(offsets) - offsets.count(-1))
    return encode.with_outputs(outputs, response, lent), offsets


async def _copy_in(upload: Upload, inputs: dict[int, memoryview]) -> None:
    counters.count("request.shared_input", len(inputs))
    for position, data in inputs.items():
        for start in range(0, len(data), wire.CHUNK_BYTES):
            await upload.add(position, data[start : start + wire.CHUNK_BYTES])
            await asyncio.sleep(0)
    upload.finish()


def _views(result: Result) -> list[View]:
    return [output for output in result.outputs if isinstance(output, View)]
