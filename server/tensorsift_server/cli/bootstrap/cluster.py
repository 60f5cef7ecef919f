"""The start-up of a gateway and its shards, for `serve --ray ADDRESS --shards N`."""

import asyncio
import contextlib
import functools
import importlib.util
import sys
from collections.abc import AsyncIterator

import click

from tensorsift_server.cli.bootstrap import process
from tensorsift_server.cli.bootstrap.settings import Settings
from tensorsift_server.cluster.gateway import startup
from tensorsift_server.cluster.gateway.executor import Gateway


@contextlib.asynccontextmanager
async def run_shards(gateway: Gateway, settings: Settings, stopping: asyncio.Event) -> AsyncIterator[None]:
    """Restore the gateway's store, and keep its shards running on Ray until the block ends."""
    if not importlib.util.find_spec("ray"):
        raise click.ClickException("--ray needs Ray; install tensorsift[ray]")
    from tensorsift_server.cluster import ray_transport

    assert settings.ray
    assert settings.shards
    use_gpus = set(settings.devices) != {"cpu"}
    start = functools.partial(
        ray_transport.start_shards, settings.ray, use_gpus=use_gpus, set_up=set_up_shard
    )
    cluster = startup.ClusterSettings(
        settings.shards, settings.data_dir, settings.memory, not settings.no_optimise
    )
    async with contextlib.AsyncExitStack() as running:
        # Ray prints to stdout, whose first line must be `listening on`.
        with contextlib.redirect_stdout(sys.stderr):
            await running.enter_async_context(startup.run_cluster(gateway, cluster, start))
            await startup.wait_for_shards(gateway, stopping)
        yield


def set_up_shard() -> int:
    """Tune a shard's process, from within it, and return the default budget of its machine."""
    process.tune()
    return process.default_memory()
