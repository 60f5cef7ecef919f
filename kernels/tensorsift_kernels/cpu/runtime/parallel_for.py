"""A parallel for loop. Threads claim *parts* of a range from an atomic counter, without returning to Python.

    @kernel()
    def _clear(work: Work, out: Ptr[np.int8]) -> None:
        for start, stop in parts(work):
            for i in range(start, stop): ...

    parallel_for(cpu, launch, cpu.load(_clear, launch), (out,), out.size, out.nbytes)

Each part is a fraction of what is left (guided scheduling). Early parts are long, which suits prefetching,
and the last are short, so a thread that wakes late or gets costly data does not delay the others.

When a slice ends, threads claim no more parts, and the function is called again after the pause. So it must
carry nothing from one part to the next, apart from its result. A slice has at least one part, however late
its thread starts.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.llvm import I64, Lowering, call
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View

UNITS_PER_SPLIT = 4  # The shortest part has `split_bytes / UNITS_PER_SPLIT` of traffic.
PARTS_PER_THREAD = 3

#: The loop's shared state: the next start, the count, the unit that parts are made of, the most units in a
#: part, the divisor of what is left, the slice's first start, and the addresses of the launch's two flags.
Work = Ptr[np.int64]
_FIELDS = 8
_Table = ctypes.c_int64 * _FIELDS


def thread_count(cpu: Cpu, traffic: int) -> int:
    """How many threads are worth waking for work that reads and writes `traffic` bytes."""
    return min(cpu.threads, 1 + traffic // cpu.split_bytes)


def parallel_for(
    cpu: Cpu,
    launch: Launch,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    count: int,
    traffic: int,
    multiple: int = 1,
    scratch: View | None = None,
) -> list[Any]:
    """Run `function(work, *args)` over `range(count)`, and return the result of each call.

    Parts start on a `multiple`. `traffic` is the bytes that the whole range reads and writes. With `scratch`,
    there is at most one thread for each of its rows, and a thread's row is its last argument. Raises
    `Cancelled` if the launch is.
    """
    results, work = run_slice(cpu, launch, function, args, count, traffic, multiple, scratch)
    while launch.slice_over.value and work[0] < count:
        launch.pause()
        more, work = run_slice(cpu, launch, function, args, count, traffic, multiple, scratch, work[0])
        results += more
    launch.check()
    return results


def run_slice(
    cpu: Cpu,
    launch: Launch,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    count: int,
    traffic: int,
    multiple: int = 1,
    scratch: View | None = None,
    start: int = 0,
) -> tuple[list[Any], Any]:
    """As `parallel_for`, from `start` until the slice ends. Returns the results and the loop's `Work`."""
    ends = start, ctypes.addressof(launch.stop), ctypes.addressof(launch.slice_over)
    if traffic < cpu.split_bytes:
        work = _Table(start, count, count or 1, 1, 1, *ends)
        return [function(work, *args) if scratch is None else function(work, *args, scratch)], work
    threads = thread_count(cpu, traffic) if scratch is None else scratch.shape[0]
    unit = -(-count * cpu.split_bytes // (traffic * UNITS_PER_SPLIT * multiple)) * multiple
    max_units = max(1, count * cpu.part_bytes // (traffic * unit))
    work = _Table(start, count, unit, max_units, PARTS_PER_THREAD * threads, *ends)
    calls = [(work, *args)] * threads
    if scratch is not None:
        row_bytes = scratch.nbytes // threads
        calls = [(work, *args, scratch.address + row * row_bytes) for row in range(threads)]
    helpers = min(threads, -(-count // unit), cpu.threads - launch.spare_cores) - 1
    return _call_on_threads(cpu, function, calls, helpers), work


def _call_on_threads(
    cpu: Cpu, function: Callable[..., Any], calls: list[tuple[Any, ...]], helpers: int
) -> list[Any]:
    """Call `function` here and on up to `helpers` idle threads, each with its own arguments from `calls`."""
    if helpers <= 0:
        return [function(*calls[0])]
    counters.count("cpu.parallel_for.threaded")
    unclaimed, results = iter(calls), []
    cpu.thread_pool.run(lambda: results.append(function(*next(unclaimed))), helpers)
    return results


class _PartsType(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Parts", types.UniTuple(types.int64, 2))


@register_model(_PartsType)
class _PartsModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _PartsType) -> None:
        super().__init__(manager, kind, I64.as_pointer())


@intrinsic
def parts(_: Any, work: Any) -> Lowering:
    """Yield the start and stop of each part that this thread claims, until the loop or the slice ends."""
    return _PartsType()(work), lambda context, builder, signature, args: args[0]


@lower_builtin("iternext", _PartsType)
@iternext_impl(RefType.UNTRACKED)
def _claim(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    next_start, *fields = (builder.gep(args[0], [I64(field)]) for field in range(_FIELDS))
    count, unit, max_units, divisor, first, *flags = map(builder.load, fields)
    # Another thread may claim a part after this load. That affects only the ideal length of this part.
    claimed = builder.load_atomic(next_start, "monotonic", 8)
    left = builder.sub(count, claimed)
    units = call(builder, "llvm.smin.i64", I64, builder.sdiv(left, builder.mul(unit, divisor)), max_units)
    part_size = builder.mul(unit, call(builder, "llvm.smax.i64", I64, units, I64(1)))
    stopped, over = (
        builder.load_atomic(builder.inttoptr(at, I64.as_pointer()), "monotonic", 8) for at in flags
    )
    over = builder.select(builder.icmp_signed("==", claimed, first), I64(0), over)
    goes_on = cgutils.is_null(builder, builder.or_(stopped, over))
    start = builder.atomic_rmw("add", next_start, builder.select(goes_on, part_size, I64(0)), "monotonic")
    stop = call(builder, "llvm.smin.i64", I64, builder.add(start, part_size), count)
    result.set_valid(builder.and_(builder.icmp_signed("<", start, count), goes_on))
    result.yield_(cgutils.pack_array(builder, [start, stop]))
