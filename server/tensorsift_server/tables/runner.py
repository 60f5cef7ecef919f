"""Runs the programs of a table request.

A request's logic is an *operation*: a generator that yields each `Step`, is resumed with that step's outputs,
and returns the reply. It does no I/O, so a large one can advance off the event loop.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import Message

import tensorsift as ts
from tensorsift._calls import write_options
from tensorsift._program import Program as LazyProgram
from tensorsift._shared.dtypes import Array
from tensorsift._shared.status import ReplyTooLarge
from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift._values import Input, as_source
from tensorsift.v1 import service_pb2
from tensorsift_server.execute.call import Call, Result, RowWrite
from tensorsift_server.execute.compiled.plan import Compiler
from tensorsift_server.execute.compiled.signature import InputType
from tensorsift_server.execute.executor import Executor
from tensorsift_server.execute.reply import ReplyFormat
from tensorsift_server.execute.request import Request
from tensorsift_server.execute.transfer import copied_to_host
from tensorsift_server.ir.dtypes import DTYPE_OF_NUMPY, NUMPY_DTYPE, array_of
from tensorsift_server.plan.program import Program
from tensorsift_server.store.journal import Receipt

#: Work on more data than this leaves the event loop.
INLINE_BYTES = 256 << 10
#: For outputs that only the operation reads.
_UNLIMITED = ReplyFormat(1 << 62, is_streamed=False)


class Step(NamedTuple):
    """One program of an operation."""

    outputs: Sequence[Any] = ()
    #: How the outputs will be sent, if they will be.
    reply: ReplyFormat = _UNLIMITED
    #: The new value of each name, and whether to shard it.
    writes: Mapping[str, tuple[Any, bool]] = MappingProxyType({})
    #: In place of `writes`.
    row_writes: Mapping[str, RowWrite] = MappingProxyType({})
    deletes: Sequence[str] = ()
    device: str = ""
    #: For a step that writes, which is the last: makes the reply, before the commit, from the new tensors.
    make_reply: Callable[[service_pb2.RunResponse], Message] | None = None
    #: Whether the executor's guard checks the writes, as it does a caller's own.
    is_guarded: bool = False
    #: Whether it fails if any name that it writes exists.
    create_only: bool = False


Operation: TypeAlias = Generator[Step, list[Array], Message | None]


class Retry(NamedTuple):
    """What identifies a write, so that a repeat of it gets the first reply."""

    request_id: str
    key: bytes
    fingerprint: bytes


class _Built(NamedTuple):
    """A step as a program."""

    step: Step
    program: Program
    inputs: list[Input]


class Run:
    """One run of an operation, whose programs all require the same etags."""

    def __init__(
        self,
        executor: Executor,
        compiler: Compiler,
        request: Request,
        etags: dict[str, str],
        retry: Retry | None = None,
    ) -> None:
        self._executor, self._compiler, self._request = executor, compiler, request
        self._etags, self._retry = etags, retry

    async def complete(self, operation: Operation, is_large: bool) -> Any:
        """Return the operation's reply."""
        offload, outputs = self._executor.engine.offload, None
        while True:
            built = (
                await offload(self._advance, operation, outputs)
                if is_large
                else self._advance(operation, outputs)
            )
            if not isinstance(built, _Built):
                return built
            self._request.trace.op = built.program.main_op
            if is_large or (outputs := self._run_compiled(built)) is None:
                result = await self._run(await offload(self._call, built) if is_large else self._call(built))
                if built.step.make_reply:
                    return built.step.make_reply(result.response)
                outputs = [array_of(output) for output in result.outputs]  # type: ignore[arg-type]
            is_large |= sum(array.nbytes for array in outputs) > INLINE_BYTES

    def _advance(self, operation: Operation, outputs: Any) -> _Built | Message | None:
        """The next step, or else the reply."""
        try:
            step = operation.send(outputs)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        writes = [
            ((("name", name), *write_options(None, not step.create_only, sharded)), as_source(value))
            for name, (value, sharded) in step.writes.items()
        ]
        writes += [((("name", name),), name) for name in step.row_writes]
        lazy = LazyProgram(list(map(as_source, step.outputs)), writes)
        encoded = lazy.structure
        if step.deletes:
            encoded += service_pb2.RunRequest(deletes=step.deletes).SerializeToString()
        return _Built(step, self._executor.engine.plans.program(encoded, lazy.input_names()), lazy.inputs)

    def _run_compiled(self, built: _Built) -> list[Array] | None:
        """The outputs, unless the step needs the interpreter, which also reports any error."""
        step, program, inputs = built
        if not step.outputs or not self._executor.store.has_etags(self._etags):
            return None
        types = tuple(
            [InputType.of(DTYPE_OF_NUMPY[own.array.dtype], own.array.shape, own.literal) for own in inputs]
        )
        compiled = self._compiler.find(program, types, "")
        self._request.trace.enter("run")
        if not (outputs := compiled and compiled.run([own.to_bytes() for own in inputs])):
            return None
        self._request.trace.device = self._compiler.host.name
        if memory := step.reply.memory(step.reply.size(outputs.views, program, False), outputs.views):
            self._request.charge(memory)
        return [
            np.ndarray(view.shape, NUMPY_DTYPE[view.dtype], bytes(data))
            for view, data in zip(outputs.views, outputs.data, strict=True)
        ]

    def _call(self, built: _Built) -> Call:
        step, program, inputs = built
        views = [copied_to_host(own.array, self._executor.pool.host) for own in inputs]
        call = Call(
            self._request,
            program,
            views,
            [own.literal for own in inputs],
            step.device,
            step.reply,
            self._etags,
        )
        call.row_writes, call.is_trusted = step.row_writes, not step.is_guarded
        if (retry := self._retry) and (make_reply := step.make_reply):
            call.make_receipt = lambda response: Receipt(
                retry.key, retry.fingerprint + make_reply(response).SerializeToString()
            )
        return call

    async def _run(self, call: Call) -> Result:
        try:
            return await self._executor.run(call)
        except ReplyTooLarge:
            raise too_many_rows() from None


def too_many_rows() -> ts.InvalidArgument:
    problem = f"the reply would have over {MAX_MESSAGE_BYTES:,} bytes"
    return ts.InvalidArgument("REPLY_TOO_LARGE", f"{problem}; ask for fewer rows or columns")
