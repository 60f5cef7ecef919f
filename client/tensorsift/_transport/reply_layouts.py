"""Reads the commonest replies of a pipeline with no parsing: those of one output, in a layout seen before.

Protobuf would copy the output twice more, and take a fifth of a look-up's time.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from tensorsift._shared import wire
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import service_pb2 as pb

MAX_LAYOUTS = 1024
_TAG = struct.Struct("<Q")
_TAG_KEY = bytes([pb.PipelineReply.TAG_FIELD_NUMBER << 3 | 1])
_REPLY_KEY = pb.PipelineResponse.REPLIES_FIELD_NUMBER << 3 | 2
_DEVICE_KEY = pb.RunResponse.DEVICE_FIELD_NUMBER << 3 | 2  # In the server's replies, it follows the outputs.


class _Layout(NamedTuple):
    #: Offsets from the reply's start.
    tag: int
    head: int
    data: int
    data_end: int
    end: int
    #: What lies between the tag and the data: the sizes, the dtype and the shape.
    head_bytes: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class ReplyLayouts:
    def __init__(self) -> None:
        #: By a reply's first bytes, which hold its size: four of them, or three for a short reply.
        self._known: dict[bytes, _Layout] = {}

    def split(self, raw: bytes) -> tuple[list[tuple[int, Array]], bytes]:
        """The tag and output of each known reply of a `PipelineResponse`, and a message of the rest."""
        replies, others, at, view, known = [], [], 0, memoryview(raw), self._known
        while at < len(raw) and raw[at] == _REPLY_KEY:
            if layout := known.get(raw[at : at + 4]) or known.get(raw[at : at + 3]):
                tag, head, data, data_end, end, head_bytes, shape, dtype = layout
                if raw.startswith(head_bytes, at + head) and raw[at + data_end] == _DEVICE_KEY:
                    output = np.ndarray(shape, dtype, bytearray(view[at + data : at + data_end]))
                    replies.append((_TAG.unpack_from(raw, at + tag)[0], output))
                    at += end
                    continue
            others.append(view[at : (at := sum(wire.read_varint(raw, at + 1, len(raw))))])
        return replies, b"".join([*others, view[at:]]) if others or at < len(raw) else b""

    def learn(self, response: pb.RunResponse, output: Array) -> None:
        """Note how the server lays out a response that has this one output, and no writes."""
        tensor = wire.tensor_head(response.outputs[0].dtype, output.shape, nbytes := output.nbytes)
        item = wire.field_head(pb.RunResponse.OUTPUTS_FIELD_NUMBER, len(tensor) + nbytes) + tensor
        tail = pb.RunResponse(device=response.device, etags=response.etags).ByteSize()
        head = wire.field_head(pb.PipelineReply.RESPONSE_FIELD_NUMBER, len(item) + nbytes + tail) + item
        size = len(_TAG_KEY) + _TAG.size + len(head) + nbytes + tail
        prefix = wire.field_head(pb.PipelineResponse.REPLIES_FIELD_NUMBER, size) + _TAG_KEY
        if len(self._known) >= MAX_LAYOUTS:
            self._known.clear()
        data = len(prefix) + _TAG.size + len(head)
        offsets = len(prefix), data - len(head), data, data + nbytes, data + nbytes + tail
        self._known[prefix[:4]] = _Layout(*offsets, head, output.shape, output.dtype)
