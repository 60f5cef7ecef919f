"""The methods of TensorService. Each takes its first message as bytes, and returns its reply as bytes."""

import itertools
import time
from typing import Any

import grpc

import tensorsift
from tensorsift import _wire
from tensorsift._errors import InvalidArgument
from tensorsift.v1 import service_pb2 as pb
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.executor import Executor
from tensorsift_server.execute.transfer import chunks
from tensorsift_server.ops import OPS
from tensorsift_server.plan.messages import check_name, reject_unknown_fields
from tensorsift_server.pool.trace import TRACE
from tensorsift_server.rpc import decode, encode
from tensorsift_server.rpc.access import Access, Grant
from tensorsift_server.rpc.admission import Admission
from tensorsift_server.rpc.upload import Upload

MAX_PAGE_SIZE = 1000


class Service:
    def __init__(self, executor: Executor, admission: Admission, access: Access) -> None:
        self._executor = executor
        self._admission = admission
        self._access = access
        self._host = executor.pool.host

    async def apply(self, raw: bytes, context: Any, grant: Grant) -> bytes:
        call = self._inline_call(decode.run_request_of(decode.parsed(pb.ApplyRequest.FromString, raw)), grant)
        result = await self._executor.run(_timed(call, context))
        return encode.whole_reply(result, pb.ApplyResponse(device=result.response.device), call.readable)

    async def run(self, raw: bytes, context: Any, grant: Grant) -> bytes:
        call = self._inline_call(decode.parsed(pb.RunRequest.FromString, raw), grant)
        result = await self._executor.run(_timed(call, context))
        return encode.whole_reply(result, result.response, call.readable)

    async def run_stream(self, raw: bytes, context: Any, grant: Grant) -> None:
        first = _message(pb.RunStreamRequest, raw)
        if not first.HasField("header") or first.header.readable:
            raise InvalidArgument("BAD_STREAM", "a stream starts with its header, which cannot set readable")
        call, streamed = self._call(first.header, grant)
        call.streamed = True
        with self._executor.streaming(_timed(call, context), streamed) as sinks:
            upload = Upload(call, streamed, self._host.memory, sinks)
            while (raw := await self._admission.transfer(context.read())) is not grpc.aio.EOF:
                TRACE.get().received += len(raw)
                await upload.feed(raw)
            upload.finish()
            # The token may have been withdrawn during the upload.
            self._access.authorise(call, self._access.authenticate(context))
            await self._send(await self._executor.run(call), context)

    async def _send(self, result: Result, context: Any) -> None:
        try:
            await self._write(encode.stream_header(result), context)
            async for position, parts in chunks(result, self._host):
                await self._write(_wire.encode_chunk(position, *parts), context)
        finally:
            if result.pin:
                result.pin.release()

    async def explain(self, raw: bytes, context: Any, grant: Grant) -> bytes:
        call, streamed = self._call(_message(pb.ExplainRequest, raw).run, grant)
        return (await self._executor.explain(call, streamed)).SerializeToString()

    async def get_tensor(self, raw: bytes, context: Any, grant: Grant) -> bytes:
        name = check_name(_message(pb.GetTensorRequest, raw).name)
        grant.check_name(name)
        return pb.GetTensorResponse(
            tensor=self._executor.store.catalogue.get(name).info()
        ).SerializeToString()

    async def list_tensors(self, raw: bytes, context: Any, grant: Grant) -> bytes:
        request = _message(pb.ListTensorsRequest, raw)
        if request.page_size < 0:
            raise InvalidArgument(
                "BAD_PAGE_SIZE", f"page_size is {request.page_size}; use 0 to {MAX_PAGE_SIZE}"
            )
        size = min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
        entries = self._executor.store.catalogue.listed(grant.narrowed(request.prefix), request.page_token)
        page = pb.ListTensorsResponse(tensors=[entry.info() for entry in itertools.islice(entries, size)])
        if next(entries, None):
            page.next_page_token = page.tensors[-1].name
        return page.SerializeToString()

    async def get_server_info(self, raw: bytes, context: Any, grant: Grant) -> bytes:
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

    async def _write(self, message: bytes, context: Any) -> None:
        await self._admission.transfer(context.write(message))
        TRACE.get().sent += len(message)

    def _call(self, request: pb.RunRequest, grant: Grant) -> tuple[Call, set[int]]:
        call, inputs = decode.call_of(request, self._executor.plans)
        trace = TRACE.get()
        trace.program, trace.request_id = call.program, call.request_id
        self._access.authorise(call, grant)
        return call, decode.add_inputs(call, inputs, self._host.memory)

    def _inline_call(self, request: pb.RunRequest, grant: Grant) -> Call:
        call, streamed = self._call(request, grant)
        if streamed:
            raise InvalidArgument("BAD_STREAM", f"inputs[{min(streamed)}] is streamed; use RunStream")
        return call


def _timed(call: Call, context: Any) -> Call:
    if (seconds := context.time_remaining()) is not None:
        call.deadline = time.monotonic() + seconds
    return call


def _message(message_type: Any, raw: bytes) -> Any:
    message = decode.parsed(message_type.FromString, raw)
    reject_unknown_fields(message)
    return message
