"""The hash table that finds rows of keys. It holds row numbers, and compares the keys where they are stored.

A slot is zero, or has the *tag* of a key's hash, the flag `HIDES`, and a row. A key that several rows have
takes one slot, with the first of them and the flag.

Nothing is ever removed. When a row's key changes, the row is inserted again, and its old slot goes *stale*:
a search rejects it, since the row no longer has that key. But if a stale slot hides rows, one of those may
now be the key's first, and the table does not say which. A search for that key is then *inconclusive*.
"""

import enum
from typing import NamedTuple

from tensorsift_kernels.view import View

ROW_BITS = 40
ROW_MASK = (1 << ROW_BITS) - 1
HIDES = 1 << ROW_BITS
TAG_SHIFT = ROW_BITS + 1
#: A tag is these bits of the hash, and one more that is always set.
TAG_MASK, TAG_SET = (1 << 21) - 1, 1 << 21
BUCKET_SLOTS = 8  # A cache line. A table has whole buckets.

#: Odd constants with evenly mixed bits. Each word of a key goes through a folded product with both.
MIXERS = 0x5851_F42D_4C95_7F2D, 0x2545_F491_4F6C_DD1D


class HashTable(NamedTuple):
    #: int64s, which start as zeros. Some must always stay free.
    slots: View
    #: Random, so that a caller cannot choose keys that collide.
    seed: int


class Search(enum.IntEnum):
    """What `find_keys` writes for each wanted key."""

    #: Its first row, or `NO_INDEX`, as an int64.
    ROW = 0
    #: Whether it has a row, as a bool.
    PRESENCE = 1
    #: If it has a row, `out[row]` is lowered to the key's own position. This finds the table's keys among
    #: the wanted ones.
    REVERSE = 2
