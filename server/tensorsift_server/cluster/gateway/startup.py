"""A gateway's start: opening its data folder, starting its shards and waiting for them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tensorsift_server.cluster import data_dir
from tensorsift_server.cluster.gateway.executor import Gateway
from tensorsift_server.cluster.protocol import ShardSettings, Transport

log = logging.getLogger(__name__)

#: After this long, the gateway serves what it can, and goes on waiting for the shards that are missing.
WAIT_SECONDS = 120.0
POLL_SECONDS = 0.05

#: Returns a context manager that starts the shards, yields their transports, and stops them on exit.
ShardStarter: TypeAlias = Callable[[list[ShardSettings]], AbstractContextManager[list[Transport]]]


class ClusterSettings(NamedTuple):
    shards: int
    data_dir: Path | None
    #: Each shard's budget of host memory.
    memory: int | None
    optimise: bool = True


@contextlib.asynccontextmanager
async def run_cluster(
    gateway: Gateway, settings: ClusterSettings, start: ShardStarter
) -> AsyncIterator[None]:
    """Check and load the gateway's store, then keep its shards running until the block ends."""
    store, (shards, path, memory, optimise) = gateway.store, settings
    if path:
        data_dir.check_gateway(store.journal, path, shards)
    await store.restore(gateway.pool)
    cluster_id = await data_dir.mark_gateway(store, shards)
    folders = [path and data_dir.make_shard_folder(path, number) for number in range(shards)]
    shard_settings = [
        ShardSettings(cluster_id, number, folder, memory, optimise) for number, folder in enumerate(folders)
    ]
    with start(shard_settings) as transports:
        gateway.connect(transports)
        try:
            yield
        finally:
            await gateway.disconnect()


async def wait_for_shards(gateway: Gateway, stopping: asyncio.Event) -> None:
    """Wait until every shard is attached, `WAIT_SECONDS` have passed or the server is stopping."""
    give_up = time.monotonic() + WAIT_SECONDS
    while missing := [client.number for client in gateway.shard_clients if not client.session]:
        if stopping.is_set() or time.monotonic() > give_up:
            log.warning("shards %s have not started; each needs a free CPU, as Ray counts them", missing)
            return
        await asyncio.sleep(POLL_SECONDS)
