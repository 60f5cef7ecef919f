"""The lifetime of derived structures: how they pass from one version of a tensor to the next, or end."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Mapping

from tensorsift_kernels.backend import DeviceError
from tensorsift_server.device.allocator import CachingAllocator
from tensorsift_server.errors import quoted
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.ir.patch import Patch
from tensorsift_server.store.entry import Entry

log = logging.getLogger(__name__)


class DerivedRegistry:
    """The entries that own derived structures. Not thread-safe: the `Store` uses it from the event loop."""

    def __init__(self, host: CachingAllocator) -> None:
        self._host = host
        #: By name. Usually empty, and a commit then skips all of this class.
        self.owners: dict[str, Entry] = {}

    def attach(self, entry: Entry, structure: DerivedStructure) -> None:
        if old := entry.derived.get(structure.kind):
            old.evict()
        entry.derived[structure.kind] = structure
        self.owners[entry.name] = entry

    def names_to_update(self, patches: Mapping[str, Patch]) -> set[str]:
        """The names whose structures these patches would put out of date."""
        return {name for name, patch in patches.items() if name in self.owners and not _is_no_op(patch)}

    async def update(self, entry: Entry, patch: Patch) -> None:
        """Move the name's structures to its new `entry`, and update or drop each. It never raises.

        The caller holds the name's latch exclusively, and has applied the patch.
        """
        if entry.name not in self.owners:
            return
        self._move_to(entry)
        for kind, structure in list(entry.derived.items()):
            is_current = False
            with contextlib.suppress(Exception):  # The device logs its own failures.
                job = functools.partial(self._try_update, structure, entry, patch)
                is_current = await entry.device.run_now(job, patch.rows.values.nbytes)
            if not is_current:
                entry.derived.pop(kind, structure).evict()
        if not entry.derived:
            self.owners.pop(entry.name, None)

    def hand_over(self, entries: Iterable[Entry], patches: Mapping[str, Patch]) -> None:
        """Finish with the versions that `entries` replace: drop the structures that `update` did not move.

        Those of a tensor whose values and shape are the same, as when only its expiry is set, move instead.
        """
        for entry in entries:
            if self.owners.get(entry.name, entry) is entry:
                continue
            if entry.name in patches and _is_no_op(patches[entry.name]):
                self._move_to(entry)
            else:
                self.drop([entry.name])

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            if owner := self.owners.pop(name, None):
                while owner.derived:
                    owner.derived.popitem()[1].evict()

    def _move_to(self, entry: Entry) -> None:
        old, self.owners[entry.name] = self.owners[entry.name], entry
        entry.derived.update(old.derived)
        old.derived.clear()  # A snapshot may keep the entry for a while.

    def _try_update(self, structure: DerivedStructure, entry: Entry, patch: Patch) -> bool:
        """Catches failures on the worker: in a future, a traceback would keep the structure's memory."""
        device = entry.device
        try:
            return structure.update(Context(device.backend, device.memory, self._host), entry.view, patch)
        except DeviceError:
            raise  # The `Device` decides whether it has failed.
        except Exception as failure:
            log.warning("dropped the %s of %s: %s", structure.kind, quoted(entry.name), repr(failure))
            return False


def _is_no_op(patch: Patch) -> bool:
    return not patch.rows.values.size and patch.shape == patch.base.shape
