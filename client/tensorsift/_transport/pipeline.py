"""The state of one `Pipeline` stream, without I/O: its prepared programs, and its unanswered calls."""

from __future__ import annotations

import abc
import functools
import itertools
import math
import struct
import time
from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorsift._actions import Pipelined, Reply
from tensorsift._errors import Error, NotPipelined, NotStarted, Unavailable
from tensorsift._program import BULK_BYTES, Program
from tensorsift._replies import inline_array
from tensorsift._shared import wire
from tensorsift._shared.status import from_call_error
from tensorsift._transport.loan import Loan
from tensorsift._transport.reply_layouts import ReplyLayouts
from tensorsift._transport.shared_memory import SharedMemory
from tensorsift.v1 import service_pb2 as pb

#: Calls that queue up share a message, up to this many. Each side then works on one message while the other
#: works on the next.
BATCH_CALLS = 16
#: A program within these limits is prepared. They keep it within the server's limit on fields.
MAX_PREPARED_BYTES, MAX_PREPARED_INPUTS = 8 << 10, 64
#: The reasons for which a server or a proxy refuses a stream, although it may take unary calls.
_REFUSALS = ("UNIMPLEMENTED", "PERMISSION_DENIED", "TOO_MANY_PIPELINES", "BAD_SHARED_MEMORY")
#: Those for which the server ends a stream midway, which leaves its writes in doubt.
_INTERRUPTIONS = ("TRANSFER_STALLED", "MEMORY_FULL", "INTERNAL")
WAITER, _KEY, _LOAN = range(3)

# Protobuf's constructors would take a tenth of a look-up's time, so the commonest fields are encoded here.
_TAG, _TAG_KEY = struct.Struct("<BQ"), pb.PipelineCall.TAG_FIELD_NUMBER << 3 | 1
_TIMEOUT_KEY = bytes([pb.PipelineCall.TIMEOUT_MICROS_FIELD_NUMBER << 3])
_CALLS, _INPUTS = pb.PipelineRequest.CALLS_FIELD_NUMBER, pb.PipelineCall.INPUTS_FIELD_NUMBER
_field_head = functools.lru_cache(4096)(wire.field_head)


