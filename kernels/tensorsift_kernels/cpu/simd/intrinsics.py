"""The intrinsics that ranking needs beyond `simd`."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tensorsift_kernels.cpu.runtime import target
from tensorsift_kernels.cpu.simd.shuffle import register_bytes, shuffle
from tensorsift_kernels.cpu.simd.vector import I32, I64, Lowering, VecType, call, suffix

_SIDE = 16
SQUARE = _SIDE * _SIDE  #: The items that `transpose_square` moves.


# ---- Calls


@intrinsic
def unpack(_: Any, table: Any, record: Any) -> Lowering:
    """Read back a named tuple of integers that was passed as `int64s(...)`."""
    result = types.NamedUniTuple(types.int64, len(record.instance_class._fields), record.instance_class)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(args[0], context.get_value_type(result).as_pointer()), align=8)

    return result(table, record), emit


@intrinsic
def invoke(_: Any, entry: Any, arguments: Any) -> Lowering:
    """Call another loaded kernel, which is then compiled once for all its callers.

    Nothing checks the tuple of `arguments`, which are pointers and int64s, against its parameters.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.bitcast(args[0], kind.as_pointer()), values)

    return types.void(entry, arguments), emit


# ---- Scalars


@intrinsic
def zero(_: Any) -> Lowering:
    """Starts a variable that is passed to a kernel part, which Numba would compile again for a literal 0."""
    return types.int64(), lambda *_: I64(0)


@intrinsic
def null(_: Any, like: Any) -> Lowering:
    return like(like), lambda context, *_: context.get_constant_null(like)


