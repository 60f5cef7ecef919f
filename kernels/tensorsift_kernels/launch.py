"""The context of a kernel launch, and the exceptions that end one early."""

import ctypes
from typing import Protocol

from tensorsift_kernels.view import DType, Shape, View


class Allocator(Protocol):
    """Allocates outputs and scratch on one device. Memory is released when its last view is dropped."""

    def empty(self, dtype: DType, shape: Shape) -> View:
        """An uninitialised dense view, aligned to 64 bytes. Raises if the budget is spent."""

    def room(self) -> int:
        """How many more bytes the budget would grant now."""


class Cancelled(Exception):
    """The launch was cancelled. Its outputs are undefined."""


class BadElement(Exception):
    """An operand holds a value that the kernel cannot use, such as an index out of bounds."""

    def __init__(self, position: int, operand: str = "indices") -> None:
        super().__init__(position, operand)
        self.position = position  #: The first such element, counted in the operand's row-major order.
        self.operand = operand


class Launch:
    """One call's allocator and stop flag."""

    __slots__ = ("alloc", "spare_cores", "stop")

    def __init__(self, alloc: Allocator) -> None:
        self.alloc = alloc
        self.spare_cores = 0  #: How many of the host's cores its kernels should leave to other work.
        self.stop = ctypes.c_int64(0)  #: Nonzero once cancelled. Native loops poll it by address.

    def cancel(self) -> None:
        """Ask running kernels to stop. Thread-safe."""
        self.stop.value = 1

    def check(self) -> None:
        if self.stop.value:
            raise Cancelled
