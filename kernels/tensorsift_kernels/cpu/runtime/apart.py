"""Keeps a hot loop out of its caller, whose many live values would push the loop's own out of registers."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import intrinsic

from tensorsift_kernels.cpu.simd.vector import Lowering

_Function = TypeVar("_Function", bound=Callable[..., Any])


def apart(function: _Function) -> _Function:
    """A part of a kernel that does not inherit its caller's inlining. It starts with `keep_apart()`."""
    options = {"forceinline": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(error_model="numpy", **options)(function))


@intrinsic
def keep_apart(_: Any) -> Lowering:
    """Forbid LLVM to inline the function that calls this."""
    return types.void(), lambda context, builder, *_: builder.function.attributes.add("noinline")
