"""Decodes a request's bytes into a `Call`."""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import xxhash
from google.protobuf.message import DecodeError

from tensorsift import Error, InvalidArgument
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2
from tensorsift_kernels.view import DType, Shape, View
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.errors import prefixed, quoted
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.request import Request
from tensorsift_server.ir.dtypes import CODE, bytes_of
from tensorsift_server.ops import OPS
from tensorsift_server.plan.cache import PlanCache
from tensorsift_server.plan.program import Program
from tensorsift_server.plan.validate import (
    check_count,
    check_name,
    declared_type,
    read_tensor,
    reject_unknown_fields,
)
from tensorsift_server.rpc.codec import encode

MAX_REQUEST_ID_BYTES = 128
MAX_SMALL_BYTES = 2048
_PER_CALL_FIELDS = ("inputs", "device", "request_id", "etags", "readable", "describe")
_NO_BYTES: Any = None


class Input(NamedTuple):
    """An input that has been validated."""

    name: str
    dtype: DType
    shape: Shape
    literal: bool
    #: Its bytes, or None if it is streamed.
    data: bytes | Array | None


def parse(parser: Callable[[bytes], Any], raw: bytes) -> Any:
    try:
        return parser(raw)
    except DecodeError as error:
        raise InvalidArgument("BAD_MESSAGE", f"the request is not valid protobuf: {error}") from None


def parse_small(message_type: Any, raw: object) -> Any:
    """Parse a health or reflection request. `raw` is not bytes if the stream has ended."""
    if not isinstance(raw, bytes) or len(raw) > MAX_SMALL_BYTES:
        raise InvalidArgument("BAD_MESSAGE", f"send a request, of at most {MAX_SMALL_BYTES} bytes")
    return parse(message_type.FromString, raw)


def run_request_in(message_type: Any, raw: bytes) -> service_pb2.RunRequest:
    """The `RunRequest` that a message of this type holds or stands for."""
    request = parse(message_type.FromString, raw)
    if message_type is service_pb2.RunRequest:
        return request  # type: ignore[no-any-return]
    reject_unknown_fields(request)
    if message_type is service_pb2.ApplyRequest:
        return _one_node(request)
    is_stream = message_type is service_pb2.RunStreamRequest
    if is_stream and (not request.HasField("header") or request.header.readable):
        raise InvalidArgument("BAD_STREAM", "a stream starts with its header, which cannot set readable")
    return request.header if is_stream else request.run  # type: ignore[no-any-return]


def _one_node(request: service_pb2.ApplyRequest) -> service_pb2.RunRequest:
    """A program of one node, all of whose results are sent back."""
    name = request.op.WhichOneof("kind")
    results = [str(number) for number in range(OPS[name].results if name else 0)]
    run = service_pb2.RunRequest(device=request.device, readable=request.readable)
    run.nodes.add(outputs=results).op.CopyFrom(request.op)
    for result in results:
        run.outputs.add(value=result)
    return run


def call_of(
    request: Request, message: service_pb2.RunRequest, plans: PlanCache
) -> tuple[Call, list[service_pb2.Input]]:
    """A call without inputs, and the inputs to add to it. This empties `message`, and allocates no tensor."""
    etags, request_id = checked_etags(message.etags), checked_request_id(message.request_id)
    device, describe = message.device, message.describe
    reply = encode.READABLE if message.readable else encode.UNARY
    program, inputs = program_of(message, plans)
    return Call(request, program, [], [], device, reply, etags, request_id, describe=describe), inputs


def program_of(message: service_pb2.RunRequest, plans: PlanCache) -> tuple[Program, list[service_pb2.Input]]:
    """The message's program and its inputs. This empties `message`."""
    check_count("inputs", inputs := message.inputs)
    listed = inputs[:]
    for field in _PER_CALL_FIELDS:
        message.ClearField(field)
    return plans.program(message.SerializeToString(), tuple([given.name for given in listed])), listed


def checked_etags(etags: Mapping[str, str]) -> dict[str, str]:
    check_count("etags", etags)
    return {check_name(name): etags[name] for name in etags} if etags else {}


def checked_request_id(request_id: str) -> str:
    if len(request_id.encode()) > MAX_REQUEST_ID_BYTES:
        raise InvalidArgument(
            "BAD_REQUEST_ID",
            f"the request id is {quoted(request_id)}; use at most {MAX_REQUEST_ID_BYTES} bytes",
        )
    return request_id


def read_input(given: service_pb2.Input) -> Input:
    tensor = given.tensor
    try:
        reject_unknown_fields(given)
        reject_unknown_fields(tensor)
        (dtype, shape), data = (_streamed_type(tensor), None) if given.streamed else read_tensor(tensor)
    except Error as error:
        raise prefixed(error, f"input {quoted(given.name)}") from None
    return Input(given.name, dtype, shape, given.literal or not tensor.dtype, data)  # type: ignore[arg-type]


def add_inputs(call: Call, inputs: Iterable[Input], host: CachingAllocator) -> set[int]:
    """Copy the inputs into the call. Returns the positions of the streamed ones, which have no memory yet."""
    streamed, has_receipt = set(), call.has_receipt
    for position, (name, dtype, shape, literal, data) in enumerate(inputs):
        try:
            view = View(_NO_BYTES, dtype, shape) if data is None else host.empty(dtype, shape)
        except Error as error:
            raise prefixed(error, f"input {quoted(name)}") from None
        if data is None:
            streamed.add(position)
        elif isinstance(data, bytes):
            ctypes.memmove(view.address, data, len(data))
        else:
            bytes_of(view)[:] = data
        call.inputs.append(view)
        call.literals.append(literal)
        if has_receipt:
            label = f"{name.encode().hex()} {CODE[dtype]} {list(shape)} {literal:d}\n"
            # An upload adds the digest of a streamed input's bytes.
            digest = b"" if data is None else xxhash.xxh3_128_digest(data)  # type: ignore[arg-type]
            call.digests.append(label.encode() + digest)
    return streamed


def _streamed_type(tensor: Any) -> Any:
    if any(field.name not in ("dtype", "shape") for field, _ in tensor.ListFields()):
        raise InvalidArgument("BAD_TENSOR", "it is streamed, so give it only a dtype and a shape")
    return declared_type(tensor)
