"""The memory of the compiled plan that is running."""

from tensorsift_kernels.cpu.runtime.memory import LINE_BYTES, allocate, host_bytes
from tensorsift_kernels.view import DType, Shape, View
from tensorsift_server.ir.derived import DerivedStructure

SCRATCH_BYTES = 1 << 20


class GiveUp(Exception):
    """The call is one for the interpreter."""


class Scratch:
    """An `Allocator` whose views are valid until the next `clear`."""

    def __init__(self) -> None:
        self.buffer = allocate(SCRATCH_BYTES)
        self._bytes = host_bytes(self.buffer, 0, SCRATCH_BYTES).data
        #: What the current run has allocated, and an estimate of its traffic.
        self._used = self.traffic = 0
        #: The derived structures that it has read.
        self.structures: list[DerivedStructure] = []

    def clear(self) -> None:
        self._used = self.traffic = 0
        self.structures = []

    def empty(self, dtype: DType, shape: Shape) -> View:
        view = View(self.buffer, dtype, shape, None, self._used // dtype.size)
        self._used += view.size * dtype.size + LINE_BYTES - 1 & -LINE_BYTES
        if self._used > SCRATCH_BYTES:
            raise GiveUp
        return view

    def room(self) -> int:
        return SCRATCH_BYTES - self._used

    def bytes_of(self, view: View) -> memoryview:
        """The bytes of a dense view of this buffer."""
        start = view.offset * view.dtype.size
        return self._bytes[start : start + view.size * view.dtype.size]
