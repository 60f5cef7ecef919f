"""The unary methods of TensorService, from a request's bytes to a reply's. They use nothing of gRPC."""

from operator import attrgetter
from typing import Any

import tensorsift
from tensorsift import InvalidArgument
from tensorsift.v1 import service_pb2 as pb
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.compiled.plan import Compiler
from tensorsift_server.execute.executor import Executor, StreamedCall
from tensorsift_server.execute.request import Request
from tensorsift_server.ops import OPS
from tensorsift_server.plan.validate import check_name, reject_unknown_fields
from tensorsift_server.rpc.auth import Access
from tensorsift_server.rpc.codec import decode, encode
from tensorsift_server.rpc.codec.decode_cost import (
    CHEAP_BYTES,
    CHEAP_FIELDS,
    CHEAP_NUMBERS,
    decoding_bytes,
    is_cheap,
)
from tensorsift_server.rpc.hints import with_stored_shapes
from tensorsift_server.rpc.paging import take_page
from tensorsift_server.rpc.repeated import RepeatedReads
from tensorsift_server.store.store import pending_error
from tensorsift_server.telemetry.call_counts import CallCounts


class Service:
    """Each method is named as in the schema, in snake case. Not thread-safe: use it from the event loop."""

    def __init__(self, executor: Executor, access: Access, counts: CallCounts) -> None:
        self.executor = executor
        self.access = access
        #: Set as the listeners are bound.
        self.grpc_port = self.http_port = 0
        self._counts = counts
        self._host = executor.pool.host
        self.compiler = Compiler(executor.engine, executor.store)
        self.repeated = RepeatedReads(self.compiler, access)

    async def apply(self, raw: bytes, request: Request) -> bytes:
        call = _require_inline(*await self.decode_call(pb.ApplyRequest, raw, request))
        result = await self.run_call(call)
        return await self.encode(call, result, pb.ApplyResponse(device=result.response.device))

    async def run(self, raw: bytes, request: Request) -> bytes:
        if reply := self.repeated.answer(raw, request):
            return reply
        call = _require_inline(*await self.decode_call(pb.RunRequest, raw, request))
        result = await self.run_call(call)
        return await self.encode(call, result, result.response)

    async def explain(self, raw: bytes, request: Request) -> bytes:
        call, streamed = await self.decode_call(pb.ExplainRequest, raw, request)
        try:
            return serialise(await self.executor.explain(call, streamed), request)
        except InvalidArgument as error:
            raise with_stored_shapes(error, call.program, self.executor.store.catalogue) from None

    async def get_tensor(self, raw: bytes, request: Request) -> bytes:
        name, store = check_name(parse_plain(pb.GetTensorRequest, raw).name), self.executor.store
        request.grant.check_name(name)
        if name in store.pending_names():
            raise pending_error(name)
        return pb.GetTensorResponse(tensor=store.catalogue.get(name).full_info()).SerializeToString()

    async def list_tensors(self, raw: bytes, request: Request) -> bytes:
        query = parse_plain(pb.ListTensorsRequest, raw)
        store, prefix = self.executor.store, request.grant.narrowed(query.prefix)
        if pending := [name for name in store.pending_names() if name.startswith(prefix)]:
            raise pending_error(min(pending))
        entries, token = take_page(
            store.catalogue.listed(prefix, query.page_token), query, attrgetter("name")
        )
        page = pb.ListTensorsResponse(tensors=[entry.full_info() for entry in entries], next_page_token=token)
        return serialise(page, request)

    async def get_server_info(self, raw: bytes, request: Request) -> bytes:
        parse_plain(pb.GetServerInfoRequest, raw)
        info = pb.GetServerInfoResponse(
            version=tensorsift.__version__,
            ops=list(OPS),
            durable=self.executor.store.journal.durable,
            read_only=self.access.read_only,
            grpc_port=self.grpc_port,
            http_port=self.http_port,
        )
        for device in self.executor.pool.devices:
            info.devices.add(
                name=device.name,
                description=device.backend.description,
                memory_limit=device.memory.limit,
                memory_used=device.memory.used,
                memory_by_use=device.memory.by_use(),
                fault=device.fault,
            )
        info.devices.extend(await self.executor.remote_devices())
        if request.grant.prefix:
            for described in info.devices:
                described.ClearField("memory_used")
                described.ClearField("memory_by_use")
        else:
            info.calls.CopyFrom(self._counts.report())
        return info.SerializeToString()

    async def decode_call(self, message_type: Any, raw: bytes, request: Request) -> tuple[Call, set[int]]:
        """Decode and authorise a program's message. Also returns the positions of its streamed inputs."""
        if is_cheap(raw, message_type):
            call, streamed = self._decode(message_type, raw, request)
        else:
            offload = self.executor.engine.offload
            request.charge(await offload(decoding_bytes, raw, message_type))
            call, streamed = await offload(self._decode, message_type, raw, request)
        return call, streamed

    def authorise(self, call: Call) -> None:
        """Admit a decoded call, before any of its inputs takes memory."""
        trace = call.request.trace
        trace.op, trace.request_id = call.program.main_op, call.request_id  # A refusal is logged with these.
        self.access.authorise(call.request.grant, call.program, call.etags)
        if call.program.nbytes > encode.CALL_BYTES:  # The cache may evict it and its plan during the call.
            call.request.charge(2 * call.program.nbytes)

    async def run_call(self, call: Call, stream: StreamedCall | None = None) -> Result:
        try:
            return await (stream.run() if stream else self.executor.run(call))
        except InvalidArgument as error:
            raise with_stored_shapes(error, call.program, self.executor.store.catalogue) from None

    async def encode(self, call: Call, result: Result, response: Any) -> bytes:
        readable = bool(call.reply.number_bytes)
        if len(result.outputs) > CHEAP_FIELDS or (readable and encode.count_elements(result) > CHEAP_NUMBERS):
            return await self.executor.engine.offload(encode.whole_reply, result, response, readable)
        return encode.whole_reply(result, response, readable)

    def _decode(self, message_type: Any, raw: bytes, request: Request) -> tuple[Call, set[int]]:
        message = decode.run_request_in(message_type, raw)
        call, listed = decode.call_of(request, message, self.executor.engine.plans)
        self.authorise(call)
        return call, decode.add_inputs(call, map(decode.read_input, listed), self._host.memory)


def _require_inline(call: Call, streamed: set[int]) -> Call:
    if streamed:
        raise InvalidArgument("BAD_STREAM", f"inputs[{min(streamed)}] is streamed; use RunStream")
    return call


def serialise(response: Any, request: Request) -> bytes:
    """The response's bytes, charged to the request."""
    reply: bytes = response.SerializeToString()
    request.charge(encode.MESSAGE_COPIES * len(reply))
    return reply


def parse_plain(message_type: Any, raw: bytes) -> Any:
    """Parse a message that holds no program."""
    if len(raw) > CHEAP_BYTES:
        decoding_bytes(raw, message_type, CHEAP_FIELDS)
    message = decode.parse(message_type.FromString, raw)
    reject_unknown_fields(message)
    return message
