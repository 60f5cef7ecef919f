"""Parses a pipeline's messages, and encodes its replies."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

from tensorsift import Error, InvalidArgument
from tensorsift._shared import wire
from tensorsift._shared.status import to_call_error
from tensorsift.v1 import service_pb2 as pb
from tensorsift_server.execute.compiled.plan import Outputs
from tensorsift_server.plan.validate import reject_unknown_fields
from tensorsift_server.rpc.codec import decode, encode
from tensorsift_server.rpc.codec.decode_cost import decoding_bytes

MAX_FIELDS = 32 << 10  # In one message, apart from those inside its calls' requests.
DRAINING = pb.PipelineResponse(draining=True).SerializeToString()
_TAG = struct.Struct("<BQ")
_TAG_KEY = pb.PipelineReply.TAG_FIELD_NUMBER << 3 | 1


def _shallow_request() -> Any:
    """`PipelineRequest`, with each call's text and messages left as bytes, so that a bad call fails alone."""
    file = descriptor_pb2.FileDescriptorProto(name="shallow.proto", package="shallow", syntax="proto3")
    pb.PipelineRequest.DESCRIPTOR.CopyToProto(request := file.message_type.add())
    pb.PipelineCall.DESCRIPTOR.CopyToProto(call := file.message_type.add())
    request.field[0].type_name = ".shallow.PipelineCall"
    call.ClearField("nested_type")
    for field in call.field:
        if field.type in (field.TYPE_MESSAGE, field.TYPE_STRING):
            field.type = field.TYPE_BYTES
            field.ClearField("type_name")
    return message_factory.GetMessages([file])["shallow.PipelineRequest"]


_ShallowRequest = _shallow_request()


def parse_message(raw: bytes) -> tuple[Sequence[Any], Sequence[int]]:
    """A message's shallow calls, and the tags that it cancels. An error here ends the stream."""
    if len(raw) > 2 * MAX_FIELDS:
        decoding_bytes(raw, _ShallowRequest, MAX_FIELDS)
    reject_unknown_fields(message := decode.parse(_ShallowRequest.FromString, raw))
    calls, cancels = message.calls[:], message.cancels[:]
    if len(calls) > wire.MAX_BATCH or len(cancels) > wire.MAX_BATCH:
        problem = f"a message has {len(calls):,} calls and {len(cancels):,} cancels"
        raise InvalidArgument("BAD_MESSAGE", f"{problem}; use at most {wire.MAX_BATCH} of each")
    return calls, cancels


def guards_of(request_id: bytes, etags: Sequence[bytes]) -> tuple[str, dict[str, str]]:
    """The request id and etags of a shallow call, checked as those of a `RunRequest`."""
    fields = [(pb.RunRequest.REQUEST_ID_FIELD_NUMBER, request_id)]
    fields += [(pb.RunRequest.ETAGS_FIELD_NUMBER, entry) for entry in etags]
    raw = b"".join([wire.field_head(number, len(field)) + field for number, field in fields])
    message = decode.parse(pb.RunRequest.FromString, raw)
    return decode.checked_request_id(message.request_id), decode.checked_etags(message.etags)


def reply(tag: int, response: bytes, output_offsets: Sequence[int] = ()) -> bytes:
    """A `PipelineResponse` of one reply, with this serialised `RunResponse`. Such messages can be joined."""
    rest = pb.PipelineReply(output_offsets=output_offsets).SerializeToString() if output_offsets else b""
    outer, inner = _heads(len(response), len(rest))
    return b"".join((outer, _TAG.pack(_TAG_KEY, tag), inner, response, rest))


def compiled_reply(tag: int, outputs: Outputs, response: bytes) -> bytes:
    """The same for a compiled plan's outputs, which it copies once."""
    parts, nbytes = outputs.encoded or encode.compiled_parts(outputs)
    outer, inner = _heads(nbytes + len(response), 0)
    return b"".join((outer, _TAG.pack(_TAG_KEY, tag), inner, *parts, response))


def failure(tag: int, error: Error) -> bytes:
    """The same for a call that has failed."""
    sent = pb.PipelineReply(tag=tag, error=to_call_error(error))
    return pb.PipelineResponse(replies=[sent]).SerializeToString()


@functools.lru_cache(1024)
def _heads(response_bytes: int, other_bytes: int) -> tuple[bytes, bytes]:
    inner = wire.field_head(pb.PipelineReply.RESPONSE_FIELD_NUMBER, response_bytes)
    size = _TAG.size + len(inner) + response_bytes + other_bytes
    return wire.field_head(pb.PipelineResponse.REPLIES_FIELD_NUMBER, size), inner
