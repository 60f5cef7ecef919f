"""The messages between the gateway and a shard, and the interface that carries them."""

from collections.abc import Awaitable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import DType, Shape

#: Uploads and large replies travel in chunks of about this size.
SHARD_CHUNK_BYTES = 1 << 20


class ShardSettings(NamedTuple):
    """What a shard is started with."""

    #: The cluster id, from the note in the gateway's data folder.
    cluster: str
    number: int
    #: The shard's folder, which the gateway has created, or None to keep everything in memory.
    folder: Path | None
    #: The shard's budget of host memory, or None for the default of its machine.
    memory: int | None
    optimise: bool = True


class UploadedPart(NamedTuple):
    """A reference to the shard's part of a streamed input, which was uploaded earlier in the transaction."""

    position: int


class ShardCall(NamedTuple):
    """An encoded subprogram for a shard to run, with its inputs and the etags of the parts that it reads."""

    encoded: bytes
    inputs: list[Array | UploadedPart]
    literals: list[bool]
    etags: dict[str, str]


def input_names(count: int) -> tuple[str, ...]:
    """The names of a subprogram's inputs, which are their positions."""
    return tuple(map(str, range(count)))


class ShardReply(NamedTuple):
    """The outputs of a `ShardCall`: their types, and the first chunk of their concatenated bytes."""

    types: list[tuple[DType, Shape]]
    first_chunk: bytes
    #: The handle with which `read_chunk` fetches the other chunks, or 0 if there are none.
    cursor: int


class Transport(Protocol):
    """The connection to one shard. A shard that dies is restarted, and has lost what was in its memory."""

    def send(self, session: int, method: str, *arguments: Any) -> Awaitable[Any]:
        """Deliver a message to `Shard.handle`, and return its result.

        Raises `Unavailable` if the shard cannot be reached. Messages may arrive out of order.
        """
