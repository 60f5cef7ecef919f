"""One call's transaction on the store: its locks, snapshot, receipt and commit."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeAlias

from tensorsift import AlreadyApplied, Conflict, InvalidArgument
from tensorsift.v1 import service_pb2
from tensorsift_kernels.view import View
from tensorsift_server.device.device import Device
from tensorsift_server.device.scheduler import EXPRESS, EXPRESS_BYTES, class_of
from tensorsift_server.errors import quoted
from tensorsift_server.execute.call import Call, Result
from tensorsift_server.execute.interpreter import Outcome
from tensorsift_server.execute.request import Request
from tensorsift_server.ir.patch import Patch
from tensorsift_server.ir.values import layout_of
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.journal import Commit, Receipt, Step
from tensorsift_server.store.latches import Reader
from tensorsift_server.store.store import Store

_DIGEST_BYTES = 16
#: Refuses a call's new entries or its deletes, or else gives the context in which they are committed.
Guard: TypeAlias = Callable[[Call, list[Entry]], contextlib.AbstractContextManager[None]]


class Transaction:
    """Keeps a call serialisable. Not thread-safe: use it from the event loop.

    The order is `lock`, `take_snapshot`, `commit` if the call writes, and `unlock`. `run` takes all those
    steps around a function that computes the result and commits.
    """

    __slots__ = ("_guard", "_job_class", "_receipt_key", "_store", "_unlock", "call", "reader", "snapshot")

    def __init__(self, store: Store, call: Call, guard: Guard | None = None) -> None:
        self.call, self._guard = call, None if call.is_trusted else guard
        #: The entries that the call reads or replaces.
        self.snapshot: dict[str, Entry] = {}
        #: Keeps the snapshot of a call that only reads, in place of locks.
        self.reader: Reader | None = None
        self._store, self._job_class = store, EXPRESS
        self._receipt_key = receipt_key(call.request, call.request_id) if call.has_receipt else b""

    async def run(self, perform: Callable[[Transaction], Awaitable[Result | None]], host: Device) -> Result:
        """Await `perform` on a snapshot, under the locks. A retry gets its recorded reply instead.

        `perform` gives None if `may_hold` told it to, and is then awaited again on a later snapshot.
        """
        call, store, trace = self.call, self._store, self.call.request.trace
        while True:
            trace.enter("locks")
            await self.lock()
            try:
                trace.enter("plan")
                # A retry locks the same names as its original, so the original has finished by now.
                if self._receipt_key and (receipt := await store.journal.find_receipt(self._receipt_key)):
                    return Result(self._recorded_reply(receipt), [], host)
                snapshot = self.take_snapshot()
                count = store.catalogue.count(call.request.grant.prefix) if call.describe else 0
                if result := await perform(self):
                    if call.describe:
                        result.response.reads.extend(snapshot[name].info() for name in call.program.stored)
                        result.response.tensor_count = count
                    trace.enter("send")
                    return result
                del snapshot
            finally:
                self.unlock()

    def may_hold(self, traffic: int) -> bool:
        """Whether the call may hold commits up for this much work, or must first let a waiting one apply."""
        if traffic <= EXPRESS_BYTES or not self.reader:
            return True
        self._job_class = class_of(traffic)
        return self._store.latches.may_continue(self.reader, self._job_class)

    @contextlib.asynccontextmanager
    async def read_only_snapshot(self) -> AsyncIterator[dict[str, Entry]]:
        """Yield a snapshot for a call that will not be run. It takes no locks."""
        await self._open_reader(self.call.read_write_set.read)
        try:
            yield self.take_snapshot()
        finally:
            self.unlock()

    async def lock(self) -> None:
        read, written = read_write_set = self.call.read_write_set
        if written:
            self._unlock = await self._store.lock(read_write_set)
        else:
            await self._open_reader(read)

    async def _open_reader(self, names: frozenset[str]) -> None:
        self.reader = await self._store.open_reader(names, self._job_class)
        self._unlock = self.reader.close

    def unlock(self) -> None:
        self.snapshot = {}  # A replaced tensor is freed now, whoever keeps this object.
        self._unlock()

    def take_snapshot(self) -> dict[str, Entry]:
        """Look up the call's names, and check its preconditions: etags, `create_only` and existence."""
        catalogue, program = self._store.catalogue, self.call.program
        for name, etag in self.call.etags.items():
            entry = catalogue.find(name)
            if entry is None or entry.etag != etag:
                now = f"its etag is now {entry.etag}" if entry else "it no longer exists"
                raise Conflict("STALE_ETAG", f"{quoted(name)} was expected at etag {quoted(etag)}, but {now}")
        snapshot = {name: self._store.check_readable(catalogue.get(name)) for name in program.stored}
        for name in program.deletes:
            catalogue.get(name)
        for write in program.writes:
            if entry := snapshot.get(write.name) or catalogue.find(write.name):
                if write.create_only:
                    raise Conflict("NAME_EXISTS", f"a tensor is already named {quoted(write.name)}")
                snapshot[write.name] = entry
        self.snapshot = snapshot
        if self.reader:
            self.reader.views = {name: entry.view for name, entry in snapshot.items()}
        return snapshot

    def make_result(self, outcome: Outcome) -> Result:
        """Wrap the engine's outputs. Any that share stored buffers get a reader, to outlive the locks."""
        response = service_pb2.RunResponse(device=outcome.device.name)
        for name in self.call.program.stored:
            response.etags[name] = self.snapshot[name].etag
        if outcome.is_detached:
            return Result(response, outcome.outputs, outcome.device)
        buffers = {layout_of(output).buffer for output in outcome.outputs}
        views = [(name, entry.view) for name, entry in self.snapshot.items()]
        views += [(change.name, change.value) for change in outcome.changes if isinstance(change.value, View)]
        shared = {name: view for name, view in views if view.buffer in buffers}
        reader = self._store.latches.open_parked(shared, self.reader)
        return Result(response, outcome.outputs, outcome.device, reader, outcome.remote)

    async def commit(
        self,
        entries: list[Entry],
        patches: dict[str, Patch],
        response: service_pb2.RunResponse,
        then: Step | None = None,
    ) -> None:
        """Commit what `Store.prepare` returned, with the call's deletes, notes and receipt.

        The new entries are added to `response`. `then` runs once they are published.
        """
        call, key = self.call, self._receipt_key
        response.writes.extend(entry.info() for entry in entries)
        receipt = Receipt(key, _fingerprint(call) + response.SerializeToString()) if key else None
        receipt = call.make_receipt(response) if call.make_receipt else receipt
        with self._guard(call, entries) if self._guard else contextlib.nullcontext():
            await self._store.commit(
                Commit(entries, patches, call.program.deletes, receipt, call.notes, then)
            )

    def _recorded_reply(self, receipt: bytes) -> service_pb2.RunResponse:
        call = self.call
        # A receipt of format 1 has a digest of the program alone.
        reply = recorded_reply(receipt, call.request_id, _fingerprint(call), _digest(call.program.encoded))
        if call.program.outputs:
            raise AlreadyApplied(
                "ALREADY_APPLIED", "this call's writes were committed before, and its outputs were not kept"
            )
        return service_pb2.RunResponse.FromString(reply)


def receipt_key(request: Request, request_id: str) -> bytes:
    return _digest(request.grant.caller, request_id.encode())


def recorded_reply(receipt: bytes, request_id: str, *fingerprints: bytes) -> bytes:
    """The reply in a receipt, which starts with 16 bytes that a retry's fingerprint must equal."""
    if receipt[:_DIGEST_BYTES] not in fingerprints:
        raise InvalidArgument(
            "REQUEST_ID_REUSED",
            f"request id {quoted(request_id)} belongs to another program or other inputs; use a new one",
        )
    return receipt[_DIGEST_BYTES:]


def _fingerprint(call: Call) -> bytes:
    """A digest of what a retry must repeat. Inputs are matched by name, so their order does not matter."""
    return _digest(call.program.encoded, *sorted(call.digests))


def _digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(
        b"".join(len(part).to_bytes(8) + part for part in parts), digest_size=_DIGEST_BYTES
    ).digest()
