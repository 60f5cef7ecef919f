"""The instructions that compute, and whole expressions."""

import hashlib

import numpy as np
import pytest

from tensorsift_kernels.expression import (
    MAX_INPUTS,
    MAX_INSTRUCTIONS,
    MAX_REGISTERS,
    Instruction,
    Opcode,
    allocate_registers,
)
from tensorsift_kernels.view import BOOL, FLOAT32, INT64
from tests.support import arithmetic, reference
from tests.support.arrays import (
    DTYPES,
    FLOATS,
    INTEGERS,
    any_bits,
    assert_same,
    awkward,
    bits,
    edge_pairs_and_noise,
    edge_values,
    scrambled,
)
from tests.support.harness import KERNEL_DTYPES
from tests.support.kernel_checks import apply, evaluate


def names_for(dtype, ops):
    """Of the ops that bools take, the kernels have only the logical ones."""
    names = [name for name in arithmetic.names_for(dtype, ops) if name not in arithmetic.INEXACT]
    return [name for name in names if dtype.kind != "b" or name in ("and", "or", "xor", "invert")]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_instruction(device, rng, dtype):
    x, y = edge_pairs_and_noise(rng, dtype)
    for ops, operands in (arithmetic.BINARY, (x, y)), (arithmetic.UNARY, (y,)):
        for skew, name in enumerate(names_for(dtype, ops)):
            got = apply(device, Opcode[name.upper()], *operands, skew=skew % 2)
            assert_same(got, arithmetic.apply(name, *operands))


@pytest.mark.parametrize("dtype", [dtype for dtype in FLOATS if dtype.itemsize == 2], ids=str)
def test_every_short_float_rounds_to_even(device, rng, dtype):
    """Half of the products with 1.5 are ties."""
    x = np.arange(1 << 16, dtype="u2").view(dtype)
    for name, y in ("multiply", np.array(1.5, dtype)), ("add", np.roll(x, 1)), ("divide", rng.permutation(x)):
        assert_same(apply(device, Opcode[name.upper()], x, y), arithmetic.apply(name, x, y))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_every_shift_count(device, rng, dtype):
    x, counts = awkward(rng, dtype, (9, 1)), np.arange(-2, 70).astype(dtype)
    for name in ("shift_left", "shift_right"):
        assert_same(apply(device, Opcode[name.upper()], x, counts), arithmetic.apply(name, x, counts))


@pytest.mark.parametrize("name", arithmetic.INEXACT)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exp_and_log(device, rng, dtype, name):
    if dtype.itemsize == 2:
        x = np.arange(1 << 16, dtype="u2").view(dtype)
    else:
        reach = np.log(np.finfo(dtype).max) * 1.2
        spread = rng.uniform(-reach, reach, 20_000), rng.uniform(-1, 2, 20_000), 1 + rng.normal(0, 1e-5, 999)
        x = np.concatenate(
            [edge_values(dtype), any_bits(rng, dtype, 20_000), *(s.astype(dtype) for s in spread)]
        )
    arithmetic.assert_within_ulps(apply(device, Opcode[name.upper()], x), arithmetic.apply(name, x))


def test_exp_and_log_have_the_same_bits_wherever_there_is_fma(device):
    if getattr(device.backend, "level", None) in ("sse4", "generic"):
        pytest.skip("this level may lack FMA")
    digest, steps = hashlib.sha256(), np.arange(-20_000, 20_000) / 257
    for dtype in ("f4", "f8"):
        for opcode in (Opcode.EXP, Opcode.LOG):
            digest.update(apply(device, opcode, steps.astype(dtype)).tobytes())
    assert digest.hexdigest()[:16] == "9ecfbc3f1ea92c1d"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_constants(device, rng, dtype):
    item = awkward(rng, dtype, ())
    got = evaluate(
        device, [Instruction(Opcode.CONSTANT, KERNEL_DTYPES[dtype], (), int(bits(item)))], shape=(3, 701)
    )
    assert_same(got, np.broadcast_to(item, (3, 701)))


@pytest.mark.parametrize("size", [0, 1, 64, 5003])
def test_positions(device, size):
    assert_same(evaluate(device, [Instruction(Opcode.POSITION, INT64)], shape=(size,)), np.arange(size))


