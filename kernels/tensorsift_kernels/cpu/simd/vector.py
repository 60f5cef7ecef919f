"""Vectors and pointers for kernels, as generic LLVM IR from which each target picks its instructions.

A `Vec` has a constant number of lanes, and may be wider than any register. It takes Python's arithmetic,
bitwise and comparison operators, with another vector of its type or with a scalar, which is converted to the
lanes' type. Arithmetic wraps, and comparisons give a vector of bools. A `like` parameter names a type: it is
a NumPy scalar type, or a pointer or vector of that type.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tensorsift_kernels.cpu.runtime import target
from tensorsift_kernels.cpu.runtime.llvm import I1, I32, I64, Lowering, call

LINE_BYTES = 64

#: Annotates a vector in a kernel.
Vec = Any


class VecType(types.Type):  # type: ignore[misc]
    """The Numba type of a vector."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vec({dtype}, {lanes})")


@register_model(VecType)
class _VecModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vec: VecType) -> None:
        super().__init__(manager, vec, ir.VectorType(manager.lookup(vec.dtype).get_value_type(), vec.lanes))


# ---- For writing intrinsics


def suffix(vector: Any) -> str:
    """How a vector type is spelled in the name of an LLVM intrinsic."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def broadcast(context: Any, builder: Any, value: Any, kind: Any, vec: VecType) -> Any:
    """`value`, of Numba type `kind`, as a `vec`: a scalar is converted and fills every lane."""
    if isinstance(kind, VecType):
        return value
    scalar = context.cast(builder, value, kind, vec.dtype)
    first = builder.insert_element(context.get_value_type(vec)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, vec.lanes)(None))


def _common(x: Any, y: Any) -> VecType | None:
    if isinstance(x, VecType) and (y == x or isinstance(y, types.Number | types.Boolean)):
        return x
    return y if isinstance(y, VecType) and isinstance(x, types.Number | types.Boolean) else None


def _as_vector_pointer(builder: Any, pointer: Any, vector: Any) -> Any:
    return builder.bitcast(pointer, vector.as_pointer())


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    return call(builder, f"llvm.get.active.lane.mask.v{lanes}i1.i64", ir.VectorType(I1, lanes), I64(0), count)


def _scalar_type(like: Any) -> Any:
    """The type named by `np.int32` and its kin, or the item type of a pointer or vector."""
    return like.instance_type if isinstance(like, types.NumberClass) else like.dtype


# ---- Operators


def _emit_arithmetic(on_signed: str, on_unsigned: str, floating: str) -> Callable[..., Any]:
    def emit(builder: Any, dtype: Any, x: Any, y: Any) -> Any:
        if isinstance(dtype, types.Float):
            return getattr(builder, floating)(x, y)
        return getattr(builder, on_signed if getattr(dtype, "signed", False) else on_unsigned)(x, y)

    return emit


def _emit_comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, dtype: Any, x: Any, y: Any) -> Any:
        if isinstance(dtype, types.Float):
            return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, x, y)
        return (builder.icmp_signed if getattr(dtype, "signed", False) else builder.icmp_unsigned)(
            symbol, x, y
        )

    return emit


def _define_binary(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    def result(x: Any, y: Any) -> VecType | None:
        vec = _common(x, y)
        return VecType(types.boolean, vec.lanes) if vec and compares else vec

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vec = _common(*signature.args)
        assert vec
        x, y = (broadcast(context, builder, *pair, vec) for pair in zip(args, signature.args, strict=True))
        return emit(builder, vec.dtype, x, y)

    type_callable(function)(lambda context: result)
    for operands in ((VecType, VecType), (VecType, types.Any), (types.Any, VecType)):
        lower_builtin(function, *operands)(lower)


def _define_operators() -> None:
    arithmetic = {
        "add": ("add", "add", "fadd"),
        "sub": ("sub", "sub", "fsub"),
        "mul": ("mul", "mul", "fmul"),
        "truediv": ("", "", "fdiv"),
        "and": ("and_", "and_", ""),
        "or": ("or_", "or_", ""),
        "xor": ("xor", "xor", ""),
        "lshift": ("shl", "shl", ""),
        "rshift": ("ashr", "lshr", ""),
    }
    for name, instructions in arithmetic.items():
        for method in (f"__{name}__", f"__i{name}__"):
            _define_binary(getattr(operator, method), _emit_arithmetic(*instructions))
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
        _define_binary(getattr(operator, name), _emit_comparison(symbol), compares=True)
    type_callable(operator.invert)(lambda context: lambda x: x if isinstance(x, VecType) else None)
    lower_builtin(operator.invert, VecType)(lambda context, builder, signature, args: builder.not_(args[0]))


def _define_pointer_step(function: Any, sign: int) -> None:
    def result(pointer: Any, items: Any) -> Any:
        return pointer if isinstance(pointer, types.CPointer) and isinstance(items, types.Integer) else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        items = context.cast(builder, args[1], signature.args[1], types.int64)
        return builder.gep(args[0], [builder.mul(items, I64(sign))])

    type_callable(function)(lambda context: result)
    lower_builtin(function, types.CPointer, types.Integer)(lower)


_define_operators()
for _function, _sign in ((operator.add, 1), (operator.iadd, 1), (operator.sub, -1), (operator.isub, -1)):
    _define_pointer_step(_function, _sign)


# ---- Pointers


@intrinsic
def per_line(_: Any, like: Any) -> Lowering:
    """How many items of a pointer's type fill a cache line, as a constant."""
    count = LINE_BYTES * 8 // _scalar_type(like).bitwidth
    return types.literal(count)(like), lambda context, builder, signature, args: I64(count)


