"""From a request's bytes to a `Call`."""

import ctypes
from collections.abc import Callable
from typing import Any

import xxhash
from google.protobuf.message import DecodeError

from tensorsift import Error, InvalidArgument
from tensorsift.v1 import service_pb2
from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.errors import located, quoted
from tensorsift_server.execute.call import Call
from tensorsift_server.ir.dtypes import CODE, bytes_of
from tensorsift_server.ops import OPS
from tensorsift_server.plan.cache import PlanCache
from tensorsift_server.plan.validate import (
    check_count,
    check_name,
    declared_type,
    read_tensor,
    reject_unknown_fields,
)

MAX_REQUEST_ID_BYTES = 128
_PER_CALL_FIELDS = ("inputs", "device", "request_id", "etags", "readable", "describe")
_NO_BYTES: Any = None


def parsed(parse: Callable[[bytes], Any], raw: bytes) -> Any:
    try:
        return parse(raw)
    except DecodeError as error:
        raise InvalidArgument("BAD_MESSAGE", f"the request is not valid protobuf: {error}") from None


def run_request_in(kind: Any, raw: bytes) -> service_pb2.RunRequest:
    """The program that a request of this kind has in it."""
    request = parsed(kind.FromString, raw)
    if kind is service_pb2.RunRequest:
        return request  # type: ignore[no-any-return]
    reject_unknown_fields(request)
    if kind is service_pb2.ApplyRequest:
        return _one_node(request)
    if kind is service_pb2.RunStreamRequest and (not request.HasField("header") or request.header.readable):
        raise InvalidArgument("BAD_STREAM", "a stream starts with its header, which cannot set readable")
    return request.run if kind is service_pb2.ExplainRequest else request.header  # type: ignore[no-any-return]


def _one_node(request: service_pb2.ApplyRequest) -> service_pb2.RunRequest:
    """A program of one node, all of whose results are sent back."""
    name = request.op.WhichOneof("kind")
    results = [str(number) for number in range(OPS[name].results if name else 0)]
    run = service_pb2.RunRequest(device=request.device, readable=request.readable)
    run.nodes.add(outputs=results).op.CopyFrom(request.op)
    for result in results:
        run.outputs.add(value=result)
    return run


def call_of(request: service_pb2.RunRequest, plans: PlanCache) -> tuple[Call, list[service_pb2.Input]]:
    """The call, and the inputs that it still lacks. This takes `request` apart, and allocates no tensor."""
    inputs, etags = request.inputs, request.etags
    check_count("inputs", inputs)
    check_count("etags", etags)
    listed, guards = inputs[:], {check_name(name): etags[name] for name in etags} if etags else {}
    device, request_id, readable = request.device, request.request_id, request.readable
    if len(request_id.encode()) > MAX_REQUEST_ID_BYTES:
        raise InvalidArgument(
            "BAD_REQUEST_ID",
            f"the request id is {quoted(request_id)}; use at most {MAX_REQUEST_ID_BYTES} bytes",
        )
    describe = request.describe
    for field in _PER_CALL_FIELDS:
        request.ClearField(field)
    program = plans.program(request.SerializeToString(), tuple([one.name for one in listed]))
    return Call(program, [], [], device, guards, request_id, describe=describe, readable=readable), listed


def add_inputs(call: Call, inputs: list[service_pb2.Input], host: CachingAllocator) -> set[int]:
    """Give the call its inputs, and return the positions of the streamed ones, which have no memory yet."""
    streamed, has_receipt = set(), call.has_receipt
    for position, one in enumerate(inputs):
        tensor, digest = one.tensor, b""
        try:
            reject_unknown_fields(one)
            reject_unknown_fields(tensor)
            if one.streamed:
                view = View(_NO_BYTES, *_streamed_type(tensor))
                streamed.add(position)
            else:
                declared, data = read_tensor(tensor)
                view = host.empty(*declared)  # type: ignore[arg-type]
                if has_receipt:
                    digest = xxhash.xxh3_128_digest(data)  # type: ignore[arg-type]
                if isinstance(data, bytes):
                    ctypes.memmove(view.address, data, len(data))
                else:
                    bytes_of(view)[:] = data
        except Error as error:
            raise located(error, f"input {quoted(one.name)}") from None
        call.inputs.append(view)
        call.literals.append(literal := one.literal or not tensor.dtype)
        if has_receipt:
            label = f"{one.name.encode().hex()} {CODE[view.dtype]} {list(view.shape)} {literal:d}\n"
            # An upload adds the digest of a streamed input's bytes.
            call.digests.append(label.encode() + digest)
    return streamed


def _streamed_type(tensor: Any) -> Any:
    if any(field.name not in ("dtype", "shape") for field, _ in tensor.ListFields()):
        raise InvalidArgument("BAD_TENSOR", "it is streamed, so give it only a dtype and a shape")
    return declared_type(tensor)
