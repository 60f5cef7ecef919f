"""Helpers for writing Numba intrinsics in LLVM IR."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)

#: An intrinsic's signature, and the function that emits its IR.
Lowering = tuple[Any, Callable[..., Any]]


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call an LLVM intrinsic."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
