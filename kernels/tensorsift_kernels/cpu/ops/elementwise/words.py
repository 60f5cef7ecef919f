"""The instructions on integers and bools, and those that need only the bits of a float."""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.bitmap import outside_range
from tensorsift_kernels.cpu.ops.elementwise.tiles import (
    DONE,
    GROUP,
    KIND,
    OPCODE,
    PARAMETERS,
    Step,
    Tile,
    map_one,
    map_to_bools,
    map_two,
    prefetch_group,
    read_line,
)
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.simd.scalar import min_value
from tensorsift_kernels.cpu.simd.vector import (
    Vec,
    convert,
    iota,
    item_bytes,
    load,
    maximum,
    minimum,
    per_line,
    recast,
    select,
    signed,
    splat,
    unsigned,
)
from tensorsift_kernels.cpu.strided.memcpy import Bytes, store_line
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.view import Kind


class _Format(NamedTuple):
    """How to read a word. Masks stand for conditions, so that one loop serves every kind."""

    #: All ones, or 1 for a bool, whose nonzero bytes are all true.
    limit: int
    #: The top bit for an unsigned integer. Inverting it turns unsigned order into signed order.
    bias: int
    #: All ones for a signed integer.
    is_signed: int
    #: The sign bit of a float.
    float_sign: int
    parameter: int


@kernel(T=WORDS)
def apply_to_words(
    step: Step, x: Ptr[T], y: Ptr[T], z: Ptr[T], out: Ptr[T], count: int, streaming: int, position: int
) -> int:
    opcode, kind, tile, top = step[OPCODE], step[KIND], Tile(count, streaming, position), min_value(x)
    form = _Format(
        1 if kind == Kind.BOOL else -1,
        top if kind == Kind.UINT else 0,
        -1 if kind == Kind.INT else 0,
        top if kind >= Kind.FLOAT else 0,
        step[PARAMETERS],
    )
    if opcode == Opcode.WHERE:
        _where(recast(x, np.int8), y, z, out, tile)
    elif opcode == Opcode.MATCH:
        _match(x, step + PARAMETERS, recast(out, np.int8), tile)
    elif opcode == Opcode.ADD:
        map_two(_add, x, y, form, out, tile)
    elif opcode == Opcode.SUBTRACT:
        map_two(_subtract, x, y, form, out, tile)
    elif opcode == Opcode.MULTIPLY:
        map_two(_multiply, x, y, form, out, tile)
    elif opcode == Opcode.MINIMUM or opcode == Opcode.MAXIMUM:
        map_two(_extreme, x, y, form.bias ^ -(opcode == Opcode.MINIMUM), out, tile)
    elif opcode == Opcode.AND or opcode == Opcode.OR or opcode == Opcode.XOR:
        map_two(_bitwise, x, y, (form, -(opcode != Opcode.XOR), -(opcode != Opcode.AND)), out, tile)
    elif opcode == Opcode.SHIFT_LEFT:
        map_two(_shift_left, x, y, form, out, tile)
    elif opcode == Opcode.SHIFT_RIGHT:
        map_two(_shift_right, x, y, form, out, tile)
    elif opcode == Opcode.INVERT:
        map_one(_invert, x, form, out, tile)
    elif opcode == Opcode.NEGATE:
        map_one(_negate, x, form, out, tile)
    elif opcode == Opcode.ABS:
        map_one(_absolute, x, form, out, tile)
    elif opcode == Opcode.CONSTANT or opcode == Opcode.POSITION:
        _fill(form.parameter, -(opcode == Opcode.POSITION), out, tile)
    elif opcode == Opcode.CLOSE:
        map_to_bools(_are_close, x, y, form, out, tile)
    elif opcode == Opcode.LESS:
        map_to_bools(_is_less, x, y, (form, False), out, tile)
    elif opcode == Opcode.LESS_EQUAL:
        map_to_bools(_is_less, y, x, (form, True), out, tile)
    else:
        map_to_bools(_are_equal, x, y, (form, opcode == Opcode.NOT_EQUAL), out, tile)
    return DONE