@intrinsic
def item_bytes(_: Any, like: Any) -> Lowering:
    """The size of a pointer's or vector's item, as a constant."""
    size = _scalar_type(like).bitwidth // 8
    return types.literal(size)(like), lambda context, builder, signature, args: I64(size)


@intrinsic
def address(_: Any, pointer: Any) -> Lowering:
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], I64)


@intrinsic
def pointer_to(_: Any, like: Any, location: Any) -> Lowering:
    """The inverse of `address`."""
    result = types.CPointer(_scalar_type(like))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], context.get_value_type(result))

    return result(like, types.int64), emit


@intrinsic
def recast(_: Any, pointer: Any, like: Any) -> Lowering:
    """The same address, as a pointer to another type."""
    result = types.CPointer(_scalar_type(like))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(pointer, like), emit


@intrinsic(prefer_literal=True)
def stack(_: Any, like: Any, count: Any) -> Lowering:
    """A stack array of a constant count of items, aligned to a cache line."""
    dtype = _scalar_type(like)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = cgutils.alloca_once(builder, context.get_data_type(dtype), count.literal_value)
        array.align = LINE_BYTES
        return array

    return types.CPointer(dtype)(like, count), emit


@intrinsic
def poll(_: Any, flag: Any) -> Lowering:
    """Read an int64 that another thread may change."""
    return types.int64(flag), lambda context, builder, _, args: builder.load_atomic(args[0], "monotonic", 8)


@intrinsic
def compare_and_swap(_: Any, word: Any, expected: Any, new: Any) -> Lowering:
    """Atomically replace an int64 if it is as expected. Returns what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "monotonic"), 0)

    return types.int64(word, types.int64, types.int64), emit


# ---- Loads and stores


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, lanes: Any) -> Lowering:
    vec = VecType(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_as_vector_pointer(builder, args[0], context.get_value_type(vec)), align=1)

    return vec(pointer, lanes), emit


@intrinsic(prefer_literal=True)
def load_first(_: Any, pointer: Any, lanes: Any, count: Any) -> Lowering:
    """Load `count` items, or `lanes` if that is fewer. The other lanes are zero and touch no memory."""
    vec = VecType(pointer.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(vec)
        cast_pointer = _as_vector_pointer(builder, args[0], vector)
        mask = _first_lanes(builder, args[2], vec.lanes)
        return call(
            builder, f"llvm.masked.load.{suffix(vector)}.p0", vector, cast_pointer, I32(1), mask, vector(None)
        )

    return vec(pointer, lanes, types.int64), emit


@intrinsic
def store(_: Any, pointer: Any, vec: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], _as_vector_pointer(builder, args[0], args[1].type), align=1)

    return types.void(pointer, vec), emit


@intrinsic
def store_first(_: Any, pointer: Any, vec: Any, count: Any) -> Lowering:
    """Store the first `count` lanes, or all if there are fewer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = args[1].type
        cast_pointer = _as_vector_pointer(builder, args[0], vector)
        mask = _first_lanes(builder, args[2], vec.lanes)
        call(
            builder,
            f"llvm.masked.store.{suffix(vector)}.p0",
            ir.VoidType(),
            args[1],
            cast_pointer,
            I32(1),
            mask,
        )

    return types.void(pointer, vec, types.int64), emit


