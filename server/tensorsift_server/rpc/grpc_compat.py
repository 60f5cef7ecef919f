"""Resets a call whose caller has stopped reading, for which grpc.aio has no method.

A status would queue behind the stalled write. But gRPC resets a call, and frees its buffers, once nothing
refers to it. Two tasks do: the handler's, and the one that started it and waits for the call's end.
"""

import asyncio
import weakref
from typing import Any

_STARTER = "_schedule_rpc_coro"


def prepare() -> None:
    """From now on, each task of the running loop knows which one started it."""
    asyncio.get_running_loop().set_task_factory(_task_with_parent)


def reset(handler: Any) -> None:
    handler.cancel()
    if (parent := handler.parent()) and parent.get_coro().__name__ == _STARTER:
        parent.cancel()


def _task_with_parent(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
    task: Any = asyncio.Task(coroutine, loop=loop, **options)
    task.parent = weakref.ref(asyncio.current_task(loop) or task)
    return task
