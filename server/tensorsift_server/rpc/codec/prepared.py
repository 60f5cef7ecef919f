"""A request that has been decoded once, for calls that differ from it only in their inputs."""

from collections.abc import Sequence

from tensorsift import InvalidArgument
from tensorsift.v1 import service_pb2
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.compiled.plan import Compiler
from tensorsift_server.execute.compiled.signature import InputType, shapes_of
from tensorsift_server.execute.request import Request
from tensorsift_server.rpc.codec import decode, encode
from tensorsift_server.rpc.codec.decode_cost import is_cheap

MAX_FIELDS = 8192  # Preparing happens on the event loop.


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
