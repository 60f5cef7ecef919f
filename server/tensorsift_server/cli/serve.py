"""`tensorsift serve`: its flags and their checks. `bootstrap` builds and runs the server."""

import logging
import signal
from pathlib import Path
from typing import Any

import click
import grpc
import uvloop

from tensorsift_server.cli import certificates, logs, options
from tensorsift_server.cli.bootstrap import process
from tensorsift_server.cli.bootstrap.settings import Settings
from tensorsift_server.cli.options import Address, option

log = logging.getLogger(__name__)

MIN_MEMORY = 1 << 20
MAX_SHARDS = 1024
_FILE = {"type": click.Path(path_type=Path), "metavar": "FILE"}


@click.command()
@option(
    "--listen", type=options.address, default="127.0.0.1:50051", metavar="HOST:PORT", help="Port 0 picks one."
)
@option(
    "--http-listen",
    type=options.address,
    metavar="HOST:PORT",
    help="Also serve JSON over HTTP, /healthz and the console here.",
)
@option(
    "--http-host",
    "http_hosts",
    multiple=True,
    metavar="NAME",
    help="Repeatable. A name that HTTP callers use, besides localhost and IP addresses. It may have a *.",
)
@option(
    "--socket",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Also listen on this local socket, for this user's processes: ts.connect('local:PATH').",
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
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # With a token file, it gets a handler that reloads that.
    process.share_one_heap()
    process.allow_open_files()
    settings = Settings(**flags)
    addresses = [settings.listen, *filter(None, [settings.http_listen])]
    for address in addresses:
        check_exposure(address, bool(settings.token_file or settings.tls_client_ca), settings.no_auth)
    tls = _credentials(settings)
    if settings.memory is not None and settings.memory < MIN_MEMORY:
        raise click.ClickException(f"--memory is {settings.memory} bytes; use 1MiB or more, with its unit")
    if bool(settings.ray) != bool(settings.shards):
        raise click.ClickException("--ray and --shards go together; give both or neither")
    if (settings.only or settings.skip) and not settings.load:
        raise click.ClickException("--only and --skip choose among the tensors of --load, which is not given")
    if settings.http_hosts and not settings.http_listen:
        raise click.ClickException("--http-host names the server of --http-listen, which is not given")
    logs.configure()
    if settings.token_file and not tls and not all(address.is_loopback for address in addresses):
        log.warning("tokens cross the network in clear text; add --tls-cert and --tls-key")
    # This imports Numba, which is slow to load and which the other commands do not need.
    from tensorsift_server.cli.bootstrap.server import run_server

    uvloop.run(run_server(settings, tls))


def check_exposure(listen: Address, authenticates: bool, no_auth: bool) -> None:
    """Refuse to listen beyond loopback without authentication, unless --no-auth is given.

    --no-auth never turns off the checks that other flags ask for.
    """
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
