"""Prepared programs: requests that a stream has sent once, and from then on names by number."""

import contextlib

from tensorsift import FailedPrecondition, InvalidArgument, ResourceExhausted
from tensorsift._shared.wire import MAX_PROGRAMS
from tensorsift_server.device.allocator import CachingAllocator, Lease
from tensorsift_server.execute.compiled.plan import Compiler
from tensorsift_server.rpc.codec.prepared import Prepared

#: The prepared programs of all streams may take this much as part of the server's fixed overhead.
FREE_BYTES = 32 << 20


class Allowance:
    """Counts the prepared programs of all streams, and charges the budget for those beyond `FREE_BYTES`."""

    def __init__(self, host: CachingAllocator) -> None:
        self._host, self._free = host, FREE_BYTES

    def take(self, nbytes: int) -> Lease | int:
        """A lease, or the number of free bytes to give back later."""
        if nbytes > self._free:
            return self._host.charge(nbytes, is_shared=True)
        self._free -= nbytes
        return nbytes

    def give_back(self, taken: Lease | int) -> None:
        if isinstance(taken, int):
            self._free += taken


class PreparedPrograms:
    """The prepared programs of one stream, until `clear`."""

    def __init__(self, compiler: Compiler, allowance: Allowance) -> None:
        self._compiler, self._allowance = compiler, allowance
        self.by_number: dict[int, Prepared] = {}
        self._taken: dict[int, Lease | int] = {}

    def get(self, number: int) -> Prepared:
        if prepared := self.by_number.get(number):
            return prepared
        problem = f"this stream has no program {number}; send its request again, with that number"
        raise FailedPrecondition("UNKNOWN_PROGRAM", problem)

    def forget(self, number: int) -> None:
        if self.by_number.pop(number, None):
            self._allowance.give_back(self._taken.pop(number))

    def add(self, number: int, raw: bytes) -> None:
        """Prepare a request under a number that is free. A full budget leaves it unprepared."""
        if number > MAX_PROGRAMS:
            raise InvalidArgument(
                "BAD_PROGRAM_NUMBER", f"program is {number}; use 1 to {MAX_PROGRAMS}, and reuse them"
            )
        prepared = Prepared(raw, self._compiler)
        with contextlib.suppress(ResourceExhausted):  # A full server can still read and delete.
            self._taken[number] = self._allowance.take(prepared.nbytes)
            self.by_number[number] = prepared

    def clear(self) -> None:
        for number in list(self.by_number):
            self.forget(number)
