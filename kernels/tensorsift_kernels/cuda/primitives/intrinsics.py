"""Numba intrinsics for the GPU instructions that kernels use.

Integers are int64 unless a docstring says otherwise: Numba makes a float64 of a variable that holds both a
signed integer and a uint64. A `like` is a pointer or a NumPy scalar type, and stands for the item type. A
`count` is a literal, a module's constant, or the result of `size_of` or `per_chunk`. Warp operations need
all 32 lanes.

Numba has no 16-bit floats, so, as on the CPU, **uint16 holds float16 and int16 holds bfloat16**.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from tensorsift_kernels.cuda.runtime.numba_compat import extending, imputils

intrinsic = extending.intrinsic

CHUNK_BYTES = 16  #: The widest load or store.

_I1, _I16, _I32, _I64 = map(ir.IntType, (1, 16, 32, 64))
_F32, _F64, _VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()
_ALL_LANES = _I32(-1)
_GLOBAL, _SHARED = 1, 3  # Address spaces.
_CONSTRAINTS = {_I16: "h", _I32: "r", _I64: "l", _F32: "f", _F64: "d"}
_serial = itertools.count()

_Lowering = tuple[Any, Callable[..., Any]]


def _lowering(signature: Any, emit: Callable[..., Any]) -> _Lowering:
    """A signature and its code generator. `emit(builder, *values)` returns the result, if there is one."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = emit(builder, *values)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, lower


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _asm(builder: Any, text: str, result: Any, *values: Any, ordered: bool = False) -> Any:
    """Emit one PTX instruction. If `ordered`, it is never dropped, repeated or moved past a memory access."""
    constraints = [] if result == _VOID else ["=" + _CONSTRAINTS[result]]
    constraints += [_CONSTRAINTS[value.type] for value in values] + ["~{memory}"] * ordered
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.asm(kind, text, ",".join(constraints), values, ordered)


def _resized(builder: Any, value: Any, kind: Any) -> Any:
    if value.type.width == kind.width:
        return value
    return builder.zext(value, kind) if value.type.width < kind.width else builder.trunc(value, kind)


def _machine_type(dtype: Any) -> Any:
    return {types.float32: _F32, types.float64: _F64}.get(dtype) or ir.IntType(dtype.bitwidth)


def _to_bits(builder: Any, value: Any) -> Any:
    if value.type in (_F32, _F64):
        value = builder.bitcast(value, _I32 if value.type == _F32 else _I64)
    return _resized(builder, value, _I64)


def _from_bits(builder: Any, word: Any, dtype: Any) -> Any:
    return builder.bitcast(_resized(builder, word, ir.IntType(dtype.bitwidth)), _machine_type(dtype))


def _literal(count: Any) -> int:
    if not isinstance(count, types.IntegerLiteral):
        raise TypingError("a count must be a constant")  # Numba then tries again, with literal types.
    return int(count.literal_value)


def _constant(value: int, *parameters: Any) -> _Lowering:
    return _lowering(types.IntegerLiteral(value)(*parameters), lambda *_: _I64(value))


# Thread and block indices


