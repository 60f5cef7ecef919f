"""The pages of shared memory that one call lends to the server."""

import math
from collections.abc import Sequence

import numpy as np

from tensorsift._actions import Pipelined
from tensorsift._errors import NotPipelined
from tensorsift._replies import inline_array
from tensorsift._shared.dtypes import DTYPE_OF, Array
from tensorsift._shared.wire import MAX_PIPELINED_BYTES, whole_pages
from tensorsift._transport.shared_memory import Pages, SharedMemory
from tensorsift.v1 import service_pb2, tensor_pb2

INLINE_BYTES = MAX_PIPELINED_BYTES // 2  # Inputs up to this total travel on the socket.
COPIED_BYTES = 64 << 10  # A smaller output is copied out, so that holding it keeps no pages.


class Loan:
    """A call's large inputs, copied to shared memory, and room for its outputs."""

    def __init__(self, memory: SharedMemory | None, action: Pipelined) -> None:
        program = action.program
        #: The whole request, if it has inputs here.
        self.request = b""
        self._inputs: list[Pages] = []
        if program.input_bytes > INLINE_BYTES:
            self.request = program.request(action.fields, INLINE_BYTES)
            for source in map(program.inputs.__getitem__, program.streamed):
                self._inputs.append(pages := _take(memory, source.array.nbytes))
                np.copyto(pages.array(source.array.shape, DTYPE_OF[source.code]), source.array)
        self._outputs = _take(memory, action.output_bytes) if action.output_bytes else None

    def lend(self) -> service_pb2.SharedPages:
        """Give the pages to the server. If it never answers the call, they are never used again."""
        self.set_lent(True)
        lent = service_pb2.SharedPages(input_offsets=[pages.offset for pages in self._inputs])
        if self._outputs:
            lent.output_offset, lent.output_bytes = self._outputs.offset, self._outputs.nbytes
        return lent

    def set_lent(self, is_lent: bool) -> None:
        for pages in filter(None, [*self._inputs, self._outputs]):
            pages.is_lent = is_lent

    def arrays(self, outputs: Sequence[tensor_pb2.Tensor], offsets: Sequence[int]) -> list[Array]:
        """The outputs of the call's reply. Each large one takes over its pages."""
        rest = self._outputs
        assert rest
        arrays: dict[int, Array] = {}
        for offset, position in sorted(zip(offsets, range(len(outputs)), strict=True)):
            tensor = outputs[position]
            shape, dtype = tensor.shape[:], DTYPE_OF[tensor.dtype]
            nbytes = math.prod(shape) * dtype.itemsize
            if offset < 0 or not nbytes:
                arrays[position] = inline_array(tensor)
            elif nbytes < COPIED_BYTES:
                arrays[position] = rest.array(shape, dtype, offset - rest.offset).copy()
            else:
                rest.split(offset - rest.offset)
                rest.memory.hand_over(pages := rest.split(whole_pages(nbytes)))
                arrays[position] = pages.array(shape, dtype)
        return [arrays[position] for position in range(len(outputs))]


def _take(memory: SharedMemory | None, nbytes: int) -> Pages:
    if pages := memory and memory.take(nbytes):
        return pages
    raise NotPipelined("NOT_PIPELINED", "no shared memory is free")
