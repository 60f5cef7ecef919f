"""What passes between the gateway and a shard."""

from collections.abc import Awaitable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tensorsift._shared.dtypes import Array
from tensorsift_kernels.view import DType, Shape

#: Uploads and large replies travel in pieces of about this size.
SHARD_CHUNK_BYTES = 1 << 20


class ShardSettings(NamedTuple):
    #: The identity of the cluster's data folder.
    cluster: str
    number: int
    #: Its own folder, which the gateway has made, or None to keep everything in memory.
    folder: Path | None
    #: Its budget of host memory. None leaves that to the shard's machine.
    memory: int | None
    optimise: bool = True


class UploadedPart(NamedTuple):
    """The shard's part of a streamed input."""

    position: int


class ShardCall(NamedTuple):
    """A subprogram."""

    encoded: bytes
    inputs: list[Array | UploadedPart]
    literals: list[bool]
    etags: dict[str, str]


def input_names(count: int) -> tuple[str, ...]:
    """What a subprogram calls its inputs."""
    return tuple(map(str, range(count)))


class ShardReply(NamedTuple):
    """A job's outputs, whose bytes follow one another."""

    types: list[tuple[DType, Shape]]
    first_chunk: bytes
    #: What `read` takes to give the other pieces, or 0 if there are none.
    cursor: int


class Transport(Protocol):
    """Reaches one shard, which is started again, empty, whenever it dies."""

    def send(self, session: int, method: str, *arguments: Any) -> Awaitable[Any]:
        """The result of `Shard.handle`. It raises `Unavailable` if the shard is not there to answer.

        Messages may overtake one another.
        """
