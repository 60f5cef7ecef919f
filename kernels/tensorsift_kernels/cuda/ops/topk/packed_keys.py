"""Packed keys: unsigned integers that hold an element's sort key above its index.

The lowest ranks first. No two in a row are equal, so plain comparison settles ties, and a kernel may read
elements in any order. A packed key with every bit set stands for no element, and ranks last.

A packed key has 64 bits, or 128 for elements of 8 bytes. As a kernel's type, **uint32 means elements of 4
bytes in packed keys of 128 bits**, for rows whose indices need more than 31. Every `like` here has the
kernel's type.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS
from tensorsift_kernels.cuda.primitives.intrinsics import intrinsic
from tensorsift_kernels.view import DType, Kind

VARIANTS = (*WORDS, "uint32")
#: One variant for each size of packed key, for kernels that never look inside one.
VARIANT_OF_SIZE = {8: "int32", 16: "int64"}
GROUP_BYTES = 64  #: The packed keys that a thread makes at a time, from up to 32 bytes of elements.

_I64 = ir.IntType(64)


def variant_for(dtype: DType, long_rows: bool) -> str:
    return "uint32" if long_rows and dtype.size == 4 else WORD_OF_SIZE[dtype.size]


def packed_dtype(variant: str) -> DType:
    return DType(Kind.UINT, 16 if variant in ("int64", "uint32") else 8)


def _packed_type(like: Any) -> Any:
    return types.Integer(f"uint{8 * packed_dtype(like.dtype.name).size}")


def _index_bits(like: Any) -> int:
    return int(_packed_type(like).bitwidth - like.dtype.bitwidth)


def _lowering(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    return signature, lambda _context, builder, _signature, values: emit(builder, *values)


@intrinsic
def packed_like(_: Any, like: Any) -> Any:
    """A `like` for packed keys."""
    packed_key = _packed_type(like)
    return _lowering(
        types.CPointer(packed_key)(like), lambda *_: ir.IntType(packed_key.bitwidth).as_pointer()(None)
    )


@intrinsic
def group_size(_: Any, like: Any) -> Any:
    """The number of packed keys in a group, as a constant."""
    count = 8 * GROUP_BYTES // _packed_type(like).bitwidth
    return _lowering(types.IntegerLiteral(count)(like), lambda *_: _I64(count))


@intrinsic
def pack(_: Any, like: Any, key: Any, index: Any) -> Any:
    """The packed key made of the low bits of `key` and `index`. Both -1 give the one for no element."""
    packed_key, shift = _packed_type(like), _index_bits(like)
    kind = ir.IntType(packed_key.bitwidth)

    def emit(builder: Any, _: Any, high: Any, low: Any) -> Any:
        high, low = builder.zext(high, kind), builder.sext(low, kind)
        return builder.or_(builder.shl(high, kind(shift)), builder.and_(low, kind((1 << shift) - 1)))

    return _lowering(packed_key(like, types.int64, types.int64), emit)


@intrinsic
def key_in(_: Any, like: Any, packed_key: Any) -> Any:
    return _lowering(
        types.int64(like, packed_key),
        lambda b, _, value: b.trunc(b.lshr(value, value.type(_index_bits(like))), _I64),
    )


@intrinsic
def index_in(_: Any, like: Any, packed_key: Any) -> Any:
    return _lowering(
        types.int64(like, packed_key),
        lambda b, _, value: b.trunc(b.and_(value, value.type((1 << _index_bits(like)) - 1)), _I64),
    )


@intrinsic
def precedes(_: Any, left: Any, right: Any) -> Any:
    """`left < right`, which Numba lacks for 128 bits."""
    return _lowering(types.boolean(left, left), lambda b, x, y: b.icmp_unsigned("<", x, y))
