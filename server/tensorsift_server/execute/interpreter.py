"""Runs the steps of a plan on one device. Its methods run on a worker thread, or inline for tiny work."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

from tensorsift import Error, ResourceExhausted
from tensorsift_kernels import counters
from tensorsift_kernels.launch import Allocator
from tensorsift_kernels.view import Buffer, DType, Shape, View
from tensorsift_server.device.allocator import Lease, size_class
from tensorsift_server.device.device import Device
from tensorsift_server.device.scheduler import EXPRESS_BYTES
from tensorsift_server.errors import prefixed
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.search import Search, search_together
from tensorsift_server.execute.transfer import copy_between
from tensorsift_server.ir.context import NO_IMAGES, Context, Results
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.ir.dtypes import array_of, bytes_of
from tensorsift_server.ir.literals import fit_into
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.overlay import Overlay
from tensorsift_server.ir.patch import PatchSize, to_patch
from tensorsift_server.ir.search_shadow import SearchShadow
from tensorsift_server.ir.selection import Selection
from tensorsift_server.ir.types import MAX_BYTES, Type, is_known, max_bytes
from tensorsift_server.ir.values import Fused, Regions, Value, as_view, layout_of
from tensorsift_server.plan import parking, traffic
from tensorsift_server.plan.inference import infer_types
from tensorsift_server.plan.program import Node, Write
from tensorsift_server.plan.steps import Method, Plan, Step
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.latches import Reader
from tensorsift_server.store.store import Change


class Outcome(NamedTuple):
    """What running a plan produces."""

    outputs: list[Value]
    #: The writes, which are not committed yet.
    changes: list[Change]
    device: Device
    #: Whether the outputs are dense copies in host memory. Otherwise they are on `device`, and may share
    #: buffers with stored tensors.
    is_detached: bool
    #: The devices of those outputs' buffers that are not on `device`.
    remote: dict[Buffer, Device]


class Underived(NamedTuple):
    """A step must run without the derived structure that the plan's estimates assume."""

    #: What the step moves instead.
    traffic: int


class Underestimated(NamedTuple):
    """A step's result has more rows than the plan's estimates assume."""

    stage_traffic: list[int]


def host_values(plan: Plan, inputs: Mapping[int, View], host: Allocator) -> dict[int, View]:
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
    """Refuse a result larger than the whole budget. Even as a view, it would take unbounded time to read."""
    if nbytes > device.memory.limit:
        assert node
        sizes = f"{nbytes:,} bytes, and the whole budget of {device.name} is {device.memory.limit:,}"
        message = f"its result has {sizes}, so it can never fit; ask for less"
        raise node.locate(ResourceExhausted("MEMORY_FULL", message))


