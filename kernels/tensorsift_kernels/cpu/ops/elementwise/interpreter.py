"""`elementwise`, `where` and `cast`: an interpreter that runs each instruction on one *tile* at a time.

Tiles ignore the rows of the output. An input's tile is read in place if it is contiguous, and is otherwise
staged on the stack, so one vector loop serves every shape and broadcast. Results wait in *registers*, which
are tiles on the stack too. So memory sees each input once and the output once, and nothing is compiled for
an expression.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import WORD_OF_SIZE, WORDS, Ptr, T
from tensorsift_kernels.cpu.ops.bitmap import bounds_of
from tensorsift_kernels.cpu.ops.copy import reorder_if_transposed
from tensorsift_kernels.cpu.ops.elementwise.casts import encode_cast
from tensorsift_kernels.cpu.ops.elementwise.floats import apply_to_floats
from tensorsift_kernels.cpu.ops.elementwise.tiles import (
    DONE,
    FIRST,
    GROUP,
    KERNEL,
    LONE_TILE_BYTES,
    PARAMETERS,
    REGISTER,
    SECOND,
    STEP_WORDS,
    THIRD,
    TILE_BYTES,
    Step,
)
from tensorsift_kernels.cpu.ops.elementwise.words import apply_to_words
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import Kernel, inline, int64s, invoke_at, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import float_type
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    address,
    fence,
    pointer_to,
    recast,
    splat,
    stack,
    store,
)
from tensorsift_kernels.cpu.strided.cursor import CURSOR_SIZE, Cursor, Layout, merged_layout, read_chunk, seek
from tensorsift_kernels.cpu.strided.memcpy import Bytes, copy_run
from tensorsift_kernels.expression import (
    MAX_INPUTS,
    MAX_INSTRUCTIONS,
    MAX_REGISTERS,
    Expression,
    Instruction,
    Opcode,
    allocate_registers,
    greatest_close_distance,
)
from tensorsift_kernels.launch import BadElement, Launch
from tensorsift_kernels.view import View

ALL_FIT = 2**63 - 1

#: The fields of an input. Its reader is the address of `_read_tile`, unless it is dense or a scalar.
_ADDRESS, _SIZE, _READER, _LAYOUT, _INPUT_WORDS = range(5)
_DENSE, _SCALAR = range(2)
# The spare line keeps the tiles from competing for the same sets of the cache.
_REGISTER_BYTES = TILE_BYTES + LINE_BYTES
_GROUP_BYTES = 8 * GROUP
# There are two banks, so that an instruction never writes over an operand, whose items may be narrower.
_ALL_REGISTERS = 2 * MAX_REGISTERS * _REGISTER_BYTES
_ALL_STAGES = 2 * max(MAX_INPUTS * TILE_BYTES, 3 * LONE_TILE_BYTES) + MAX_INPUTS * LINE_BYTES
_ALL_CURSORS = MAX_INPUTS * CURSOR_SIZE
_ALL_LAST_GROUPS, _VALUES = (MAX_INPUTS + 1) * _GROUP_BYTES, MAX_INPUTS + MAX_INSTRUCTIONS


class _Code(NamedTuple):
    """An encoded expression."""

    steps: ctypes.Array[ctypes.c_int64]
    #: The specialisations that the steps call, by number.
    kernels: list[tuple[Kernel, tuple[str, ...]]]
    #: The number of elements in a tile.
    tile: int


def elementwise(cpu: Cpu, launch: Launch, expression: Expression, inputs: Sequence[View], out: View) -> None:
    steps, kernels, tile = _encode(expression, len(inputs))
    nbytes, target = out.nbytes, out.address
    streaming = nbytes >= cpu.stream_bytes and not target % LINE_BYTES
    traffic = nbytes * len(expression)
    table = [cpu.address_of(function, launch, *variant) for function, variant in kernels]
    layouts: list[int] = []
    if nbytes >= cpu.split_bytes:
        inputs = [reorder_if_transposed(cpu, launch, x) for x in inputs]
    for x in inputs:
        size = x.dtype.size
        if x.is_dense or not any(x.strides):
            table += x.address, size, _DENSE if x.is_dense else _SCALAR, 0
        else:
            reader = cpu.address_of(_read_tile, launch, WORD_OF_SIZE[size])
            table += x.address, size, reader, len(inputs) * _INPUT_WORDS + len(layouts)
            layouts += merged_layout(x.shape, x.strides)
        traffic += x.size * size
        streaming = streaming and x.address != target  # An output in place is in the cache already.
    if streaming:
        counters.count("cpu.elementwise.streaming")
    sizes = len(expression), len(kernels), len(inputs), tile
    args = steps, int64s(table + layouts), *sizes, out, out.dtype.size, streaming
    # Each thread stops at its first bad element, and parts are claimed in order, so none is missed.
    bad = min(parallel_for(cpu, launch, cpu.load(_interpret, launch), args, out.size, traffic, GROUP))
    if bad != ALL_FIT:
        raise BadElement(bad, "x")


def where(cpu: Cpu, launch: Launch, condition: View, x: View, y: View, out: View) -> None:
    elementwise(cpu, launch, (Instruction(Opcode.WHERE, x.dtype, (0, 1, 2)),), (condition, x, y), out)


def cast(cpu: Cpu, launch: Launch, x: View, out: View) -> None:
    elementwise(cpu, launch, (Instruction(Opcode.CAST, x.dtype, (0,), out.dtype),), (x,), out)


@functools.lru_cache(1024)
def _encode(expression: Expression, inputs: int) -> _Code:
    registers = allocate_registers([instruction.operands for instruction in expression], inputs)
    kernels: dict[tuple[Kernel, tuple[str, ...]], int] = {}
    words: list[int] = []
    banks = [0] * MAX_REGISTERS
    for instruction, register in zip(expression, [*registers, 0], strict=True):
        function, variant, parameters = _encode_instruction(instruction)
        banks[register] ^= MAX_REGISTERS
        operands = (*instruction.operands, 0, 0, 0)[:3]
        words += kernels.setdefault((function, variant), len(kernels)), *operands
        words += (register + banks[register]) * _REGISTER_BYTES, instruction.opcode, instruction.dtype.kind
        words += *parameters, *[0] * (STEP_WORDS - PARAMETERS - len(parameters))
    widest = max(dtype.size for step in expression for dtype in (step.dtype, step.result))
    return _Code(
        int64s(words), list(kernels), (TILE_BYTES if len(expression) > 1 else LONE_TILE_BYTES) // widest
    )


def _encode_instruction(instruction: Instruction) -> tuple[Kernel, tuple[str, ...], Sequence[int]]:
    """Its kernel, that kernel's variant, and its parameters."""
    opcode, dtype, _, parameter = instruction
    if opcode is Opcode.CAST:
        return encode_cast(dtype, parameter)
    if dtype.is_float and opcode <= Opcode.CLOSE:
        return apply_to_floats, (float_type(dtype),), struct.unpack("q", struct.pack("d", parameter or 0))
    parameters = [parameter or 0]
    if opcode is Opcode.MATCH:
        parameters = [*bounds_of(dtype, parameter), not parameter.outside]
    elif opcode is Opcode.CLOSE:
        parameters = [greatest_close_distance(dtype, parameter)]
    return apply_to_words, (WORD_OF_SIZE[dtype.size],), parameters


