"""A program's compiled plan, and the cache of them.

If each of its ops is replayable, a plan records a *layout* for inputs of given lengths: its native calls,
with every address filled in. A later run then only copies the inputs and makes those calls.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import cachetools

from tensorsift import Error
from tensorsift.v1 import service_pb2
from tensorsift_kernels import counters
from tensorsift_kernels.cpu.runtime.recording import Recording
from tensorsift_kernels.view import DType, Shape, View
from tensorsift_server.execute.compiled.launch import MAX_TRAFFIC, TYPING_BYTES, TYPINGS, StepLaunch
from tensorsift_server.execute.compiled.scratch import GiveUp, Scratch
from tensorsift_server.execute.compiled.signature import InputType, shapes_of
from tensorsift_server.execute.engine import Engine
from tensorsift_server.execute.interpreter import host_values
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.derived import DerivedStructure
from tensorsift_server.plan.program import Program
from tensorsift_server.plan.steps import Method, Plan, Step
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.store import Store

MAX_OUTPUT_BYTES = 768 << 10  # With its shapes and etags, such a reply fits a pipeline's limit.
MAX_STORED = 64
CACHE_BYTES = 16 << 20
MAX_LAYOUTS = 4096  # Over all plans, counting each of their calls, which takes about 4 KiB.


class Outputs:
    """The outputs of a run, which must be read before the next run or await."""

    __slots__ = ("data", "encoded", "views")

    def __init__(self, views: list[View], scratch: Scratch) -> None:
        #: Dense views of the scratch buffer, and their bytes.
        self.views, self.data = views, list(map(scratch.bytes_of, views))
        #: For a transport to keep its encoding in. Every run of a layout gives the same object.
        self.encoded: Any = None


class _Layout(NamedTuple):
    inputs: list[memoryview]
    recording: Recording
    outputs: Outputs
    #: The derived structures whose addresses the recording has.
    structures: list[DerivedStructure]


class Compiler:
    """Makes and caches the compiled plans of one store. Not thread-safe: use it from the event loop."""

    def __init__(self, engine: Engine, store: Store) -> None:
        self.engine, self.store, self.host = engine, store, engine.pool.host
        self.scratch = Scratch()
        self.cx = Context(self.host.backend, self.scratch, self.scratch)
        self._is_on = engine.optimise and self.host in engine.pool.devices
        self._recent: cachetools.LRUCache[Hashable, CompiledPlan] = cachetools.LRUCache(
            CACHE_BYTES, lambda compiled: compiled.nbytes
        )
        #: The tables of layouts that have been added to since they were last cleared, and how many calls.
        self._layouts: dict[int, dict[Any, Any]] = {}
        self._layout_calls = 0

    def find(self, program: Program, inputs: tuple[InputType, ...], device: str) -> CompiledPlan | None:
        """The compiled plan for inputs of these types, unless the program can never have one."""
        if program.writes or program.deletes or device not in ("", self.host.name) or not self._is_on:
            return None
        try:
            return self._recent[program, inputs]
        except KeyError:
            compiled = CompiledPlan(self, program, inputs)
        is_short = (
            not program.is_long and len(program.stored) <= MAX_STORED and compiled.nbytes < CACHE_BYTES // 4
        )
        if not is_short or program.const_slots - program.constants.keys():
            return None
        self._recent[program, inputs] = compiled
        return compiled

    def make_room(self, layouts: dict[Any, Any], calls: int) -> None:
        """Count a layout that is about to be added. Past the limit, every plan starts again."""
        if self._layout_calls + calls > MAX_LAYOUTS:
            for table in self._layouts.values():
                table.clear()
            self._layouts, self._layout_calls = {}, 0
        self._layouts[id(layouts)] = layouts
        self._layout_calls += calls


class CompiledPlan:
    """One program's launches. They are made at its second call, and when a stored tensor's type changes."""

    def __init__(self, compiler: Compiler, program: Program, inputs: tuple[InputType, ...]) -> None:
        #: The `RunResponse` of the last run, without its outputs.
        self.response = b""
        #: An estimate of its memory, with its program's.
        self.nbytes = program.nbytes + len(program.nodes) * TYPINGS * TYPING_BYTES
        self._compiler, self._program, self._inputs = compiler, program, inputs
        self._names = frozenset(program.stored)
        self._is_repeated = False
        #: Each stored tensor's name, etag and address when it last looked. An entry would keep its memory.
        self._versions: list[tuple[str, str, int]] | None = None
        #: What the launches, and the layouts, assume of the stored tensors.
        self._ranks: list[tuple[DType, int]] | None = None
        self._places: list[tuple[int, Shape]] = []
        #: None if it cannot be compiled for those ranks.
        self._plan: Plan | None = None
        self._launches: list[StepLaunch] = []
        #: By the inputs' sizes.
        self._layouts: dict[tuple[int, ...], _Layout] = {}
        self._is_replayable = False
        #: Whether it searches a table that is too large, so that each run would only give up later.
        self._scans_long = False

    def run(self, inputs: Sequence[bytes]) -> Outputs | None:
        """The outputs for these bytes of the inputs, or None if it gives up."""
        compiler, sizes = self._compiler, tuple(map(len, inputs))
        try:
            if not compiler.store.is_unchanged(self._names, self._versions):
                self._follow(sizes)
            if layout := self._layouts.get(sizes):
                targets, recording, outputs, structures = layout
                # These references keep the memory, should another thread evict a structure during the replay.
                if structures and None in (_held := [structure.memory for structure in structures]):
                    self._layouts.clear()
                    raise GiveUp
                for target, data in zip(targets, inputs):  # noqa: B905 - the sizes match.
                    target[:] = data
                if not recording.replay():
                    outputs = self._launch(inputs, sizes)
            else:
                outputs = (self._lay_out if self._is_replayable else self._launch)(inputs, sizes)
        except (GiveUp, Error):
            return None
        counters.count("plan.compiled")
        compiler.host.note_tiny_call()
        return outputs

    def _launch(self, inputs: Sequence[bytes], sizes: tuple[int, ...]) -> Outputs:
        if not (plan := self._plan) or self._scans_long:
            raise GiveUp
        scratch, values = self._compiler.scratch, self._sources(plan, sizes)
        for view, data in zip(values, inputs, strict=False):
            scratch.bytes_of(view)[:] = data
        if plan.conversions or plan.program.constants:
            for slot, view in host_values(plan, dict(enumerate(values[: len(inputs)])), scratch).items():
                values[slot] = view
        for launch in self._launches:
            launch.run(values)
        return self._outputs(values)

    def _lay_out(self, inputs: Sequence[bytes], sizes: tuple[int, ...]) -> Outputs:
        compiler, recording = self._compiler, Recording()
        with recording.of(compiler.cx.launch):
            outputs = self._launch(inputs, sizes)
        structures = compiler.scratch.structures
        if recording.is_repeatable:
            counters.count("plan.laid_out")
            compiler.make_room(
                self._layouts, 1 + len(recording.calls) + (len(outputs.views) + len(sizes)) // 4
            )
            targets = list(map(compiler.scratch.bytes_of, self._input_views(sizes)))
            self._layouts[sizes] = _Layout(targets, recording, outputs, structures)
        return outputs

    def _input_views(self, sizes: tuple[int, ...]) -> list[View]:
        """Begin a run: allocate its inputs, which have no data yet."""
        (scratch := self._compiler.scratch).clear()
        shapes = shapes_of(self._inputs, sizes)
        return [scratch.empty(given.dtype, shape) for given, shape in zip(self._inputs, shapes, strict=True)]

    def _sources(self, plan: Plan, sizes: tuple[int, ...]) -> list[Any]:
        """The plan's values, of which only the inputs and stored tensors are there."""
        values: list[Any] = self._input_views(sizes)
        values += [None] * (len(plan.types) - len(values))
        for name, slot in self._program.stored.items():
            values[slot] = self._compiler.store.catalogue.get(name).view
        return values

    def _outputs(self, values: list[Any]) -> Outputs:
        cx, scratch, views = (
            self._compiler.cx,
            self._compiler.scratch,
            [values[slot] for slot in self._program.outputs],
        )
        if sum([view.size * view.dtype.size for view in views]) > MAX_OUTPUT_BYTES:
            raise GiveUp
        return Outputs(
            [view if view.is_dense and view.buffer is scratch.buffer else cx.copy(view) for view in views],
            scratch,
        )

    def _follow(self, sizes: tuple[int, ...]) -> None:
        """Adapt to the current versions of the stored tensors."""
        host, store = self._compiler.host, self._compiler.store
        is_repeated, self._is_repeated = self._is_repeated, True
        if not (is_repeated and host.runs_inline and store.is_unchanged(self._names, [])):
            raise GiveUp
        snapshot = {name: store.catalogue.get(name) for name in self._program.stored}
        if any(
            type(entry) is not Entry or entry.device is not host or entry.damage
            for entry in snapshot.values()
        ):
            raise GiveUp
        views = [entry.view for entry in snapshot.values()]
        if (ranks := [(view.dtype, view.rank) for view in views]) != self._ranks:
            self._compile(snapshot, self._input_views(sizes))
            self._ranks, self._places = ranks, []
        if (places := [(view.buffer.address, view.shape) for view in views]) != self._places:
            self._layouts.clear()
            self._places = places
            steps = self._plan.steps if self._plan else []
            tables = [snapshot[step.derives_from] for step in steps if step.is_batched and step.derives_from]
            self._scans_long = any(table.view.nbytes >= MAX_TRAFFIC for table in tables)
        etags = {name: entry.etag for name, entry in snapshot.items()}
        self.response = service_pb2.RunResponse(device=host.name, etags=etags).SerializeToString()
        self._versions = [(name, entry.etag, entry.view.buffer.address) for name, entry in snapshot.items()]

    def _compile(self, snapshot: dict[str, Entry], inputs: list[View]) -> None:
        compiler, program = self._compiler, self._program
        if any(not view.size for view in inputs):  # An empty literal is planned with fewer checks.
            raise GiveUp
        sources = compiler.engine.sources(
            program, inputs, [given.literal for given in self._inputs], snapshot
        )
        plan = compiler.engine.plans.plan(program, sources)
        self._plan, self._launches, self._is_replayable = None, [], False
        if not plan.dropped and all(step.method is not Method.PATCH for step in plan.steps):
            context = compiler.cx, compiler.scratch, compiler.store.catalogue, compiler.host.memory.limit
            self._plan, self._launches = plan, [StepLaunch(plan, step, *context) for step in plan.steps]
            self._is_replayable = not (plan.conversions or program.constants) and all(
                map(_is_replayable, plan.steps)
            )


def _is_replayable(step: Step) -> bool:
    return not step.fused_from and bool(step.node.op.is_replayable(step.node.message, *step.given))