class Interpreter:
    """One run of a plan, which proceeds a stage at a time."""

    #: Set by the last stage.
    outcome: Outcome

    def __init__(
        self,
        call: Call,
        plan: Plan,
        snapshot: Mapping[str, Entry],
        device: Device,
        host: Device,
        reader: Reader | None,
    ) -> None:
        """Without a `reader`, the caller's locks keep the snapshot unchanged."""
        self.cx = Context(device.backend, device.memory, host.memory, reader.images if reader else NO_IMAGES)
        self._reader = reader
        self._call, self._plan, self._snapshot, self._device, self._host = call, plan, snapshot, device, host
        #: By slot: the values on the device, and those still on the host or on another device.
        self._values: dict[int, Any] = {}
        self._remote: dict[int, tuple[View, Device]] = {}
        #: The structures that it has gone without, or has found worn.
        self.lacked: list[tuple[str, type[DerivedStructure]]] = []
        #: A commit that passes this call takes the shadows from its entries, but they still serve it.
        self._shadows = {name: entry.ready(SearchShadow) for name, entry in snapshot.items() if entry.derived}
        self._stages = self._run_stages()

    def run_stage(self) -> Search | Underived | Underestimated | None:
        """Run to the end, or to a batched search. The caller runs that before the next stage.

        After either of the others, the same stage goes on, and the caller may move it to a worker that suits
        it.
        """
        return next(self._stages, None)

    def abandon(self) -> None:
        """Free every value now, rather than when an error's traceback is collected."""
        self._stages.close()
        self._values.clear()
        self._remote.clear()

    def _run_stages(self) -> Generator[Search | Underived | Underestimated, None, None]:
        self._allow_parking(False)
        self._bind_sources()
        plan, is_sliced = self._plan, self._plan.traffic > EXPRESS_BYTES or bool(self._remote)
        stored = frozenset(plan.program.stored.values())
        counted: dict[int, int] = {}
        for number, step in enumerate(plan.steps):
            may_park = number >= plan.parks_from
            if step.node.op.count_rows and (rows := self._rows_beyond_estimate(step)):
                counted[step.node.position], is_sliced = rows, True
                self._allow_parking(may_park)
                yield Underestimated(traffic.stages_given(plan, counted))
                self._allow_parking(False)
            if is_sliced:
                self._allow_parking(may_park)
                self.cx.launch.pause()
                self._allow_parking(may_park and not parking.aliases(plan, step.operands, stored))
            try:
                if step.method is Method.SEARCH:
                    yield from self._search(step, may_park)
                elif step.derives_from is not None:
                    yield from self._derive(step, step.derives_from)
                else:
                    self._assign(step, self._evaluate(step))
            except Error as error:
                raise step.node.locate(error) from None
            for slot in step.frees:
                self._values.pop(slot, None)
                self._remote.pop(slot, None)
        self._allow_parking(False)
        self.outcome = self._collect()
        self._values.clear()
        self._remote.clear()

    def _allow_parking(self, may_park: bool) -> None:
        """Say whether commits may apply during the next pause: not while a kernel is reading stored rows."""
        if self._reader:
            self._reader.may_park = may_park

    def _bind_sources(self) -> None:
        inputs, self._call.inputs = self._call.inputs, []
        on_host = host_values(self._plan, dict(enumerate(inputs)), self._host.memory)
        if self._device is self._host:
            self._values = on_host
        else:
            self._remote = {slot: (view, self._host) for slot, view in on_host.items()}
        for name, slot in self._plan.program.stored.items():
            entry = self._snapshot[name]
            if entry.device is self._device:
                self._values[slot] = entry.view
            else:
                self._remote[slot] = entry.view, entry.device

    # Steps

    def _evaluate(self, step: Step) -> Any:
        op, message, cx, method = step.node.op, step.node.message, self.cx, step.method
        operands, types = self._begin(step)
        first: Any = step.operands[0]
        if method is Method.PATCH and op.as_patch:
            self._load(step, operands, 1)
            x, size = self._on_device(first), op.patch_size(message, types, *operands)
            if size and PatchSize.of(x).plus(size).is_worthwhile(x):
                counters.count("step.patch")
                return op.as_patch(message, cx, types[0], x, *operands[1:])
        if method is Method.VIEW and (view := self._view(step, operands, types[0])):
            return view
        self._load(step, operands, 0)
        if method is Method.FUSED:
            counters.count("step.fused")
            return step.defer(cx, types[0], operands)
        reusable = None
        for at in step.overwritable:
            if operands[at].is_dense and operands[at].shape == types[0].shape:
                counters.count("step.overwrite")
                reusable = operands[at]
                break
        is_lent = step.is_final and self._call.reply.lent and self._device is self._host
        results = Results(types, step.wanted, reusable, self._empty_lent if is_lent else None)
        return op.run(message, cx, results, *operands)

    def _empty_lent(self, dtype: DType, shape: Shape) -> View:
        """Memory for an output: the caller's own, which saves a copy, unless it has lent too little."""
        assert self._call.reply.lent
        if view := self._call.reply.lent.empty(dtype, shape):
            counters.count("step.lent_output")
        return view or self.cx.empty(dtype, shape)

    def _view(self, step: Step, operands: list[Any], result: Type) -> Value | None:
        """The step's result with no data moved, if its operands allow that."""
        op, first = step.node.op, step.operands[0]
        assert op.as_view
        assert first is not None
        others = [
            operands[at] if slot is None or at in step.numbers else self._on_host(slot)
            for at, slot in enumerate(step.operands[1:], 1)
        ]
        x = self._on_device(first)
        if type(x) is Regions:
            x = x.dense(self.cx)
        view: View | Regions | None = op.as_view(step.node.message, result, layout_of(x), *others)
        if type(view) is View:
            counters.count("step.view")
            return x.viewed(view) if type(x) is Overlay else view
        if view and type(x) is View:
            counters.count("step.regions")
            return view
        return None

    def _rows_beyond_estimate(self, step: Step) -> int:
        """The rows of the step's first result if they are more than was assumed, or else 0."""
        node, assumed = step.node, traffic.assumed_rows(step)
        if not assumed or not node.op.count_rows:
            return 0
        self._allow_parking(False)
        try:
            operands, _ = self._begin(step)
            self._load(step, operands, 1)
            rows = node.op.count_rows(node.message, self.cx, *operands)
        except Error as error:
            raise node.locate(error) from None
        counters.count("step.assumed_small", rows <= assumed)
        return min(rows, MAX_BYTES) if rows > assumed else 0

    def _derive(self, step: Step, name: str) -> Iterator[Underived]:
        """Run a step by a derived structure of the stored tensor, or failing that, by the op's own `run`."""
        derivation, entry = step.node.op.derivation, self._snapshot[name]
        assert derivation
        if entry.device is self._device and (structure := entry.ready(derivation.structure)):
            operands, types = self._begin(step)
            self._load(step, operands, 0)
            results = Results(types, step.wanted)
            if result := derivation.run(step.node.message, self.cx, results, structure, *operands):
                return self._assign(step, result)
        if derivation.structure.bytes_for(entry.view, entry.device.backend):
            self._allow_parking(False)
            self.lacked.append((name, derivation.structure))
            yield Underived(traffic.without_structure(step))
        return self._assign(step, self._evaluate(step))

    def _search(self, step: Step, may_park: bool) -> Iterator[Search]:
        fusion, message, cx = step.node.op.fusion, step.node.message, self.cx
        assert fusion
        assert fusion.search
        operands, types = self._begin(step)
        self._load(step, operands, 0)
        results = Results(types, step.wanted)
        scan = fusion.search.prepare(message, cx, results, *operands)
        counters.count("step.search")
        if may_park and self._reader and any(scan.queries.buffer is e.lease for e in self._snapshot.values()):
            scan = scan._replace(queries=cx.copy(scan.queries))
        self._allow_parking(may_park)
        if (name := step.derives_from) is not None:
            shadow = self._shadows.get(name)
            is_here = self._snapshot[name].device is self._device
            if (not shadow or shadow.is_worn) and is_here and SearchShadow.would_help(cx.backend, scan):
                self.lacked.append((name, SearchShadow))
            yield Search(scan, self._reader, shadow)
        elif scan.values.size:
            search_together(cx, [Search(scan, self._reader)])
        self._allow_parking(False)
        self._assign(step, fusion.search.finish(message, cx, results, scan))

    def _begin(self, step: Step) -> tuple[list[Any], tuple[Type, ...]]:
        """The step's operands, on whichever device they are, and its results' types for their real shapes."""
        self.cx.launch.check()
        node, values, remote = step.node, self._values, self._remote
        operands: list[Any] = [
            None if slot is None else values[slot] if slot in values else remote[slot][0]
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
        if step.exact:
            return operands, step.types
        arguments = [
            planned if node.roles[at] is Role.COMPARAND and at in step.numbers else operands[at]
            for at, planned in enumerate(step.given)
        ]
        types = infer_types(node, arguments)
        for result in types:
            if is_known(result.shape) and step.method is not Method.FUSED:
                check_fits(max_bytes(result), node, self._device)
        return operands, types

    def _load(self, step: Step, operands: list[Any], start: int) -> None:
        """Replace the operands from `start` onwards with what the op takes: for most, views on the device."""
        cx, node = self.cx, step.node
        for at in range(start, len(operands)):
            slot, kind = step.operands[at], type(operands[at])
            if slot is None or node.roles[at] is Role.SHAPE:
                continue
            if kind is Fused and cx.images:
                operands[at] = self._with_images(step, operands[at])
            # The slot may have been copied to the device since `_begin` listed it.
            elif kind in (Regions, Overlay) or (
                kind is View and (cx.images or operands[at] is not self._values.get(slot))
            ):
                value = self._on_device(slot)
                is_read_later = step.method is Method.FUSED and type(value) is View
                is_read_in_part = node.op.reads_part and not at and type(value) is not Regions
                operands[at] = value if is_read_later or is_read_in_part else as_view(cx, value)

    def _with_images(self, step: Step, fused: Fused) -> Fused:
        """Copy the changed operands of a fused op, apart from a table that its reader overlays itself."""
        operands = fused.operands.copy()
        for at, operand in enumerate(operands):
            if type(operand) is View and (at or (step.method is Method.SEARCH and not operand.is_dense)):
                operands[at] = as_view(self.cx, operand)
        return fused._replace(operands=operands)

    def _assign(self, step: Step, results: Any) -> None:
        if step.node.op.results == 1:
            self._values[step.node.outputs[0]] = results
        else:
            self._values.update(zip(step.node.outputs, results, strict=True))

    def _on_device(self, slot: int) -> Any:
        if slot not in self._values:
            self._values[slot] = copy_between(self.cx, *self._remote[slot], self._device, self._host)
        return self._values[slot]

    def _on_host(self, slot: int) -> Any:
        return array_of(self._remote[slot][0] if slot in self._remote else self._values[slot])

    # Outputs and writes

    def _collect(self) -> Outcome:
        program, reply = self._plan.program, self._call.reply
        owned: set[object] = {entry.lease for entry in self._snapshot.values()}
        changes = [self._make_change(write, owned) for write in program.writes]
        values = [self._values.get(slot) or self._remote[slot][0] for slot in program.outputs]
        reply_bytes = reply.size(values, program, self._call.describe)
        remote = {}
        # Whole stored tensors are streamed however small they are, so that a backup needs no room for copies.
        is_download = reply.is_streamed and program.outputs and not program.nodes and not self._plan.on_host
        if is_detached := reply_bytes <= reply.max_bytes and not is_download:
            values = [self._detach(slot, owned) for slot in program.outputs]
        elif reply.is_streamed:
            counters.count("reply.streamed")
            remote = {view.buffer: device for view, device in self._remote.values()}
            if reply.lent:
                reply.lent.reserve(values)
        else:
            reply.check(reply_bytes, len(values))
        if memory := reply.memory(reply_bytes, values):  # After the commit it would be too late to refuse.
            self._call.request.charge(memory)
        return Outcome(values, changes, self._device, is_detached, remote)

    def _make_change(self, write: Write, owned: set[object]) -> Change:
        """Make a write's value a patch, or give it a buffer that is not among those already `owned`."""
        cx, old = self.cx, self._snapshot.get(write.name)
        # A tensor stays on its device, unless the caller names one.
        stays = old is not None and not self._call.device and not old.device.fault
        target = old.device if old and stays else self._device
        value: Value = self._on_device(write.slot)
        if old and write.name in self._plan.patched and layout_of(value).buffer is old.lease:
            assert not isinstance(value, Regions)
            return Change(
                write.name, to_patch(cx, value, old.view), old.device, self._call.expiry_of(write), old
            )
        view = as_view(cx, value)
        if target is not self._device:
            view = copy_between(cx, cx.dense(view), self._device, target, self._host)
        elif view.buffer in owned or not _fills_its_lease(view):
            view = cx.copy(view)
        owned.add(view.buffer)
        return Change(write.name, view, target, self._call.expiry_of(write), old)

    def _detach(self, slot: int, owned: set[object]) -> View:
        """An output as a dense view in host memory, which no later commit can change."""
        cx = self.cx
        if view := self._values.get(slot):
            source = self._device
            if type(view) is not View or not view.is_dense:
                view = cx.dense(as_view(cx, view))
        else:
            view, source = self._remote[slot]
        if source is not self._host:
            return copy_between(cx, view, source, self._host, self._host)
        if view.buffer not in owned:
            return view
        copy = self._host.memory.empty(view.dtype, view.shape)
        bytes_of(copy)[:] = bytes_of(view)
        if images := cx.images.get(view.buffer):
            images.restore(Selection(view), bytes_of(copy))
        return copy


def _fills_its_lease(view: View) -> bool:
    lease = view.buffer
    assert isinstance(lease, Lease)
    return view.is_dense and view.offset == 0 and lease.capacity <= size_class(view.nbytes)
