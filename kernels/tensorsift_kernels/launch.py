"""The context of a kernel launch, and the exceptions that end one early."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias

from tensorsift_kernels.view import DType, Shape, View

#: An allocator's `empty`.
Empty: TypeAlias = Callable[[DType, Shape], View]


class Allocator(Protocol):
    """Allocates outputs and scratch on one device. Memory is released when its last view is dropped."""

    def empty(self, dtype: DType, shape: Shape) -> View:
        """An uninitialised dense view, aligned to 64 bytes. Raises if the budget is spent."""

    def room(self) -> int:
        """How many more bytes the budget would grant now."""


class Worker(Protocol):
    """A job's turn on its device. The job's own thread calls these methods."""

    def switch(self) -> None:
        """Let other jobs run, and return when it is this one's turn again."""

    def idle(self) -> AbstractContextManager[None]:
        """Let other jobs run until the block ends."""


class Cancelled(Exception):
    """The launch was cancelled. Its outputs are undefined."""


class BadElement(Exception):
    """An operand holds a value that the kernel cannot use, such as an index out of bounds."""

    def __init__(self, position: int, operand: str = "indices") -> None:
        super().__init__(position, operand)
        self.position = position  #: The first such element, counted in the operand's row-major order.
        self.operand = operand


class Launch:
    """One call's allocator, and the flags that stop and pause its kernels.

    A long job runs in *slices*. To end one, the scheduler sets `slice_over`. Kernels then return at a point
    from which they can continue, and their caller calls `pause`.
    """

    __slots__ = ("alloc", "slice_over", "spare_cores", "stop", "worker", "wrap_kernel")

    def __init__(self, alloc: Allocator) -> None:
        self.alloc = alloc
        self.spare_cores = 0  #: How many of the host's cores its kernels should leave to other work.
        self.stop = ctypes.c_int64(0)  #: Nonzero once cancelled. Native loops poll it by address.
        self.slice_over = ctypes.c_int64(0)  #: Polled in the same way.
        self.worker: Worker | None = None  #: Set by the scheduler while a job runs.
        #: Set while the CPU's kernels are being recorded. It is applied to each one that is loaded.
        self.wrap_kernel: Callable[[Any], Any] | None = None

    def cancel(self) -> None:
        """Ask running kernels to stop. Thread-safe."""
        self.stop.value = 1

    def check(self) -> None:
        if self.stop.value:
            raise Cancelled

    def pause(self) -> None:
        """If the slice is over, wait for the next one. Then `check`."""
        if self.slice_over.value and self.worker:
            self.worker.switch()
        if self.stop.value:
            raise Cancelled

    def idle(self) -> AbstractContextManager[None]:
        """Enclose a wait that does not need the device, such as for a compile."""
        return self.worker.idle() if self.worker else nullcontext()
