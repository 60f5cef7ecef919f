"""`elementwise`: an interpreter in which each thread runs a whole expression on a *chunk* of elements.

Every thread takes the same branches. An element is held in a *slot*, a signed integer of 4 bytes, or of 8 if
the expression has such a dtype, and a chunk's slots fill 16 bytes. An instruction reads inputs straight from
global memory, and results wait in *registers*, which are in shared memory. No thread reads another's.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr, T, U
from tensorsift_kernels.cuda.ops.cast import format_of
from tensorsift_kernels.cuda.ops.elementwise.instructions import (
    FIRST,
    OPERAND_COUNT,
    REGISTER,
    STEP_WORDS,
    execute,
)
from tensorsift_kernels.cuda.ops.where import where
from tensorsift_kernels.cuda.primitives.dtypes import key_test
from tensorsift_kernels.cuda.primitives.fast_divmod import Divisor, divisor, fast_divmod
from tensorsift_kernels.cuda.primitives.intrinsics import (
    CHUNK_BYTES,
    grid_thread,
    grid_threads,
    load_vector,
    local,
    per_chunk,
    pointer_to,
    shared,
    size_of,
    steps,
    store_vector,
    thread,
)
from tensorsift_kernels.cuda.primitives.strided import load_chunk, store_chunk
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import THREADS, Int64s, inline, kernel
from tensorsift_kernels.expression import (
    MAX_REGISTERS,
    Expression,
    Instruction,
    Opcode,
    allocate_registers,
    greatest_close_distance,
)
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View, merge_axes

_REGISTER_WORDS = MAX_REGISTERS * THREADS * CHUNK_BYTES // 8
#: The fields of an input, of which the last begins its strides, innermost first.
_ADDRESS, _SIZE, _STRIDES = range(3)


class _Job(NamedTuple):
    steps: Int64s
    step_count: int
    inputs: Int64s
    input_words: int
    #: The merged axes: the last in chunks, and a `Divisor` for each other but the first, innermost first.
    chunks: int
    width: int
    chunks_per_row: Divisor
    middle_axes: Int64s
    middle_count: int
    out_size: int


def elementwise(gpu: Gpu, launch: Launch, expression: Expression, inputs: Sequence[View], out: View) -> None:
    if len(expression) == 1 and expression[0].opcode is Opcode.WHERE:
        counters.count("cuda.elementwise.lone_where")
        condition, x, y = (inputs[operand] for operand in expression[0].operands)
        return where(gpu, launch, condition, x, y, out)
    if not out.size:
        return None
    code, slot_bytes = _encode(expression, len(inputs))
    (*extents, width), (_, *strides) = merge_axes(out.shape, out.strides, *(x.strides for x in inputs))
    table: list[Any] = []
    for x, own in zip(inputs, strides, strict=True):
        table += x, x.dtype.size, *own[::-1], *[0] * (not extents)
    middle = [word for extent in extents[:0:-1] for word in divisor(extent)]
    per_row = -(-width * slot_bytes // CHUNK_BYTES)
    chunks, input_words = out.size // width * per_row, _STRIDES + 1 + max(1, len(extents))
    axes = chunks, width, divisor(per_row), middle, max(0, len(extents) - 1)
    job = _Job(code, len(expression), table, input_words, *axes, out.dtype.size)
    return gpu.run(launch, _interpret[f"int{8 * slot_bytes}"], gpu.blocks_for(chunks), job, out)


@functools.lru_cache(1024)
def _encode(expression: Expression, inputs: int) -> tuple[list[int], int]:
    """The steps, and the size of a slot. An operand is an input's number, or a register's complement."""
    registers = allocate_registers([instruction.operands for instruction in expression], inputs)
    places = [*range(inputs), *(~register for register in registers)]
    words: list[int] = []
    for instruction, register in zip(expression, [*registers, 0], strict=True):
        opcode, dtype, operands, _ = instruction
        step = [
            len(operands),
            *(*(places[value] for value in operands), 0, 0, 0)[:3],
            register,
            opcode,
            *dtype,
        ]
        step += _parameters(instruction)
        words += step + [0] * (STEP_WORDS - len(step))
    return words, max(4, *(dtype.size for step in expression for dtype in (step.dtype, step.result)))


def _parameters(instruction: Instruction) -> Sequence[int]:
    opcode, dtype, _, parameter = instruction
    if opcode is Opcode.CAST:
        return *format_of(dtype), *format_of(parameter)
    if opcode is Opcode.MATCH:
        return key_test(dtype, parameter)
    if opcode is not Opcode.CLOSE:
        return [parameter or 0]
    if dtype.is_float:
        return struct.unpack("q", struct.pack("d", parameter))
    return [greatest_close_distance(dtype, parameter)]


@kernel(T=("int32", "int64"))
def _interpret(job: _Job, out: Ptr[T]) -> None:
    """`out` has items of `job.out_size` bytes, whatever its type here, which is that of a slot."""
    per = per_chunk(out)
    registers = pointer_to(out, shared(np.int64, _REGISTER_WORDS)) + thread() * per
    x, y, z = local(out, per), local(out, per), local(out, per)
    for chunk in steps(grid_thread(), job.chunks, grid_threads()):
        row, column = fast_divmod(chunk, job.chunks_per_row)
        column *= per
        place, position = (row, column, min(per, job.width - column)), row * job.width + column
        for i in range(per):
            x[i] = y[i] = z[i] = 0
        for number in range(job.step_count):
            step = job.steps + number * STEP_WORDS
            if step[OPERAND_COUNT] > 0:
                _fetch(x, step[FIRST], job, place, registers)
            if step[OPERAND_COUNT] > 1:
                _fetch(y, step[FIRST + 1], job, place, registers)
            if step[OPERAND_COUNT] > 2:
                _fetch(z, step[FIRST + 2], job, place, registers)
            execute(step, x, y, z, position)
            if number + 1 < job.step_count:
                store_vector(registers + step[REGISTER] * THREADS * per, x, per)
        if job.out_size == size_of(out):
            store_chunk(out + position, 1, place[2], x, out)
        elif job.out_size == 1:
            _store(pointer_to(np.int8, out) + position, place[2], x)
        elif job.out_size == 2:
            _store(pointer_to(np.int16, out) + position, place[2], x)
        else:
            _store(pointer_to(np.int32, out) + position, place[2], x)


@inline
def _fetch(slots: Ptr[T], operand: int, job: _Job, place: tuple[int, int, int], registers: Ptr[T]) -> None:
    if operand < 0:
        load_vector(slots, registers + ~operand * THREADS * per_chunk(slots), per_chunk(slots))
        return
    (row, column, count), fields = place, job.inputs + operand * job.input_words
    location, size, step = fields[_ADDRESS], fields[_SIZE], fields[_STRIDES]
    offset = column * step
    for axis in range(job.middle_count):
        by = job.middle_axes + 3 * axis
        row, index = fast_divmod(row, Divisor(by[0], by[1], by[2]))
        offset += index * fields[_STRIDES + 1 + axis]
    offset += row * fields[_STRIDES + 1 + job.middle_count]
    if size == size_of(slots):
        load_chunk(slots, pointer_to(slots, location) + offset, step, count, slots)
    elif size == 1:
        _load(slots, pointer_to(np.int8, location) + offset, step, count)
    elif size == 2:
        _load(slots, pointer_to(np.int16, location) + offset, step, count)
    else:
        _load(slots, pointer_to(np.int32, location) + offset, step, count)


@inline
def _load(slots: Ptr[T], x: Ptr[U], step: int, count: int) -> None:
    items = local(x, per_chunk(slots))
    load_chunk(items, x, step, count, slots)
    for i in range(per_chunk(slots)):
        slots[i] = items[i]


@inline
def _store(out: Ptr[U], count: int, slots: Ptr[T]) -> None:
    items = local(out, per_chunk(slots))
    for i in range(per_chunk(slots)):
        items[i] = slots[i]
    store_chunk(out, 1, count, items, slots)
