"""Recognises a small request that differs from an earlier one only in its inputs' bytes.

It then means the same as that one, so it needs no weighing, parsing or checking.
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
from tensorsift_server.plan.program import Program
from tensorsift_server.rpc.codec.decode_cost import fields_of

#: These keep a stencil's use, and the search for its holes, short enough for the event loop.
MAX_REQUEST_BYTES, MAX_FIELDS = 128 << 10, 2048
CACHE_BYTES = 4 << 20
KEY_BYTES = 64  # With the request's length, its start picks the one stencil to try.
_HOLE_BYTES = 512  # What the objects for one input take.


class _DataSpan(NamedTuple):
    start: int
    stop: int
    dtype: DType
    shape: Shape


class RequestTemplate(NamedTuple):
    #: Every byte outside the holes: where each run starts, and the run.
    fixed: list[tuple[int, bytes]]
    holes: list[_DataSpan]
    program: Program
    literals: list[bool]
    device: str
    readable: bool

    def call(self) -> Call:
        """The call, without its inputs."""
        return Call(self.program, [], self.literals, self.device, readable=self.readable)

    def add_inputs(self, call: Call, raw: bytes, host: CachingAllocator) -> None:
        for start, stop, dtype, shape in self.holes:
            view = host.empty(dtype, shape)
            ctypes.memmove(view.buffer.address, raw[start:stop], stop - start)
            call.inputs.append(view)


class TemplateCache:
    """Of `RunRequest`s. For the event loop's thread alone."""

    def __init__(self) -> None:
        self._recent: cachetools.FIFOCache[tuple[int, bytes], RequestTemplate] = cachetools.FIFOCache(
            CACHE_BYTES, _size_of
        )

    def find(self, raw: bytes) -> RequestTemplate | None:
        if template := self._recent.get((len(raw), raw[:KEY_BYTES])):
            for start, run in template.fixed:
                if not raw.startswith(run, start):
                    return None
        return template

    def learn(self, raw: bytes, call: Call) -> None:
        """`call` is what `raw` was decoded as."""
        # Request ids and etags change each time, and backups are rare.
        if len(raw) > MAX_REQUEST_BYTES or call.request_id or call.etags or call.describe:
            return
        spans = _data_spans(raw)
        if spans is None or [stop - start for start, stop in spans] != [one.nbytes for one in call.inputs]:
            return  # Some input came as a list of numbers.
        holes = [_DataSpan(*span, one.dtype, one.shape) for span, one in zip(spans, call.inputs, strict=True)]
        edges = [0, *itertools.chain(*spans), len(raw)]
        fixed = [(start, raw[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        template = RequestTemplate(fixed, holes, call.program, call.literals, call.device, call.readable)
        if _size_of(template) <= CACHE_BYTES // 4:
            self._recent[len(raw), raw[:KEY_BYTES]] = template


def _data_spans(raw: bytes) -> list[tuple[int, int]] | None:
    """Where each input's `data` is, or None if there are too many fields. Of repeats, the last counts."""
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
    for one in within((0, len(raw)), service_pb2.RunRequest.INPUTS_FIELD_NUMBER):
        spans.append((one[1], one[1]))
        for tensor in within(one, service_pb2.Input.TENSOR_FIELD_NUMBER):
            for data in within(tensor, tensor_pb2.Tensor.DATA_FIELD_NUMBER):
                spans[-1] = data
    return spans if seen <= MAX_FIELDS else None


def _size_of(template: RequestTemplate) -> int:
    fixed = sum(len(run) for _, run in template.fixed)
    return template.program.nbytes + fixed + _HOLE_BYTES * len(template.holes)
