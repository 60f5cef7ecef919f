"""The one path that every call takes."""

from __future__ import annotations

import asyncio
import contextvars
import hashlib
from collections.abc import Callable, Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from tensorsift import AlreadyApplied, Conflict, DataLoss, InvalidArgument, Unavailable
from tensorsift.v1 import service_pb2
from tensorsift_kernels.backend import DeviceError
from tensorsift_kernels.view import Buffer, View
from tensorsift_server.device.allocator import size_class
from tensorsift_server.device.device import INLINE_BYTES, Device, to_completion
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.errors import quoted
from tensorsift_server.execute.call import Call, Result, Sink
from tensorsift_server.execute.interpreter import Interpreter, check_fits, host_values
from tensorsift_server.execute.scan_batcher import ScanBatcher
from tensorsift_server.ir.context import read_scalar
from tensorsift_server.ir.dtypes import CODE, NUMPY_DTYPE, array_of, is_integer
from tensorsift_server.ir.types import MAX_BYTES, Type
from tensorsift_server.ir.values import Patch, Regions
from tensorsift_server.plan.cache import PlanCache
from tensorsift_server.plan.explain import Report, explain
from tensorsift_server.plan.program import ReadWriteSet
from tensorsift_server.plan.steps import Plan, Source
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.journal import Commit, Receipt, Step
from tensorsift_server.store.store import Change, Store
from tensorsift_server.telemetry.trace import TRACE

_DIGEST_BYTES = 16
_Result = TypeVar("_Result")


