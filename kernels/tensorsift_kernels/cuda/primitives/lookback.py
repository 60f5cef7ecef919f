"""A prefix sum over a grid's tiles in a single pass: Merrill and Garland's decoupled look-back.

Each tile publishes its own count (its *aggregate*) at once. It then adds up its predecessors' aggregates
until it meets one that has published an inclusive *prefix*, and publishes its own prefix. A count and its
state share one word, so no fence is needed.
"""

import numpy as np

from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.primitives.collectives import warp_sum
from tensorsift_kernels.cuda.primitives.intrinsics import (
    atomic_add,
    ballot,
    blocks,
    lane,
    load_coherent,
    store_coherent,
    sync_block,
    thread,
    warp,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import WARP, inline
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

#: A word for each tile, `count << 2 | state`, and then the counter for `claim_tile`.
TileStates = Ptr[np.int64]
_PENDING, _AGGREGATE, _PREFIX = range(3)


def new_tile_states(gpu: Gpu, launch: Launch, tiles: int) -> View:
    """Zeroed states for one launch, which must have a block for each tile."""
    return gpu.fill_bytes(launch.alloc.empty(INT64, (tiles + 1,)))


def grand_total(gpu: Gpu, tile_states: View) -> int:
    """Wait for the launch, and return the last tile's prefix."""
    return gpu.read(tile_states.sliced(0, tile_states.size - 2, 1))[0] >> 2


@inline
def claim_tile(tile_states: TileStates, broadcast: Ptr[np.int64]) -> int:
    """Take the next tile, and tell the block through the shared word `broadcast`.

    Tiles are numbered in the order in which blocks start, so a block waits only for blocks that are running.
    """
    if thread() == 0:
        broadcast[0] = atomic_add(tile_states + blocks(), 1)
    sync_block()
    return int(broadcast[0])


@inline
def look_back(tile_states: TileStates, tile: int, count: int, broadcast: Ptr[np.int64]) -> int:
    """Publish this tile's count, and return the total of the tiles before it. Includes a block barrier."""
    if warp() == 0:
        if lane() == 0:
            store_coherent(tile_states + tile, count << 2 | _AGGREGATE)
        before, other, complete = 0, tile - 1 - lane(), 0
        while complete == 0:
            word = load_coherent(tile_states + other) if other >= 0 else _PREFIX
            if ballot(word == _PENDING) == 0:
                complete = ballot(word & 3 == _PREFIX)
                nearer_is_complete = complete & (1 << lane()) - 1
                before += warp_sum(0 if nearer_is_complete else word >> 2)
                other -= WARP
        if lane() == 0:
            store_coherent(tile_states + tile, before + count << 2 | _PREFIX)
            broadcast[0] = before
    sync_block()  # The other warps wait here for the total.
    return int(broadcast[0])
