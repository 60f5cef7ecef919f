"""`index_keys` and `find_keys`. `tensorsift_kernels.hash_table` describes the table.

A thread takes one key, and probes slots in order, from the one that its hash names.
"""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cuda.primitives.collectives import warp_sum
from tensorsift_kernels.cuda.primitives.intrinsics import (
    address_of,
    atomic_add,
    atomic_min,
    bits_of,
    compare_and_swap,
    grid_thread,
    grid_threads,
    lane,
    load_coherent,
    multiply_high,
    pointer_to,
    steps,
)
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import Int64s, inline, kernel
from tensorsift_kernels.hash_table import (
    HIDES,
    MIXERS,
    ROW_MASK,
    TAG_MASK,
    TAG_SET,
    TAG_SHIFT,
    HashTable,
    Search,
)
from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import INT64, View

Bytes = Ptr[np.int8]


class _Keys(NamedTuple):
    """The table, and the keys that its rows refer to."""

    slots: Int64s
    capacity: int
    seed: int
    items: Int64s
    rows: int
    #: The bytes of one key.
    size: int


def index_keys(gpu: Gpu, launch: Launch, table: HashTable, keys: View, rows: View | range) -> int:
    listed, first, count = (None, rows.start, len(rows)) if isinstance(rows, range) else (rows, 0, rows.size)
    taken = gpu.fill_bytes(launch.alloc.empty(INT64, (1,)))
    gpu.run(launch, _index_keys, gpu.blocks_for(count), _keys_of(table, keys), listed, first, count, taken)
    return gpu.read(taken)[0]


def find_keys(
    gpu: Gpu, launch: Launch, table: HashTable, keys: View, wanted: View, search: Search, out: View
) -> bool:
    count, doubts = wanted.shape[0], gpu.fill_bytes(launch.alloc.empty(INT64, (1,)))
    gpu.run(
        launch, _find_keys, gpu.blocks_for(count), _keys_of(table, keys), wanted, count, search, out, doubts
    )
    return not gpu.read(doubts)[0]


def _keys_of(table: HashTable, keys: View) -> _Keys:
    return _Keys(
        table.slots, table.slots.size, table.seed, keys, keys.shape[0], keys.shape[1] * keys.dtype.size
    )


@kernel()
def _index_keys(keys: _Keys, listed: Ptr[np.int64], first: int, count: int, out: Ptr[np.int64]) -> None:
    """Insert the listed rows, or if that is null, those from `first`."""
    taken = 0
    for i in steps(grid_thread(), count, grid_threads()):
        taken += _insert(keys, listed[i] if address_of(listed) else first + i)
    taken = warp_sum(taken)
    if lane() == 0:
        atomic_add(out, taken)


@kernel()
def _find_keys(
    keys: _Keys, wanted: Bytes, count: int, search: int, out: Ptr[np.int64], doubts: Ptr[np.int64]
) -> None:
    for i in steps(grid_thread(), count, grid_threads()):
        key = wanted + i * keys.size
        (at, tag), first, hidden_from = _home_and_tag(keys, key), NO_INDEX, keys.rows
        slot = keys.slots[at]
        while slot:
            if slot >> TAG_SHIFT == tag:
                if _has(keys, slot & ROW_MASK, key):
                    first = min(first, slot & ROW_MASK)
                elif slot & HIDES:
                    hidden_from = min(hidden_from, slot & ROW_MASK)
            at = _next(keys, at)
            slot = keys.slots[at]
        if hidden_from < min(first, keys.rows):
            doubts[0] = 1
        if search == Search.ROW:
            out[i] = first
        elif search == Search.PRESENCE:
            pointer_to(np.int8, out)[i] = first != NO_INDEX
        elif first != NO_INDEX:
            atomic_min(out + first, i)


@inline
def _insert(keys: _Keys, row: int) -> int:
    """Returns how many slots it took."""
    key = _key_at(keys, row)
    at, tag = _home_and_tag(keys, key)
    while True:
        word = keys.slots + at
        slot = load_coherent(word) or compare_and_swap(word, 0, tag << TAG_SHIFT | row)
        if not slot:
            return 1
        if slot >> TAG_SHIFT == tag and _has(keys, slot & ROW_MASK, key):
            if slot & ROW_MASK == row:
                return 0
            merged = tag << TAG_SHIFT | HIDES | min(row, slot & ROW_MASK)
            if merged == slot or compare_and_swap(word, slot, merged) == slot:
                return 0
        else:
            at = _next(keys, at)


@inline
def _key_at(keys: _Keys, row: int) -> Bytes:
    key: Bytes = pointer_to(np.int8, keys.items) + row * keys.size
    return key


@inline
def _word(key: Bytes, nbytes: int) -> int:
    """The first `nbytes` of a key, up to 8, as a little-endian number."""
    if (nbytes >= 8) & (address_of(key) & 7 == 0):
        return int(pointer_to(np.int64, key)[0])
    if (nbytes == 4) & (address_of(key) & 3 == 0):
        return int(bits_of(pointer_to(np.int32, key)[0]))
    word = 0
    for at in range(min(nbytes, 8)):
        word |= bits_of(key[at]) << 8 * at
    return word


@inline
def _home_and_tag(keys: _Keys, key: Bytes) -> tuple[int, int]:
    hashed = keys.seed
    for at in steps(0, keys.size, 8):
        hashed ^= _word(key + at, keys.size - at)
        hashed = hashed * MIXERS[0] ^ multiply_high(hashed, MIXERS[0])
        hashed = hashed * MIXERS[1] ^ multiply_high(hashed, MIXERS[1])
    return multiply_high(hashed, keys.capacity), hashed & TAG_MASK | TAG_SET


@inline
def _has(keys: _Keys, row: int, key: Bytes) -> bool:
    if row >= keys.rows:
        return False
    stored, differences = _key_at(keys, row), 0
    for at in steps(0, keys.size, 8):
        differences |= _word(stored + at, keys.size - at) ^ _word(key + at, keys.size - at)
    return not differences


@inline
def _next(keys: _Keys, at: int) -> int:
    return 0 if at + 1 == keys.capacity else at + 1