@intrinsic
def bit_length(_: Any, bits: Any) -> Lowering:
    """As `int.bit_length`, of the 64 bits taken as unsigned."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.sub(
        I64(64), builder.ctlz(args[0], cgutils.false_bit)
    )


@intrinsic
def shift_down(_: Any, bits: Any, count: Any) -> Lowering:
    """`bits >> count`, filling with zeros."""
    return types.int64(types.int64, types.int64), lambda context, builder, _, args: builder.lshr(*args)


@intrinsic
def lowest(_: Any, like: Any) -> Lowering:
    """The smallest value of a pointer's or vector's signed integers. Its complement is the largest."""
    return types.int64(like), lambda *_: I64(-(1 << like.dtype.bitwidth - 1))


@intrinsic
def register_items(_: Any, like: Any) -> Lowering:
    """How many items of a pointer's type all the vector registers hold."""
    registers = 32 if target.building.has("avx512f") else 16
    return types.int64(like), lambda *_: I64(registers * register_bytes() * 8 // like.dtype.bitwidth)


@intrinsic
def key_type(_: Any, like: Any) -> Lowering:
    """Stands for the type that keys of such elements are kept in: int32, or int64 for 8 bytes."""
    result = types.CPointer(types.int64 if like.dtype.bitwidth == 64 else types.int32)
    return result(like), lambda context, *_: context.get_constant_null(result)


# ---- Vectors


@intrinsic
def join(_: Any, x: Any, y: Any) -> Lowering:
    """The lanes of `x`, then those of `y`."""
    vec = VecType(x.dtype, 2 * x.lanes)
    return vec(x, x), lambda context, builder, _, args: shuffle(builder, args[0], args[1], range(vec.lanes))


@intrinsic
def unzip(_: Any, vec: Any) -> Lowering:
    """The even lanes, and the odd ones."""
    result = types.UniTuple(VecType(vec.dtype, vec.lanes // 2), 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = [shuffle(builder, args[0], args[0], range(first, vec.lanes, 2)) for first in (0, 1)]
        return context.make_tuple(builder, result, halves)

    return result(vec), emit


@intrinsic
def add_pairs(_: Any, x: Any, y: Any) -> Lowering:
    """In each run of four lanes, the sums of the two pairs of `x`, then of `y`. Such shuffles are cheap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        even = [run + at for run in range(0, x.lanes, 4) for at in (0, 2, x.lanes, x.lanes + 2)]
        return builder.fadd(
            shuffle(builder, args[0], args[1], even),
            shuffle(builder, args[0], args[1], (at + 1 for at in even)),
        )

    return x(x, x), emit


@intrinsic
def unzip_fours(_: Any, vec: Any) -> Lowering:
    """The even runs of four lanes and the odd ones, each with all the runs' first lanes first, and so on."""
    result = types.UniTuple(VecType(vec.dtype, vec.lanes // 2), 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        orders = ([run + at for at in range(4) for run in range(first, vec.lanes, 8)] for first in (0, 4))
        return context.make_tuple(
            builder, result, [shuffle(builder, args[0], args[0], one) for one in orders]
        )

    return result(vec), emit


@intrinsic
def transpose_fours(_: Any, one: Any, two: Any, three: Any, four: Any) -> Lowering:
    """Transpose the square that four vectors make in each run of four lanes. Such shuffles are cheap."""
    result = types.UniTuple(one, 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def mixed(x: Any, y: Any, picks: tuple[int, ...]) -> list[Any]:
            orders = ([run + at + shift for run in range(0, n, 4) for at in picks] for shift in (0, 2))
            return [shuffle(builder, x, y, order) for order in orders]

        n = one.lanes
        zips = mixed(args[0], args[1], (0, n, 1, n + 1)), mixed(args[2], args[3], (0, n, 1, n + 1))
        columns = [each for pair in zip(*zips, strict=True) for each in mixed(*pair, (0, 1, n, n + 1))]
        return context.make_tuple(builder, result, columns)

    return result(one, one, one, one), emit


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, total: Any) -> Lowering:
    """`x * y + total`, rounded once. An x86 without FMA rounds twice, as it would take a call a lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine() == "x86_64" and not target.building.has("fma"):
            return builder.fadd(builder.fmul(args[0], args[1]), args[2])
        return call(builder, f"llvm.fma.{suffix(args[0].type)}", args[0].type, *args)

    return total(total, total, total), emit


@intrinsic
def square_root(_: Any, vec: Any) -> Lowering:
    return vec(vec), lambda context, builder, _, args: call(
        builder, f"llvm.sqrt.{suffix(args[0].type)}", args[0].type, *args
    )


@intrinsic(prefer_literal=True)
def fold_maximum(_: Any, vec: Any, lanes: Any) -> Lowering:
    """Fewer lanes, each the largest of the signed integers whose position is the same modulo `lanes`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        folded = args[0]
        while (half := folded.type.count // 2) >= lanes.literal_value:
            low, high = (shuffle(builder, folded, folded, range(at, at + half)) for at in (0, half))
            folded = call(builder, f"llvm.smax.{suffix(low.type)}", low.type, low, high)
        return folded

    return VecType(vec.dtype, lanes.literal_value)(vec, lanes), emit


@intrinsic(prefer_literal=True)
def gather(_: Any, pointer: Any, offsets: Any, lanes: Any) -> Lowering:
    """`pointer[offsets[i]]` in each lane, by plain loads, which beat the gather instruction on many CPUs."""
    vec = VecType(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = context.get_value_type(vec)(ir.Undefined)
        for i in range(vec.lanes):
            offset = builder.load(builder.gep(args[1], [I64(i)]))
            result = builder.insert_element(result, builder.load(builder.gep(args[0], [offset])), I32(i))
        return result

    return vec(pointer, offsets, lanes), emit


@intrinsic
def transpose_square(_: Any, rows: Any, step: Any, out: Any) -> Lowering:
    """Copy 16 items from each of 16 rows that are `step` apart, into 16 dense columns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = context.get_value_type(VecType(rows.dtype, _SIDE)).as_pointer()
        starts = (builder.gep(args[0], [builder.mul(args[1], I64(row))]) for row in range(_SIDE))
        lines = [builder.load(builder.bitcast(start, vector), align=1) for start in starts]
        # Swap the corners of ever smaller blocks.
        for half in (8, 4, 2, 1):
            upper = [at + _SIDE - half if at & half else at for at in range(_SIDE)]
            for row in (row for row in range(_SIDE) if not row & half):
                pair = lines[row], lines[row + half]
                lines[row] = shuffle(builder, *pair, upper)
                lines[row + half] = shuffle(builder, *pair, (at + half for at in upper))
        for row, line in enumerate(lines):
            builder.store(line, builder.bitcast(builder.gep(args[2], [I64(row * _SIDE)]), vector), align=1)

    return types.void(rows, types.int64, out), emit