def random_expression(rng, inputs, length):
    """Instructions that each read the one before, and the result of applying them one by one."""
    values, expression = list(inputs), []

    def add(opcode, operands, result, parameter=None):
        expression.append(Instruction(opcode, KERNEL_DTYPES[values[operands[-1]].dtype], operands, parameter))
        values.append(np.asarray(result))

    def any_of(dtype):
        return int(rng.choice([at for at, value in enumerate(values) if value.dtype == dtype][-6:]))

    for _ in range(length):
        last, x, choice = len(values) - 1, values[-1], rng.random()
        other, y = (at := any_of(x.dtype)), values[at]
        if x.dtype.kind == "b" and choice < 0.7:
            sides = any_of(dtype := inputs[rng.integers(len(inputs))].dtype), any_of(dtype)
            add(Opcode.WHERE, (last, *sides), reference.where(x, *(values[side] for side in sides)))
        elif choice < 0.15:
            add(Opcode.LESS, (last, other), reference.numbers(x) < reference.numbers(y))
        elif choice < 0.3 and (dtype := FLOATS[rng.integers(4)]) != x.dtype:
            add(Opcode.CAST, (last,), reference.cast(x, dtype), KERNEL_DTYPES[dtype])
        elif choice < 0.45:
            name = rng.choice(names_for(x.dtype, arithmetic.UNARY))
            add(Opcode[name.upper()], (last,), arithmetic.apply(name, x))
        else:
            name = rng.choice(names_for(x.dtype, arithmetic.BINARY))
            add(Opcode[name.upper()], (other, last), arithmetic.apply(name, y, x))
    return expression, values[-1]


@pytest.mark.parametrize("shape", [(), (63,), (1500,), (130, 7), (3, 4, 5, 11), (2, 700)], ids=str)
def test_an_expression_has_the_bits_of_its_instructions(device, rng, shape):
    for skew in range(8):
        dtypes = [DTYPES[at] for at in rng.integers(len(DTYPES), size=rng.integers(1, 4))]
        shapes = [tuple(np.where(rng.random(len(shape)) < 0.7, shape, 1)) for _ in range(2 * len(dtypes))]
        inputs = [awkward(rng, dtype, own) for dtype, own in zip(dtypes * 2, shapes, strict=True)]
        inputs = [scrambled(rng, x) if skew % 2 else x for x in inputs]
        expression, want = random_expression(rng, inputs, rng.integers(2, 9))
        got = evaluate(device, expression, *inputs, shape=shape, skew=skew % 3)
        assert_same(got, np.broadcast_to(want, shape))


def test_the_largest_expression(device, rng):
    inputs = [rng.standard_normal((40, 33), np.float32)[:: (-1) ** at] for at in range(MAX_INPUTS)]
    pairs = [(at, at + MAX_REGISTERS) for at in range(MAX_REGISTERS)]
    while len(pairs) < MAX_INSTRUCTIONS:
        pairs.append((MAX_INPUTS + len(pairs) - 1, MAX_INPUTS + len(pairs) % MAX_REGISTERS))
    assert max(allocate_registers(pairs[: 2 * MAX_REGISTERS - 1], MAX_INPUTS)) == MAX_REGISTERS - 1
    pairs[2 * MAX_REGISTERS - 1 :] = [(last, 3) for last, _ in pairs[2 * MAX_REGISTERS - 1 :]]
    values = list(inputs)
    for left, right in pairs:
        values.append(values[left] - values[right])
    assert_same(
        evaluate(device, [Instruction(Opcode.SUBTRACT, FLOAT32, pair) for pair in pairs], *inputs), values[-1]
    )


def test_the_output_may_be_an_input(device, rng):
    x = rng.standard_normal(5003, np.float32)
    view, zero = device.put(x), device.put(np.float32(0)).broadcast_to(x.shape)
    expression = (
        Instruction(Opcode.LESS, FLOAT32, (0, 1)),
        Instruction(Opcode.INVERT, BOOL, (2,)),
        Instruction(Opcode.MULTIPLY, FLOAT32, (0, 0)),
        Instruction(Opcode.WHERE, FLOAT32, (3, 4, 0)),
    )
    device.backend.elementwise(device.launch, expression, [view, zero], view)
    assert_same(device.get(view), np.where(x < 0, x, x * x))
