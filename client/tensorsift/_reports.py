"""The results of `Client.explain` and `Client.info`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, repr=False)
class Explanation:
    """The server's plan for a program. Print it to see how each node would run."""

    #: The dtype and shape of each output. An extent that depends on data is None.
    outputs: list[tuple[np.dtype[Any], tuple[int | None, ...]]]
    #: The device that the program would run on.
    device: str
    #: An upper bound on the bytes that the program needs, beyond the stored tensors.
    memory_bytes: int
    #: A line for each node, for people to read. The wording may change.
    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class DeviceInfo:
    """One of a server's devices."""

    #: "cpu" or "cuda:N". A gateway also lists each "shard N", which a call cannot name.
    name: str
    #: The hardware, for people to read.
    description: str
    #: The device's memory budget, in bytes.
    memory_limit: int
    #: The bytes that stored tensors and running calls hold. Zero for a token that is confined to a prefix.
    memory_used: int
    #: Why the device is out of service. Empty while it works.
    fault: str
    #: The bytes of each use of its memory, as in the metric `memory_bytes`. Empty for a confined token.
    memory_by_use: dict[str, int] = field(hash=False)


@dataclass(frozen=True)
class ServerInfo:
    """A server's version, devices and capabilities."""

    version: str
    devices: list[DeviceInfo]
    #: The names of the ops that the server supports.
    ops: list[str]
    #: Whether stored tensors survive a restart.
    durable: bool
    #: Whether the server refuses every write.
    read_only: bool
    #: The port on which it serves HTTP and the console, or zero.
    http_port: int
