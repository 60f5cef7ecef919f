"""The store: serialisable reads and atomic commits of named tensors.

A writing call holds *locks* on its names from its snapshot to its commit, so writers run one after another.
A read-only call holds only shared *latches*. A commit takes a latch exclusively just while it changes a
buffer or a derived structure in place, so readers do not wait for its sync.

A commit takes effect at its sync, and is acknowledged whatever happens next. If updating memory then fails,
the commit stays *pending*: calls that use its names are refused until a retry succeeds.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Set
from typing import NamedTuple, cast

from tensorsift import Unavailable
from tensorsift_kernels import counters
from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import CachingAllocator, Lease
from tensorsift_server.device.device import Device, to_completion
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.errors import quoted
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.values import Patch
from tensorsift_server.plan.program import Expiry, ReadWriteSet
from tensorsift_server.store.catalogue import Catalogue
from tensorsift_server.store.derived import DerivedStructure
from tensorsift_server.store.derived_registry import DerivedRegistry
from tensorsift_server.store.entry import Entry, new_entry
from tensorsift_server.store.journal import Commit, Journal, Step
from tensorsift_server.store.locks import Claim, NameLocks
from tensorsift_server.store.pins import Pins
from tensorsift_server.telemetry.trace import TRACE

log = logging.getLogger(__name__)

#: A tensor that must be copied to grow gets a quarter to spare, so appends take amortised constant time.
SPARE_DIVISOR = 4
EXPIRED_AT_ONCE = 1024  # The most expired tensors that one `maintain` deletes.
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
        self.pins = Pins()
        self._host = host
        self._locks = NameLocks()
        self._latches = NameLocks()
        self._derived = DerivedRegistry(host)
        self._prepared: dict[str, Commit] = {}
        #: The remaining steps of each pending commit, by its names.
        self._pending: dict[frozenset[str], list[Step]] = {}

    async def lock(self, read_write_set: ReadWriteSet) -> Callable[[], None]:
        """Lock these names, or if none is written, latch them. Returns the function that releases them.

        Until then, no other call changes their buffers. Entries that the holder looks up without an await in
        between are one snapshot.
        """
        read, written = read_write_set
        locks = self._locks if written else self._latches
        claims = [(name, name in written) for name in sorted(read | written)]
        await locks.acquire(claims)
        if self._pending and (pending := self.pending_names() & (read | written)):
            locks.release(claims)
            raise pending_error(min(pending))
        return functools.partial(locks.release, claims)

    @contextlib.asynccontextmanager
    async def read(self, name: str) -> AsyncIterator[Entry]:
        """Yield the name's current entry, whose buffer does not change until the block ends."""
        release = await self.lock(ReadWriteSet(frozenset([name]), frozenset()))
        try:
            yield self.catalogue.get(name)
        finally:
            release()

    @contextlib.asynccontextmanager
    async def lock_exclusive(self, names: Iterable[str]) -> AsyncIterator[None]:
        """Lock these names for writing, until the block ends."""
        release = await self.lock(ReadWriteSet(frozenset(), frozenset(names)))
        try:
            yield
        finally:
            release()

    def pending_names(self) -> Set[str]:
        """The names whose last commit is recorded, but not yet applied in memory."""
        return frozenset().union(*self._pending)

    def new_entry(
        self, name: str, view: View, device: Device, etag: str, expires: float | None, damage: str = ""
    ) -> Entry:
        return new_entry(self._host, name, view, device, etag, expires, damage)

    async def prepare(self, changes: Iterable[Change]) -> tuple[list[Entry], dict[str, Patch]]:
        """Reserve all the memory that a commit needs, and return its entries and patches, not yet visible."""
        entries, patches = [], {}
        for name, value, device, expiry, old in changes:
            if isinstance(value, Patch):
                assert old
                patches[name] = value
                value = await self._make_room(old, value)
            expires = expiry.unix_time() if expiry else old.expires if old else None
            # Etags are random, so that none repeats after a restart or reveals another caller's writes.
            entries.append(self.new_entry(name, value, device, secrets.token_hex(12), expires))
        return entries, patches

    async def commit(self, commit: Commit) -> None:
        """Record and apply a commit, under `lock`. Once begun, cancelling the caller does not stop it."""
        if commit.patches or self.journal.durable:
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
        """Give `entry` a structure that was computed from it, in place of any other of that kind.

        Returns False, and does nothing, unless the entry is still its name's current version and no commit
        has begun to change its buffer. The builder needs a lock or a pin only while it reads the tensor.
        """
        name = entry.name
        is_changing = self._latches.is_exclusive(name) or name in self.pending_names()
        if is_changing or self.catalogue.find(name) is not entry:
            return False
        self._derived.attach(entry, structure)
        return True

    def drop_derived(self, device: Device) -> int:
        """Drop all of a device's derived structures, and return the bytes of its budget that they took.

        The memory of a structure that a running call is using returns once that call has finished with it.
        """
        return self._derived.drop_device(device)

    async def restore(self, pool: DevicePool) -> None:
        """Load what the journal recorded before this process started."""
        for entry in await self.journal.restore(pool, self.read):
            self.catalogue.publish(entry)

    async def maintain(self) -> None:
        """Retry pending commits, maintain the journal, and delete expired tensors."""
        for pending_commit in list(self._pending.items()):
            await self._run_steps(*pending_commit)
        await self.journal.maintain()
        pending = self.pending_names()
        if names := [name for name in self.catalogue.expired() if name not in pending][:EXPIRED_AT_ONCE]:
            async with self.lock_exclusive(names):
                await self.commit(
                    Commit([], {}, [name for name in names if not self.catalogue.find(name)], None)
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
        entries = {entry.name: entry for entry in commit.entries}
        latched = in_place = sorted(
            name
            for name, patch in commit.patches.items()
            if patch.values.size and entries[name].view.buffer is patch.base.buffer
        )
        derived = self._derived
        if derived.owners:  # Structures change in place, even where the tensor was copied.
            latched = sorted(derived.names_to_update(commit.patches).union(in_place))
        async with self._latch_exclusive(latched):
            for name in in_place:
                try:
                    entries[name] = await self._apply(entries[name], commit.patches[name])
                except Exception:
                    if not entries[name].device.fault:  # A failed device's tensors are never read again.
                        raise
            if derived.owners:
                for name in latched:
                    await derived.update(entries[name], commit.patches[name])
                # Nothing awaits from here on, so no structure can be attached to a replaced version.
                derived.hand_over(entries.values(), commit.patches)
                derived.drop(commit.deletes)
            for entry in entries.values():
                self.catalogue.publish(entry)
            for name in commit.deletes:
                self.catalogue.remove(name)

    async def _make_room(self, old: Entry, patch: Patch) -> View:
        """Return the new version's view: of the same buffer, to be patched later, or of a patched copy."""
        lease, nbytes = old.lease, patch.size * patch.dtype.size
        fits = nbytes <= lease.capacity
        if not fits and lease not in self.pins:
            async with self._latch_exclusive([old.name]):
                fits = lease not in self.pins and old.device.memory.grow(lease, nbytes)
        if fits and not (patch.values.size and lease in self.pins):
            counters.count("commit.append_in_place", patch.size > old.view.size)
            return View(lease, patch.dtype, patch.shape)
        return await self._copy_patched(old.device, patch, 0 if fits else nbytes // SPARE_DIVISOR)

    async def _apply(self, entry: Entry, patch: Patch) -> Entry:
        """Patch the entry's buffer, or a copy if it is pinned, and return the entry to publish."""
        device = entry.device
        if entry.lease in self.pins:  # A download has pinned it since `prepare`.
            with contextlib.suppress(Exception):  # With no memory or kernel for a copy, revoke the pin.
                copy = await self._copy_patched(device, patch, 0)
                return dataclasses.replace(entry, view=copy, capacity=cast(Lease, copy.buffer).capacity)
            self.pins.revoke(entry.lease)
        counters.count("commit.in_place")
        cx = Context(device.backend, device.memory, self._host)
        await device.run(functools.partial(patch.apply, cx, entry.view), patch.values.nbytes)
        return entry

    async def _copy_patched(self, device: Device, patch: Patch, spare: int) -> View:
        nbytes = patch.size * patch.dtype.size
        lease = device.memory.lease(nbytes + (spare if 2 * (nbytes + spare) < device.memory.room() else 0))
        view, cx = View(lease, patch.dtype, patch.shape), Context(device.backend, device.memory, self._host)
        await device.run(functools.partial(patch.write, cx, view), 2 * nbytes, cx.launch)
        return view

    @contextlib.asynccontextmanager
    async def _latch_exclusive(self, names: list[str]) -> AsyncIterator[None]:
        """Wait for the running readers of these sorted names, and block new ones."""
        claims: list[Claim] = [(name, True) for name in names]
        await self._latches.acquire(claims)
        try:
            yield
        finally:
            self._latches.release(claims)


def _names_of(commit: Commit) -> frozenset[str]:
    return frozenset([*(entry.name for entry in commit.entries), *commit.deletes])
