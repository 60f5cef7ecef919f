"""The actions that a call asks its client to perform. A timeout of None sets no limit."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorsift._program import Program
from tensorsift._shared.dtypes import Array
from tensorsift.v1 import tensor_pb2

#: What a program wrote, and its outputs.
Reply: TypeAlias = tuple[Sequence[tensor_pb2.TensorInfo], list[Array]]


class Pipelined(NamedTuple):
    """Run a program on the connection's pipeline, and resume the call with its `Reply`."""

    program: Program
    #: The request's other fields.
    fields: dict[str, Any]
    timeout: float | None
    is_write: bool
    #: How much shared memory to lend for the outputs.
    output_bytes: int
    #: Whether to send the program even if the server should have it.
    is_whole: bool


class Unary(NamedTuple):
    """Make a unary RPC, and resume the call with the reply's bytes."""

    method: str
    request: bytes
    timeout: float | None
    is_write: bool = False


class Stream(NamedTuple):
    """Make a streaming RPC that sends `messages`, and pass each reply message to `feed`."""

    messages: Iterator[bytes]
    feed: Callable[[bytes], None]
    timeout: float | None
    is_write: bool
    method: str = "RunStream"


class Pause(NamedTuple):
    """Sleep before a retry."""

    seconds: float


Action: TypeAlias = Pipelined | Unary | Stream | Pause
