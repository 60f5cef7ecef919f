"""Caches decoded requests as templates.

A small request that differs from an earlier one only in its inputs' data has the same meaning, so it needs no
parsing or validation.
"""

import ctypes
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import cachetools

from tensorsift.v1 import service_pb2, tensor_pb2
from tensorsift_kernels.view import DType, Shape
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.reply import ReplyFormat
from tensorsift_server.execute.request import Request
from tensorsift_server.plan.program import Program
from tensorsift_server.rpc.codec.decode_cost import fields_of

#: Limits that keep making and using a template quick enough for the event loop.
MAX_REQUEST_BYTES, MAX_FIELDS = 128 << 10, 2048
CACHE_BYTES = 4 << 20
KEY_BYTES = 64  # A template is looked up by the request's length and this many of its first bytes.
_SPAN_BYTES = 512  # The memory of one input's Python objects.


class _DataSpan(NamedTuple):
    """Where one input's data lies in the request, and its type."""

    start: int
    stop: int
    dtype: DType
    shape: Shape


class RequestTemplate(NamedTuple):
    """A decoded request, without its inputs' data."""

    #: The bytes between the data spans, each with its offset.
    fixed: list[tuple[int, bytes]]
    spans: list[_DataSpan]
    program: Program
    literals: list[bool]
    device: str
    reply: ReplyFormat

    def call(self, request: Request) -> Call:
        """The call, without its inputs."""
        return Call(request, self.program, [], self.literals, self.device, self.reply)

    def add_inputs(self, call: Call, raw: bytes, host: CachingAllocator) -> None:
        for start, stop, dtype, shape in self.spans:
            view = host.empty(dtype, shape)
            ctypes.memmove(view.buffer.address, raw[start:stop], stop - start)
            call.inputs.append(view)


class TemplateCache:
    """Templates of recent `RunRequest`s. Not thread-safe: use it from the event loop."""

    def __init__(self) -> None:
        self._recent: cachetools.FIFOCache[tuple[int, bytes], RequestTemplate] = cachetools.FIFOCache(
            CACHE_BYTES, _size_of
        )

    def find(self, raw: bytes) -> RequestTemplate | None:
        if template := self._recent.get((len(raw), raw[:KEY_BYTES])):
            for start, expected in template.fixed:
                if not raw.startswith(expected, start):
                    return None
        return template

    def add(self, raw: bytes, call: Call) -> None:
        """Make a template of `raw`, which was decoded as `call`, if that is worth doing."""
        # Request ids and etags change each time, and backups are rare.
        if len(raw) > MAX_REQUEST_BYTES or call.request_id or call.etags or call.describe:
            return
        ranges = _data_ranges(raw)
        if ranges is None or [stop - start for start, stop in ranges] != [x.nbytes for x in call.inputs]:
            return  # Some input came as a list of numbers.
        spans = [_DataSpan(*ends, x.dtype, x.shape) for ends, x in zip(ranges, call.inputs, strict=True)]
        edges = [0, *itertools.chain(*ranges), len(raw)]
        fixed = [(start, raw[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        template = RequestTemplate(fixed, spans, call.program, call.literals, call.device, call.reply)
        if _size_of(template) <= CACHE_BYTES // 4:
            self._recent[len(raw), raw[:KEY_BYTES]] = template


def _data_ranges(raw: bytes) -> list[tuple[int, int]] | None:
    """Where each input's `data` lies, or None if there are too many fields. A repeated field's last wins."""
    seen = 0

    def within(span: tuple[int, int], wanted: int) -> Iterator[tuple[int, int]]:
        nonlocal seen
        for number, start, stop in fields_of(raw, *span):
            seen += 1
            if seen > MAX_FIELDS:
                return
            if number == wanted:
                yield start, stop

    spans = []
    for given in within((0, len(raw)), service_pb2.RunRequest.INPUTS_FIELD_NUMBER):
        spans.append((given[1], given[1]))
        for tensor in within(given, service_pb2.Input.TENSOR_FIELD_NUMBER):
            for data in within(tensor, tensor_pb2.Tensor.DATA_FIELD_NUMBER):
                spans[-1] = data
    return spans if seen <= MAX_FIELDS else None


def _size_of(template: RequestTemplate) -> int:
    fixed = sum(len(expected) for _, expected in template.fixed)
    return template.program.nbytes + fixed + _SPAN_BYTES * len(template.spans)
