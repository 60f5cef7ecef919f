"""Shards as Ray actors. Ray schedules them, carries their messages, and restarts them when they die."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from tensorsift import FailedPrecondition, Unavailable
from tensorsift_server.cluster.protocol import SHARD_CHUNK_BYTES, ShardSettings, Transport
from tensorsift_server.cluster.shard.server import Shard
from tensorsift_server.device.placement import DevicePool

#: An actor's concurrency limit. The gateway admits calls and a shard's devices queue them, so Ray need not.
MAX_MESSAGES = 1 << 16
#: Settings that send chunks over the actor's connection. By default, Ray passes anything over 100 KB through
#: its object store, which takes 5 ms more.
_INLINE_LIMITS = {
    "RAY_max_direct_call_object_size": str(4 * SHARD_CHUNK_BYTES),
    "RAY_task_rpc_inlined_bytes_limit": str(16 * SHARD_CHUNK_BYTES),
}


class ShardActor:
    """The Ray actor that runs one `Shard`, on the GPU that Ray assigns to it or else on the CPU."""

    def __init__(self, settings: ShardSettings, shards: int, set_up: Callable[[], int]) -> None:
        """`set_up` tunes the process, and returns the default memory budget of its machine.

        That budget is divided among all the shards that the node could hold, since others may fail over to
        it.
        """
        logging.basicConfig(level=logging.INFO, format=f"%(levelname)s shard {settings.number}: %(message)s")
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
        has_gpu = bool(ray.get_gpu_ids())
        max_shards = min(shards, node["Resources"]["CPU"], node["Resources"]["GPU"] if has_gpu else shards)
        default_memory = set_up() // int(max_shards)
        self._shard = Shard(
            settings, DevicePool(["cuda" if has_gpu else "cpu"], settings.memory or default_memory)
        )

    async def handle(self, session: int, method: str, *arguments: Any) -> Any:
        return await self._shard.handle(session, method, *arguments)


class _ActorTransport:
    """The `Transport` to one actor.

    Ray restarts an actor that dies, but not one whose constructor raises, so `send` starts a replacement.
    """

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start = start
        self._handle = start()

    async def send(self, session: int, method: str, *arguments: Any) -> Any:
        handle = self._handle
        try:
            return await asyncio.wrap_future(handle.handle.remote(session, method, *arguments).future())
        except ray.exceptions.RayError as failure:
            logging.getLogger(__name__).debug("a message was lost: %s", failure)
            if not getattr(failure, "actor_init_failed", False):
                raise Unavailable("SHARD_UNAVAILABLE", "Ray cannot reach it") from None
            if handle is self._handle:
                ray.kill(handle)
                self._handle = self._start()
            last_line = str(failure).strip().rpartition("\n")[2]
            raise Unavailable("SHARD_UNAVAILABLE", f"it failed to start: {last_line}") from None


@contextlib.contextmanager
def start_shards(
    address: str, shards: Sequence[ShardSettings], use_gpus: bool, set_up: Callable[[], int]
) -> Iterator[list[Transport]]:
    """Join Ray, start an actor for each shard, and yield their transports.

    The actors belong to this process, so Ray ends them with it and no two gateways ever share one. Each takes
    one of a node's CPUs as Ray counts them. Each takes a GPU too, but only if there is one for every shard:
    scores from different kinds of device may differ in their last bits.
    """
    os.environ.update(_INLINE_LIMITS)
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
        actor_class: Any = ray.remote(ShardActor)
        actor_class = actor_class.options(
            num_cpus=1,
            num_gpus=gpus,
            max_restarts=-1,
            max_concurrency=MAX_MESSAGES,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
            runtime_env={"env_vars": _INLINE_LIMITS},
        )
        yield [
            _ActorTransport(functools.partial(actor_class.remote, settings, len(shards), set_up))
            for settings in shards
        ]
    finally:
        ray.shutdown()
