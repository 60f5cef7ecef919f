"""Decodes the tensors of a reply."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorsift._errors import ResourceExhausted, Unavailable
from tensorsift._shared import wire
from tensorsift._shared.dtypes import DTYPE_OF, Array
from tensorsift.v1 import service_pb2, tensor_pb2


def inline_array(tensor: tensor_pb2.Tensor) -> Array:
    """A writable copy of a tensor in a unary reply."""
    return np.ndarray(tensor.shape[:], DTYPE_OF[tensor.dtype], bytearray(tensor.data))


class Download:
    """Assembles the reply of a RunStream: allocates arrays from its header, and fills them from chunks."""

    def __init__(self, progress: Callable[[int, int], None] | None) -> None:
        self._progress = progress
        self._header: service_pb2.RunResponse | None = None
        self._arrays: list[Array] = []
        self._unfilled: list[memoryview] = []
        self._received = self._total = 0

    @property
    def has_begun(self) -> bool:
        """Whether the header has arrived, which proves that the call's writes were committed."""
        return self._header is not None

    def feed(self, raw: bytes) -> None:
        part = wire.decode_part(service_pb2.RunStreamResponse, raw)
        if not isinstance(part, wire.Chunk):
            if part.HasField("header"):
                return self._begin(part.header)
            part = part.chunk
        data, unfilled = part.data, self._unfilled[part.tensor]
        unfilled[: len(data)] = data
        self._unfilled[part.tensor] = unfilled[len(data) :]
        self._received += len(data)
        if self._progress:
            self._progress(self._received, self._total)

    def finish(self) -> tuple[Sequence[tensor_pb2.TensorInfo], list[Array]]:
        if self._header is None or self._received < self._total:
            raise Unavailable("REPLY_CUT_SHORT", "the reply ended before all of its bytes had arrived")
        return self._header.writes, self._arrays

    def _begin(self, header: service_pb2.RunResponse) -> None:
        self._header = header
        try:
            self._arrays = [np.empty(tensor.shape[:], DTYPE_OF[tensor.dtype]) for tensor in header.outputs]
        except MemoryError:
            nbytes = sum(
                math.prod(tensor.shape) * DTYPE_OF[tensor.dtype].itemsize for tensor in header.outputs
            )
            message = f"this process has no memory for results of {nbytes:,} bytes; fetch them in slices"
            raise ResourceExhausted("CLIENT_MEMORY_FULL", message) from None
        self._unfilled = [wire.flat_bytes(array).data for array in self._arrays]
        self._total = sum(array.nbytes for array in self._arrays)
