"""The state of one request that every transport has: permissions, deadline, memory charges and trace."""

import math
from typing import NamedTuple

from tensorsift import PermissionDenied
from tensorsift_server.device.allocator import CachingAllocator, Lease
from tensorsift_server.errors import quoted
from tensorsift_server.telemetry.trace import Trace

#: How far all requests together may exceed the budget, so that a full server can still list, send and delete.
OVERDRAFT_BYTES = 8 << 20
#: Half of the overdraft is reserved for charges below this size.
SMALL_CHARGE_BYTES = 256 << 10


class Grant(NamedTuple):
    """The permissions of one token. They are checked before any look-up, so a refusal reveals no names."""

    #: Identifies the token across restarts and reloads. Request ids are scoped to it.
    caller: bytes = b""
    writes: bool = True
    prefix: str = ""

    def check_name(self, name: str) -> None:
        if not name.startswith(self.prefix):
            raise PermissionDenied(
                "OUTSIDE_PREFIX",
                f"this token is confined to names that start with {quoted(self.prefix)}, "
                f"which {quoted(name)} does not",
            )

    def narrowed(self, prefix: str) -> str:
        """The prefix to list when the caller asks for `prefix`."""
        if self.prefix.startswith(prefix):
            return self.prefix
        self.check_name(prefix)
        return prefix


UNRESTRICTED = Grant()


class Request:
    """One request, from its admission until its reply has been sent. A transport creates it."""

    __slots__ = ("_charges", "_host", "deadline", "grant", "trace")

    def __init__(
        self, host: CachingAllocator, trace: Trace, grant: Grant = UNRESTRICTED, deadline: float = math.inf
    ) -> None:
        self.trace = trace
        self.grant = grant
        #: When the caller stops waiting, on the clock of `time.monotonic`.
        self.deadline = deadline
        self._host = host
        self._charges: list[Lease] = []

    def charge(self, nbytes: int) -> None:
        """Count host memory against the budget until `release`. Any thread may call this."""
        overdraft = OVERDRAFT_BYTES if nbytes < SMALL_CHARGE_BYTES else OVERDRAFT_BYTES // 2
        self._charges.append(self._host.charge(nbytes, overdraft))

    def release(self) -> None:
        """Return every charge to the budget."""
        self._charges.clear()
