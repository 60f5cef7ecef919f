"""Serialisable calls over the catalogue.

There are two sets of locks. A writing call holds *locks* on its names from its snapshot to its commit, so
writers take turns. A pure reader holds only *gates*, which a commit closes just while it changes a buffer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import NamedTuple

from tensorsift._errors import ResourceExhausted, Unavailable
from tensorsift_kernels.view import View
from tensorsift_server.ops.core.context import Context
from tensorsift_server.ops.core.virtual import Patch
from tensorsift_server.plan.program import Footprint
from tensorsift_server.pool.device import Device, to_completion
from tensorsift_server.pool.memory import Arena
from tensorsift_server.pool.trace import TRACE
from tensorsift_server.store.catalogue import Catalogue
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.journal import Commit, Journal
from tensorsift_server.store.locks import Claim, NameLocks
from tensorsift_server.store.pins import Pins

ENTRY_BYTES = 1024  # An entry's objects and its places in the catalogue, apart from its name.
SPARE_SHARE = 4  # A table that must be copied to grow gets a quarter more, so appends take amortised time.
EXPIRED_AT_ONCE = 1024


def entry_bytes(name: str) -> int:
    return ENTRY_BYTES + 4 * len(name)


class Change(NamedTuple):
    """A write, as execution leaves it."""

    name: str
    #: A dense view at the start of a lease of its own, or a patch of `old`.
    value: View | Patch
    device: Device
    #: Seconds. None keeps the expiry of `old`, and 0 clears it.
    ttl: float | None
    old: Entry | None


class Store:
    """For the event loop's thread alone."""

    def __init__(self, journal: Journal, host: Arena) -> None:
        self.catalogue = Catalogue()
        self.journal = journal
        self.pins = Pins()
        self._host = host
        self._locks = NameLocks()
        self._gates = NameLocks()
        self._staged: dict[str, Commit] = {}

    async def hold(self, footprint: Footprint) -> Callable[[], None]:
        """Keep the buffers of these names still, until the returned function is called.

        Entries that the holder then looks up without an await in between are one snapshot.
        """
        read, written = footprint
        locks = self._locks if written else self._gates
        claims = [(name, name in written) for name in sorted(read | written)]
        await locks.acquire(claims)
        return functools.partial(locks.release, claims)

    def new_entry(
        self, name: str, view: View, device: Device, etag: str, expires: float | None, damage: str = ""
    ) -> Entry:
        return Entry(name, view, device, etag, expires, self._host.charge(entry_bytes(name)), damage)

    async def prepare(self, changes: Iterable[Change]) -> tuple[list[Entry], dict[str, Patch]]:
        """Reserve all the memory that a commit needs. Nothing that a caller can see changes."""
        entries, patches = [], {}
        for name, value, device, ttl, old in changes:
            if isinstance(value, Patch):
                assert old
                patches[name] = value
                value = await self._room_for(old, value)
            expires = (old.expires if old else None) if ttl is None else time.time() + ttl if ttl else None
            # Random, so that no restart can repeat one, and none tells of another caller's writes.
            entries.append(self.new_entry(name, value, device, secrets.token_hex(12), expires))
        return entries, patches

    async def commit(self, commit: Commit) -> None:
        """Record and apply it, under `hold`. Once it has begun, cancelling the caller does not stop it."""
        if commit.patches or self.journal.durable:
            await to_completion(self._commit(commit))
        else:  # Nothing in it will wait, so it needs no task of its own.
            await self._commit(commit)

    async def stage(self, transaction: str, commit: Commit) -> None:
        """The first phase of `commit`. The caller keeps its `hold` until `settle` has returned."""
        self._staged[transaction] = commit
        await to_completion(self.journal.stage(transaction, commit))

    async def settle(self, transaction: str, keep: bool) -> None:
        """The second phase: apply the commit, or forget it, as is due also after `stage` has raised.

        If this raises, call it again, but never twice at once. What an earlier process staged is settled
        before `journal.restore`.
        """
        await to_completion(self._settle(transaction, keep))

    async def tidy(self) -> None:
        """Free what has expired."""
        await self.journal.tidy()
        if names := self.catalogue.expired()[:EXPIRED_AT_ONCE]:
            release = await self.hold(Footprint(frozenset(), frozenset(names)))
            try:
                await self.commit(
                    Commit([], {}, [name for name in names if not self.catalogue.find(name)], None)
                )
            finally:
                release()

    async def _commit(self, commit: Commit) -> None:
        trace = TRACE.get()
        if self.journal.durable:
            trace.enter("sync")
        await self.journal.record(commit)
        trace.enter("commit")
        await self._publish(commit)

    async def _settle(self, transaction: str, keep: bool) -> None:
        await self.journal.settle(transaction, keep)
        if (commit := self._staged.pop(transaction, None)) and keep:
            await self._publish(commit)

    async def _publish(self, commit: Commit) -> None:
        entries = {entry.name: entry for entry in commit.entries}
        pending = sorted(
            name
            for name, patch in commit.patches.items()
            if patch.values.size and entries[name].view.buffer is patch.base.buffer
        )
        async with self._closed(pending):
            for name in pending:
                with contextlib.suppress(Unavailable):  # The device has failed, and its tensors with it.
                    entries[name] = await self._apply(entries[name], commit.patches[name])
            for entry in entries.values():
                self.catalogue.publish(entry)
            for name in commit.deletes:
                self.catalogue.remove(name)

    async def _room_for(self, old: Entry, patch: Patch) -> View:
        """The new version's view: of the same buffer, to be patched later, or of a patched copy."""
        lease, nbytes = old.lease, patch.size * patch.element.size
        fits = nbytes <= lease.capacity
        if not fits and lease not in self.pins:
            async with self._closed([old.name]):
                fits = lease not in self.pins and old.device.memory.grow(lease, nbytes)
        if fits and not (patch.values.size and lease in self.pins):
            return View(lease, patch.element, patch.shape)
        return await self._patched_copy(old.device, patch, 0 if fits else nbytes // SPARE_SHARE)

    async def _apply(self, entry: Entry, patch: Patch) -> Entry:
        device = entry.device
        if entry.lease in self.pins:  # By a download that began after `prepare`.
            with contextlib.suppress(ResourceExhausted):
                return dataclasses.replace(entry, view=await self._patched_copy(device, patch, 0))
            self.pins.revoke(entry.lease)
        cx = Context(device.backend, device.memory, self._host)
        await device.run(functools.partial(patch.apply, cx, entry.view), patch.values.nbytes)
        return entry

    async def _patched_copy(self, device: Device, patch: Patch, spare: int) -> View:
        nbytes = patch.size * patch.element.size
        lease = device.memory.lease(nbytes + (spare if 2 * (nbytes + spare) < device.memory.room() else 0))
        view, cx = View(lease, patch.element, patch.shape), Context(device.backend, device.memory, self._host)
        await device.run(functools.partial(patch.write, cx, view), 2 * nbytes, cx.launch)
        return view

    @contextlib.asynccontextmanager
    async def _closed(self, names: list[str]) -> AsyncIterator[None]:
        """Wait for the running readers of these sorted names, and keep new ones out."""
        claims: list[Claim] = [(name, True) for name in names]
        await self._gates.acquire(claims)
        try:
            yield
        finally:
            self._gates.release(claims)
