"""Shards as Ray actors. Ray places them, carries their messages, and restarts them when they die."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from tensorsift._errors import FailedPrecondition, Unavailable
from tensorsift_server.cluster.protocol import PIECE_BYTES, ShardSettings, Transport
from tensorsift_server.cluster.shard import Shard
from tensorsift_server.pool.pool import Pool

#: The gateway admits calls and the shard's pool queues them, so Ray need hold none back.
MAX_MESSAGES = 1 << 16
#: Ray passes anything over 100 KB through its object store, which takes 5 ms more than its own connection.
_INLINE = {
    "RAY_max_direct_call_object_size": str(4 * PIECE_BYTES),
    "RAY_task_rpc_inlined_bytes_limit": str(16 * PIECE_BYTES),
}


class ShardActor:
    def __init__(self, settings: ShardSettings, set_up: Callable[[], int]) -> None:
        """`set_up` tunes the process, and gives the default budget of its machine."""
        logging.basicConfig(level=logging.INFO, format=f"%(levelname)s shard {settings.number}: %(message)s")
        default_memory = set_up()
        devices = ["cuda"] if ray.get_gpu_ids() else ["cpu"]
        self._shard = Shard(settings, Pool(devices, settings.memory or default_memory))

    async def handle(self, session: int, method: str, *arguments: Any) -> Any:
        return await self._shard.handle(session, method, *arguments)


class _Actor:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def send(self, session: int, method: str, *arguments: Any) -> Any:
        try:
            return await asyncio.wrap_future(self._handle.handle.remote(session, method, *arguments).future())
        except ray.exceptions.RayError as failure:
            lines = str(failure).strip().splitlines() or [type(failure).__name__]
            cause = lines[-1] if getattr(failure, "actor_init_failed", False) else "Ray cannot reach it"
            logging.getLogger(__name__).debug("a message was lost: %s", failure)
            raise Unavailable("SHARD_UNAVAILABLE", cause) from None


@contextlib.contextmanager
def started(
    address: str, shards: Sequence[ShardSettings], use_gpus: bool, set_up: Callable[[], int]
) -> Iterator[list[Transport]]:
    """The actors belong to this process, so Ray ends them with it and no two gateways ever share one.

    Each takes one of a node's CPUs as Ray counts them, and a GPU if there is one for every shard: scores from
    different kinds of device may differ in their last bits.
    """
    os.environ.update(_INLINE)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except ray.exceptions.AuthenticationError:
        raise FailedPrecondition(
            "NO_RAY", f"cannot join Ray at {address} without its token; set RAY_AUTH_TOKEN as on its nodes"
        ) from None
    except (ConnectionError, RuntimeError, ValueError) as failure:
        raise FailedPrecondition(
            "NO_RAY", f"cannot join Ray at {address}; run `ray start` on this machine first ({failure})"
        ) from None
    signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler would exit without draining.
    try:
        gpus = int(use_gpus and ray.cluster_resources().get("GPU", 0) >= len(shards))
        kind: Any = ray.remote(ShardActor)
        kind = kind.options(
            num_cpus=1,
            num_gpus=gpus,
            max_restarts=-1,
            max_concurrency=MAX_MESSAGES,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
            runtime_env={"env_vars": _INLINE},
        )
        yield [_Actor(kind.remote(settings, set_up)) for settings in shards]
    finally:
        ray.shutdown()
