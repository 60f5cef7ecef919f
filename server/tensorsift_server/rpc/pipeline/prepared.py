"""Prepared programs: requests that a stream has sent once, and from then on names by number."""

import contextlib
from collections.abc import Sequence

from tensorsift import FailedPrecondition, InvalidArgument, ResourceExhausted
from tensorsift._shared.wire import MAX_PROGRAMS
from tensorsift.v1 import service_pb2
from tensorsift_server.device.allocator import CachingAllocator, Lease
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.compiled.plan import Compiler
from tensorsift_server.execute.compiled.signature import InputType, shapes_of
from tensorsift_server.execute.request import Request
from tensorsift_server.rpc.codec import decode, encode
from tensorsift_server.rpc.codec.decode_cost import is_cheap

MAX_FIELDS = 8192  # Preparing happens on the event loop, before the stream's next call starts.
#: The prepared programs of all streams may take this much as part of the server's fixed overhead.
FREE_BYTES = 32 << 20


class Prepared:
    """A decoded request, without its inputs' bytes, its request id and its etags."""

    def __init__(self, raw: bytes, compiler: Compiler) -> None:
        if not is_cheap(raw, service_pb2.RunRequest, MAX_FIELDS):
            problem = f"a request to prepare has at most {MAX_FIELDS:,} fields, and short lists"
            raise InvalidArgument("PROGRAM_TOO_LARGE", f"{problem}; send this one with no program number")
        message = decode.run_request_in(service_pb2.RunRequest, raw)
        self._device, self._describe = message.device, message.describe
        self._reply = encode.READABLE if message.readable else encode.UNARY
        self.program, inputs = decode.program_of(message, compiler.engine.plans)
        self._names = [given.name for given in inputs]
        self._types = tuple(InputType.of(x.dtype, x.shape, x.literal) for x in map(decode.read_input, inputs))
        is_plain = not self._describe and self._reply is encode.UNARY
        self.compiled = compiler.find(self.program, self._types, self._device) if is_plain else None
        self.nbytes = (self.compiled or self.program).nbytes + len(self._device)

    def call(self, request: Request, request_id: str, etags: dict[str, str]) -> Call:
        """The call, without its inputs."""
        return Call(
            request,
            self.program,
            [],
            [],
            self._device,
            self._reply,
            etags,
            request_id,
            describe=self._describe,
        )

    def inputs(self, data: Sequence[bytes]) -> list[decode.Input]:
        shapes = shapes_of(self._types, list(map(len, data)))
        described = zip(self._names, self._types, shapes, data, strict=True)
        return [
            decode.Input(name, given.dtype, shape, given.literal, raw)
            for name, given, shape, raw in described
        ]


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
