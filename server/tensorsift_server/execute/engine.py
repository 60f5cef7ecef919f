"""Plans a call, chooses its device and runs it. Locks and commits belong to `Transaction`."""

import asyncio
import contextvars
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from tensorsift.v1 import service_pb2
from tensorsift_kernels.backend import DeviceError
from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import size_class
from tensorsift_server.device.device import INLINE_BYTES, Device, to_completion
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.errors import quoted
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.interpreter import (
    Interpreter,
    Outcome,
    Underestimated,
    Underived,
    check_fits,
    host_values,
)
from tensorsift_server.execute.scan_batcher import ScanBatcher
from tensorsift_server.ir.context import read_scalar
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.ir.dtypes import NUMPY_DTYPE, array_of, is_integer
from tensorsift_server.ir.types import Type
from tensorsift_server.plan.cache import PlanCache
from tensorsift_server.plan.explain import explain
from tensorsift_server.plan.memory_bound import Memory, Storage
from tensorsift_server.plan.program import Program
from tensorsift_server.plan.steps import Plan, Source
from tensorsift_server.store.derived_builder import DerivedBuilder
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.latches import Reader

_Result = TypeVar("_Result")


class Engine:
    """Runs programs on a pool of devices. Not thread-safe: use it from the event loop.

    A *snapshot* maps names to entries. While a method runs, the caller holds their locks or a `Reader`.
    """

    def __init__(self, pool: DevicePool, builder: DerivedBuilder, optimise: bool = True) -> None:
        self.pool, self.builder = pool, builder
        self.plans = PlanCache(optimise)
        self.optimise = optimise
        self._batchers = {device: ScanBatcher(device, pool.host.memory) for device in pool}
        self._offload_thread = ThreadPoolExecutor(1, "offload")

    async def plan(self, call: Call, snapshot: Mapping[str, Entry], absent: Container[int] = ()) -> Plan:
        """Find or make the call's plan. `absent` has the positions of inputs that came without their data."""
        program, plans = call.program, self.plans
        sources = self.sources(program, call.inputs, call.literals, snapshot, absent)
        if program.is_long:
            return plans.find(program, sources) or await self.offload(plans.plan, program, sources)
        return plans.plan(program, sources)

    def place(self, call: Call, plan: Plan, snapshot: Mapping[str, Entry]) -> Device:
        """Choose the device that holds the tensors to be patched, or else most of the call's bytes."""
        held: dict[Device, int] = {}
        if len(self.pool.devices) > 1:
            for name in plan.patched or snapshot:
                entry = snapshot[name]
                held[entry.device] = held.get(entry.device, 0) + entry.view.nbytes + 1
            if not held or (call.program.nodes and not plan.patched):
                host = self.pool.host
                held[host] = held.get(host, 0) + sum(view.nbytes for view in call.inputs)
        return self.pool.place(call.device, held)

    def held_traffic(self, call: Call, plan: Plan, snapshot: Mapping[str, Entry]) -> int:
        """An estimate of the most traffic of the call that a commit may have to wait for."""
        if len(self.pool.devices) == 1:
            return plan.held_traffic
        return plan.held_traffic + _transfers(call, snapshot, self.place(call, plan, snapshot))

    async def run(
        self, call: Call, plan: Plan, snapshot: Mapping[str, Entry], reader: Reader | None = None
    ) -> Outcome:
        """Place and run the call. Nothing that is stored changes. On return, the reader is running."""
        device = self.place(call, plan, snapshot)
        trace = call.request.trace
        trace.device = device.name
        trace.enter("run")
        check_fits(*plan.largest, device)
        call.reply.check(plan.known_output_bytes, len(plan.program.outputs))
        transfers = _transfers(call, snapshot, device)
        device.enter(plan.traffic + transfers)
        interpreter = Interpreter(call, plan, snapshot, device, self.pool.host, reader)
        launch = interpreter.cx.launch
        if reader:
            reader.may_park = not plan.parks_from
        try:
            stages = plan.stage_traffic
            for stage in range(len(stages)):
                extra = transfers + (INLINE_BYTES if reader and (reader.images or reader.is_parked) else 0)
                while True:
                    ended = await device.run(interpreter.run_stage, stages[stage] + extra, launch, reader)
                    if isinstance(ended, Underived):
                        extra += ended.traffic
                    elif isinstance(ended, Underestimated):
                        stages = ended.stage_traffic
                    else:
                        break
                if ended:
                    await self._batchers[device].run(ended)
                    del ended  # Free its mask before the next stage.
        except BaseException:
            interpreter.abandon()
            raise
        finally:
            device.leave(plan.traffic + transfers)
            # Only now, so that a build takes nothing from this call.
            for name, structure in interpreter.lacked:
                self.builder.request(name, structure)
        return interpreter.outcome

    def explain(
        self, call: Call, plan: Plan, snapshot: Mapping[str, Entry], absent: Container[int]
    ) -> service_pb2.ExplainResponse:
        """Describe where and how the plan would run. Any thread may call this."""
        device = self.place(call, plan, snapshot)
        present = {slot: view for slot, view in enumerate(call.inputs) if slot not in absent}
        arrays = {
            slot: array_of(view) for slot, view in host_values(plan, present, self.pool.host.memory).items()
        }
        remote = [slot for name, slot in call.program.stored.items() if snapshot[name].device is not device]
        patched = {name: snapshot[name] for name in plan.patched}
        storage = {
            name: Storage(e.lease.capacity, e.device.memory.can_grow(e.lease)) for name, e in patched.items()
        }
        structures = {
            step.node.position: _describe_structure(step.node.op.structure, snapshot[step.derives_from])
            for step in plan.steps
            if step.derives_from is not None and step.node.op.structure
        }
        report = explain(plan, device.name, arrays, Memory(size_class, remote, storage), structures)
        return report.response(plan, device.name)

    async def offload(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        """Run slow Python off the event loop. Jobs run one at a time, which bounds their scratch memory."""
        submitted = self._offload_thread.submit(contextvars.copy_context().run, job, *arguments)
        return await to_completion(asyncio.wrap_future(submitted), submitted.cancel)

    def sources(
        self,
        program: Program,
        inputs: Sequence[View],
        literals: Sequence[bool],
        snapshot: Mapping[str, Entry],
        absent: Container[int] = (),
    ) -> dict[int, Source]:
        """What planning needs to know of a call's inputs, constants and stored tensors."""
        const_slots, host, sources = program.const_slots, self.pool.host, {}
        for slot, view in enumerate(inputs):
            value = _const_value(view, host) if slot in const_slots and slot not in absent else None
            sources[slot] = Source(Type(view.dtype, view.shape), literals[slot], value)
        for slot, (declared, data, literal) in program.constants.items():
            is_const = slot in const_slots and not declared.shape and is_integer(declared.dtype)
            value = np.frombuffer(data, NUMPY_DTYPE[declared.dtype]).item() if is_const else None
            sources[slot] = Source(declared, literal, value)
        for name, slot in program.stored.items():
            view = snapshot[name].view
            value = _const_value(view, snapshot[name].device) if slot in const_slots else None
            sources[slot] = Source(Type(view.dtype, view.shape), False, value)
        return sources


def _describe_structure(kind: type[DerivedStructure], entry: Entry) -> str:
    if not kind.bytes_for(entry.view, entry.device.backend):
        return ""
    named = f"the {kind.kind} of {quoted(entry.name)}"
    return f", by {named}" if entry.ready(kind) else f", by a scan until {named} is built"


def _transfers(call: Call, snapshot: Mapping[str, Entry], device: Device) -> int:
    """An estimate of the traffic between devices, which never runs on the event loop."""
    if all(entry.device is device for entry in snapshot.values()):
        return 0
    return INLINE_BYTES + sum(snapshot[name].view.nbytes for name in call.program.stored)


def _const_value(view: View, device: Device) -> int | None:
    """The value of an integer scalar, or None for any other tensor."""
    if view.shape or not is_integer(view.dtype):
        return None
    try:
        return int(read_scalar(device.backend, view))
    except DeviceError as failure:
        raise device.error_for(failure) from None
