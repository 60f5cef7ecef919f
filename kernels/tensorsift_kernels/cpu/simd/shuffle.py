"""Intrinsics that move lanes within vectors and between them."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tensorsift_kernels.cpu.runtime import target
from tensorsift_kernels.cpu.runtime.llvm import I1, I32, I64, Lowering, call
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, VecType, register_bytes, suffix

TABLE_LANES = 8  # Without a compress instruction, a table holds the lane order for each byte of a mask.
MAX_SQUARE_SIDE = 16  # More rows than this would not stay in registers.
_SIDE = 16
SQUARE = _SIDE * _SIDE  #: The items that `transpose_16x16` moves.


def _compresses_natively() -> bool:
    return target.building.has("avx512vbmi2")


def _constant(value: int, like: Any) -> Lowering:
    return types.literal(value)(like), lambda *_: I64(value)


def shuffle(builder: Any, x: Any, y: Any, lanes: Iterable[int]) -> Any:
    """The given lanes of `x` followed by `y`."""
    chosen = list(lanes)
    return builder.shuffle_vector(x, y, ir.VectorType(I32, len(chosen))(chosen))


def _emit_permute(builder: Any, source: Any, order: Any) -> Any:
    """`source[order]`, lane by lane. LLVM folds that into one instruction where there is one."""
    result = source
    for lane in map(I32, range(source.type.count)):
        item = builder.extract_element(source, builder.extract_element(order, lane))
        result = builder.insert_element(result, item, lane)
    return result


@intrinsic(prefer_literal=True)
def first_lanes(_: Any, vec: Any, lanes: Any) -> Lowering:
    """The first `lanes` lanes, as a shorter vector."""
    count = lanes.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0], range(count))

    return VecType(vec.dtype, count)(vec, lanes), emit


@intrinsic
def reverse(_: Any, vec: Any) -> Lowering:
    order = range(vec.lanes - 1, -1, -1)
    return vec(vec), lambda context, builder, _, args: shuffle(builder, args[0], args[0], order)


@intrinsic
def compress_lanes(_: Any, pointer: Any) -> Lowering:
    """How many of a pointer's items `compress` takes at once, as a constant."""
    lanes = LINE_BYTES * 8 // pointer.dtype.bitwidth if _compresses_natively() else TABLE_LANES
    return _constant(lanes, pointer)


def _kept_lanes(builder: Any, bits: Any) -> Any:
    """The positions of the set bits in the low byte of `bits`, as a vector of bytes."""
    orders = bytearray()
    for byte in range(1 << TABLE_LANES):
        orders += bytes(lane for lane in range(TABLE_LANES) if byte >> lane & 1).ljust(TABLE_LANES, b"\0")
    table = builder.module.globals.get("kept_lanes") or cgutils.global_constant(
        builder.module, "kept_lanes", cgutils.make_bytearray(orders)
    )
    rows = builder.bitcast(table, ir.VectorType(ir.IntType(8), TABLE_LANES).as_pointer())
    return builder.load(builder.gep(rows, [builder.and_(bits, I64(0xFF))]), align=1)


