"""Finds the rows of keys: by the index of a stored tensor, or by a hash table that lasts for one op."""

import math
import secrets

from tensorsift_kernels import counters
from tensorsift_kernels.backend import NO_INDEX, Backend, KeyRange
from tensorsift_kernels.expression import Opcode
from tensorsift_kernels.hash_table import BUCKET_SLOTS, HashTable, Search
from tensorsift_kernels.view import BOOL, INT64, View
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.ir.patch import Patch
from tensorsift_server.ir.terms import Term, evaluate, fill

SLOTS_PER_KEY = 2
#: A table that fits the first-level cache has more to spare, so that hardly any bucket is full.
SMALL_SLOTS, SMALL_SLOTS_PER_KEY = 4096, 8
MAX_LOAD = 0.8  # An index whose slots are fuller than this, with new keys or stale ones, is built again.
MIN_INDEXED_BYTES = 16 << 10  # Fewer keys are scanned in a few microseconds.
#: With this many times more keys than wanted ones, it is the wanted ones that are hashed.
SCAN_RATIO = 4
#: A build takes about as long as this many scans. An index that has left so many calls to one is built again.
MAX_INCONCLUSIVE = 8
KEY_TRAFFIC = 128  # The cache lines of a slot and of its key.
_FOUND = KeyRange(NO_INDEX, 0, outside=True)


class KeyIndex(DerivedStructure):
    """A hash table of the rows of a stored tensor `[n]` or `[n, w]`."""

    kind = "key index"

    def __init__(self, cx: Context, view: View) -> None:
        super().__init__(cx, view)
        self.memory, self._seed = _new_table(cx, view.shape[0])
        self._row_type = view.dtype, view.shape[1:]
        #: The first rows, which are all in the table, and the slots that are taken.
        self._rows = self._taken = 0
        self._inconclusive = 0

    @staticmethod
    def bytes_for(view: View, backend: Backend) -> int:
        return table_bytes(view.shape[0]) if view.nbytes >= MIN_INDEXED_BYTES else 0

    def build(self, cx: Context, view: View, traffic: int) -> bool:
        if not self._suits(view):
            return False
        keys = as_rows(view)
        step = max(1, traffic // (KEY_TRAFFIC + keys.shape[1] * keys.dtype.size))
        rows = range(self._rows, min(self._rows + step, keys.shape[0]))
        if not self._insert(cx, keys, rows, len(rows)):
            return False
        self._rows, self.is_built = rows.stop, rows.stop == keys.shape[0]
        return True

    def update(self, cx: Context, view: View, patch: Patch) -> bool:
        """Rows that the build has yet to reach are left to it."""
        if not self._suits(view):
            return False
        keys, (positions, listed, values) = as_rows(view), patch.rows
        (count, width), length = keys.shape, values.shape[1]
        self._rows = count if self.is_built else min(self._rows, count)
        if not len(positions):
            return True
        if length != width or not self.is_built:
            listed = cx.upload(patch.changed_rows(width, self._rows))
        counters.count("key_index.updated")
        return not listed.size or self._insert(cx, keys, listed, listed.size)

    def find(self, cx: Context, keys: View, wanted: View, out: View) -> bool:
        """As `find_rows`. Returns False, and leaves `out` undefined, if it cannot answer."""
        if (slots := self.memory) is None:
            return False
        table = HashTable(slots, self._seed)
        if cx.backend.find_keys(cx.launch, table, keys, wanted, _search_for(out), out):
            counters.count("key_index.used")
            return True
        counters.count("key_index.inconclusive")
        self._inconclusive += 1
        self.is_worn = self._inconclusive >= MAX_INCONCLUSIVE
        return False

    def _suits(self, view: View) -> bool:
        return bool(view.shape) and (view.dtype, view.shape[1:]) == self._row_type

    def _insert(self, cx: Context, keys: View, rows: View | range, count: int) -> bool:
        if (slots := self.memory) is None or self._taken + count > MAX_LOAD * slots.size:
            return False
        self._taken += cx.backend.index_keys(cx.launch, HashTable(slots, self._seed), keys, rows)
        return True


def as_rows(keys: View) -> View:
    """Dense keys `[n]` or `[n, w]`, as a matrix."""
    return keys.reshaped((keys.shape[0], math.prod(keys.shape[1:])))


def find_rows(cx: Context, keys: View, wanted: View, out: View) -> None:
    """Find the first row of `keys [n, w]` for each of `wanted [m, w]`, or for bools, whether there is one."""
    (n, _), m = keys.shape, wanted.shape[0]
    if not m:
        return
    if n <= SCAN_RATIO * m:
        cx.backend.index_keys(cx.launch, table := _new_table(cx, n), keys, range(n))
        cx.backend.find_keys(cx.launch, table, keys, wanted, _search_for(out), out)
        return
    counters.count("keys.scanned")
    cx.backend.index_keys(cx.launch, table := _new_table(cx, m), wanted, range(m))
    firsts, leaders = fill(cx, cx.empty(INT64, (1, m, 1)), NO_INDEX), cx.empty(INT64, (m,))
    cx.backend.find_keys(cx.launch, table, wanted, keys, Search.REVERSE, firsts)
    cx.backend.find_keys(cx.launch, table, wanted, wanted, Search.ROW, leaders)
    rows = cx.empty(INT64, out.shape) if out.dtype == BOOL else out
    cx.backend.gather(cx.launch, firsts, leaders, rows.reshaped((1, m, 1)))
    if rows is not out:
        evaluate(cx, Term(Opcode.MATCH, rows, parameter=_FOUND), out)


def scratch_bytes(keys: int, wanted: int) -> int:
    """A bound on the scratch of `find_rows`, for at most so many rows of each."""
    return table_bytes(min(keys, SCAN_RATIO * wanted)) + 32 * min(keys, wanted)


def table_bytes(keys: int) -> int:
    slots = max(SLOTS_PER_KEY * keys, min(SMALL_SLOTS_PER_KEY * keys, SMALL_SLOTS))
    return (slots // BUCKET_SLOTS + 1) * BUCKET_SLOTS * INT64.size


def _new_table(cx: Context, keys: int) -> HashTable:
    return HashTable(fill(cx, cx.empty(INT64, (table_bytes(keys) // INT64.size,)), 0), secrets.randbits(63))


def _search_for(out: View) -> Search:
    return Search.PRESENCE if out.dtype == BOOL else Search.ROW
