"""`index_keys` and `find_keys`. `tensorsift_kernels.hash_table` describes the table.

A key's hash names a *bucket*, which is one cache line of slots, filled from its start. A key whose bucket is
full goes on to the next. Keys are taken a batch at a time, in stages that each prefetch what the next one
reads, so that their cache misses overlap. Threads insert by compare-and-swap.
"""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.compiler.signature import Ptr
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import forbid_inlining, inline, kernel, noinline
from tensorsift_kernels.cpu.runtime.parallel_for import Work, parallel_for, parts
from tensorsift_kernels.cpu.simd.prefetch import prefetch
from tensorsift_kernels.cpu.simd.scalar import multiply_high, zero
from tensorsift_kernels.cpu.simd.vector import (
    LINE_BYTES,
    address,
    compare_and_swap,
    lane,
    load,
    lowest_bit,
    poll,
    recast,
    stack,
    to_bits,
    unsigned,
)
from tensorsift_kernels.cpu.strided.memcpy import Bytes
from tensorsift_kernels.hash_table import (
    BUCKET_SLOTS,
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
from tensorsift_kernels.view import View

Slots = Ptr[np.int64]

BATCH = 64
KEY_TRAFFIC = 2 * LINE_BYTES  # A bucket and a key.
_INCONCLUSIVE = -1


class _Keys(NamedTuple):
    """The table, and the keys that its rows refer to."""

    slots: Slots
    buckets: int
    seed: int
    items: Bytes
    rows: int
    #: The bytes of one key.
    size: int


def index_keys(cpu: Cpu, launch: Launch, table: HashTable, keys: View, rows: View | range) -> int:
    listed, first, count = (None, rows.start, len(rows)) if isinstance(rows, range) else (rows, 0, rows.size)
    args = *_arguments(table, keys), listed, first
    return sum(parallel_for(cpu, launch, cpu.load(_index_keys, launch), args, count, count * KEY_TRAFFIC))


def find_keys(
    cpu: Cpu, launch: Launch, table: HashTable, keys: View, wanted: View, search: Search, out: View
) -> bool:
    args, count = (*_arguments(table, keys), wanted, search, out), wanted.shape[0]
    traffic = count * KEY_TRAFFIC + wanted.nbytes
    return all(parallel_for(cpu, launch, cpu.load(_find_keys, launch), args, count, traffic, BATCH))


def _arguments(table: HashTable, keys: View) -> tuple[View | int, ...]:
    rows, width = keys.shape
    return table.slots, table.slots.size // BUCKET_SLOTS, table.seed, keys, rows, width * keys.dtype.size


@kernel()
def _index_keys(
    work: Work,
    slots: Slots,
    buckets: int,
    seed: int,
    items: Bytes,
    rows: int,
    size: int,
    listed: Ptr[np.int64],
    first: int,
) -> int:
    """Insert the listed rows, or if that is null, those from `first`."""
    if size == 8:  # With a constant size, the loops over a key's words vanish.
        return _insert_all(work, _Keys(slots, buckets, seed, items, rows, zero() + 8), listed, first)
    return _insert_all(work, _Keys(slots, buckets, seed, items, rows, size), listed, first)


@kernel()
def _find_keys(
    work: Work,
    slots: Slots,
    buckets: int,
    seed: int,
    items: Bytes,
    rows: int,
    size: int,
    wanted: Bytes,
    search: int,
    out: Ptr[np.int64],
) -> bool:
    if size == 8:
        return _find_all(work, _Keys(slots, buckets, seed, items, rows, zero() + 8), wanted, search, out)
    if size == 4:
        return _find_all(work, _Keys(slots, buckets, seed, items, rows, zero() + 4), wanted, search, out)
    return _find_all(work, _Keys(slots, buckets, seed, items, rows, size), wanted, search, out)


@inline
def _insert_all(work: Work, keys: _Keys, listed: Ptr[np.int64], first: int) -> int:
    hashes, rows, taken = stack(listed, BATCH), stack(listed, BATCH), 0
    for start, stop in parts(work):
        for batch in range(start, stop, BATCH):
            count = min(BATCH, stop - batch)
            for i in range(count):
                rows[i] = listed[batch + i] if address(listed) else first + batch + i
                hashes[i] = _hash(keys, keys.items + rows[i] * keys.size)
                prefetch(_home(keys, hashes[i]))
            for i in range(count):
                taken += _insert(keys, hashes[i], rows[i])
    return taken


@inline
def _insert(keys: _Keys, hashed: int, row: int) -> int:
    """Returns how many slots it took."""
    bucket, tag, key = _home(keys, hashed), _tag(hashed), keys.items + row * keys.size
    while True:
        slots = load(bucket, BUCKET_SLOTS)
        candidates = to_bits((unsigned(slots) >> TAG_SHIFT == tag) | (slots == 0))
        while candidates:
            word = bucket + lowest_bit(candidates)
            slot = poll(word)
            if slot and not (slot >> TAG_SHIFT == tag and _has(keys, slot & ROW_MASK, key)):
                candidates &= candidates - 1
                continue
            new = tag << TAG_SHIFT | row
            if slot:
                new = slot if slot & ROW_MASK == row else min(slot | HIDES, new | HIDES)
            if new == slot or compare_and_swap(word, slot, new) == slot:
                return 0 if slot else 1
        bucket = _next(keys, bucket)


@inline
def _find_all(work: Work, keys: _Keys, wanted: Bytes, search: int, out: Ptr[np.int64]) -> bool:
    hashes, rows, unsure = stack(out, BATCH), stack(out, BATCH), stack(out, BATCH)
    is_conclusive = True
    for start, stop in parts(work):
        for batch in range(start, stop, BATCH):
            count, asked, waiting = min(BATCH, stop - batch), wanted + batch * keys.size, 0
            for i in range(count):
                hashes[i] = _hash(keys, asked + i * keys.size)
                prefetch(_home(keys, hashes[i]))
            found = 0
            for i in range(count):
                bucket = _home(keys, hashes[i])
                matches = to_bits(unsigned(load(bucket, BUCKET_SLOTS)) >> TAG_SHIFT == _tag(hashes[i]))
                row = bucket[lowest_bit(matches) & BUCKET_SLOTS - 1] & ROW_MASK
                rows[i] = row if matches else NO_INDEX
                prefetch(keys.items + (row if matches else 0) * keys.size)
                # Most searches end here, with no branch that depends on the data.
                unsure[waiting] = i
                waiting += (matches & matches - 1 | bucket[BUCKET_SLOTS - 1]) != 0
                found |= (matches != 0) << i
            for i in range(waiting):
                found &= ~(1 << unsure[i])
                prefetch(_home(keys, hashes[unsure[i]]) + BUCKET_SLOTS)
            while found:
                i = lowest_bit(found)
                found &= found - 1
                if not _has(keys, rows[i], asked + i * keys.size):
                    unsure[waiting] = i
                    waiting += 1
            for i in range(waiting):
                rows[unsure[i]] = row = _search(keys, hashes[unsure[i]], asked + unsure[i] * keys.size)
                is_conclusive &= row != _INCONCLUSIVE
            _write(rows, batch, count, search, out)
    return is_conclusive


@noinline
def _search(keys: _Keys, hashed: int, key: Bytes) -> int:
    """The key's first row, from every slot that may be its own."""
    forbid_inlining()
    bucket, tag, first, hidden_from = _home(keys, hashed), _tag(hashed), NO_INDEX, keys.rows
    while True:
        matches = to_bits(unsigned(load(bucket, BUCKET_SLOTS)) >> TAG_SHIFT == tag)
        while matches:
            slot = bucket[lowest_bit(matches)]
            matches &= matches - 1
            if _has(keys, slot & ROW_MASK, key):
                first = min(first, slot & ROW_MASK)
            elif slot & HIDES:
                hidden_from = min(hidden_from, slot & ROW_MASK)
        if not bucket[BUCKET_SLOTS - 1]:
            return _INCONCLUSIVE if hidden_from < min(first, keys.rows) else first
        bucket = _next(keys, bucket)


@inline
def _write(rows: Ptr[np.int64], first: int, count: int, search: int, out: Ptr[np.int64]) -> None:
    if search == Search.ROW:
        for i in range(count):
            out[first + i] = rows[i]
    elif search == Search.PRESENCE:
        for i in range(count):
            recast(out, np.int8)[first + i] = rows[i] != NO_INDEX
    else:
        for i in range(count):
            if 0 <= rows[i] < NO_INDEX:
                lowest = poll(out + rows[i])
                while first + i < lowest:
                    lowest = compare_and_swap(out + rows[i], lowest, first + i)


@inline
def _word(key: Bytes, nbytes: int) -> int:
    """The first `nbytes` of a key, up to 8, as one number."""
    if nbytes >= 8:
        return int(lane(load(recast(key, np.int64), 1), 0))
    word = 0
    if nbytes & 4:
        word |= lane(load(recast(key, np.uint32), 1), 0)
    for at in range(nbytes & 4, nbytes):
        word = word << 8 | key[at] & 0xFF
    return word


@inline
def _hash(keys: _Keys, key: Bytes) -> int:
    hashed = keys.seed
    for at in range(0, keys.size, 8):
        hashed ^= _word(key + at, keys.size - at)
        hashed = hashed * MIXERS[0] ^ multiply_high(hashed, MIXERS[0])
        hashed = hashed * MIXERS[1] ^ multiply_high(hashed, MIXERS[1])
    return hashed


@inline
def _has(keys: _Keys, row: int, key: Bytes) -> bool:
    if row >= keys.rows:
        return False
    stored, differences = keys.items + row * keys.size, 0
    for at in range(0, keys.size, 8):
        differences |= _word(stored + at, keys.size - at) ^ _word(key + at, keys.size - at)
    return not differences


@inline
def _tag(hashed: int) -> int:
    return hashed & TAG_MASK | TAG_SET


@inline
def _home(keys: _Keys, hashed: int) -> Slots:
    bucket: Slots = keys.slots + multiply_high(hashed, keys.buckets) * BUCKET_SLOTS
    return bucket


@inline
def _next(keys: _Keys, bucket: Slots) -> Slots:
    is_last = address(bucket) == address(keys.slots + (keys.buckets - 1) * BUCKET_SLOTS)
    return keys.slots if is_last else bucket + BUCKET_SLOTS
