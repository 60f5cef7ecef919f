"""The decorators that declare CUDA kernels and device functions.

    @kernel(T=WORDS)
    def _reverse(x: Ptr[T], out: Ptr[T], n: int) -> None:
        for i in steps(grid_thread(), n, grid_threads()):
            out[i] = x[n - 1 - i]

    gpu.run(launch, _reverse["int32"], gpu.blocks_for(x.size), x, out, x.size)

A parameter is a `Ptr[...]`, `int`, `float`, `bool`, or a `NamedTuple` of those, passed by value. Grids and
blocks have one dimension. Kernels trust their arguments and raise nothing, so `//` and `%` are best avoided:
they check for zero and are slow. Shift, or use a `Divisor`.
"""

import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np
from numba import types

from tensorsift_kernels.compiler.signature import Ptr, Template
from tensorsift_kernels.cuda.runtime import numba_compat

_Function = TypeVar("_Function", bound=Callable[..., Any])

if TYPE_CHECKING:
    Int64s = Any
else:
    #: A `NamedTuple` field that kernels see as a pointer. The host gives it a view, a list or None.
    Int64s = Ptr[np.int64]

#: Truncates to 32 bits, where arithmetic takes one instruction and one register in place of two.
int32: Callable[[Any], int] = cast(Any, np.int32)
int64: Callable[[Any], int] = cast(Any, np.int64)

WARP = 32
THREADS = 256  #: The size of every block. A block of this size fits however many registers a thread uses.
WARPS = THREADS // WARP

#: Every kernel declared so far.
KERNELS: list["Kernel"] = []


class Kernel(Template):
    """A CUDA entry point, with the types that each of its type variables ranges over."""

    def __getitem__(self, variant: str | tuple[str, ...]) -> "Variant":
        """The variant for these types, in the order of the type variables."""
        return Variant(self, (variant,) if isinstance(variant, str) else variant)

    def numba_type(self, hint: Any, bound: Mapping[str, str]) -> Any:
        if not hasattr(hint, "_fields"):  # Only a `NamedTuple` has them.
            return super().numba_type(hint, bound)
        fields = [self.numba_type(field, bound) for field in typing.get_type_hints(hint).values()]
        return types.BaseTuple.from_types(fields, hint)

    def build(self, variant: tuple[str, ...], target: str) -> bytes:
        return numba_compat.compile_ptx(self.function, self.signature(variant)).encode()


class Variant(NamedTuple):
    """A kernel with a type chosen for each of its type variables."""

    kernel: Kernel
    types: tuple[str, ...]


def kernel(**choices: Sequence[str]) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare an entry point, compiled for every combination of the choices for its type variables."""

    def declare(function: Callable[..., Any]) -> Kernel:
        KERNELS.append(Kernel(function, choices))
        return KERNELS[-1]

    return declare


def inline(function: _Function) -> _Function:
    """Declare a device function, which is inlined into its callers."""
    return cast(_Function, numba_compat.device_function(function))