@intrinsic
def compress(_: Any, vec: Any, bits: Any) -> Lowering:
    """Move the lanes whose bit is set to the front, in order. The other lanes are undefined."""

    def natively(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0].type
        mask = builder.bitcast(builder.trunc(args[1], ir.IntType(vec.lanes)), ir.VectorType(I1, vec.lanes))
        # Merging into the source avoids the false dependency that the zeroing form has on AMD cores.
        name = f"llvm.experimental.vector.compress.{suffix(vector)}"
        return call(builder, name, vector, args[0], mask, args[0])

    def by_table(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_permute(builder, args[0], builder.zext(_kept_lanes(builder, args[1]), args[0].type))

    return vec(vec, types.int64), natively if _compresses_natively() else by_table


@intrinsic
def compress_store(_: Any, pointer: Any, vec: Any, bits: Any) -> Lowering:
    """Store the 4 or 8-byte lanes whose bit is set, contiguously. Up to a whole vector may be written."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, whole, chosen = args
        # Below AVX2 there is no variable permute, so lanes are stored one at a time.
        lanes = register_bytes() * 8 // vec.dtype.bitwidth if target.building.has("avx2") else 1
        for first in range(0, vec.lanes, lanes):
            register = shuffle(builder, whole, whole, range(first, first + lanes))
            mask = builder.and_(builder.lshr(chosen, I64(first)), I64((1 << lanes) - 1))
            packed = _pack(builder, register, mask) if lanes > 1 else register
            builder.store(packed, builder.bitcast(out, register.type.as_pointer()), align=1)
            out = builder.gep(out, [builder.ctpop(mask)])

    return types.void(pointer, vec, types.int64), emit


def _pack(builder: Any, register: Any, mask: Any) -> Any:
    """Move one register's chosen lanes to its front."""
    kind = register.type
    if target.building.has("avx512f"):
        chosen = builder.bitcast(builder.trunc(mask, ir.IntType(kind.count)), ir.VectorType(I1, kind.count))
        name = f"llvm.experimental.vector.compress.{suffix(kind)}"
        return call(builder, name, kind, register, chosen, register)
    words, per_lane = ir.VectorType(I32, 8), 8 // kind.count
    orders = b"".join(
        bytes(word for word in range(8) if bits >> word // per_lane & 1).ljust(8, b"\0")
        for bits in range(1 << kind.count)
    )
    table = cgutils.global_constant(
        builder, builder.module.get_unique_name("orders"), cgutils.make_bytearray(orders)
    )
    rows = builder.bitcast(table, ir.VectorType(ir.IntType(8), 8).as_pointer())
    order = builder.zext(builder.load(builder.gep(rows, [mask]), align=1), words)
    moved = call(builder, "llvm.x86.avx2.permd", words, builder.bitcast(register, words), order)
    return builder.bitcast(moved, kind)


@intrinsic
def permute_bytes(_: Any, pointer: Any) -> Lowering:
    """How many bytes `permute` takes at once, as a constant."""
    return _constant(LINE_BYTES if target.building.has("avx512vbmi") else 16, pointer)


@intrinsic
def permute(_: Any, vec: Any, order: Any) -> Lowering:
    """`vec[order]`, for vectors of bytes. Each lane of `order` must be a valid lane number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if target.building.has("avx512vbmi"):
            return call(builder, "llvm.x86.avx512.permvar.qi.512", args[0].type, *args)
        if target.building.has("ssse3"):
            return call(builder, "llvm.x86.ssse3.pshuf.b.128", args[0].type, *args)
        return _emit_permute(builder, *args)

    return vec(vec, order), emit


def _square_side(pointer: Any) -> int:
    return min(MAX_SQUARE_SIDE, LINE_BYTES * 8 // int(pointer.dtype.bitwidth))


@intrinsic
def square_side(_: Any, pointer: Any) -> Lowering:
    """The side of the squares that `transpose_square` takes, as a constant."""
    return _constant(_square_side(pointer), pointer)


@intrinsic
def transpose_square(_: Any, out: Any, out_pitch: Any, x: Any, x_pitch: Any) -> Lowering:
    """Transpose a square in registers. A pitch is the count of items from one row to the next."""
    side = _square_side(x)
    half = side // 2
    zips = [[start + lane // 2 + lane % 2 * side for lane in range(side)] for start in (0, half)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = context.get_value_type(VecType(x.dtype, side))

        def row_at(pointer: Any, pitch: Any, row: int) -> Any:
            return builder.bitcast(builder.gep(pointer, [builder.mul(pitch, I64(row))]), vector.as_pointer())

        rows = [builder.load(row_at(args[2], args[3], row), align=1) for row in range(side)]
        for _ in range(half.bit_length()):  # Each round rotates the bits of (row, lane) by one.
            rows = [shuffle(builder, rows[i], rows[i + half], order) for i in range(half) for order in zips]
        for row, items in enumerate(rows):
            builder.store(items, row_at(args[0], args[1], row), align=1)

    return types.void(out, types.int64, x, types.int64), emit


@intrinsic
def transpose_16x16(_: Any, rows: Any, step: Any, out: Any) -> Lowering:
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


@intrinsic
def transpose_fours(_: Any, row0: Any, row1: Any, row2: Any, row3: Any) -> Lowering:
    """Transpose the 4×4 matrix that four vectors make in each group of four lanes.

    Such shuffles are cheap.
    """
    result = types.UniTuple(row0, 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def mixed(x: Any, y: Any, picks: tuple[int, ...]) -> list[Any]:
            orders = ([run + at + shift for run in range(0, n, 4) for at in picks] for shift in (0, 2))
            return [shuffle(builder, x, y, order) for order in orders]

        n = row0.lanes
        zips = mixed(args[0], args[1], (0, n, 1, n + 1)), mixed(args[2], args[3], (0, n, 1, n + 1))
        columns = [column for pair in zip(*zips, strict=True) for column in mixed(*pair, (0, 1, n, n + 1))]
        return context.make_tuple(builder, result, columns)

    return result(row0, row0, row0, row0), emit


@intrinsic
def join(_: Any, x: Any, y: Any) -> Lowering:
    """The lanes of `x`, then those of `y`."""
    vec = VecType(x.dtype, 2 * x.lanes)
    return vec(x, x), lambda context, builder, _, args: shuffle(builder, args[0], args[1], range(vec.lanes))


@intrinsic
def halves(_: Any, vec: Any) -> Lowering:
    """The inverse of `join`."""
    half = vec.lanes // 2
    result = types.UniTuple(VecType(vec.dtype, half), 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [shuffle(builder, args[0], args[0], range(first, first + half)) for first in (0, half)]
        return context.make_tuple(builder, result, parts)

    return result(vec), emit


@intrinsic
def unzip(_: Any, vec: Any) -> Lowering:
    """The even lanes, and the odd ones."""
    result = types.UniTuple(VecType(vec.dtype, vec.lanes // 2), 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [shuffle(builder, args[0], args[0], range(first, vec.lanes, 2)) for first in (0, 1)]
        return context.make_tuple(builder, result, parts)

    return result(vec), emit


@intrinsic
def unzip_fours(_: Any, vec: Any) -> Lowering:
    """Split the groups of four lanes into even and odd groups, each result ordered by lane, then by group."""
    result = types.UniTuple(VecType(vec.dtype, vec.lanes // 2), 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        orders = ([run + at for at in range(4) for run in range(first, vec.lanes, 8)] for first in (0, 4))
        return context.make_tuple(
            builder, result, [shuffle(builder, args[0], args[0], order) for order in orders]
        )

    return result(vec), emit


@intrinsic(prefer_literal=True)
def fold_maximum(_: Any, vec: Any, lanes: Any) -> Lowering:
    """Reduce signed integers to `lanes` lanes. Lane `i` is the maximum of the lanes `i` modulo `lanes`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        folded = args[0]
        while (half := folded.type.count // 2) >= lanes.literal_value:
            low, high = (shuffle(builder, folded, folded, range(at, at + half)) for at in (0, half))
            folded = call(builder, f"llvm.smax.{suffix(low.type)}", low.type, low, high)
        return folded

    return VecType(vec.dtype, lanes.literal_value)(vec, lanes), emit
