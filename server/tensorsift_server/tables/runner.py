"""Runs the programs of a table request.

A request's logic is an *operation*: a generator that yields each `Step`, is resumed with that step's outputs,
and returns the reply. It does no I/O, so a large one can advance off the event loop.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from google.protobuf.message import Message

import tensorsift as ts
from tensorsift._calls import write_options
from tensorsift._program import Program
from tensorsift._shared.dtypes import Array
from tensorsift._shared.status import ReplyTooLarge
from tensorsift._shared.wire import MAX_MESSAGE_BYTES
from tensorsift._values import as_source
from tensorsift.v1 import service_pb2
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.executor import Executor
from tensorsift_server.execute.reply import ReplyFormat
from tensorsift_server.execute.request import Request
from tensorsift_server.execute.transfer import copied_to_host
from tensorsift_server.ir.dtypes import array_of
from tensorsift_server.store.journal import Receipt

#: Work on more data than this leaves the event loop.
INLINE_BYTES = 256 << 10
_WRITE_OPTIONS = {sharded: write_options(None, True, sharded) for sharded in (False, True)}
#: For outputs that only the operation reads.
_UNLIMITED = ReplyFormat(1 << 62, is_streamed=False)


class Step(NamedTuple):
    """One program of an operation."""

    outputs: Sequence[Any] = ()
    #: How the outputs will be sent, if they will be.
    reply: ReplyFormat = _UNLIMITED
    #: The new value of each name, and whether to shard it.
    writes: Mapping[str, tuple[Any, bool]] = MappingProxyType({})
    deletes: Sequence[str] = ()
    device: str = ""
    #: For a step that writes, which is the last: makes the reply, before the commit, from the new tensors.
    make_reply: Callable[[service_pb2.RunResponse], Message] | None = None
    #: Whether the executor's guard checks the writes, as it does a caller's own.
    is_guarded: bool = False


Operation: TypeAlias = Generator[Step, list[Array], Message | None]


class Retry(NamedTuple):
    """What identifies a write, so that a repeat of it gets the first reply."""

    request_id: str
    key: bytes
    fingerprint: bytes


class Run:
    """One run of an operation, whose programs all require the same etags."""

    def __init__(
        self, executor: Executor, request: Request, etags: dict[str, str], retry: Retry | None = None
    ) -> None:
        self._executor, self._request, self._etags, self._retry = executor, request, etags, retry

    async def complete(self, operation: Operation, is_large: bool) -> Any:
        """Return the operation's reply."""
        outputs: Any = None
        while True:
            advanced = self._executor.engine.offload(self._advance, operation, outputs) if is_large else None
            call, step = await advanced if advanced else self._advance(operation, outputs)
            if not call:
                return step
            self._request.trace.op = call.program.main_op
            try:
                result = await self._executor.run(call)
            except ReplyTooLarge:
                problem = f"the reply would have over {MAX_MESSAGE_BYTES:,} bytes"
                raise ts.InvalidArgument(
                    "REPLY_TOO_LARGE", f"{problem}; ask for fewer rows or columns"
                ) from None
            if step.make_reply:
                return step.make_reply(result.response)
            outputs = [array_of(output) for output in result.outputs]  # type: ignore[arg-type]
            is_large |= sum(array.nbytes for array in outputs) * (1 + step.reply.number_bytes) > INLINE_BYTES

    def _advance(self, operation: Operation, outputs: Any) -> tuple[Call | None, Any]:
        """The next call and its step, or else None and the reply."""
        try:
            step = operation.send(outputs)
        except StopIteration as done:
            return None, done.value
        writes = [
            ((("name", name), *_WRITE_OPTIONS[sharded]), as_source(value))
            for name, (value, sharded) in step.writes.items()
        ]
        built = Program(list(map(as_source, step.outputs)), writes)
        encoded = built.structure
        if step.deletes:
            encoded += service_pb2.RunRequest(deletes=step.deletes).SerializeToString()
        program = self._executor.engine.plans.program(encoded, built.input_names())
        inputs = [copied_to_host(source.array, self._executor.pool.host) for source in built.inputs]
        literals = [source.literal for source in built.inputs]
        call = Call(
            self._request,
            program,
            inputs,
            literals,
            step.device,
            step.reply,
            self._etags,
            is_trusted=not step.is_guarded,
        )
        if (retry := self._retry) and (make_reply := step.make_reply):
            call.make_receipt = lambda response: Receipt(
                retry.key, retry.fingerprint + make_reply(response).SerializeToString()
            )
        return call, step