@inline
def _where(condition: Bytes, x: Ptr[T], y: Ptr[T], out: Ptr[T], tile: Tile) -> None:
    for i in range(0, tile.count, per_line(out)):
        prefetch_group(condition + i)
        chosen = select(load(condition + i, per_line(out)) != 0, read_line(x + i), read_line(y + i))
        store_line(out + i, chosen, tile.streaming != 0)


@inline
def _match(x: Ptr[T], parameters: Ptr[np.int64], out: Bytes, tile: Tile) -> None:
    bounds, is_inside = (parameters[0], parameters[1], parameters[2]), parameters[3]
    for i in range(0, tile.count, GROUP):
        prefetch_group(x + i)
        store_line(out + i, convert(outside_range(x + i, bounds), out) ^ is_inside, tile.streaming != 0)


@inline
def _fill(constant: int, counts: int, out: Ptr[T], tile: Tile) -> None:
    """Write the constant, plus each element's position if `counts` is all ones."""
    for i in range(0, tile.count, per_line(out)):
        positions = iota(out, per_line(out)) + (tile.position + i) & counts
        store_line(out + i, splat(out, per_line(out), constant) + positions, tile.streaming != 0)


@inline
def _value(x: Vec, form: _Format) -> Vec:
    return signed(minimum(unsigned(x), form.limit)) if item_bytes(x) == 1 else x


@inline
def _add(x: Vec, y: Vec, _: _Format) -> Vec:
    return x + y


@inline
def _subtract(x: Vec, y: Vec, _: _Format) -> Vec:
    return x - y


@inline
def _multiply(x: Vec, y: Vec, _: _Format) -> Vec:
    return x * y


@inline
def _extreme(x: Vec, y: Vec, inverted: int) -> Vec:
    return maximum(x ^ inverted, y ^ inverted) ^ inverted


@inline
def _bitwise(x: Vec, y: Vec, settings: tuple[_Format, int, int]) -> Vec:
    """The bits that both have, and those that only one has, each kept by its own mask."""
    form, both, one = settings
    x, y = _value(x, form), _value(y, form)
    return x & y & both | (x ^ y) & one


@inline
def _shift_left(x: Vec, count: Vec, _: _Format) -> Vec:
    last = 8 * item_bytes(x) - 1
    return select(unsigned(count) <= last, x << (count & last), 0)


@inline
def _shift_right(x: Vec, count: Vec, form: _Format) -> Vec:
    """A negative number is inverted before and after, so that ones are shifted in."""
    last = 8 * item_bytes(x) - 1
    sign = x >> last & form.is_signed
    return select(unsigned(count) <= last, signed(unsigned(x ^ sign) >> unsigned(count & last)), 0) ^ sign


@inline
def _invert(x: Vec, form: _Format) -> Vec:
    return _value(x, form) ^ form.limit


@inline
def _negate(x: Vec, form: _Format) -> Vec:
    inverted = 0 if form.float_sign else -1
    return (x ^ (inverted | form.float_sign)) - inverted


@inline
def _absolute(x: Vec, form: _Format) -> Vec:
    sign = x >> 8 * item_bytes(x) - 1 & form.is_signed
    return (x ^ sign) - sign & ~form.float_sign


@inline
def _is_less(x: Vec, y: Vec, settings: tuple[_Format, bool]) -> Vec:
    form, opposite = settings
    return (_value(x, form) ^ form.bias < _value(y, form) ^ form.bias) ^ opposite


@inline
def _are_equal(x: Vec, y: Vec, settings: tuple[_Format, bool]) -> Vec:
    form, opposite = settings
    return (_value(x, form) == _value(y, form)) ^ opposite


@inline
def _are_close(x: Vec, y: Vec, form: _Format) -> Vec:
    x, y = _value(x, form) ^ form.bias, _value(y, form) ^ form.bias
    return unsigned(maximum(x, y) - minimum(x, y)) <= form.parameter
