"""Intrinsics that move lanes within vectors and between them."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tensorsift_kernels.cpu.runtime import target
from tensorsift_kernels.cpu.simd.vector import I1, I32, I64, LINE_BYTES, Lowering, VecType, call, suffix

TABLE_LANES = 8  # Without a compress instruction, a table holds the lane order for each byte of a mask.
MAX_SQUARE_SIDE = 16  # More rows than this would not stay in registers.


def _compresses_natively() -> bool:
    return target.building.has("avx512vbmi2")


def _constant(value: int, like: Any) -> Lowering:
    return types.literal(value)(like), lambda *_: I64(value)


def register_bytes() -> int:
    """The size of a vector register on the level being built."""
    return 64 if target.building.has("avx512f") else 32 if target.building.has("avx2") else 16


def shuffle(builder: Any, x: Any, y: Any, lanes: Iterable[int]) -> Any:
    """The given lanes of `x` followed by `y`."""
    chosen = list(lanes)
    return builder.shuffle_vector(x, y, ir.VectorType(I32, len(chosen))(chosen))


def _permuted(builder: Any, source: Any, order: Any) -> Any:
    """`source[order]`, lane by lane. LLVM folds that into one instruction where there is one."""
    result = source
    for lane in map(I32, range(source.type.count)):
        item = builder.extract_element(source, builder.extract_element(order, lane))
        result = builder.insert_element(result, item, lane)
    return result


@intrinsic(prefer_literal=True)
def first_lanes(_: Any, vec: Any, lanes: Any) -> Lowering:
    """A shorter vector."""
    count = lanes.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0], range(count))

    return VecType(vec.dtype, count)(vec, lanes), emit


@intrinsic
def reverse(_: Any, vec: Any) -> Lowering:
    order = range(vec.lanes - 1, -1, -1)
    return vec(vec), lambda context, builder, _, args: shuffle(builder, args[0], args[0], order)


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, z: Any) -> Lowering:
    """`x * y + z` on float vectors, rounded once or twice, whichever is faster."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, f"llvm.fmuladd.{suffix(args[0].type)}", args[0].type, *args)

    return x(x, y, z), emit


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
    """Move the lanes whose bit is set to the front, in order. The other lanes hold anything."""

    def natively(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0].type
        mask = builder.bitcast(builder.trunc(args[1], ir.IntType(vec.lanes)), ir.VectorType(I1, vec.lanes))
        # Merging into the source avoids the false dependency that the zeroing form has on AMD cores.
        name = f"llvm.experimental.vector.compress.{suffix(vector)}"
        return call(builder, name, vector, args[0], mask, args[0])

    def by_table(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _permuted(builder, args[0], builder.zext(_kept_lanes(builder, args[1]), args[0].type))

    return vec(vec, types.int64), natively if _compresses_natively() else by_table


@intrinsic
def store_chosen(_: Any, pointer: Any, vec: Any, bits: Any) -> Lowering:
    """Store the 4 or 8-byte lanes whose bit is set, side by side. It may write a whole vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, whole, chosen = args
        # Below AVX2 there is no variable permute, so each lane is a piece.
        lanes = register_bytes() * 8 // vec.dtype.bitwidth if target.building.has("avx2") else 1
        for first in range(0, vec.lanes, lanes):
            piece = shuffle(builder, whole, whole, range(first, first + lanes))
            mask = builder.and_(builder.lshr(chosen, I64(first)), I64((1 << lanes) - 1))
            packed = _pack(builder, piece, mask) if lanes > 1 else piece
            builder.store(packed, builder.bitcast(out, piece.type.as_pointer()), align=1)
            out = builder.gep(out, [builder.ctpop(mask)])

    return types.void(pointer, vec, types.int64), emit


def _pack(builder: Any, piece: Any, mask: Any) -> Any:
    """Move one register's chosen lanes to its front."""
    kind = piece.type
    if target.building.has("avx512f"):
        chosen = builder.bitcast(builder.trunc(mask, ir.IntType(kind.count)), ir.VectorType(I1, kind.count))
        name = f"llvm.experimental.vector.compress.{suffix(kind)}"
        return call(builder, name, kind, piece, chosen, piece)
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
    moved = call(builder, "llvm.x86.avx2.permd", words, builder.bitcast(piece, words), order)
    return builder.bitcast(moved, kind)


@intrinsic
def permute_bytes(_: Any, pointer: Any) -> Lowering:
    """How many bytes `permute` takes at once, as a constant."""
    return _constant(LINE_BYTES if target.building.has("avx512vbmi") else 16, pointer)


@intrinsic
def permute(_: Any, vec: Any, order: Any) -> Lowering:
    """`vec[order]`, for vectors of bytes. Each of `order` is a lane of `vec`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if target.building.has("avx512vbmi"):
            return call(builder, "llvm.x86.avx512.permvar.qi.512", args[0].type, *args)
        if target.building.has("ssse3"):
            return call(builder, "llvm.x86.ssse3.pshuf.b.128", args[0].type, *args)
        return _permuted(builder, *args)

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
        for _ in range(half.bit_length()):  # Each round rotates the bits of (row, lane) by one place.
            rows = [shuffle(builder, rows[i], rows[i + half], order) for i in range(half) for order in zips]
        for row, items in enumerate(rows):
            builder.store(items, row_at(args[0], args[1], row), align=1)

    return types.void(out, types.int64, x, types.int64), emit
