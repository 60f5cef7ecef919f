"""`cast`: conversion between dtypes.

A tile of the source is first widened, exactly, to one of five types, and then narrowed to the destination.
Each step is chosen at run time, once per tile, so five specialisations serve every pair of dtypes.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from tensorsift_kernels import counters
from tensorsift_kernels.compiler.signature import Ptr, T, U
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import inline, kernel
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.floats import narrow, widen
from tensorsift_kernels.cpu.simd.prefetch import prefetch_far
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    Vec,
    convert,
    fence,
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
from tensorsift_kernels.launch import BadElement, Launch
from tensorsift_kernels.view import BOOL, DType, Kind, View

LANES = 16
TILE = 256  # Short enough that the memory system sees reads and writes mixed.
TILE_BYTES = TILE * 8
AHEAD_BYTES = 4 << 10
ALL_FIT = 2**63 - 1
WIDE_TYPES = ("float32", "int64", "int32", "float64", "uint64")


def cast(cpu: Cpu, launch: Launch, x: View, out: View) -> None:
    source, result = x.dtype, out.dtype
    streaming = out.nbytes >= cpu.stream_bytes and not out.address % LINE_BYTES
    if streaming:
        counters.count("cpu.cast.streaming")
    if source.size == result.size == 1:
        counters.count("cpu.cast.bytes")
        function = cpu.load(_cast_bytes, launch)
        args: tuple[Any, ...] = x, out, BOOL in (source, result), -(source != result), streaming
    else:
        wide, bounds = _wide_type_and_bounds(source, result)
        function, args = cpu.load(_cast, launch, wide), (x, *source, out, *result, bounds, streaming)
    # Each thread stops at its first bad element, and parts are claimed in order, so none is missed.
    if (
        bad := min(parallel_for(cpu, launch, function, args, x.size, x.nbytes + out.nbytes, TILE))
    ) != ALL_FIT:
        raise BadElement(bad, "x")


@functools.cache
def _wide_type_and_bounds(source: DType, result: DType) -> tuple[str, ctypes.Array[Any]]:
    """The wide type, and the least and greatest of its values that fit an integer `result`."""
    low, high = _integer_range(result)
    if source.is_float:
        wide = np.dtype(np.float64 if source.size == 8 else np.float32)
        bounds = [_next_inside(low - 1, wide), _next_inside(high + 1, wide)]
    else:
        needs = _integer_range(source)[1]
        wide = next(np.dtype(name) for name in ("int32", "int64", "uint64") if needs <= np.iinfo(name).max)
        bounds = [max(low, np.iinfo(wide).min), min(high, np.iinfo(wide).max)]
    return wide.name, np.ctypeslib.as_ctypes(np.array(bounds, wide))


def _integer_range(dtype: DType) -> tuple[int, int]:
    top = dtype.magnitude_mask
    return (-top - 1, top) if dtype.kind is Kind.INT else (0, 2 * top + 1)


def _next_inside(limit: int, dtype: np.dtype[Any]) -> Any:
    """The float closest to `limit` among those of smaller magnitude."""
    nearest = dtype.type(limit)
    return nearest if abs(int(nearest)) < abs(limit) else np.nextafter(nearest, dtype.type(0))


@kernel()
def _cast_bytes(work: Work, x: Bytes, out: Bytes, as_bool: bool, checked: int, streaming: bool) -> int:
    """Cast between 1-byte dtypes, which need no widening. Returns as `_cast` does.

    Unless `as_bool`, a byte does not fit if its top bit is set in both it and `checked`.
    """
    for start, stop in parts(work):
        tail = stop - stop % LINE_BYTES
        for i in range(start, tail, LINE_BYTES):
            line = load(x + i, LINE_BYTES)
            bad = 0 if as_bool else to_bits(line & checked < 0)
            if bad:
                return int(i + lowest_bit(bad))
            store_line(out + i, convert(line != 0, out) if as_bool else line, streaming)
        for i in range(tail, stop):
            if not as_bool and x[i] & checked < 0:
                return i
            out[i] = x[i] != 0 if as_bool else x[i]
    fence()
    return ALL_FIT


@kernel(T=WIDE_TYPES)
def _cast(
    work: Work,
    x: Ptr[np.uint8],
    x_kind: int,
    x_size: int,
    out: Ptr[np.uint8],
    out_kind: int,
    out_size: int,
    bounds: Ptr[T],
    streaming: bool,
) -> int:
    """Cast through the wide type. Returns the position of the first bad item, or `ALL_FIT`."""
    padded, staged, tile = stack(x, TILE_BYTES), stack(out, TILE_BYTES), stack(bounds, TILE)
    for start, stop in parts(work):
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            source, result = x + first * x_size, out + first * out_size
            for i in range(0, TILE * x_size, LINE_BYTES):
                prefetch_far(source + AHEAD_BYTES + i)
            if count < TILE:
                for i in range(TILE * x_size):
                    padded[i] = 0
                for i in range(count * x_size):
                    padded[i] = source[i]
                source = padded
            if x_size == item_bytes(tile):
                wide = recast(source, tile)
            else:
                wide = tile
                _read(source, x_kind, x_size, wide)
            bad = _write(wide, bounds, staged if streaming or count < TILE else result, out_kind, out_size)
            if bad >= 0:
                return first + bad
            if count < TILE:
                for i in range(count * out_size):
                    result[i] = staged[i]
            elif streaming:
                for i in range(0, TILE * out_size, LINE_BYTES):
                    stream(result + i, load(staged + i, LINE_BYTES))
    fence()
    return ALL_FIT


@inline
def _read(x: Ptr[np.uint8], kind: int, size: int, wide: Ptr[T]) -> None:
    """Widen a tile of elements that are smaller than the wide type."""
    if kind == Kind.BOOL:
        for i in range(0, TILE, LANES):
            store(wide + i, convert(load(x + i, LANES) != 0, wide))
    elif kind == Kind.FLOAT:
        for i in range(0, TILE, LANES):
            store(wide + i, convert(widen(load(recast(x, np.uint16) + i, LANES)), wide))
    elif kind == Kind.BFLOAT:
        for i in range(0, TILE, LANES):
            store(wide + i, convert(widen(load(recast(x, np.int16) + i, LANES)), wide))
    elif kind == Kind.INT:
        if size == 1:
            _read_integers(recast(x, np.int8), wide)
        else:
            _read_integers(recast(x, np.int16), wide)
    elif size == 1:
        _read_integers(x, wide)
    elif size == 2:
        _read_integers(recast(x, np.uint16), wide)
    else:
        _read_integers(recast(x, np.uint32), wide)


@inline
def _read_integers(x: Ptr[U], wide: Ptr[T]) -> None:
    for i in range(0, TILE, LANES):
        store(wide + i, convert(load(x + i, LANES), wide))


@inline
def _write(wide: Ptr[T], bounds: Ptr[T], out: Ptr[np.uint8], kind: int, size: int) -> int:
    """Narrow a tile. Returns the position of the first item that does not fit, or -1."""
    if kind == Kind.BOOL:
        for i in range(0, TILE, LANES):
            store(out + i, convert(load(wide + i, LANES) != 0, out))
    elif kind == Kind.BFLOAT:
        _write_floats(wide, recast(out, np.int16))
    elif kind == Kind.FLOAT:
        if size == 2:
            _write_floats(wide, recast(out, np.uint16))
        elif size == 4:
            _write_floats(wide, recast(out, np.float32))
        else:
            _write_floats(wide, recast(out, np.float64))
    elif kind == Kind.INT:
        if size == 1:
            return _write_integers(wide, bounds, recast(out, np.int8))
        if size == 2:
            return _write_integers(wide, bounds, recast(out, np.int16))
        if size == 4:
            return _write_integers(wide, bounds, recast(out, np.int32))
        return _write_integers(wide, bounds, recast(out, np.int64))
    else:
        if size == 1:
            return _write_integers(wide, bounds, out)
        if size == 2:
            return _write_integers(wide, bounds, recast(out, np.uint16))
        if size == 4:
            return _write_integers(wide, bounds, recast(out, np.uint32))
        return _write_integers(wide, bounds, recast(out, np.uint64))
    return -1


@inline
def _write_integers(wide: Ptr[T], bounds: Ptr[T], out: Ptr[U]) -> int:
    low, high = bounds[0], bounds[1]
    for i in range(0, TILE, LANES):
        values = load(wide + i, LANES)
        bad = to_bits(~((values >= low) & (values <= high)))
        if bad:
            return int(i + lowest_bit(bad))
        store(out + i, convert(values, out))
    return -1


@inline
def _write_floats(wide: Ptr[T], out: Ptr[U]) -> None:
    for i in range(0, TILE, LANES):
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
