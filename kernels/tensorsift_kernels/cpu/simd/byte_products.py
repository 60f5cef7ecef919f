"""Dot products of unsigned bytes with signed ones, four to a 32-bit lane.

VNNI does that in one instruction. Without it, the products are added in the lane's two 16-bit halves, which
are widened only after four vectors, since widening costs as much as multiplying. So of the eight signed bytes
that meet in a half, the positive ones must add up to at most 128, and so must the negative ones. Widening
multiplies each half by a *weight*, which lets every eight use the whole of that range.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.runtime import target
from tensorsift_kernels.cpu.runtime.kernel import inline
from tensorsift_kernels.cpu.runtime.llvm import I1, I32, Lowering, call
from tensorsift_kernels.cpu.simd.scalar import zero
from tensorsift_kernels.cpu.simd.shuffle import shuffle
from tensorsift_kernels.cpu.simd.vector import recast, register_bytes

_HALF_LIMIT = 128  # 255 times this fits an int16.
MAX_WEIGHT = 16
SIGNED_WORDS = 5  #: 16 signed bytes, and the weights of the two halves.
_I8, _I16 = ir.IntType(8), ir.IntType(16)


@intrinsic
def _has_vnni(_: Any) -> Lowering:
    return types.boolean(), lambda *_: I1(target.building.has("avx512vnni"))


@inline
def least_unit(numbers: Ptr[np.float64]) -> float:
    """The least `unit` with which `quantise` can take these 16 numbers."""
    if not _has_vnni():
        return max(_least_step(numbers, zero()), _least_step(numbers, zero() + 1)) / MAX_WEIGHT
    most = 0.0
    for at in range(16):
        most = max(most, abs(numbers[at]))
    return most / 127


@inline
def quantise(
    numbers: Ptr[np.float64], unit: float, signed: Ptr[np.int32], multiples: Ptr[np.float64]
) -> None:
    """Fill the `SIGNED_WORDS` for 16 numbers, and give the multiple of `unit` that each has become."""
    codes, weights = recast(signed, np.int8), recast(signed + 4, np.int16)
    for half in range(2):
        weights[half] = 1 if _has_vnni() else max(1.0, np.ceil(_least_step(numbers, half) / unit))
    for at in range(16):
        weight = weights[at // 2 % 2]
        codes[at] = np.rint(numbers[at] / (unit * weight))
        multiples[at] = codes[at] * weight


@inline
def _least_step(numbers: Ptr[np.float64], half: int) -> float:
    above = below = 0.0
    for at in range(8):
        number = numbers[at // 2 * 4 + 2 * half + at % 2]
        above, below = above + max(number, 0.0), below - min(number, 0.0)
    return max(above, below) / (_HALF_LIMIT - 4)  # Rounding adds up to a half to each of the eight.


@intrinsic
def add_byte_products(_: Any, totals: Any, unsigned: Any, signed: Any) -> Lowering:
    """Add to each lane of `totals` the products of 16 pairs of bytes.

    `unsigned` is four vectors of int32s like `totals`, joined. `signed` is from `quantise`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, results = register_bytes() // 4, []
        words = (builder.load(builder.gep(args[2], [I32(step)])) for step in range(SIGNED_WORDS))
        firsts = (builder.insert_element(ir.VectorType(I32, 1)(None), word, I32(0)) for word in words)
        *factors, weights = [shuffle(builder, first, first, [0] * lanes) for first in firsts]
        for first in range(0, totals.lanes, lanes):
            total = shuffle(builder, args[0], args[0], range(first, first + lanes))
            starts = range(first, unsigned.lanes, totals.lanes)
            rows = [shuffle(builder, args[1], args[1], range(start, start + lanes)) for start in starts]
            results.append(_add_products(builder, total, list(zip(rows, factors, strict=True)), weights))
        while len(results) > 1:
            pairs = zip(results[::2], results[1::2], strict=True)
            results = [shuffle(builder, low, high, range(2 * low.type.count)) for low, high in pairs]
        return results[0]

    return totals(totals, unsigned, signed), emit


def _add_products(builder: Any, total: Any, pairs: list[tuple[Any, Any]], weights: Any) -> Any:
    """The same for one register."""
    words = total.type
    as_bytes, halves = ir.VectorType(_I8, 4 * words.count), ir.VectorType(_I16, 2 * words.count)
    operands = [[builder.bitcast(operand, as_bytes) for operand in pair] for pair in pairs]
    if target.building.has("avx512vnni"):
        for pair in operands:
            total = call(builder, "llvm.x86.avx512.vpdpbusd.512", words, total, *pair)
        return total
    if target.building.has("avx2"):
        products = [call(builder, "llvm.x86.avx2.pmadd.ub.sw", halves, *pair) for pair in operands]
        sums = functools.reduce(builder.add, products)
        return builder.add(
            total, call(builder, "llvm.x86.avx2.pmadd.wd", words, sums, builder.bitcast(weights, halves))
        )
    sums = halves(None)
    for x, y in ([builder.bitcast(operand, halves) for operand in pair] for pair in pairs):
        low = builder.mul(builder.and_(x, halves(0xFF)), builder.ashr(builder.shl(y, halves(8)), halves(8)))
        high = builder.mul(builder.lshr(x, halves(8)), builder.ashr(y, halves(8)))
        sums = builder.add(sums, builder.add(low, high))
    both = [builder.bitcast(sums, words), weights]
    low = builder.mul(*(builder.ashr(builder.shl(x, words(16)), words(16)) for x in both))
    return builder.add(total, builder.add(low, builder.mul(*(builder.ashr(x, words(16)) for x in both))))
