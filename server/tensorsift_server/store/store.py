"""The store: serialisable reads and atomic commits of named tensors.

A writing call holds *locks* on its names from its snapshot to its commit, so writers run one after another.
A read-only call is only a `Reader`. A commit takes a name's *latch* just while it changes a buffer or a
derived structure in place, so readers do not wait for its sync. It first saves before-images for parked ones.

A commit takes effect at its sync, and is acknowledged whatever happens next. If updating memory then fails,
the commit stays *pending*: calls that use its names are refused until a retry succeeds.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Set
from typing import NamedTuple

from tensorsift import DataLoss, Unavailable
from tensorsift_kernels import counters
from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import CachingAllocator, size_class
from tensorsift_server.device.device import Device, to_completion
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.device.scheduler import EXPRESS
from tensorsift_server.errors import quoted
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.ir.patch import Patch
from tensorsift_server.plan.program import Expiry, ReadWriteSet
from tensorsift_server.store.catalogue import Catalogue
from tensorsift_server.store.derived_registry import DerivedRegistry
from tensorsift_server.store.entry import Entry, new_entry
from tensorsift_server.store.images import ImageSaver
from tensorsift_server.store.journal import Commit, Journal, Step
from tensorsift_server.store.latches import Latches, Reader
from tensorsift_server.store.locks import NameLocks
from tensorsift_server.telemetry.trace import TRACE

log = logging.getLogger(__name__)

#: A tensor that must be copied to grow gets a quarter to spare, so appends take amortised constant time.
SPARE_DIVISOR = 4
EXPIRED_AT_ONCE = 1024  # The most expired tensors in one commit, which other calls wait for.
FREEING_SECONDS = 2.0  # How long after that commit their memory may still be returning, from shards too.
PENDING_SECONDS = 0.25  # The retry delay in a COMMIT_PENDING error.


def pending_error(name: str) -> Unavailable:
    message = f"the last write of {quoted(name)} is safe, but the server has yet to apply it; try again"
    return Unavailable("COMMIT_PENDING", message, PENDING_SECONDS)


class Change(NamedTuple):
    """One write of a call, computed but not yet committed."""

    name: str
    #: A dense view at the start of a lease of its own, or a patch of `old`.
    value: View | Patch
    device: Device
    #: None keeps the expiry of `old`.
    expiry: Expiry | None
    old: Entry | None


class Store:
    """Stored tensors, with their locks and commits. Not thread-safe: use it from the event loop."""

    def __init__(self, journal: Journal, host: CachingAllocator) -> None:
        self.catalogue = Catalogue(host)
        self.journal = journal
        self.latches = Latches()
        self.host = host
        self._locks = NameLocks()
        self._images = ImageSaver(self.latches, host)
        #: The names that have been shortened, and may have memory or disk space to give back.
        self._shortened: set[str] = set()
        self._deleted_expired_at = -math.inf
        self._derived = DerivedRegistry(host)
        self._prepared: dict[str, Commit] = {}
        #: The remaining steps of each pending commit, by its names.
        self._pending: dict[frozenset[str], list[Step]] = {}

    async def lock(self, read_write_set: ReadWriteSet) -> Callable[[], None]:
        """Lock a writing call's names, and return the function that releases them.

        Until then, no other call changes them.
        """
        read, written = read_write_set
        claims = [(name, name in written) for name in sorted(read | written)]
        await self._locks.acquire(claims)
        release = functools.partial(self._locks.release, claims)
        if self._pending:
            self._refuse_pending(read | written, release)
        return release

    async def open_reader(self, names: Set[str], job_class: int = EXPRESS) -> Reader:
        """A running reader of these names, which the caller must close."""
        reader = await self.latches.open(names, job_class)
        if self._pending:
            self._refuse_pending(names, reader.close)
        return reader

    def is_unchanged(self, names: Set[str], versions: Iterable[tuple[str, str, int]] | None) -> bool:
        """Whether work that never leaves the event loop can read these names with no reader.

        Each name of `versions` must also have that etag and address. None stands for unknown versions.
        """
        if versions is None or self._pending or self.latches.is_claimed(names):
            return False
        for name, etag, address in versions:
            entry = self.catalogue.find(name)
            if not entry or entry.etag != etag or entry.view.buffer.address != address:
                return False
        return True

    def has_etags(self, etags: Mapping[str, str]) -> bool:
        return all(
            (entry := self.catalogue.find(name)) and entry.etag == etag for name, etag in etags.items()
        )

    @contextlib.asynccontextmanager
    async def read(self, name: str) -> AsyncIterator[Entry]:
        """Yield the name's current entry, whose buffer does not change until the block ends."""
        with contextlib.closing(await self.open_reader({name})) as reader:
            entry = self.catalogue.get(name)
            reader.views = {name: entry.view}
            yield entry

    @contextlib.asynccontextmanager
    async def lock_exclusive(self, names: Iterable[str]) -> AsyncIterator[None]:
        """Lock these names for writing, until the block ends."""
        release = await self.lock(ReadWriteSet(frozenset(), frozenset(names)))
        try:
            yield
        finally:
            release()

    def check_readable(self, entry: Entry) -> Entry:
        """The entry, unless its bytes are lost."""
        if entry.damage:
            raise DataLoss(
                "DAMAGED", f"{quoted(entry.name)} is damaged: {entry.damage}; store it again, or delete it"
            )
        if entry.device.fault:
            cause = f"{quoted(entry.name)} was on {entry.device.name}, which has failed"
            if self.journal.durable:
                raise Unavailable("DEVICE_LOST", f"{cause}; restart the server to load it again")
            raise DataLoss("DEVICE_LOST", f"{cause}; store it again")
        return entry

    def pending_names(self) -> Set[str]:
        """The names whose last commit is recorded, but not yet applied in memory."""
        return frozenset().union(*self._pending)

    def new_entry(
        self, name: str, view: View, device: Device, etag: str, expires: float | None, damage: str = ""
    ) -> Entry:
        return new_entry(self.host, name, view, device, etag, expires, damage)

    async def prepare(self, changes: Iterable[Change]) -> tuple[list[Entry], dict[str, Patch]]:
        """Reserve all the memory that a commit needs, and return its entries and patches, not yet visible."""
        entries, patches = [], {}
        for name, value, device, expiry, old in changes:
            if isinstance(value, Patch):
                assert old
                patches[name] = value
                value = await self._make_room(old, value)
                if value.buffer is old.lease:
                    self._images.reserve(name, patches[name])
            expires = expiry.unix_time() if expiry else old.expires if old else None
            # Etags are random, so that none repeats after a restart or reveals another caller's writes.
            entry = self.new_entry(name, value, device, secrets.token_hex(12), expires)
            if old and value.buffer is old.lease and (value.size < old.view.size or name in self._shortened):
                entry = dataclasses.replace(
                    entry, capacity=device.memory.shrunk_capacity(old.lease, value.nbytes)
                )
            entries.append(entry)
        return entries, patches

    async def commit(self, commit: Commit) -> None:
        """Record and apply a commit, under `lock`. Once begun, cancelling the caller does not stop it."""
        if self.journal.durable or (commit.patches and self._may_wait_to_patch(commit)):
            await to_completion(self._commit(commit))
        else:  # It never suspends, so it cannot be cancelled and needs no task of its own.
            await self._commit(commit)

    async def prepare_txn(self, transaction: str, commit: Commit) -> None:
        """The first phase of a two-phase commit: make it durable, but not visible.

        The caller keeps its locks until `commit_txn` or `abort_txn` has returned, and must abort if this
        raises. If either of those raises, call it again, but never twice at once. Transactions of an earlier
        process are committed or aborted before `restore`.
        """
        self._prepared[transaction] = commit
        await to_completion(self.journal.prepare_txn(transaction, commit))

    async def commit_txn(self, transaction: str) -> None:
        """Apply a prepared transaction."""
        await to_completion(self._commit_txn(transaction))

    async def abort_txn(self, transaction: str) -> None:
        """Discard a prepared transaction."""
        await to_completion(self._abort_txn(transaction))

    def prepared_txns(self) -> list[str]:
        """The transactions that are neither committed nor aborted, including those of an earlier process."""
        return self.journal.prepared_txns()

    def attach_derived(self, entry: Entry, structure: DerivedStructure) -> bool:
        """Give `entry` a structure, in place of any other of that kind.

        Returns False, and does nothing, unless the entry is still its name's current version and no commit
        has begun to change its buffer.
        """
        name = entry.name
        is_changing = self.latches.is_exclusive(name) or name in self.pending_names()
        if is_changing or self.catalogue.find(name) is not entry:
            return False
        self._derived.attach(entry, structure)
        return True

    async def restore(self, pool: DevicePool) -> None:
        """Load what the journal recorded before this process started."""
        for entry in await self.journal.restore(pool, self.read):
            self.catalogue.publish(entry)

    async def maintain(self) -> None:
        """Retry pending commits, maintain the journal, and free what is expired or was cut off."""
        for pending_commit in list(self._pending.items()):
            await self._run_steps(*pending_commit)
        await self.journal.maintain()
        for name in self._idle(self._shortened):
            entry = self.catalogue.find(name)
            if not entry or (self.journal.compact(name, entry.stored_bytes) & self._shrink(entry)):
                self._shortened.remove(name)
        expired = self.catalogue.expired()
        for first in range(0, len(expired), EXPIRED_AT_ONCE):
            names = self._idle(expired[first : first + EXPIRED_AT_ONCE])
            if names := [name for name in names if self.catalogue.is_expired(name)]:
                async with self.lock_exclusive(names):
                    await self.commit(Commit([], {}, names, None))
                self._deleted_expired_at = time.monotonic()
            await asyncio.sleep(0)

    def is_freeing_expired(self) -> bool:
        """Whether expired tensors may still hold memory, which they are about to give back."""
        return self.catalogue.has_expired() or time.monotonic() < self._deleted_expired_at + FREEING_SECONDS

    def _idle(self, names: Iterable[str]) -> list[str]:
        """Those of the names that no writer is using, and that have no pending commit."""
        pending = self.pending_names()
        return [name for name in names if not self._locks.is_locked(name) and name not in pending]

    def _refuse_pending(self, names: Set[str], release: Callable[[], None]) -> None:
        if pending := self.pending_names() & names:
            release()
            raise pending_error(min(pending))

    def _may_wait_to_patch(self, commit: Commit) -> bool:
        """Whether `_publish` may wait for a derived structure, a reader or a job."""
        patches = commit.patches
        return (
            bool(self._derived.owners)
            or any(not reader.names.isdisjoint(patches) for reader in self.latches.readers)
            or any(
                not entry.device.is_inline(patches[entry.name].rows.values.nbytes)
                for entry in commit.entries
                if entry.name in patches
            )
        )

    async def _commit(self, commit: Commit) -> None:
        trace = TRACE.get()
        if self.journal.durable:
            trace.enter("sync")
        update_memory = await self.journal.record(commit)
        trace.enter("commit")
        await self._run_steps(_names_of(commit), [update_memory, *self._steps_of(commit)])

    async def _commit_txn(self, transaction: str) -> None:
        await self.journal.commit_txn(transaction)
        if commit := self._prepared.pop(transaction, None):
            await self._run_steps(_names_of(commit), self._steps_of(commit))

    async def _abort_txn(self, transaction: str) -> None:
        await self.journal.abort_txn(transaction)
        self._prepared.pop(transaction, None)

    def _steps_of(self, commit: Commit) -> list[Step]:
        return [functools.partial(self._publish, commit), *filter(None, [commit.then])]

    async def _run_steps(self, names: frozenset[str], steps: list[Step]) -> None:
        """Apply a recorded commit. If a step raises, the commit is left pending, and nothing is raised."""
        try:
            while steps:
                await steps[0]()
                del steps[0]
        except Exception as failure:
            if names not in self._pending:
                listed = ", ".join(map(quoted, sorted(names)[:10]))
                log.error("the commit of %s is recorded, but not applied yet: %r", listed, failure)
            self._pending[names] = steps
            self._derived.drop(names)  # A step may run twice, and a structure must see each patch only once.
        else:
            if self._pending.pop(names, None) is not None:
                log.info("a pending commit has been applied")

    async def _publish(self, commit: Commit) -> None:
        """Apply the commit's patches, then make all of its entries and deletes visible at once."""
        entries, patches = {entry.name: entry for entry in commit.entries}, commit.patches
        in_place = [name for name, patch in patches.items() if entries[name].view.buffer is patch.base.buffer]
        # Rows that are added past the end of every reader's snapshot need no latch.
        overwriting = {name for name in in_place if self._images.overwritten(name, patches[name])}
        derived = self._derived
        # Structures change in place, even where the tensor was copied.
        latched = derived.names_to_update(patches) | overwriting if derived.owners else overwriting
        async with self.latches.exclusive(latched) if latched else contextlib.nullcontext():
            for name in in_place:
                try:
                    await self._apply(entries[name], patches[name], name in overwriting)
                except Exception:
                    if not entries[name].device.fault:  # A failed device's tensors are never read again.
                        raise
            if derived.owners:
                for name in sorted(latched):
                    await derived.update(entries[name], patches[name])
                # Nothing awaits from here on, so no structure can be attached to a replaced version.
                derived.hand_over(entries.values(), patches)
                derived.drop(commit.deletes)
            for entry in entries.values():
                self.catalogue.publish(entry)
            for name in commit.deletes:
                self.catalogue.remove(name)
        for name, patch in patches.items():
            if patch.size < patch.base.size:
                counters.count("commit.truncated")
                self._shortened.add(name)
                self._shrink(entries[name])

    async def _make_room(self, old: Entry, patch: Patch) -> View:
        """Return the new version's view: of the same buffer, to be patched later, or of a patched copy."""
        lease, memory, nbytes = old.lease, old.device.memory, patch.size * patch.dtype.size
        if nbytes > lease.capacity:
            if memory.can_grow(lease):
                async with self.latches.exclusive([old.name]):  # The buffer may move.
                    memory.grow(lease, nbytes)
            if nbytes > lease.capacity:
                return await self._copy_patched(old.device, patch, nbytes // SPARE_DIVISOR)
        # A buffer that cannot shrink is left for a new one once half of it is unused.
        if nbytes < old.view.nbytes and 2 * size_class(nbytes) < min(
            memory.shrunk_capacity(lease, nbytes), memory.room()
        ):
            return await self._copy_patched(old.device, patch, 0)
        counters.count("commit.append_in_place", patch.size > old.view.size)
        return View(lease, patch.dtype, patch.shape)

    async def _apply(self, entry: Entry, patch: Patch, overwrites: bool) -> None:
        """Patch the entry's buffer."""
        device, values = entry.device, patch.rows.values
        if overwrites:
            await self._images.save(entry.name, patch, device)
        if values.size:
            counters.count("commit.in_place")
            cx = Context(device.backend, device.memory, self.host)
            await device.run_now(functools.partial(patch.rows.apply, cx, entry.view), values.nbytes)

    async def _copy_patched(self, device: Device, patch: Patch, spare: int) -> View:
        nbytes = patch.size * patch.dtype.size
        lease = device.memory.lease(nbytes + (spare if 2 * (nbytes + spare) < device.memory.room() else 0))
        view, cx = View(lease, patch.dtype, patch.shape), Context(device.backend, device.memory, self.host)
        await device.run(functools.partial(patch.write, cx, view), 2 * nbytes, cx.launch)
        return view

    def _shrink(self, entry: Entry) -> bool:
        """Free the memory past the end of a shortened tensor, unless a reader still has those rows."""
        readers = self.latches.readers_of(entry.name, entry.lease)
        if any(reader.views[entry.name].size > entry.view.size for reader in readers):
            return False
        if entry.capacity < entry.lease.capacity:
            entry.device.memory.shrink(entry.lease, entry.view.nbytes)
        return True


def _names_of(commit: Commit) -> frozenset[str]:
    return frozenset([*(entry.name for entry in commit.entries), *commit.deletes])
