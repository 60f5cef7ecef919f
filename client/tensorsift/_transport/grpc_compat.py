"""Everything in the SDK that depends on grpcio's internals.

A stream of grpcio's blocking API passes each message through two threads of its own, which takes longer than
the rest of a look-up. Beneath that API is a call whose events the caller's own thread can wait for, as a
unary call's does. If a grpcio lacks it, the SDK warns, and makes unary calls.
"""

from __future__ import annotations

import threading
import warnings
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from tensorsift._errors import NotPipelined

#: The kinds of event.
OPENED, SENT, RECEIVED, WOKEN, ENDED = range(5)
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Status(grpc.RpcError):
    """How a stream has ended."""

    def __init__(self, operation: Any) -> None:
        self._operation = operation

    def code(self) -> grpc.StatusCode:
        return _CODES.get(self._operation.code(), grpc.StatusCode.UNKNOWN)

    def details(self) -> str:
        return str(self._operation.details() or "")

    def trailing_metadata(self) -> Any:
        return self._operation.trailing_metadata()


class RawStream:
    """A bidirectional call. One send and one receive may be under way. One thread at a time takes events."""

    def __init__(self, channel: Any, method: str, metadata: Any) -> None:
        """Raises `ValueError` if the channel is closed."""
        try:
            opening = cygrpc.SendInitialMetadataOperation(metadata, 0)
            batches = (
                ((opening,), OPENED),
                ((cygrpc.ReceiveInitialMetadataOperation(0),), OPENED),
                ((cygrpc.ReceiveMessageOperation(0),), RECEIVED),
                ((cygrpc.ReceiveStatusOnClientOperation(0),), ENDED),
            )
            self._call = channel._channel.segregated_call(
                0, method.encode(), None, None, metadata, None, batches
            )
        except (AttributeError, TypeError) as error:
            problem = f"grpcio {grpc.__version__} has changed, so small calls are slower; upgrade tensorsift"
            warnings.warn(f"{problem} ({error})", RuntimeWarning, stacklevel=2)
            raise NotPipelined("NOT_PIPELINED", problem) from None
        #: The events to come. After the last, gRPC frees the call, and waiting for another would crash.
        self.due = len(batches)
        self._lock = threading.Lock()

    def send(self, message: bytes) -> None:
        self._start((cygrpc.SendMessageOperation(message, 0),), SENT)

    def receive(self) -> None:
        self._start((cygrpc.ReceiveMessageOperation(0),), RECEIVED)

    def wake(self) -> None:
        """Queue a WOKEN event, behind those that have happened."""
        self._start((), WOKEN)

    def cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, "the client has closed the stream")

    def next_event(self) -> tuple[int, Any]:
        """Wait for an event that is due. RECEIVED has a message, or None at the end. ENDED has a `Status`."""
        try:
            event = self._call.next_event()
            with self._lock:
                self.due -= 1
        except BaseException:  # An interrupt has freed the call, or has lost an event.
            self.due = 0
            self.cancel()
            raise
        if (kind := event.tag) == RECEIVED:
            return kind, event.batch_operations[0].message()
        return kind, Status(event.batch_operations[0]) if kind == ENDED else None

    def _start(self, operations: tuple[Any, ...], kind: int) -> None:
        with self._lock:
            if self.due and self._call.operate(operations, kind):
                self.due += 1
