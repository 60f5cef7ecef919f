"""The methods of TensorService. Each takes its first message as bytes, and returns its reply as bytes."""

import itertools
import time
from typing import Any

import grpc

import tensorsift
from tensorsift import InvalidArgument
from tensorsift._shared import wire
from tensorsift.v1 import service_pb2 as pb
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.executor import Executor
from tensorsift_server.execute.transfer import chunks
from tensorsift_server.ops import OPS
from tensorsift_server.plan.validate import check_name, reject_unknown_fields
from tensorsift_server.rpc.admission import CALL_BYTES, MESSAGE_COPIES, WINDOW_BYTES, RpcContext
from tensorsift_server.rpc.auth import Access, Grant
from tensorsift_server.rpc.codec import decode, encode
from tensorsift_server.rpc.codec.decode_cost import (
    LIGHT_BYTES,
    LIGHT_FIELDS,
    LIGHT_NUMBERS,
    decoding_bytes,
    is_cheap,
)
from tensorsift_server.rpc.codec.template_cache import TemplateCache
from tensorsift_server.rpc.codec.upload import Upload
from tensorsift_server.rpc.hints import naming_tensors
from tensorsift_server.store.store import pending_error
from tensorsift_server.telemetry.trace import TRACE

MAX_PAGE_SIZE = 1000


