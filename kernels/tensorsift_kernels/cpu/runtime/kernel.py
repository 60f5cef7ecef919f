"""How CPU kernels are declared and called.

    @kernel(T=WORDS)
    def _reverse(x: Ptr[T], out: Ptr[T], n: int) -> None: ...

    cpu.load(_reverse, launch, "int32")(x, out, x.size)

A pointer argument is a `View`, a ctypes array or an address. A running kernel does not hold the GIL.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from tensorsift_kernels.compiler.pool import COMPILE_POOL
from tensorsift_kernels.compiler.signature import Template
from tensorsift_kernels.cpu.runtime import object_code, target
from tensorsift_kernels.cpu.runtime.llvm import I64, Lowering
from tensorsift_kernels.launch import Launch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C_TYPES = {
    types.int64: ctypes.c_int64,
    types.float64: ctypes.c_double,
    types.boolean: ctypes.c_bool,
    types.void: None,
}
_HELPER_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

#: Every kernel declared so far.
KERNELS: list["Kernel"] = []


class Kernel(Template):
    """A CPU kernel's entry point. A compiler process calls `build`, and the server calls `load`."""

    def build(self, variant: tuple[str, ...], target_name: str) -> bytes:
        level = target.LEVELS[target_name.rpartition("-")[2]]
        return object_code.build(self.function, self.signature(variant), level)

    def load(self, variant: tuple[str, ...], level: str, launch: Launch) -> Callable[..., Any]:
        signature = self.signature(variant)
        code = COMPILE_POOL.fetch(self.specialisation(variant, target.target_name(level)), launch)
        parameters = [_C_TYPES.get(parameter, ctypes.c_void_p) for parameter in signature.args]
        return ctypes.CFUNCTYPE(_C_TYPES[signature.return_type], *parameters)(object_code.load(code))  # type: ignore[arg-type]


def kernel(**choices: Sequence[str]) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare an entry point, compiled for every combination of the choices for its type variables."""

    def declare(function: Callable[..., Any]) -> Kernel:
        KERNELS.append(Kernel(function, choices))
        return KERNELS[-1]

    return declare


def inline(function: _Function) -> _Function:
    """Declare a kernel helper that is always inlined."""
    return cast(_Function, numba.njit(forceinline=True, **_HELPER_OPTIONS)(function))


def inline_or_python(function: _Function) -> _Function:
    """As `inline`, but Python can call the helper too, in order to count a choice that a kernel makes."""
    return cast(_Function, register_jitable(forceinline=True, **_HELPER_OPTIONS)(function))


def routine(function: _Function) -> _Function:
    """Declare a kernel helper that LLVM may inline or keep as one function for all its callers."""
    return cast(_Function, numba.njit(**_HELPER_OPTIONS)(function))


def noinline(function: _Function) -> _Function:
    """Declare a kernel helper that is never inlined. Its first statement must be `forbid_inlining()`.

    Use it for a hot loop whose caller has so many live values that the loop's own would spill from registers.
    """
    return cast(_Function, numba.njit(forceinline=False, **_HELPER_OPTIONS)(function))


@intrinsic
def forbid_inlining(_: Any) -> Lowering:
    """Forbid LLVM to inline the function that calls this."""
    return types.void(), lambda context, builder, *_: builder.function.attributes.add("noinline")


def int64s(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    """A small table, such as a shape, to pass as a `Ptr[np.int64]`."""
    return (ctypes.c_int64 * len(values))(*values)


@intrinsic
def unpack(_: Any, table: Any, record: Any) -> Lowering:
    """Read back a named tuple of integers that was passed as `int64s(...)`."""
    result = types.NamedUniTuple(types.int64, len(record.instance_class._fields), record.instance_class)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(args[0], context.get_value_type(result).as_pointer()), align=8)

    return result(table, record), emit


@intrinsic
def invoke(_: Any, entry: Any, arguments: Any) -> Lowering:
    """Call another loaded kernel through its address, so that it is compiled once for all its callers.

    Nothing checks the tuple of `arguments`, which are pointers and int64s, against its parameters.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.bitcast(args[0], kind.as_pointer()), values)

    return types.void(entry, arguments), emit


@intrinsic
def invoke_at(_: Any, entry: Any, arguments: Any) -> Lowering:
    """As `invoke`, for a kernel that returns an int64, and whose address is from `Cpu.address_of`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(I64, [value.type for value in values])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int64(types.int64, arguments), emit
