"""What a server says about itself and about a program."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a program would run. Print it to see each node."""

    #: The dtype and shape of each output. An extent that depends on data is None.
    outputs: list[tuple[np.dtype[Any], tuple[int | None, ...]]]
    device: str
    #: An upper bound on the bytes that it needs, beyond the stored tensors.
    memory_bytes: int
    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    description: str
    memory_limit: int
    memory_used: int
    #: Why it was taken out of the pool. Empty while it works.
    fault: str


@dataclass(frozen=True)
class ServerInfo:
    version: str
    devices: list[DeviceInfo]
    ops: list[str]
    #: Whether stored tensors outlive the process.
    durable: bool
    read_only: bool
