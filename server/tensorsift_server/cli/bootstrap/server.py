"""A server's start-up, in order, and its shutdown."""

import asyncio
import contextlib
import logging
import signal
import sys

import click
import grpc

from tensorsift_server.cli import certificates, files
from tensorsift_server.cli.bootstrap import process
from tensorsift_server.cli.bootstrap.cluster import run_shards
from tensorsift_server.cli.bootstrap.load import load
from tensorsift_server.cli.bootstrap.settings import Settings
from tensorsift_server.cluster.data_dir import check_not_cluster
from tensorsift_server.cluster.gateway.executor import Gateway
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.execute.executor import LocalExecutor
from tensorsift_server.rpc import metrics
from tensorsift_server.rpc.auth import Access
from tensorsift_server.rpc.server import Server
from tensorsift_server.store.disk.journal import DiskJournal
from tensorsift_server.store.journal import MemoryJournal
from tensorsift_server.store.store import Store

log = logging.getLogger(__name__)


async def run_server(settings: Settings, tls: grpc.ServerCredentials | None) -> None:
    """Restore and load the tensors, then serve until SIGTERM or SIGINT, or with --child, the end of stdin."""
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    access = Access(settings.token_file, settings.read_only)
    if settings.token_file:
        loop.add_signal_handler(signal.SIGHUP, access.reload)
    if settings.child:
        loop.add_reader(sys.stdin, stopping.set)

    to_load = files.find_tensors(settings.load, settings.only, settings.skip, log.warning)
    if where := settings.metrics_listen:
        log.info("metrics are at http://%s/metrics", where._replace(port=metrics.listen(*where)))
    pool = DevicePool(settings.devices, settings.memory or process.default_memory())
    journal = DiskJournal(settings.data_dir) if settings.data_dir else MemoryJournal()
    async with contextlib.AsyncExitStack() as running:
        running.callback(pool.close)
        running.callback(journal.close)
        store = Store(journal, pool.host.memory)
        executor = (Gateway if settings.ray else LocalExecutor)(pool, store, not settings.no_optimise)
        server = Server(executor, access)
        addresses = [str(settings.listen._replace(port=server.bind(str(settings.listen), tls)))]
        if settings.http_listen:
            addresses.append(_bind_http(server, settings))
        if settings.socket:
            running.callback(server.bind_local(settings.socket).close)
        if settings.metrics_listen:
            metrics.Metrics(server, settings.data_dir).attach()
        for device in pool.devices:
            log.info("%s: %s, %s bytes", device.name, device.backend.description, f"{device.memory.limit:,}")
        if pool.host in pool.devices and len(pool.devices) > 1:
            log.info(
                'new tensors go to the CPU, unless put is given device="cuda"; '
                "start the server with --device cuda to keep them all on a GPU"
            )
        if isinstance(executor, Gateway):
            await running.enter_async_context(run_shards(executor, settings, stopping))
        else:
            if settings.data_dir:
                check_not_cluster(journal, settings.data_dir)
            await store.restore(pool)
        if settings.data_dir:
            log.info("tensors are kept in %s, which has %d", settings.data_dir, len(store.catalogue))
        else:
            log.info("tensors live in memory only, and are lost when the server stops")
        if to_load:
            await load(executor, to_load, settings.load_conflict)
            to_load.clear()  # Closes their files.
        process.tune()
        await server.start()
        click.echo("\n".join(f"listening on {address}" for address in addresses))
        await stopping.wait()
        if settings.child:
            loop.remove_reader(sys.stdin)
        log.info("stopping")
        await server.stop()


def _bind_http(server: Server, settings: Settings) -> str:
    """Bind the HTTP port, and return its URL."""
    where, certificate, key = settings.http_listen, settings.tls_cert, settings.tls_key
    assert where
    tls = (
        certificates.server_context(certificate, key, settings.tls_client_ca) if certificate and key else None
    )
    port = server.bind_http(*where, tls, settings.http_hosts)
    return f"{'https' if tls else 'http'}://{where._replace(port=port)}"