class Service:
    def __init__(self, executor: Executor, access: Access) -> None:
        self._executor = executor
        self._access = access
        self._host = executor.pool.host
        self._templates = TemplateCache()

    async def apply(self, raw: bytes, rpc: RpcContext, grant: Grant) -> bytes:
        call, streamed = await self._call(pb.ApplyRequest, raw, rpc, grant)
        result = await self._run(_inline(call, streamed))
        return await self._reply(call, result, pb.ApplyResponse(device=result.response.device))

    async def run(self, raw: bytes, rpc: RpcContext, grant: Grant) -> bytes:
        if template := self._templates.find(raw):
            call = self._authorised(template.call(), grant)
            template.add_inputs(call, raw, self._host.memory)
            _attach(call, rpc)
        else:
            call = _inline(*await self._call(pb.RunRequest, raw, rpc, grant))
            self._templates.learn(raw, call)
        result = await self._run(call)
        return await self._reply(call, result, result.response)

    async def run_stream(self, raw: bytes, rpc: RpcContext, grant: Grant) -> None:
        call, streamed = await self._call(pb.RunStreamRequest, raw, rpc, grant)
        call.streamed = True
        rpc.charge(WINDOW_BYTES)
        with self._executor.streaming(call, streamed) as sinks:
            upload = Upload(call, streamed, self._host.memory, sinks)
            while (raw := await rpc.receive()) is not grpc.aio.EOF:
                TRACE.get().received += len(raw)
                await upload.feed(raw)
                del raw  # Nothing pays for it while the next one arrives.
            upload.finish()
            # The token may have been withdrawn during the upload.
            self._access.authorise(call, self._access.authenticate(rpc.context))
            await self._send(await self._run(call), rpc)

    async def _run(self, call: Call) -> Result:
        try:
            return await self._executor.run(call)
        except InvalidArgument as error:
            raise naming_tensors(error, call.program, self._executor.store.catalogue) from None

    async def _send(self, result: Result, rpc: RpcContext) -> None:
        try:
            await _write(encode.stream_header(result), rpc)
            async for position, parts in chunks(result, self._host):
                self._access.authenticate(rpc.context)  # A withdrawn token's downloads end too.
                await _write(wire.encode_chunk(position, *parts), rpc)
        finally:
            if result.pin:
                result.pin.release()

    async def explain(self, raw: bytes, rpc: RpcContext, grant: Grant) -> bytes:
        call, streamed = await self._call(pb.ExplainRequest, raw, rpc, grant)
        try:
            return _paid(await self._executor.explain(call, streamed), rpc)
        except InvalidArgument as error:
            raise naming_tensors(error, call.program, self._executor.store.catalogue) from None

    async def get_tensor(self, raw: bytes, rpc: RpcContext, grant: Grant) -> bytes:
        name = check_name(_message(pb.GetTensorRequest, raw).name)
        grant.check_name(name)
        if name in self._executor.store.pending_names():
            raise pending_error(name)
        return pb.GetTensorResponse(
            tensor=self._executor.store.catalogue.get(name).info()
        ).SerializeToString()

    async def list_tensors(self, raw: bytes, rpc: RpcContext, grant: Grant) -> bytes:
        request = _message(pb.ListTensorsRequest, raw)
        if request.page_size < 0:
            raise InvalidArgument(
                "BAD_PAGE_SIZE", f"page_size is {request.page_size}; use 0 to {MAX_PAGE_SIZE}"
            )
        size = min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        store, prefix = self._executor.store, grant.narrowed(request.prefix)
        if behind := [name for name in store.pending_names() if name.startswith(prefix)]:
            raise pending_error(min(behind))
        entries = store.catalogue.listed(prefix, request.page_token)
        page = pb.ListTensorsResponse(tensors=[entry.info() for entry in itertools.islice(entries, size)])
        if next(entries, None):
            page.next_page_token = page.tensors[-1].name
        return _paid(page, rpc)

    async def get_server_info(self, raw: bytes, rpc: RpcContext, grant: Grant) -> bytes:
        _message(pb.GetServerInfoRequest, raw)
        durable = self._executor.store.journal.durable
        info = pb.GetServerInfoResponse(version=tensorsift.__version__, ops=list(OPS), durable=durable)
        info.read_only = self._access.read_only
        for device in self._executor.pool.devices:
            info.devices.add(
                name=device.name,
                description=device.backend.description,
                memory_limit=device.memory.limit,
                memory_used=0 if grant.prefix else device.memory.used,
                fault=device.fault,
            )
        for remote in await self._executor.remote_devices():
            remote.memory_used = 0 if grant.prefix else remote.memory_used
            info.devices.append(remote)
        return info.SerializeToString()

    async def _call(self, kind: Any, raw: bytes, rpc: RpcContext, grant: Grant) -> tuple[Call, set[int]]:
        """The call, and the positions of its streamed inputs."""
        if is_cheap(raw, kind):
            call, streamed = self._decode(kind, raw, grant)
        else:
            rpc.charge(await self._executor.offload(decoding_bytes, raw, kind))
            call, streamed = await self._executor.offload(self._decode, kind, raw, grant)
        _attach(call, rpc)
        return call, streamed

    def _decode(self, kind: Any, raw: bytes, grant: Grant) -> tuple[Call, set[int]]:
        call, inputs = decode.call_of(decode.run_request_in(kind, raw), self._executor.plans)
        return call, decode.add_inputs(self._authorised(call, grant), inputs, self._host.memory)

    def _authorised(self, call: Call, grant: Grant) -> Call:
        trace = TRACE.get()
        trace.op, trace.request_id = call.program.main_op, call.request_id
        self._access.authorise(call, grant)
        return call

    async def _reply(self, call: Call, result: Result, response: Any) -> bytes:
        if len(result.outputs) > LIGHT_FIELDS or (call.readable and encode.count(result) > LIGHT_NUMBERS):
            return await self._executor.offload(encode.whole_reply, result, response, call.readable)
        return encode.whole_reply(result, response, call.readable)


def _attach(call: Call, rpc: RpcContext) -> None:
    if call.program.nbytes > CALL_BYTES:  # The cache may drop it and its plan while the call has them.
        rpc.charge(2 * call.program.nbytes)
    if (seconds := rpc.context.time_remaining()) is not None:
        call.deadline = time.monotonic() + seconds
    call.charge = rpc.charge


def _inline(call: Call, streamed: set[int]) -> Call:
    if streamed:
        raise InvalidArgument("BAD_STREAM", f"inputs[{min(streamed)}] is streamed; use RunStream")
    return call


async def _write(message: bytes, rpc: RpcContext) -> None:
    await rpc.send(message)
    TRACE.get().sent += len(message)


def _paid(response: Any, rpc: RpcContext) -> bytes:
    reply: bytes = response.SerializeToString()
    rpc.charge(MESSAGE_COPIES * len(reply))
    return reply


def _message(kind: Any, raw: bytes) -> Any:
    """A request that has no program."""
    if len(raw) > LIGHT_BYTES:
        decoding_bytes(raw, kind, LIGHT_FIELDS)
    message = decode.parsed(kind.FromString, raw)
    reject_unknown_fields(message)
    return message
