"""`index_keys`, `find_keys` and `gather_ragged`."""

import numpy as np
import pytest

from tensorsift_kernels.backend import NO_INDEX
from tensorsift_kernels.hash_table import Search
from tests.support import reference
from tests.support.arrays import WORDS, any_bits, assert_same
from tests.support.kernel_checks import check_keys, find_keys, hash_table


@pytest.mark.parametrize("width", [1, 2, 3, 5])
@pytest.mark.parametrize("dtype", WORDS)
def test_first_rows(device, rng, dtype, width):
    for skew, (distinct, n) in enumerate([(3, 1), (2, 500), (3000, 2000)]):
        pool = any_bits(rng, dtype, (distinct, width))
        pool[::2, :-1] = 0  # These differ only in their last item.
        check_keys(device, pool[rng.integers(distinct, size=n)], pool, skew=skew)


def test_a_table_with_one_free_slot(device, rng):
    keys = rng.permutation(1000)[:, None]
    check_keys(device, keys[:255], keys, slots=256)


@pytest.mark.parametrize("shift", [0, 20, 32, 44, 49])
def test_keys_that_differ_only_in_some_bits_spread_out(device, shift):
    """A search reads a whole run of taken slots, so their length bounds its time."""
    keys = np.arange(20_000)[:, None] << shift
    table, _ = check_keys(device, keys, keys[::50] + 1)
    assert np.diff(np.flatnonzero(device.get(table.slots) == 0)).max() < 100


def test_presence_and_the_reverse_search(device, rng):
    keys, wanted = rng.permutation(900)[:300, None], rng.integers(600, size=(4000, 1))
    table, view = check_keys(device, keys, wanted)
    is_present, firsts = device.out(bool, (4000,)), device.put(np.full(300, NO_INDEX))
    for search, out in (Search.PRESENCE, is_present), (Search.REVERSE, firsts):
        assert device.backend.find_keys(device.launch, table, view, device.put(wanted), search, out)
    assert_same(device.get(is_present), np.isin(wanted[:, 0], keys))
    assert_same(device.get(firsts), reference.index_of(wanted, keys))


@pytest.mark.parametrize("distinct", [12, 150, 1 << 40])
def test_a_search_is_right_or_inconclusive_after_any_changes(device, rng, distinct):
    keys, table, answered = rng.integers(distinct, size=(60, 1)), hash_table(device, 1024), 0
    device.backend.index_keys(device.launch, table, device.put(keys), range(60))
    seen = keys.copy()
    for _ in range(40):
        old, n = len(keys), rng.integers(45, 61)
        keys = np.resize(keys, (n, 1))
        changed = np.union1d(rng.integers(n, size=3), np.arange(old, n))
        keys[changed] = rng.integers(distinct, size=(len(changed), 1))
        seen, view = np.concatenate([seen, keys[changed]]), device.put(keys)
        device.backend.index_keys(device.launch, table, view, device.put(changed))
        for wanted in seen[rng.integers(len(seen), size=(3, 2))]:
            if (found := find_keys(device, table, view, wanted)) is not None:
                assert_same(found, reference.index_of(keys, wanted))
                answered += 1
    assert answered == 120 if distinct > 1000 else 10 < answered < 120


@pytest.mark.parametrize("inner", [1, 3, 40])
@pytest.mark.parametrize("dtype", WORDS)
def test_gather_ragged(device, rng, dtype, inner):
    x = any_bits(rng, dtype, (300, inner))
    for skew, lengths in enumerate([[], [0, 0], [300], rng.choice([0, 0, 1, 2, 5, 70], 60)]):
        lengths = np.array(lengths, np.int64)
        starts = rng.integers(301 - lengths)
        want, _ = reference.gather_ragged(x, starts, lengths)
        operands, out = map(device.put, (starts, lengths.cumsum())), device.out(dtype, want.shape, skew)
        device.backend.gather_ragged(device.launch, device.put(x, skew), *operands, out)
        assert_same(device.get(out), want)
