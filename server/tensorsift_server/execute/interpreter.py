"""One run of a plan on one device. Its methods run on the device's workers, or inline if the work is tiny."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorsift import Error, InvalidArgument, ResourceExhausted
from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import CachingAllocator, Lease, size_class
from tensorsift_server.device.device import Device
from tensorsift_server.errors import prefixed
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.transfer import moved
from tensorsift_server.ir.context import Context, Scan
from tensorsift_server.ir.dtypes import array_of, bytes_of
from tensorsift_server.ir.literals import fit_into
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.types import is_known, max_bytes
from tensorsift_server.ir.values import Fused, Patch, Regions, Value, as_view
from tensorsift_server.plan.inference import infer_types
from tensorsift_server.plan.program import Node, Write
from tensorsift_server.plan.steps import Plan, Step
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.store import Change


class Outcome(NamedTuple):
    """What running a plan produces."""

    outputs: list[View | Regions]
    #: The writes, which are not committed yet.
    changes: list[Change]
    device: Device
    #: Whether the outputs are dense copies in host memory. Otherwise they are on `device`, and may share
    #: buffers with stored tensors.
    is_detached: bool


def host_values(plan: Plan, inputs: Mapping[int, View], host: CachingAllocator) -> dict[int, View]:
    """The call's inputs and the program's constants, with each literal in every dtype that it is used as."""
    values = dict(inputs)
    for slot, (declared, data, _) in plan.program.constants.items():
        values[slot] = host.empty(*declared)  # type: ignore[arg-type]
        bytes_of(values[slot]).data[:] = data  # type: ignore[assignment]
    for source, slot, dtype, node, field, is_guess in plan.conversions:
        if source in values:
            values[slot] = host.empty(dtype, values[source].shape)
            try:
                fit_into(array_of(values[source]), array_of(values[slot]), is_guess)
            except Error as error:
                raise node.locate(prefixed(error, field)) from None
    return values


def check_fits(nbytes: int, node: Node | None, device: Device) -> None:
    """Even as a view, a tensor larger than the whole budget would take unbounded time to read."""
    if nbytes > device.memory.limit:
        assert node
        sizes = f"{nbytes:,} bytes, and the whole budget of {device.name} is {device.memory.limit:,}"
        message = f"its result has {sizes}, so it can never fit; ask for less"
        raise node.locate(ResourceExhausted("MEMORY_FULL", message))


class Interpreter:
    #: Set once `advance` has returned None.
    outcome: Outcome

    def __init__(
        self, call: Call, plan: Plan, snapshot: Mapping[str, Entry], device: Device, host: Device
    ) -> None:
        self.cx = Context(device.backend, device.memory, host.memory)
        self._call, self._plan, self._snapshot, self._device, self._host = call, plan, snapshot, device, host
        self._steps = iter(plan.steps)
        #: Slots on the device, and those still on the host or on another device.
        self._values: dict[int, Any] = {}
        self._away: dict[int, tuple[View, Device]] = {}
        self._started = False

    def advance(self) -> Scan | None:
        """Run to the end, or to a scan of a stored table, which the caller runs before calling again."""
        cx = self.cx
        if not self._started:
            self._start()
        for step in self._steps:
            try:
                self._take(step)
            except Error as error:
                raise step.node.locate(error) from None
            for slot in step.frees:
                self._values.pop(slot, None)
                self._away.pop(slot, None)
            if cx.scans:
                return cx.scans.pop()
        self._finish()
        return None

    def clear(self) -> None:
        """Let go of every value now, rather than when an error's traceback is collected."""
        self._values.clear()
        self._away.clear()
        self.cx.target = None

    def _start(self) -> None:
        self._started = True
        inputs, self._call.inputs = self._call.inputs, []
        on_host = host_values(self._plan, dict(enumerate(inputs)), self._host.memory)
        if self._device is self._host:
            self._values = on_host
        else:
            self._away = {slot: (view, self._host) for slot, view in on_host.items()}
        for name, slot in self._plan.program.stored.items():
            entry = self._snapshot[name]
            if entry.device is self._device:
                self._values[slot] = entry.view
            else:
                self._away[slot] = entry.view, entry.device

    def _value(self, slot: int) -> Any:
        if slot not in self._values:
            self._values[slot] = moved(self.cx, *self._away[slot], self._device, self._host)
        return self._values[slot]

    def _on_host(self, slot: int) -> Any:
        return array_of(self._away[slot][0] if slot in self._away else self._values[slot])

    def _take(self, step: Step) -> None:
        node, cx = step.node, self.cx
        cx.launch.check()
        operands = self._unread_operands(step)
        if step.exact:
            cx.types = step.types
        else:
            planned = [
                one if node.roles[at] is Role.COMPARAND and at in step.numbers else operands[at]
                for at, one in enumerate(step.given)
            ]
            cx.types = infer_types(node, planned)
            for one in cx.types:
                if is_known(one.shape) and not step.fused_into:
                    check_fits(max_bytes(one), node, self._device)
        results = self._results(step, operands)
        if node.op.results == 1:
            self._values[node.outputs[0]] = results
        else:
            self._values.update(zip(node.outputs, results, strict=True))

    def _unread_operands(self, step: Step) -> list[Any]:
        """Each operand as it is, wherever it is, and numbers as numbers."""
        values, away = self._values, self._away
        operands: list[Any] = [
            None if slot is None else values[slot] if slot in values else away[slot][0]
            for slot in step.operands
        ]
        for at in step.numbers:
            slot: Any = step.operands[at]
            if isinstance(step.given[at], int):
                operands[at] = step.given[at]
            elif slot in self._plan.on_host:
                operands[at] = self._on_host(slot).item()
            else:
                operands[at] = self.cx.item(as_view(self.cx, operands[at]))
        return operands

    def _read(self, step: Step, operands: list[Any], positions: range) -> None:
        """Make views on the device of the operands at these positions."""
        for at in positions:
            slot, kind = step.operands[at], type(operands[at])
            if slot is None or step.node.roles[at] is Role.SHAPE:
                continue
            # Its slot may have moved here since the operand was listed.
            if kind in (Regions, Patch) or (kind is View and operands[at] is not self._values.get(slot)):
                operands[at] = as_view(self.cx, self._value(slot))

    def _results(self, step: Step, operands: list[Any]) -> Any:
        op, message, cx = step.node.op, step.node.message, self.cx
        first: Any = step.operands[0]
        if step.try_patch and op.as_patch:
            self._read(step, operands, range(1, len(operands)))
            if patch := op.as_patch(message, cx, self._value(first), *operands[1:]):
                return patch
        if step.try_view and op.as_view:
            others = [
                operands[at] if slot is None or at in step.numbers else self._on_host(slot)
                for at, slot in enumerate(step.operands[1:], 1)
            ]
            if view := op.as_view(message, cx.types[0], as_view(cx, self._value(first)), *others):
                return view
        self._read(step, operands, range(len(operands)))
        if step.fused_into:
            return Fused(*cx.types[0], message, operands)  # type: ignore[call-arg]
        cx.wanted, cx.scans = step.wanted, [] if step.shares_scan else None
        for at in step.overwritable:
            if operands[at].is_dense and operands[at].shape == cx.types[0].shape:
                cx.target = operands[at]
                break
        results = op.run(message, cx, *operands)
        cx.target = None
        return results

    def _finish(self) -> None:
        program, reply = self._plan.program, self._call.reply
        taken: set[object] = {entry.lease for entry in self._snapshot.values()}
        changes = [self._change(write, taken) for write in program.writes]
        values = [self._values.get(slot) or self._away[slot][0] for slot in program.outputs]
        reply_bytes = reply.size(values, program, self._call.describe)
        outputs: list[View | Regions]
        if is_detached := reply_bytes <= reply.max_bytes:
            outputs = [self._host_copy(slot, taken) for slot in program.outputs]
        elif reply.is_streamed:
            values = [self._value(slot) for slot in program.outputs]
            outputs = [as_view(self.cx, value) if isinstance(value, Patch) else value for value in values]
        else:
            raise InvalidArgument(
                "REPLY_TOO_LARGE",
                f"the reply needs {reply_bytes:,} bytes, and one message holds {reply.max_bytes:,}; "
                "use RunStream. Nothing was written",
            )
        if memory := reply.memory(reply_bytes, values):  # After the commit it would be too late to refuse.
            self._call.request.charge(memory)
        self.outcome = Outcome(outputs, changes, self._device, is_detached)
        self.clear()

    def _change(self, write: Write, taken: set[object]) -> Change:
        """`taken` has the buffers that some name already owns."""
        cx, old = self.cx, self._snapshot.get(write.name)
        # A tensor stays where it is, unless the caller names a device.
        stays = old is not None and not self._call.device and not old.device.fault
        home = old.device if old and stays else self._device
        value: Value = self._value(write.slot)
        if old and write.name in self._plan.patched:
            if isinstance(value, View) and value.buffer is old.lease:
                value = dataclasses.replace(Patch.unchanged(cx, old.view), shape=value.shape)
            if isinstance(value, Patch) and value.base.buffer is old.lease:
                return Change(write.name, value, old.device, self._call.expiry_of(write), old)
        view = as_view(cx, value)
        if home is not self._device:
            view = moved(cx, cx.dense(view), self._device, home, self._host)
        elif view.buffer in taken or not _fills_its_lease(view):
            view = cx.copy(view)
        taken.add(view.buffer)
        return Change(write.name, view, home, self._call.expiry_of(write), old)

    def _host_copy(self, slot: int, taken: set[object]) -> View:
        """An output that no later commit can change."""
        cx = self.cx
        if view := self._values.get(slot):
            source = self._device
            if type(view) is not View or not view.is_dense:
                view = cx.dense(as_view(cx, view))
        else:
            view, source = self._away[slot]
        if source is not self._host:
            return moved(cx, view, source, self._host, self._host)
        if view.buffer not in taken:
            return view
        copy = self._host.memory.empty(view.dtype, view.shape)
        bytes_of(copy)[:] = bytes_of(view)
        return copy


def _fills_its_lease(view: View) -> bool:
    lease = view.buffer
    assert isinstance(lease, Lease)
    return view.is_dense and view.offset == 0 and lease.capacity <= size_class(view.nbytes)
