"""`serve --ray ADDRESS --shards N`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib.util
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import click

from tensorsift_server.cli.bootstrap import process
from tensorsift_server.cluster import data_dir
from tensorsift_server.cluster.gateway import startup
from tensorsift_server.cluster.gateway.executor import Gateway
from tensorsift_server.execute.executor import Executor

if TYPE_CHECKING:
    from tensorsift_server.cli.serve import Settings


@contextlib.asynccontextmanager
async def restored(executor: Executor, settings: Settings, stopping: asyncio.Event) -> AsyncIterator[None]:
    """Load what is stored. A gateway also runs its shards meanwhile."""
    if not isinstance(executor, Gateway):
        if settings.data_dir:
            data_dir.check_single(executor.store.journal, settings.data_dir)
        await executor.store.restore(executor.pool)
        yield
        return
    if not importlib.util.find_spec("ray"):
        raise click.ClickException("--ray needs Ray; install tensorsift[ray]")
    from tensorsift_server.cluster import ray_transport

    assert settings.ray
    assert settings.shards
    use_gpus = set(settings.devices) != {"cpu"}
    start = functools.partial(ray_transport.started, settings.ray, use_gpus=use_gpus, set_up=set_up_shard)
    cluster = startup.ClusterSettings(
        settings.shards, settings.data_dir, settings.memory, not settings.no_optimise
    )
    async with contextlib.AsyncExitStack() as running:
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints there, and our first line is a promise.
            await running.enter_async_context(startup.restored(executor, cluster, start))
            await startup.wait_for_shards(executor, stopping)
        yield


def set_up_shard() -> int:
    """Runs in each shard's process, and gives the default budget of its machine."""
    process.tune()
    return process.default_memory()
