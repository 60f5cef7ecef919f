"""The catalogue: the in-memory map from each name to its current entry."""

import itertools
import time
from collections.abc import Iterator

from sortedcontainers import SortedList

from tensorsift import NotFound
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.errors import quoted
from tensorsift_server.store.entry import Entry

#: A tensor named "PREFIX/" and this is a table's schema. The table owns every name with that prefix.
SCHEMA_NAME = ".tensorsift-table"


def table_prefix_of_schema(name: str) -> str | None:
    return name.removesuffix(SCHEMA_NAME) if name.endswith("/" + SCHEMA_NAME) else None


class Catalogue:
    """The current entries, indexed by name and by expiry. Not thread-safe: use it from the event loop.

    An expired name is absent from look-ups at once, though its entry stays until a commit deletes it.
    """

    def __init__(self, host: CachingAllocator) -> None:
        self._host = host
        self._entries: dict[str, Entry] = {}
        self._names: SortedList[str] = SortedList()
        self._expiries: SortedList[tuple[float, str]] = SortedList()
        #: The prefix of each table. None starts with another.
        self.table_prefixes: SortedList[str] = SortedList()

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, name: str) -> Entry | None:
        entry = self._entries.get(name)
        return None if entry and entry.expires is not None and entry.expires <= time.time() else entry

    def get(self, name: str) -> Entry:
        if entry := self.find(name):
            return entry
        raise NotFound("NO_SUCH_TENSOR", f"no tensor is named {quoted(name)}")

    def listed(self, prefix: str = "", after: str = "") -> Iterator[Entry]:
        """The unexpired entries whose names start with `prefix` and sort after `after`, in order."""
        names = self._names.irange(max(prefix, after), inclusive=(prefix > after, True))
        return filter(None, map(self.find, itertools.takewhile(lambda name: name.startswith(prefix), names)))

    def count(self, prefix: str) -> int:
        """How many entries `listed(prefix)` yields."""
        # Names are printable, so none contains U+10FFFF, the last code point.
        present = self._names.bisect_left(prefix + "\U0010ffff") - self._names.bisect_left(prefix)
        return present - sum(name.startswith(prefix) for name in self.expired())

    def table_prefix(self, name: str) -> str | None:
        """The prefix of the table that owns this name, if any."""
        before = next(self.table_prefixes.irange(maximum=name, reverse=True), None)
        return before if before and name.startswith(before) else None

    def is_expired(self, name: str) -> bool:
        """Whether the name has an entry that is yet to be deleted."""
        return name in self._entries and not self.find(name)

    def has_expired(self) -> bool:
        return bool(self._expiries) and self._expiries[0][0] <= time.time()

    def expired(self) -> list[str]:
        return [name for _, name in self._expiries.irange(maximum=(time.time(), ""))]

    def publish(self, entry: Entry) -> None:
        """Make `entry` the current version of its name."""
        if old := self._entries.get(entry.name):
            self._forget(old)
        else:
            self._names.add(entry.name)
            if prefix := table_prefix_of_schema(entry.name):
                self.table_prefixes.add(prefix)
        self._entries[entry.name] = entry
        self._account(entry, 1)
        if entry.expires is not None:
            self._expiries.add((entry.expires, entry.name))

    def remove(self, name: str) -> None:
        if old := self._entries.pop(name, None):
            self._forget(old)
            self._names.remove(name)
            if prefix := table_prefix_of_schema(name):
                self.table_prefixes.remove(prefix)

    def _forget(self, old: Entry) -> None:
        self._account(old, -1)
        if old.expires is not None:
            self._expiries.remove((old.expires, old.name))

    def _account(self, entry: Entry, sign: int) -> None:
        """Add the entry's bytes to the allocators' totals of stored memory, or with -1, subtract them."""
        entry.device.memory.stored += sign * entry.stored_bytes
        entry.device.memory.retained += sign * entry.capacity
        self._host.retained += sign * entry.bookkeeping.capacity
