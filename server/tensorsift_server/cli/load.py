"""`serve --load`."""

import logging
from collections.abc import Callable, Mapping

from tensorsift import _wire
from tensorsift._dtypes import DTYPE_OF, code_of
from tensorsift._errors import Error
from tensorsift.v1 import service_pb2
from tensorsift_kernels.view import View
from tensorsift_server.cli.files import FileTensor
from tensorsift_server.cli.progress import byte_bar
from tensorsift_server.execute.call import Call
from tensorsift_server.execute.executor import Executor
from tensorsift_server.ops.core.elements import ELEMENT_OF_DTYPE, bytes_of
from tensorsift_server.ops.core.types import Type, check_shape
from tensorsift_server.plan.messages import quoted
from tensorsift_server.plan.program import located
from tensorsift_server.pool.memory import Arena

log = logging.getLogger(__name__)


async def load(executor: Executor, tensors: Mapping[str, FileTensor]) -> None:
    """Store those whose names are absent, as a caller's upload would."""
    absent = [tensor for tensor in tensors.values() if not executor.store.catalogue.find(tensor.name)]
    with byte_bar("loading") as bar:
        for tensor in absent:
            request = service_pb2.RunRequest()
            request.writes.add(name=tensor.name, create_only=True).value.value = "file"
            program = executor.plans.program(request.SerializeToString(), ("file",))
            try:
                await executor.run(
                    Call(program, [_read(tensor, executor.pool.host.memory, bar.update)], [False])
                )
            except Error as error:
                if error.reason in ("BAD_FILE", "BAD_DTYPE"):
                    raise
                raise located(error, f"cannot load {quoted(tensor.name)} from {tensor.path}") from None
    log.info(
        "loaded %d tensors, and kept %d that were already stored", len(absent), len(tensors) - len(absent)
    )


def _read(tensor: FileTensor, host: Arena, advance: Callable[[int], object]) -> View:
    _paid = host.charge(tensor.loaded_bytes)
    array = tensor.read()
    check_shape(declared := Type(ELEMENT_OF_DTYPE[DTYPE_OF[code_of(array.dtype)]], array.shape))
    view = host.empty(declared.element, array.shape)
    rest = bytes_of(view)
    for piece in _wire.pieces(array):
        rest[: len(piece)] = piece
        rest = rest[len(piece) :]
        advance(len(piece))
    return view