class Pipeline(abc.ABC):
    """Calls must be sent in the order of `add`. Any thread may call `end`."""

    #: The largest call to send. Over a network, a larger one would delay those behind it.
    _max_call_bytes = 2 * BULK_BYTES

    def __init__(self, address: str) -> None:
        self.address = address
        #: Whether it takes new calls.
        self.is_open = True
        #: When the server refused it, on the clock of `time.monotonic`.
        self.refused_at = -math.inf
        #: By tag: the call's waiter, or None once that has given up, its program's key, and its loan.
        self.waiting: dict[int, list[Any]] = {}
        self._memory: SharedMemory | None = None
        #: The messages that have yet to be sent.
        self._outbox: list[bytes] = []
        self._layouts = ReplyLayouts()
        self._tags = itertools.count(1)
        #: The prepared programs: each key's number, and each number's key. The oldest number is reused.
        self._numbers: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._next_numbers = itertools.cycle(range(1, wire.MAX_PROGRAMS + 1))
        _keep_freed_messages()

    @property
    def is_awaited(self) -> bool:
        """Whether any caller is waiting for a reply."""
        return any(waiting[WAITER] is not None for waiting in list(self.waiting.values()))

    def add(self, action: Pipelined, waiter: Any, loan: Loan | None = None) -> tuple[int, bytes]:
        """The call's tag and its `PipelineRequest`. Such messages can be joined."""
        program, fields, timeout, _, _, is_whole = action
        tag, key = next(self._tags), (program.key, fields["device"]) if "device" in fields else program.key
        number = (
            None if is_whole or "deletes" in fields or (loan and loan.request) else self._numbers.get(key)
        )
        parts = [_TAG.pack(_TAG_KEY, tag)]
        if number:
            parts.append(_program_field(number))
            for source in program.inputs:
                parts += _field_head(_INPUTS, source.array.nbytes), source.to_bytes()
            if fields:
                guards = pb.PipelineCall(request_id=fields.get("request_id"), etags=fields.get("etags"))
                parts.append(guards.SerializeToString())
        else:
            request = (loan and loan.request) or program.request(fields)
            parts += _field_head(pb.PipelineCall.REQUEST_FIELD_NUMBER, len(request)), request
        if timeout is not None:
            parts += _TIMEOUT_KEY, wire.varint(math.ceil(timeout * 1e6))
        if len(raw := b"".join(parts)) > self._max_call_bytes:
            raise NotPipelined("NOT_PIPELINED", "the call is too large for a pipeline")
        if not number and _is_worth_preparing(program, fields):
            raw += _program_field(self._number(key))
        if loan:
            raw += pb.PipelineCall(shared=loan.lend()).SerializeToString()
        self.waiting[tag] = [waiter, key, loan]
        if not self.is_open:  # Checked last, so that either this or `end` takes the call out.
            if self.waiting.pop(tag, None) and loan:
                loan.set_lent(False)
            self._check_open()
        return tag, _field_head(_CALLS, len(raw)) + raw

    def give_up(self, tag: int) -> bytes:
        """The message that cancels a call, unless it has been answered. Its pages stay lent until then."""
        if not (waiting := self.waiting.get(tag)):
            return b""
        waiting[WAITER] = None
        return pb.PipelineRequest(cancels=[tag]).SerializeToString()

    def receive(self, raw: bytes) -> None:
        """Hand each reply of a `PipelineResponse` to its caller."""
        known, rest = self._layouts.split(raw)
        for tag, output in known:
            if waiting := self.waiting.pop(tag, None):
                if waiting[_LOAN]:
                    waiting[_LOAN].set_lent(False)
                if (waiter := waiting[WAITER]) is not None:
                    self._deliver(waiter, ((), [output]))
        if rest:
            self._receive_parsed(pb.PipelineResponse.FromString(rest))
        if not self.is_open:
            self._finish_if_idle()

    def end(self, error: Error | None) -> None:
        """Fail the calls that have no reply. With no error, the server has said that it started none."""
        if error and error.reason in _REFUSALS:
            self.refused_at, error = time.monotonic(), NotPipelined("NOT_PIPELINED", error.message)
        elif error and error.reason in _INTERRUPTIONS:
            error = Unavailable("UNAVAILABLE", f"the server ended the stream during the call: {error}")
        self.is_open, error = False, error or _not_started()
        for tag in list(self.waiting):
            if (waiting := self.waiting.pop(tag, None)) and (waiter := waiting[WAITER]) is not None:
                self._deliver(waiter, type(error)(error.reason, error.message, error.retry_after))
        if self._memory:
            self._memory.retire()
            self._memory = None

    @abc.abstractmethod
    def _deliver(self, waiter: Any, outcome: Reply | Error) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None:
        """End a stream that takes no more calls, and has answered all of its own. A repeat does nothing."""

    def _check_open(self) -> None:
        if not self.is_open:
            self._finish_if_idle()
            raise _not_started()

    def _finish_if_idle(self) -> None:
        if not self.waiting:  # Until then, it may have to carry a cancellation.
            self._finish()

    def _number(self, key: Hashable) -> int:
        if not (number := self._numbers.get(key)):
            number = next(self._next_numbers)
            if self._numbers.get(old := self._keys.get(number)) == number:
                self._numbers.pop(old, None)
            self._numbers[key], self._keys[number] = number, key
        return number

    def _receive_parsed(self, message: pb.PipelineResponse) -> None:
        if message.draining:
            self.is_open = False
        for reply in message.replies:
            if waiting := self.waiting.get(tag := reply.tag):
                outcome = self._outcome(reply, waiting[_KEY], waiting[_LOAN])
                if self.waiting.pop(tag, None) and (waiter := waiting[WAITER]) is not None:
                    self._deliver(waiter, outcome)

    def _outcome(self, reply: pb.PipelineReply, key: Hashable, loan: Loan | None) -> Reply | Error:
        if loan:
            loan.set_lent(False)
        if not reply.HasField("error"):
            response = reply.response
            if loan and reply.output_offsets:
                return response.writes, loan.arrays(response.outputs, reply.output_offsets)
            arrays = list(map(inline_array, response.outputs))
            if len(arrays) == 1 and not response.writes:
                self._layouts.learn(response, arrays[0])
            return response.writes, arrays
        error = from_call_error(reply.error)
        if error.reason == "UNKNOWN_PROGRAM":
            self._numbers.pop(key, None)
        return _not_started() if error.reason in ("UNKNOWN_PROGRAM", "NOT_STARTED") else error


def take_batch(messages: list[bytes]) -> bytes:
    """Take the first few messages out, and join them as one."""
    if len(messages) == 1:
        return messages.pop()
    count = BATCH_CALLS
    while count > 1 and sum(map(len, messages[:count])) > wire.MAX_PIPELINED_BYTES:
        count //= 2
    batch = b"".join(messages[:count])
    del messages[:count]
    return batch


def _not_started() -> NotStarted:
    return NotStarted(
        "NOT_STARTED", "the server ended the stream before it started the call; it may be stopping"
    )


def _is_worth_preparing(program: Program, fields: dict[str, Any]) -> bool:
    is_short = 0 < len(program.structure) <= MAX_PREPARED_BYTES and len(program.inputs) <= MAX_PREPARED_INPUTS
    return is_short and not program.streamed and "deletes" not in fields


@functools.cache
def _program_field(number: int) -> bytes:
    return pb.PipelineCall(program=number).SerializeToString()


@functools.cache
def _keep_freed_messages() -> None:
    """Until it has freed a block this large, glibc unmaps each message's pages, and faults them in again."""
    np.empty(8 << 20, np.uint8)