@kernel()
def _interpret(
    work: Work,
    steps: Step,
    table: Ptr[np.int64],
    step_count: int,
    kernel_count: int,
    input_count: int,
    tile: int,
    out: Bytes,
    out_size: int,
    streaming: bool,
) -> int:
    """Returns the position of an element that an instruction could not compute, or `ALL_FIT`.

    `table` has the kernels' addresses, the inputs and their layouts. The last elements, if they do not fill
    a group, are a tile of their own, which is padded in copies.
    """
    registers, stages = stack(out, _ALL_REGISTERS), stack(out, _ALL_STAGES)
    cursors, last_groups = stack(table, _ALL_CURSORS), stack(out, _ALL_LAST_GROUPS)
    inputs, values, filled = table + kernel_count, stack(table, _VALUES), 0
    for start, stop in parts(work):
        at = start
        while at < stop:
            count = min(tile, stop - at)
            count -= count % GROUP if count > GROUP else 0
            padded = max(count, GROUP)
            stage = stages
            for number in range(input_count):
                fields = inputs + number * _INPUT_WORDS
                first, size = pointer_to(out, fields[_ADDRESS]), fields[_SIZE]
                if fields[_READER] == _DENSE:
                    first += at * size
                elif fields[_READER] == _SCALAR:
                    if filled < padded:
                        _repeat(first, size, stage, padded)
                    first = stage
                else:
                    walk = inputs + fields[_LAYOUT], cursors + number * CURSOR_SIZE, start, at - start
                    found = invoke_at(fields[_READER], (first, stage, count, tile) + walk)  # noqa: RUF005
                    first = pointer_to(out, found)
                if count < GROUP:
                    first = _padded(first, count * size, last_groups + (number + 1) * _GROUP_BYTES)
                values[number] = address(first)
                stage += 2 * tile * size + LINE_BYTES
            filled = max(filled, padded)
            for number in range(step_count):
                step, is_last = steps + number * STEP_WORDS, number == step_count - 1
                result = registers + step[REGISTER]
                if is_last:
                    result = last_groups if count < GROUP else out + at * out_size
                values[input_count + number] = address(result)
                operands = values[step[FIRST]], values[step[SECOND]], values[step[THIRD]]
                shape = padded, int(streaming and is_last and count >= GROUP), at
                bad = invoke_at(table[step[KERNEL]], (step,) + operands + (result,) + shape)  # noqa: RUF005
                if bad != DONE:
                    return int(at + bad)
            if count < GROUP:
                copy_run(out + at * out_size, last_groups, count * out_size, False)
            at += count
    fence()
    return ALL_FIT


@inline
def _repeat(item: Bytes, size: int, out: Bytes, count: int) -> None:
    word = stack(np.int64, 1)
    for i in range(8):
        recast(word, item)[i] = item[i & size - 1]
    for at in range(0, count * size, LINE_BYTES):
        store(recast(out + at, word), splat(word, 8, word[0]))


@inline
def _padded(x: Bytes, nbytes: int, group: Bytes) -> Bytes:
    store(group, splat(group, _GROUP_BYTES, 0))
    copy_run(group, x, nbytes, False)
    return group


@kernel(T=WORDS)
def _read_tile(
    x: Ptr[T], stage: Ptr[T], count: int, tile: int, layout: Layout, cursor: Cursor, start: int, done: int
) -> int:
    """The address of `count` elements of a strided input, which lie `done` after the `start` of a part."""
    if not done:
        seek(cursor, layout, start)
    return int(address(read_chunk(x, cursor, count, stage, done, tile)))