def _register(builder: Any, name: str) -> Any:
    return builder.zext(_call(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", _I32), _I64)


def _position(emit: Callable[[Any], Any]) -> Any:
    return intrinsic(lambda _: _lowering(types.int64(), emit))


thread = _position(lambda b: _register(b, "tid"))  #: The thread's index in its block.
lane = _position(lambda b: b.and_(_register(b, "tid"), _I64(31)))  #: The thread's index in its warp.
warp = _position(lambda b: b.lshr(_register(b, "tid"), _I64(5)))  #: The warp's index in its block.
block = _position(lambda b: _register(b, "ctaid"))
blocks = _position(lambda b: _register(b, "nctaid"))
grid_threads = _position(lambda b: b.mul(_register(b, "nctaid"), _register(b, "ntid")))
grid_thread = _position(
    lambda b: b.add(b.mul(_register(b, "ctaid"), _register(b, "ntid")), _register(b, "tid"))
)


# Loops


class _Steps(types.SimpleIteratorType):  # type: ignore[misc]
    """The Numba type of the iterator that `steps` returns."""

    def __init__(self) -> None:
        super().__init__("steps", types.int64)


@extending.register_model(_Steps)
def _model_steps(manager: Any, kind: Any) -> Any:
    fields = [("cursor", types.EphemeralPointer(types.int64)), ("stop", types.int64), ("step", types.int64)]
    return extending.models.StructModel(manager, kind, fields)


@intrinsic
def steps(_: Any, start: Any, stop: Any, step: Any) -> _Lowering:
    """`range` for a positive step that is not a constant, without the division that `range` starts with."""

    def emit(builder: Any, first: Any, *rest: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, [cgutils.alloca_once_value(builder, first), *rest])

    return _lowering(_Steps()(types.int64, types.int64, types.int64), emit)


@extending.lower_builtin("iternext", _Steps)
@imputils.iternext_impl(imputils.RefType.UNTRACKED)
def _next_step(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    cursor, stop, step = (builder.extract_value(values[0], field) for field in range(3))
    value = builder.load(cursor)
    builder.store(builder.add(value, step), cursor)
    result.set_valid(builder.icmp_signed("<", value, stop))
    result.yield_(value)


# Memory


@extending.type_callable(operator.add)
def _type_pointer_plus(_: Any) -> Callable[[Any, Any], Any]:
    def result(pointer: Any, items: Any) -> Any:
        return pointer if isinstance(pointer, types.CPointer) and isinstance(items, types.Integer) else None

    return result


@extending.lower_builtin(operator.add, types.CPointer, types.Integer)
def _pointer_plus(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@intrinsic
def size_of(_: Any, like: Any) -> _Lowering:
    """An item's bytes, as a constant."""
    return _constant(like.dtype.bitwidth // 8, like)


@intrinsic
def per_chunk(_: Any, like: Any) -> _Lowering:
    """How many items fill 16 bytes, as a constant."""
    return _constant(8 * CHUNK_BYTES // like.dtype.bitwidth, like)


@intrinsic
def address_of(_: Any, pointer: Any) -> _Lowering:
    return _lowering(types.int64(pointer), lambda b, p: b.ptrtoint(p, _I64))


@intrinsic
def pointer_to(_: Any, like: Any, location: Any) -> _Lowering:
    """A pointer to items of type `like` at `location`, which is a pointer or a global address."""
    item = _machine_type(like.dtype)

    def emit(builder: Any, _: Any, value: Any) -> Any:
        if isinstance(location, types.CPointer):
            return builder.bitcast(value, item.as_pointer())
        return builder.addrspacecast(builder.inttoptr(value, item.as_pointer(_GLOBAL)), item.as_pointer())

    return _lowering(types.CPointer(like.dtype)(like, location), emit)


@intrinsic
def shared(_: Any, like: Any, count: Any) -> _Lowering:
    """An uninitialised array in shared memory, aligned to 16 bytes. Declare it in the kernel itself."""
    item = _machine_type(like.dtype)
    array = ir.ArrayType(item, _literal(count))

    def emit(builder: Any, *_: Any) -> Any:
        variable = ir.GlobalVariable(builder.module, array, f"shared_{next(_serial)}", _SHARED)
        variable.align, variable.linkage = CHUNK_BYTES, "internal"
        variable.initializer = ir.Constant(array, ir.Undefined)
        return builder.addrspacecast(builder.bitcast(variable, item.as_pointer(_SHARED)), item.as_pointer())

    return _lowering(types.CPointer(like.dtype)(like, count), emit)


@intrinsic
def local(_: Any, like: Any, count: Any) -> _Lowering:
    """An uninitialised array private to the thread. It stays in registers if every loop over it unrolls."""
    item, length = _machine_type(like.dtype), _literal(count)

    def emit(builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            array = builder.alloca(ir.ArrayType(item, length))
        array.align = CHUNK_BYTES
        return builder.bitcast(array, item.as_pointer())

    return _lowering(types.CPointer(like.dtype)(like, count), emit)


@intrinsic
def copy_items(_: Any, out: Any, source: Any, count: Any) -> _Lowering:
    """Copy `count` items by the widest accesses.

    Both pointers are aligned to the size of those items together, or to 16 bytes if that is less.
    """
    nbytes = _literal(count) * source.dtype.bitwidth // 8
    step = min(nbytes, CHUNK_BYTES)
    unit = ir.VectorType(_I32, step // 4) if step > 4 else ir.IntType(8 * step)

    def emit(builder: Any, to: Any, start: Any, _: Any) -> None:
        to, start = (builder.bitcast(pointer, unit.as_pointer()) for pointer in (to, start))
        loaded = [builder.load(builder.gep(start, [_I32(i)]), align=step) for i in range(nbytes // step)]
        for i, value in enumerate(loaded):
            builder.store(value, builder.gep(to, [_I32(i)]), align=step)

    return _lowering(types.void(out, source, count), emit)


def _access(pointer: Any, count: Any) -> tuple[Any, int, int, int]:
    """The accesses for `count` items: their vector type, alignment and number, and the items in a lane."""
    size = pointer.dtype.bitwidth // 8
    nbytes = _literal(count) * size
    step = min(nbytes, CHUNK_BYTES)
    lane_bytes = max(size, min(step, 4))
    return (
        ir.VectorType(ir.IntType(8 * lane_bytes), step // lane_bytes),
        step,
        nbytes // step,
        lane_bytes // size,
    )


@intrinsic
def load_vector(_: Any, items: Any, x: Any, count: Any) -> _Lowering:
    """`copy_items` into a `local` array. Items are stored singly, or NVVM leaves small ones on the stack."""
    vector, alignment, accesses, per_lane = _access(x, count)

    def emit(builder: Any, to: Any, start: Any, _: Any) -> None:
        start, positions = builder.bitcast(start, vector.as_pointer()), map(_I64, itertools.count())
        for access in map(_I64, range(accesses)):
            loaded = builder.load(builder.gep(start, [access]), align=alignment)
            for number, part in itertools.product(range(vector.count), range(per_lane)):
                word = builder.extract_element(loaded, _I32(number))
                word = builder.lshr(word, vector.element(part * x.dtype.bitwidth))
                builder.store(_from_bits(builder, word, x.dtype), builder.gep(to, [next(positions)]))

    return _lowering(types.void(x, x, count), emit)


@intrinsic
def store_vector(_: Any, out: Any, items: Any, count: Any) -> _Lowering:
    """The inverse of `load_vector`."""
    vector, alignment, accesses, per_lane = _access(out, count)

    def emit(builder: Any, to: Any, start: Any, _: Any) -> None:
        to, positions = builder.bitcast(to, vector.as_pointer()), map(_I64, itertools.count())
        for access in map(_I64, range(accesses)):
            packed = vector(ir.Undefined)
            for number in map(_I32, range(vector.count)):
                word = vector.element(0)
                for part in range(per_lane):
                    item = _to_bits(builder, builder.load(builder.gep(start, [next(positions)])))
                    item = _resized(builder, item, vector.element)
                    word = builder.or_(word, builder.shl(item, vector.element(part * out.dtype.bitwidth)))
                packed = builder.insert_element(packed, word, number)
            builder.store(packed, builder.gep(to, [access]), align=alignment)

    return _lowering(types.void(out, out, count), emit)


@intrinsic
def load_coherent(_: Any, pointer: Any) -> _Lowering:
    """Read 4 or 8 bytes that another running block may write. A plain load could be hoisted, or stale."""
    width = pointer.dtype.bitwidth

    def emit(builder: Any, location: Any) -> Any:
        text, address = f"ld.relaxed.gpu.b{width} $0, [$1];", builder.ptrtoint(location, _I64)
        return _from_bits(
            builder, _asm(builder, text, ir.IntType(width), address, ordered=True), pointer.dtype
        )

    return _lowering(pointer.dtype(pointer), emit)


@intrinsic
def store_coherent(_: Any, pointer: Any, value: Any) -> _Lowering:
    """Write 4 or 8 bytes for `load_coherent`. It orders no other write: see `fence`."""
    text = f"st.relaxed.gpu.b{pointer.dtype.bitwidth} [$0], $1;"
    return _lowering(
        types.void(pointer, pointer.dtype),
        lambda b, location, item: _asm(b, text, _VOID, b.ptrtoint(location, _I64), item, ordered=True),
    )


def _atomic(signed: str, unsigned: str) -> Any:
    """An atomic `(pointer, value)` that returns the old value.

    It takes integers of 4 or 8 bytes, in shared or global memory.
    """

    def declare(_: Any, pointer: Any, value: Any) -> _Lowering:
        operation = signed if pointer.dtype.signed else unsigned
        return _lowering(
            pointer.dtype(pointer, pointer.dtype),
            lambda b, location, item: b.atomic_rmw(operation, location, item, "monotonic"),
        )

    return intrinsic(declare)


atomic_add = _atomic("add", "add")
atomic_min = _atomic("min", "umin")
atomic_max = _atomic("max", "umax")


@intrinsic
def compare_and_swap(_: Any, word: Any, expected: Any, new: Any) -> _Lowering:
    """Atomically replace an int64 if it is as expected. Returns what it was."""
    return _lowering(
        types.int64(word, types.int64, types.int64),
        lambda b, *values: b.extract_value(b.cmpxchg(*values, "monotonic"), 0),
    )


# Barriers and warp operations


def _statement(name: str, *values: Any) -> Any:
    return intrinsic(lambda _: _lowering(types.void(), lambda b: _call(b, name, _VOID, *values)))


sync_block = _statement("llvm.nvvm.barrier0")
sync_warp = _statement("llvm.nvvm.bar.warp.sync", _ALL_LANES)
fence = _statement("llvm.nvvm.membar.gl")  #: Other blocks see earlier writes before later ones.


@intrinsic
def sync_count(_: Any, vote: Any) -> _Lowering:
    """`sync_block`, returning how many threads voted true."""
    return _lowering(
        types.int64(types.boolean),
        lambda b, cast: b.zext(_call(b, "llvm.nvvm.barrier0.popc", _I32, b.zext(cast, _I32)), _I64),
    )


@intrinsic
def ballot(_: Any, vote: Any) -> _Lowering:
    """A bit for each lane that voted true. It is never negative."""

    def emit(builder: Any, cast: Any) -> Any:
        pair = ir.LiteralStructType([_I32, _I1])
        votes = _call(builder, "llvm.nvvm.vote.sync", pair, _ALL_LANES, _I32(3), cast)
        return builder.zext(builder.extract_value(votes, 0), _I64)

    return _lowering(types.int64(types.boolean), emit)


@intrinsic
def match_any(_: Any, value: Any) -> _Lowering:
    """A bit for each lane whose value has the same low 32 bits."""
    name = "llvm.nvvm.match.any.sync.i32"
    return _lowering(types.int64(types.int32), lambda b, v: b.zext(_call(b, name, _I32, _ALL_LANES, v), _I64))


def _shuffle(mode: int, clamp: int) -> Any:
    """A shuffle `(value, operand)` of any number type. A lane with no source gets its own value."""

    def declare(_: Any, value: Any, operand: Any) -> _Lowering:
        dtype = types.unliteral(value)

        def emit(builder: Any, item: Any, source: Any) -> Any:
            word, result = _to_bits(builder, item), _I64(0)
            for shift in map(_I64, range(0, dtype.bitwidth, 32)):
                half = builder.trunc(builder.lshr(word, shift), _I32)
                operands = _ALL_LANES, _I32(mode), half, source, _I32(clamp)
                got = _call(builder, "llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([_I32, _I1]), *operands)
                result = builder.or_(
                    result, builder.shl(builder.zext(builder.extract_value(got, 0), _I64), shift)
                )
            return _from_bits(builder, result, dtype)

        return _lowering(dtype(dtype, types.int32), emit)

    return intrinsic(declare)


shuffle_up = _shuffle(1, 0)  #: Reads the lane that is `operand` lanes below.
shuffle_xor = _shuffle(3, 31)  #: Reads the lane whose index is this lane's XOR `operand`.


# Bits


@intrinsic
def bits_of(_: Any, value: Any) -> _Lowering:
    """A number's bits, extended with zeros."""
    return _lowering(types.int64(types.unliteral(value)), _to_bits)


@intrinsic
def from_bits(_: Any, like: Any, word: Any) -> _Lowering:
    """The item of type `like` whose bits are the low bits of `word`."""
    return _lowering(like.dtype(like, types.int64), lambda b, _, value: _from_bits(b, value, like.dtype))


@intrinsic
def count_ones(_: Any, votes: Any) -> _Lowering:
    """The number of set bits among the low 32."""
    return _lowering(types.int64(types.int32), lambda b, value: b.zext(b.ctpop(value), _I64))


@intrinsic
def leading_zeros(_: Any, word: Any) -> _Lowering:
    """The number of leading zeros in 64 bits."""
    return _lowering(types.int64(types.int64), lambda b, value: b.ctlz(value, _I1(0)))


@intrinsic
def unsigned_less(_: Any, left: Any, right: Any) -> _Lowering:
    """`left < right`, with both taken as unsigned."""
    return _lowering(types.boolean(types.int64, types.int64), lambda b, x, y: b.icmp_unsigned("<", x, y))


@intrinsic
def shift_right(_: Any, word: Any, count: Any) -> _Lowering:
    """A logical right shift, by fewer than 64 bits."""
    return _lowering(types.int64(types.int64, types.int64), lambda b, x, y: b.lshr(x, y))


@intrinsic
def multiply_high(_: Any, left: Any, right: Any) -> _Lowering:
    """The top half of an unsigned 128-bit product."""
    return _lowering(
        types.int64(types.int64, types.int64), lambda b, x, y: _asm(b, "mul.hi.u64 $0, $1, $2;", _I64, x, y)
    )


# Floats. Arithmetic and conversions turn a NaN into the GPU's own, so its sign and payload are lost.


def _rounded(builder: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    operands = ", ".join(f"${i}" for i in range(len(values) + 1))
    return _asm(builder, f"{name}.rn.f{32 if kind == _F32 else 64} {operands};", kind, *values)


@intrinsic
def as_type_of(_: Any, value: Any, number: Any) -> _Lowering:
    """`number` in the type of `value`. Numba would compute a float32 and a constant in float64."""
    return _lowering(value(value, value), lambda b, _, converted: converted)


@intrinsic
def multiply(_: Any, left: Any, right: Any) -> _Lowering:
    """A product in the type of `left`, which, unlike `*`, is never fused with an addition."""
    return _lowering(left(left, left), lambda b, *values: _rounded(b, "mul", *values))


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> _Lowering:
    """`left * right + addend` in the type of `addend`, rounded once."""
    return _lowering(addend(addend, addend, addend), lambda b, *values: _rounded(b, "fma", *values))


@intrinsic
def divide(_: Any, left: Any, right: Any) -> _Lowering:
    """An IEEE quotient in the type of `left`, with no check for zero."""
    return _lowering(left(left, left), lambda b, *values: _rounded(b, "div", *values))


@intrinsic
def square_root(_: Any, value: Any) -> _Lowering:
    return _lowering(value(value), lambda b, item: _rounded(b, "sqrt", item))


def polynomial(coefficients: Mapping[int, Sequence[float]]) -> Any:
    """An intrinsic for a polynomial, whose coefficients are by the bits of its float, highest power first."""

    def declare(_: Any, value: Any) -> _Lowering:
        def emit(builder: Any, x: Any) -> Any:
            total, *rest = map(x.type, coefficients[value.bitwidth])
            for coefficient in rest:
                total = _rounded(builder, "fma", total, x, coefficient)
            return total

        return _lowering(value(value), emit)

    return intrinsic(declare)


def _wide_type(dtype: Any) -> Any:
    return types.float64 if dtype == types.float64 else types.float32


@intrinsic
def wide(_: Any, like: Any) -> _Lowering:
    """A `like` for the type that these floats are computed in: float32, or float64 for float64."""
    dtype = _wide_type(like.dtype)
    return _lowering(types.CPointer(dtype)(like), lambda *_: _machine_type(dtype).as_pointer()(None))


@intrinsic
def widen(_: Any, value: Any) -> _Lowering:
    """A 16-bit float as float32, exactly. Wider floats are unchanged."""

    def emit(builder: Any, item: Any) -> Any:
        if value == types.uint16:
            return _asm(builder, "cvt.f32.f16 $0, $1;", _F32, item)
        if value == types.int16:
            return builder.bitcast(builder.shl(builder.zext(item, _I32), _I32(16)), _F32)
        return item

    return _lowering(_wide_type(value)(value), emit)


@intrinsic
def narrow(_: Any, value: Any, like: Any) -> _Lowering:
    """The inverse of `widen`, rounding to nearest with ties to even."""

    def emit(builder: Any, item: Any, _: Any) -> Any:
        if like.dtype == types.uint16:
            return _asm(builder, "cvt.rn.f16.f32 $0, $1;", _I16, item)
        if like.dtype == types.int16:  # Cards before sm_80 have no instruction for it.
            word = builder.bitcast(item, _I32)
            odd = builder.and_(builder.lshr(word, _I32(16)), _I32(1))
            rounded = builder.lshr(builder.add(builder.add(word, _I32(0x7FFF)), odd), _I32(16))
            is_nan = builder.fcmp_unordered("uno", item, item)
            return builder.select(is_nan, _I16(0x7FFF), builder.trunc(rounded, _I16))
        return item

    return _lowering(like.dtype(_wide_type(like.dtype), like), emit)
