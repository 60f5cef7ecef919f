"""The instruction that converts between dtypes.

A *batch* of the source is first widened, exactly, to one of five types, and then narrowed to the destination.
Each step is chosen at run time, once per batch, so five specialisations serve every pair of dtypes.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from tensorsift_kernels.compiler.signature import Ptr, T, U
from tensorsift_kernels.cpu.ops.elementwise.tiles import (
    DONE,
    KIND,
    PARAMETERS,
    Step,
    prefetch_group,
    read_line,
)
from tensorsift_kernels.cpu.runtime.kernel import Kernel, inline, kernel
from tensorsift_kernels.cpu.simd.floats import narrow, widen
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    Vec,
    convert,
    item_bytes,
    load,
    lowest_bit,
    recast,
    reinterpret,
    select,
    stack,
    store,
    stream,
    to_bits,
)
from tensorsift_kernels.cpu.strided.memcpy import Bytes, store_line
from tensorsift_kernels.view import BOOL, DType, Kind

LANES = 16
BATCH = 256  # Short enough that the memory system sees reads and writes mixed.
BATCH_BYTES = BATCH * 8
WIDE_TYPES = ("float32", "int64", "int32", "float64", "uint64")


def encode_cast(source: DType, result: DType) -> tuple[Kernel, tuple[str, ...], list[int]]:
    """The instruction's kernel, that kernel's variant, and its parameters."""
    if source.size == result.size == 1:
        return _cast_bytes, (), [BOOL in (source, result), -(source != result)]
    wide, bounds = _wide_type_and_bounds(source, result)
    return _cast, (wide,), [source.size, *result, *bounds]


def _wide_type_and_bounds(source: DType, result: DType) -> tuple[str, list[int]]:
    """The wide type, and as words, an array of its least and greatest values that fit an integer `result`."""
    low, high = _integer_range(result)
    if source.is_float:
        wide = np.dtype(np.float64 if source.size == 8 else np.float32)
        bounds = [_next_inside(low - 1, wide), _next_inside(high + 1, wide)]
    else:
        needs = _integer_range(source)[1]
        wide = next(np.dtype(name) for name in ("int32", "int64", "uint64") if needs <= np.iinfo(name).max)
        bounds = [max(low, np.iinfo(wide).min), min(high, np.iinfo(wide).max)]
    return wide.name, np.array(bounds, wide).view(np.int64).tolist()


def _integer_range(dtype: DType) -> tuple[int, int]:
    top = dtype.magnitude_mask
    return (-top - 1, top) if dtype.kind is Kind.INT else (0, 2 * top + 1)


def _next_inside(limit: int, dtype: np.dtype[Any]) -> Any:
    """The float closest to `limit` among those of smaller magnitude."""
    nearest = dtype.type(limit)
    return nearest if abs(int(nearest)) < abs(limit) else np.nextafter(nearest, dtype.type(0))


@kernel()
def _cast_bytes(
    step: Step, x: Bytes, y: Bytes, z: Bytes, out: Bytes, count: int, streaming: int, position: int
) -> int:
    """Cast between 1-byte dtypes, which need no widening.

    Unless `as_bool`, a byte does not fit if its top bit is set in both it and `checked`.
    """
    as_bool, checked = step[PARAMETERS], step[PARAMETERS + 1]
    for i in range(0, count, LINE_BYTES):
        line = read_line(x + i)
        bad = 0 if as_bool else to_bits(line & checked < 0)
        if bad:
            return int(i + lowest_bit(bad))
        store_line(out + i, convert(line != 0, out) if as_bool else line, streaming != 0)
    return DONE


@kernel(T=WIDE_TYPES)
def _cast(
    step: Step,
    x: Ptr[np.uint8],
    like: Ptr[T],
    z: Bytes,
    out: Ptr[np.uint8],
    total: int,
    streaming: int,
    position: int,
) -> int:
    """Cast through the wide type, which is that of the unused operand `like`."""
    x_kind, x_size = step[KIND], step[PARAMETERS]
    out_kind, out_size, bounds = (
        step[PARAMETERS + 1],
        step[PARAMETERS + 2],
        recast(step + PARAMETERS + 3, like),
    )
    staged, widened = stack(out, BATCH_BYTES), stack(like, BATCH)
    for first in range(0, total, BATCH):
        count = min(BATCH, total - first)
        source, result = x + first * x_size, out + first * out_size
        for i in range(0, count * x_size, LINE_BYTES):
            prefetch_group(source + i)
        if x_size == item_bytes(like):
            wide = recast(source, like)
        else:
            wide = widened
            _read(source, x_kind, x_size, wide, count)
        bad = _write(wide, bounds, staged if streaming else result, out_kind, out_size, count)
        if bad != DONE:
            return first + bad
        if streaming:
            for i in range(0, count * out_size, LINE_BYTES):
                stream(result + i, load(staged + i, LINE_BYTES))
    return DONE


@inline
def _read(x: Ptr[np.uint8], kind: int, size: int, wide: Ptr[T], count: int) -> None:
    """Widen a batch of elements that are smaller than the wide type."""
    if kind == Kind.BOOL:
        for i in range(0, count, LANES):
            store(wide + i, convert(load(x + i, LANES) != 0, wide))
    elif kind == Kind.FLOAT:
        for i in range(0, count, LANES):
            store(wide + i, convert(widen(load(recast(x, np.uint16) + i, LANES)), wide))
    elif kind == Kind.BFLOAT:
        for i in range(0, count, LANES):
            store(wide + i, convert(widen(load(recast(x, np.int16) + i, LANES)), wide))
    elif kind == Kind.INT:
        if size == 1:
            _read_integers(recast(x, np.int8), wide, count)
        else:
            _read_integers(recast(x, np.int16), wide, count)
    elif size == 1:
        _read_integers(x, wide, count)
    elif size == 2:
        _read_integers(recast(x, np.uint16), wide, count)
    else:
        _read_integers(recast(x, np.uint32), wide, count)


@inline
def _read_integers(x: Ptr[U], wide: Ptr[T], count: int) -> None:
    for i in range(0, count, LANES):
        store(wide + i, convert(load(x + i, LANES), wide))


@inline
def _write(wide: Ptr[T], bounds: Ptr[T], out: Ptr[np.uint8], kind: int, size: int, count: int) -> int:
    """Narrow a batch. Returns the position of the first item that does not fit, or `DONE`."""
    if kind == Kind.BOOL:
        for i in range(0, count, LANES):
            store(out + i, convert(load(wide + i, LANES) != 0, out))
    elif kind == Kind.BFLOAT:
        _write_floats(wide, recast(out, np.int16), count)
    elif kind == Kind.FLOAT:
        if size == 2:
            _write_floats(wide, recast(out, np.uint16), count)
        elif size == 4:
            _write_floats(wide, recast(out, np.float32), count)
        else:
            _write_floats(wide, recast(out, np.float64), count)
    elif kind == Kind.INT:
        if size == 1:
            return _write_integers(wide, bounds, recast(out, np.int8), count)
        if size == 2:
            return _write_integers(wide, bounds, recast(out, np.int16), count)
        if size == 4:
            return _write_integers(wide, bounds, recast(out, np.int32), count)
        return _write_integers(wide, bounds, recast(out, np.int64), count)
    else:
        if size == 1:
            return _write_integers(wide, bounds, out, count)
        if size == 2:
            return _write_integers(wide, bounds, recast(out, np.uint16), count)
        if size == 4:
            return _write_integers(wide, bounds, recast(out, np.uint32), count)
        return _write_integers(wide, bounds, recast(out, np.uint64), count)
    return DONE


@inline
def _write_integers(wide: Ptr[T], bounds: Ptr[T], out: Ptr[U], count: int) -> int:
    low, high = bounds[0], bounds[1]
    for i in range(0, count, LANES):
        values = load(wide + i, LANES)
        bad = to_bits(~((values >= low) & (values <= high)))
        if bad:
            return int(i + lowest_bit(bad))
        store(out + i, convert(values, out))
    return DONE


@inline
def _write_floats(wide: Ptr[T], out: Ptr[U], count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, narrow(_for_narrowing(load(wide + i, LANES), out), out))


def _for_narrowing(values: Vec, out: Ptr[U]) -> Vec:
    """Floats that `narrow` turns into what a single rounding of `values` would give. NaNs lose payloads."""
    raise NotImplementedError("only kernels can call this")


@overload(_for_narrowing, jit_options={"forceinline": True, "no_cpython_wrapper": True}, strict=False)
def _for_narrowing_by_type(values: Any, out: Any) -> Any:
    bits = values.dtype.bitwidth
    real, integer = (np.float32, np.int32) if bits == 32 else (np.float64, np.int64)
    sign_bit, quiet_nan = np.iinfo(integer).min, int(real(np.nan).view(integer))
    precision = np.finfo(real).nmant + 1
    excess = (1 << bits - precision) - 1  # The low bits of a large integer that such a float may lack.
    least_exact = -1 << precision if getattr(values.dtype, "signed", False) else 0

    def without_payloads(values: Vec, out: Ptr[U]) -> Vec:
        signed_nan = (reinterpret(values, integer) & sign_bit) | quiet_nan
        return select(values != values, reinterpret(signed_nan, real), values)

    def rounded(values: Vec, out: Ptr[U]) -> Vec:
        return convert(values, out)

    def rounded_to_odd(values: Vec, out: Ptr[U]) -> Vec:
        # Round to odd: one sticky bit replaces the excess, so the conversion is exact and adds no false tie.
        odd = (values | ((values & excess) + excess)) & ~excess
        return convert(select((values >= least_exact) & (values < 1 << precision), values, odd), real)

    if isinstance(values.dtype, types.Float):
        return without_payloads
    return rounded if isinstance(out.dtype, types.Float) else rounded_to_odd