@intrinsic
def stream(_: Any, pointer: Any, vec: Any) -> Lowering:
    """A non-temporal store of whole, aligned cache lines. Call `fence` before another thread reads them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        written = builder.store(args[1], _as_vector_pointer(builder, args[0], args[1].type), align=LINE_BYTES)
        written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.void(pointer, vec), emit


@intrinsic
def fence(_: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


# ---- Making and converting vectors


@intrinsic(prefer_literal=True)
def splat(_: Any, like: Any, lanes: Any, value: Any) -> Lowering:
    """`value` in every lane, as the type of `like`."""
    vec = VecType(_scalar_type(like), lanes.literal_value)
    return vec(like, lanes, value), lambda context, builder, _, args: broadcast(
        context, builder, args[2], value, vec
    )


@intrinsic(prefer_literal=True)
def iota(_: Any, like: Any, lanes: Any) -> Lowering:
    """0, 1, 2 and so on, as the type of `like`."""
    vec = VecType(_scalar_type(like), lanes.literal_value)
    return vec(like, lanes), lambda context, *_: context.get_value_type(vec)(list(range(vec.lanes)))


@intrinsic
def convert(_: Any, vec: Any, like: Any) -> Lowering:
    """Convert each lane's value to the type of `like`, as C does."""
    source, dtype = vec.dtype, _scalar_type(like)
    result = VecType(dtype, vec.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_signed, widens = getattr(source, "signed", False), dtype.bitwidth > getattr(source, "bitwidth", 1)
        if isinstance(source, types.Float) and isinstance(dtype, types.Float):
            change = builder.fpext if widens else builder.fptrunc
        elif isinstance(source, types.Float):
            change = builder.fptosi if dtype.signed else builder.fptoui
        elif isinstance(dtype, types.Float):
            change = builder.sitofp if is_signed else builder.uitofp
        else:
            change = (builder.sext if is_signed else builder.zext) if widens else builder.trunc
        return change(args[0], context.get_value_type(result))

    return result(vec, like), emit


@intrinsic
def reinterpret(_: Any, vec: Any, like: Any) -> Lowering:
    """The same bits as lanes of the type of `like`."""
    dtype = _scalar_type(like)
    result = VecType(dtype, vec.lanes * vec.dtype.bitwidth // dtype.bitwidth)
    return result(vec, like), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


def _as_integers(prefix: str) -> Any:
    @intrinsic
    def as_integers(_: Any, vec: Any) -> Lowering:
        result = VecType(getattr(types, f"{prefix}{vec.dtype.bitwidth}"), vec.lanes)
        return result(vec), lambda context, builder, _, args: builder.bitcast(
            args[0], context.get_value_type(result)
        )

    return as_integers


#: The same bits, as integers of the lanes' size.
signed, unsigned = _as_integers("int"), _as_integers("uint")


@intrinsic
def lane_count(_: Any, vec: Any) -> Lowering:
    """How many lanes a vector has, as a constant."""
    return types.literal(vec.lanes)(vec), lambda *_: I64(vec.lanes)


@intrinsic
def lane(_: Any, vec: Any, index: Any) -> Lowering:
    return vec.dtype(vec, types.int64), lambda context, builder, _, args: builder.extract_element(*args)


# ---- Masks


@intrinsic
def select(_: Any, mask: Any, x: Any, y: Any) -> Lowering:
    """`x` where `mask` is true, else `y`. One of them may be a scalar."""
    vec = _common(x, y)
    assert vec

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = broadcast(context, builder, args[1], x, vec)
        other = broadcast(context, builder, args[2], y, vec)
        return builder.select(args[0], chosen, other)

    return vec(mask, x, y), emit


@intrinsic
def to_bits(_: Any, mask: Any) -> Lowering:
    """Up to 64 bools as the low bits of an int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.lanes)), I64)

    return types.int64(mask), emit


@intrinsic(prefer_literal=True)
def from_bits(_: Any, bits: Any, lanes: Any) -> Lowering:
    count = lanes.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.trunc(args[0], ir.IntType(count)), ir.VectorType(I1, count))

    return VecType(types.boolean, count)(types.int64, lanes), emit


@intrinsic
def popcount(_: Any, bits: Any) -> Lowering:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Lowering:
    """The position of the lowest set bit, or 64."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(
        args[0], cgutils.false_bit
    )


# ---- Order, for integer lanes


def _extreme(which: str) -> Any:
    @intrinsic
    def extreme(_: Any, x: Any, y: Any) -> Lowering:
        vec = _common(x, y)
        assert vec

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = broadcast(context, builder, args[0], x, vec), broadcast(context, builder, args[1], y, vec)
            return call(builder, f"llvm.{'us'[vec.dtype.signed]}{which}.{suffix(a.type)}", a.type, a, b)

        return vec(x, y), emit

    return extreme


def _extreme_lane(which: str) -> Any:
    @intrinsic
    def extreme_lane(_: Any, vec: Any) -> Lowering:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = args[0].type
            name = f"llvm.vector.reduce.{'us'[vec.dtype.signed]}{which}.{suffix(vector)}"
            return call(builder, name, vector.element, args[0])

        return vec.dtype(vec), emit

    return extreme_lane


maximum, minimum = _extreme("max"), _extreme("min")
largest_lane, smallest_lane = _extreme_lane("max"), _extreme_lane("min")


# ---- Registers


def register_bytes() -> int:
    """The size of a vector register on the level being built."""
    return 64 if target.building.has("avx512f") else 32 if target.building.has("avx2") else 16


@intrinsic
def register_items(_: Any, like: Any) -> Lowering:
    """How many items of a pointer's type all the vector registers hold."""
    registers = 32 if target.building.has("avx512f") else 16
    return types.int64(like), lambda *_: I64(registers * register_bytes() * 8 // like.dtype.bitwidth)
