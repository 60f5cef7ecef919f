"""Everything that depends on grpcio's internals. Check it before raising the cap on grpcio's version.

grpc.aio has no method that resets a call whose caller has stopped reading, and a status would queue behind
the stalled write. But gRPC resets a call, and frees its buffers, once nothing refers to it. Two tasks do: the
handler's, and the one that started the handler and waits for the call to end. `reset_call` cancels both.
"""

import asyncio
import logging
import re
import weakref
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from tensorsift import FailedPrecondition

log = logging.getLogger(__name__)

#: grpcio's private coroutine that starts each handler.
_SCHEDULER = "_schedule_rpc_coro"
_SENDING = re.compile("Send(Message|StatusFromServer)Operation")


def install() -> None:
    """Prepare the running event loop for `reset_call`, or refuse a grpcio on which that cannot work."""
    if not hasattr(cygrpc, _SCHEDULER):
        raise FailedPrecondition(
            "UNSUPPORTED_GRPCIO",
            f"grpcio {grpc.__version__} has no {_SCHEDULER}, without which a stalled download would keep its "
            "memory; install a version that tensorsift's requirements allow",
        )
    asyncio.get_running_loop().set_task_factory(_task_with_parent)
    logging.getLogger(cygrpc.__name__).addFilter(_is_worth_logging)


def reset_call(handler: Any) -> None:
    """Reset the call that this handler's task serves."""
    handler.cancel()
    if parent := handler.parent():
        if parent.get_coro().__name__ == _SCHEDULER:
            parent.cancel()
        else:
            log.error("cannot free a stalled call: grpcio did not start it from %s", _SCHEDULER)


def _task_with_parent(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
    """A task factory that gives each task a weak reference to the one that created it."""
    task: Any = asyncio.Task(coroutine, loop=loop, **options)
    task.parent = weakref.ref(asyncio.current_task(loop) or task)
    return task


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the traceback that gRPC logs for each reply or status whose caller left as it was sent."""
    failure = record.exc_info[1] if record.exc_info else None
    return not (isinstance(failure, grpc.aio.InternalError) and _SENDING.search(str(failure)))
