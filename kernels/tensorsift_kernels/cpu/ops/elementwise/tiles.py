"""The interface between the interpreter and an instruction's kernel, and the loops that those kernels share.

Every such kernel takes a `Step`, three operands, an output and the fields of a `Tile`. It returns the
position of an element that it could not compute, or `DONE`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr, T
from tensorsift_kernels.cpu.runtime.kernel import inline
from tensorsift_kernels.cpu.simd.prefetch import prefetch
from tensorsift_kernels.cpu.simd.vector import LINE_BYTES, Vec, convert, item_bytes, load, per_line, recast
from tensorsift_kernels.cpu.strided.memcpy import store_line

#: The size of a tile of an expression's widest dtype. So short, it lets memory read every input at once.
TILE_BYTES = 1 << 10
#: The same for a lone instruction, which does that by itself.
LONE_TILE_BYTES = 8 << 10
#: A tile has a multiple of this many elements: a cache line of bools.
GROUP = LINE_BYTES
DONE = -1
_AHEAD_BYTES = TILE_BYTES  # The next tile then arrives during the instructions that read no input.

#: An encoded instruction: these fields, of which the last begins its parameters.
Step = Ptr[np.int64]
KERNEL, FIRST, SECOND, THIRD, REGISTER, OPCODE, KIND, PARAMETERS = range(8)
STEP_WORDS = PARAMETERS + 5


class Tile(NamedTuple):
    count: int  # type: ignore[assignment]
    #: Whether to write the output with non-temporal stores.
    streaming: int
    #: The position of its first element.
    position: int


@inline
def read_line(x: Ptr[T]) -> Vec:
    prefetch(recast(x, np.int8) + _AHEAD_BYTES)
    return load(x, per_line(x))


@inline
def prefetch_group(x: Ptr[T]) -> None:
    for line in range(item_bytes(x)):
        prefetch(recast(x, np.int8) + (_AHEAD_BYTES + line * LINE_BYTES))


@inline
def map_one(function: Callable[..., Vec], x: Ptr[T], settings: Any, out: Ptr[T], tile: Tile) -> None:
    """Write `function(x, settings)`, a cache line at a time."""
    for i in range(0, tile.count, per_line(x)):
        store_line(out + i, function(read_line(x + i), settings), tile.streaming != 0)


@inline
def map_two(
    function: Callable[..., Vec], x: Ptr[T], y: Ptr[T], settings: Any, out: Ptr[T], tile: Tile
) -> None:
    for i in range(0, tile.count, per_line(x)):
        store_line(out + i, function(read_line(x + i), read_line(y + i), settings), tile.streaming != 0)


@inline
def map_to_bools(
    test: Callable[..., Vec], x: Ptr[T], y: Ptr[T], settings: Any, out: Ptr[T], tile: Tile
) -> None:
    bools = recast(out, np.int8)
    for i in range(0, tile.count, GROUP):
        prefetch_group(x + i)
        prefetch_group(y + i)
        passes = test(load(x + i, GROUP), load(y + i, GROUP), settings)
        store_line(bools + i, convert(passes, bools), tile.streaming != 0)