class Executor:
    """For the event loop's thread alone."""

    def __init__(self, pool: DevicePool, store: Store, optimise: bool = True) -> None:
        self.pool = pool
        self.store = store
        self.plans = PlanCache(optimise)
        self._mergers = {device: ScanBatcher(device) for device in pool}
        self._offload_thread = ThreadPoolExecutor(1, "clerk")

    async def run(self, call: Call) -> Result:
        read_write_set, trace = call.read_write_set, TRACE.get()
        trace.enter("locks")
        release = await self.store.lock(read_write_set)
        try:
            trace.enter("plan")
            # A repeat has the names of its original, and so has waited for it.
            key = _digest(call.caller, call.request_id.encode()) if call.has_receipt else b""
            if key and (receipt := await self.store.journal.find_receipt(key)):
                return self._repeat(call, receipt)
            snapshot = self._snapshot(call, read_write_set)
            count = self.store.catalogue.count(call.prefix) if call.describe else 0
            result = await self._perform(call, snapshot, key)
            if call.describe:
                result.response.reads.extend(snapshot[name].info() for name in call.program.stored)
                result.response.tensor_count = count
            trace.enter("send")
            return result
        finally:
            release()

    async def explain(self, call: Call, absent: set[int]) -> service_pb2.ExplainResponse:
        """`absent` has the positions of the inputs that came without their bytes."""
        read, _ = call.read_write_set
        release = await self.store.lock(ReadWriteSet(read, frozenset()))
        try:
            snapshot = self._snapshot(call, call.read_write_set)
            plan = await self._plan(call, self._sources(call, snapshot, absent))
        finally:
            release()
        where, report = await self.offload(self._report, call, plan, snapshot, absent)
        memory_bytes = min(report.memory_bytes, MAX_BYTES)
        response = service_pb2.ExplainResponse(device=where, memory_bytes=memory_bytes, text=report.text)
        for slot in call.program.outputs:
            dtype, shape = plan.types[slot]
            response.outputs.add(dtype=CODE[dtype], shape=[n if isinstance(n, int) else -1 for n in shape])
        return response

    async def offload(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        """Run Python that would hold up the event loop. Jobs take turns, which bounds their scratch."""
        submitted = self._offload_thread.submit(contextvars.copy_context().run, job, *arguments)
        return await to_completion(asyncio.wrap_future(submitted), submitted.cancel)

    async def _plan(self, call: Call, sources: Mapping[int, Source]) -> Plan:
        program, plans = call.program, self.plans
        if program.is_long:
            return plans.find(program, sources) or await self.offload(plans.plan, program, sources)
        return plans.plan(program, sources)

    def streaming(self, call: Call, streamed: set[int]) -> AbstractContextManager[Mapping[int, Sink]]:
        """Spans a stream. It gives a sink for each of the `streamed` inputs that is not to be held here."""
        return nullcontext({})

    async def maintain(self) -> None:
        """To be called about once a second."""
        await self.store.maintain()

    def has_failed_device(self) -> bool:
        """Whether only a restart would bring back all of its devices and tensors."""
        return any(device.fault for device in self.pool)

    async def remote_devices(self) -> list[service_pb2.DeviceInfo]:
        """The devices that it uses in other processes."""
        return []

    def _report(
        self, call: Call, plan: Plan, snapshot: Mapping[str, Entry], absent: set[int]
    ) -> tuple[str, Report]:
        """Where the plan would run, and how."""
        device = self._place(call, plan, snapshot)
        at_hand = {slot: view for slot, view in enumerate(call.inputs) if slot not in absent}
        arrays = {
            slot: array_of(view) for slot, view in host_values(plan, at_hand, self.pool.host.memory).items()
        }
        away = [slot for name, slot in call.program.stored.items() if snapshot[name].device is not device]
        return device.name, explain(plan, device.name, arrays, away, size_class)

    async def _perform(self, call: Call, snapshot: Mapping[str, Entry], key: bytes) -> Result:
        """All that a call does while it holds its names. `key` is that of its receipt, or empty."""
        result, changes = await self._compute(call, snapshot)
        if call.program.writes or call.program.deletes:
            try:
                TRACE.get().enter("commit")
                await self._commit(call, changes, result.response, key)
            except BaseException:
                if result.pin:
                    result.pin.release()
                raise
        return result

    async def _compute(self, call: Call, snapshot: Mapping[str, Entry]) -> tuple[Result, list[Change]]:
        plan = await self._plan(call, self._sources(call, snapshot))
        device = self._place(call, plan, snapshot)
        trace = TRACE.get()
        trace.device = device.name
        trace.enter("run")
        execution = await self._execute(call, plan, snapshot, device)
        response = service_pb2.RunResponse(device=device.name)
        for name in call.program.stored:
            response.etags[name] = snapshot[name].etag
        pin = None if execution.detached else self.store.pins.take(map(_buffer_of, execution.outputs))
        return Result(response, execution.outputs, device, pin), execution.changes

    def _snapshot(self, call: Call, read_write_set: ReadWriteSet) -> dict[str, Entry]:
        """The entries that the call reads or replaces, if its guards hold."""
        catalogue, program = self.store.catalogue, call.program
        for name, etag in call.etags.items():
            entry = catalogue.find(name)
            if entry is None or entry.etag != etag:
                now = f"its etag is now {entry.etag}" if entry else "it no longer exists"
                raise Conflict("STALE_ETAG", f"{quoted(name)} was expected at etag {quoted(etag)}, but {now}")
        snapshot = {name: self._readable(catalogue.get(name)) for name in program.stored}
        for name in program.deletes:
            catalogue.get(name)
        for write in program.writes:
            if entry := snapshot.get(write.name) or catalogue.find(write.name):
                if write.create_only:
                    raise Conflict("NAME_EXISTS", f"a tensor is already named {quoted(write.name)}")
                snapshot[write.name] = entry
        return snapshot

    def _readable(self, entry: Entry) -> Entry:
        if entry.damage:
            raise DataLoss(
                "DAMAGED", f"{quoted(entry.name)} is damaged: {entry.damage}; store it again, or delete it"
            )
        if entry.device.fault:
            cause = f"{quoted(entry.name)} was on {entry.device.name}, which has failed"
            if self.store.journal.durable:
                raise Unavailable("DEVICE_LOST", f"{cause}; restart the server to load it again")
            raise DataLoss("DEVICE_LOST", f"{cause}; store it again")
        return entry

    def _sources(
        self, call: Call, snapshot: Mapping[str, Entry], absent: Container[int] = ()
    ) -> dict[int, Source]:
        program, host = call.program, self.pool.host
        const_slots, sources = program.const_slots, {}
        for slot, view in enumerate(call.inputs):
            const_value = _const_value(view, host) if slot in const_slots and slot not in absent else None
            sources[slot] = Source(Type(view.dtype, view.shape), call.literals[slot], const_value)
        for slot, (declared, data, literal) in program.constants.items():
            is_const = slot in const_slots and not declared.shape and is_integer(declared.dtype)
            const_value = np.frombuffer(data, NUMPY_DTYPE[declared.dtype]).item() if is_const else None
            sources[slot] = Source(declared, literal, const_value)
        for name, slot in program.stored.items():
            view = snapshot[name].view
            const_value = _const_value(view, snapshot[name].device) if slot in const_slots else None
            sources[slot] = Source(Type(view.dtype, view.shape), False, const_value)
        return sources

    def _place(self, call: Call, plan: Plan, snapshot: Mapping[str, Entry]) -> Device:
        """A patch is made beside its tensor. Otherwise the device with most of the bytes wins."""
        held: dict[Device, int] = {}
        if len(self.pool.devices) > 1:
            for name in plan.patched or snapshot:
                entry = snapshot[name]
                held[entry.device] = held.get(entry.device, 0) + entry.view.nbytes + 1
            if not held or (call.program.nodes and not plan.patched):
                host = self.pool.host
                held[host] = held.get(host, 0) + sum(view.nbytes for view in call.inputs)
        return self.pool.place(call.device, held)

    async def _execute(
        self, call: Call, plan: Plan, snapshot: Mapping[str, Entry], device: Device
    ) -> Interpreter:
        check_fits(*plan.largest, device)
        traffic = plan.traffic
        if any(entry.device is not device for entry in snapshot.values()):
            traffic += INLINE_BYTES + sum(snapshot[name].view.nbytes for name in call.program.stored)
        execution = Interpreter(call, plan, snapshot, device, self.pool.host)
        launch = execution.cx.launch
        device.enter(traffic)
        try:
            while scan := await device.run(execution.advance, traffic - plan.scan_traffic, launch):
                await self._mergers[device].run(scan, launch)
        except BaseException:
            execution.clear()
            raise
        finally:
            device.leave(traffic)
        return execution

    async def _commit(
        self, call: Call, changes: list[Change], response: service_pb2.RunResponse, key: bytes
    ) -> None:
        await self._record(call, *await self.store.prepare(changes), response, key)

    async def _record(
        self,
        call: Call,
        entries: list[Entry],
        patches: dict[str, Patch],
        response: service_pb2.RunResponse,
        key: bytes,
        then: Step | None = None,
    ) -> None:
        response.writes.extend(entry.info() for entry in entries)
        receipt = Receipt(key, _fingerprint(call) + response.SerializeToString()) if key else None
        await self.store.commit(Commit(entries, patches, call.program.deletes, receipt, call.notes, then))

    def _repeat(self, call: Call, receipt: bytes) -> Result:
        # A receipt of format 1 covers only the program.
        if receipt[:_DIGEST_BYTES] not in (_fingerprint(call), _digest(call.program.encoded)):
            raise InvalidArgument(
                "REQUEST_ID_REUSED",
                f"request id {quoted(call.request_id)} belongs to another program or other inputs; "
                "use a new one",
            )
        if call.program.outputs:
            raise AlreadyApplied(
                "ALREADY_APPLIED", "this call's writes were committed before, and its outputs were not kept"
            )
        return Result(service_pb2.RunResponse.FromString(receipt[_DIGEST_BYTES:]), [], self.pool.host)


def _const_value(view: View, device: Device) -> int | None:
    if view.shape or not is_integer(view.dtype):
        return None
    try:
        return int(read_scalar(device.backend, view))
    except DeviceError as failure:
        raise device.error_for(failure) from None


def _buffer_of(output: View | Regions) -> Buffer:
    return (output if isinstance(output, View) else output.source).buffer


def _fingerprint(call: Call) -> bytes:
    """What a repeat must match. Inputs go by their names, so their order does not count."""
    return _digest(call.program.encoded, *sorted(call.digests))


def _digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(
        b"".join(len(part).to_bytes(8) + part for part in parts), digest_size=_DIGEST_BYTES
    ).digest()
