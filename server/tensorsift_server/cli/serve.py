"""`tensorsift serve`."""

import asyncio
import contextlib
import logging
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import click
import grpc
import uvloop

from tensorsift_server.cli import certificates, files, logs, options
from tensorsift_server.cli.bootstrap import process
from tensorsift_server.cli.options import Address, option

log = logging.getLogger(__name__)

MIN_MEMORY = 1 << 20
MAX_SHARDS = 1024
_FILE = {"type": click.Path(path_type=Path), "metavar": "FILE"}


@dataclass(frozen=True)
class Settings:
    listen: Address
    load: tuple[Path, ...]
    only: tuple[str, ...]
    skip: tuple[str, ...]
    load_conflict: Literal["file", "stored"] | None
    devices: tuple[str, ...]
    memory: int | None
    data_dir: Path | None
    token_file: Path | None
    no_auth: bool
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    read_only: bool
    metrics_listen: Address | None
    ray: str | None
    shards: int | None
    child: bool
    no_optimise: bool


@click.command()
@option(
    "--listen", type=options.address, default="127.0.0.1:50051", metavar="HOST:PORT", help="Port 0 picks one."
)
@option(
    "--load",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Repeatable: a .safetensors, .npy or .npz file, or a folder of them.",
)
@options.name_filters()
@option(
    "--load-conflict",
    type=click.Choice(["file", "stored"]),
    help="Which to keep, where a stored tensor and its --load file have both changed.",
)
@option(
    "--device",
    "devices",
    multiple=True,
    metavar="cpu|cuda|cuda:N",
    help="Repeatable. The default is the CPU and every usable GPU.",
)
@option(
    "--memory",
    type=options.size,
    metavar="SIZE",
    help="The budget of host memory, such as 8GiB. The default is half of it.",
)
@option(
    "--data-dir",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Keep stored tensors in this folder, and sync each write before it is acknowledged.",
)
@option("--token-file", **_FILE, help="Lines of TOKEN [read|write [PREFIX]]. Changes take effect in seconds.")
@option("--tls-cert", **_FILE, help="Serve TLS, with this PEM certificate chain.")
@option("--tls-key", **_FILE, help="The private key of --tls-cert.")
@option("--tls-client-ca", **_FILE, help="Accept only callers with a certificate from these authorities.")
@option("--read-only", is_flag=True, help="Refuse every write and delete.")
@option("--no-auth", is_flag=True, help="Let anybody who can reach the port read and write everything.")
@option("--metrics-listen", type=options.address, metavar="HOST:PORT", help="Serve Prometheus metrics here.")
@option("--ray", metavar="ADDRESS", help="Be the gateway to shards on this Ray cluster, such as head:6379.")
@option("--shards", type=click.IntRange(1, MAX_SHARDS), metavar="N", help="How many shards to run on Ray.")
@click.option("--child", is_flag=True, hidden=True, help="Stop when standard input closes.")
@click.option(
    "--no-optimise", is_flag=True, hidden=True, help="Run every node as written, to test the planner."
)
def serve(**flags: Any) -> None:
    """Run the server."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Unless there is a token file to read again.
    process.share_one_heap()
    settings = Settings(**flags)
    check_exposure(settings.listen, bool(settings.token_file or settings.tls_client_ca), settings.no_auth)
    tls = _credentials(settings)
    if settings.memory is not None and settings.memory < MIN_MEMORY:
        raise click.ClickException(f"--memory is {settings.memory} bytes; use 1MiB or more, with its unit")
    if bool(settings.ray) != bool(settings.shards):
        raise click.ClickException("--ray and --shards go together; give both or neither")
    if (settings.only or settings.skip) and not settings.load:
        raise click.ClickException("--only and --skip choose among the tensors of --load, which is not given")
    logs.configure()
    if settings.token_file and not tls and not settings.listen.is_loopback:
        log.warning("tokens cross the network in clear text; add --tls-cert and --tls-key")
    uvloop.run(_serve(settings, tls))


def check_exposure(listen: Address, authenticates: bool, no_auth: bool) -> None:
    """Only --no-auth opens a server to strangers. It never turns off the checks that other flags ask for."""
    if not (listen.is_loopback or authenticates or no_auth):
        raise click.ClickException(
            f"{listen} can be reached from other machines; add --token-file or --tls-client-ca, "
            "or --no-auth to let anybody in"
        )


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise click.ClickException("TLS needs both --tls-cert and --tls-key")
    identity = certificates.identity(settings.tls_cert, settings.tls_key)
    callers = certificates.authorities(settings.tls_client_ca) if settings.tls_client_ca else None
    return grpc.ssl_server_credentials([identity], callers, require_client_auth=callers is not None)


async def _serve(settings: Settings, tls: grpc.ServerCredentials | None) -> None:
    # Numba takes a while to import, and the other commands do without it.
    from tensorsift_server.cli.bootstrap.cluster import restored
    from tensorsift_server.cli.bootstrap.load import load
    from tensorsift_server.cluster.gateway.executor import Gateway
    from tensorsift_server.device.placement import DevicePool
    from tensorsift_server.execute.executor import LocalExecutor
    from tensorsift_server.rpc import metrics
    from tensorsift_server.rpc.auth import Access
    from tensorsift_server.rpc.server import Server
    from tensorsift_server.store.disk.journal import DiskJournal
    from tensorsift_server.store.journal import MemoryJournal
    from tensorsift_server.store.store import Store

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
        kind = Gateway if settings.ray else LocalExecutor
        server = Server(kind(pool, Store(journal, pool.host.memory), not settings.no_optimise), access)
        port = server.bind(str(settings.listen), tls)
        if settings.metrics_listen:
            metrics.Metrics(server, settings.data_dir).attach()
        for device in pool.devices:
            log.info("%s: %s, %s bytes", device.name, device.backend.description, f"{device.memory.limit:,}")
        if pool.host in pool.devices and len(pool.devices) > 1:
            log.info(
                'new tensors go to the CPU, unless put is given device="cuda"; '
                "start the server with --device cuda to keep them all on a GPU"
            )
        await running.enter_async_context(restored(server.executor, settings, stopping))
        if settings.data_dir:
            log.info(
                "tensors are kept in %s, which has %d",
                settings.data_dir,
                len(server.executor.store.catalogue),
            )
        else:
            log.info("tensors live in memory only, and are lost when the server stops")
        if to_load:
            await load(server.executor, to_load, settings.load_conflict)
            to_load.clear()  # Closes their files.
        process.tune()
        await server.start()
        click.echo(f"listening on {settings.listen._replace(port=port)}")
        await stopping.wait()
        if settings.child:
            loop.remove_reader(sys.stdin)
        log.info("stopping")
        await server.stop()
