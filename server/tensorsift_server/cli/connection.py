"""The connection flags of the commands that call a server."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import grpc

import tensorsift as ts
from tensorsift._channel import DEFAULT_ADDRESS
from tensorsift_server.cli import certificates
from tensorsift_server.cli.options import option
from tensorsift_server.cli.progress import byte_bar

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def with_client(
    default: str | None = DEFAULT_ADDRESS,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A decorator that adds the connection flags.

    The command's first argument is then a client, or None if there is no address.
    """

    def decorate(command: Callable[..., None]) -> Any:
        @option("--server", default=default, metavar="ADDRESS", help="HOST:PORT, or local:PATH for a socket.")
        @option("--token", help="Safer as the variable, which other users cannot see.")
        @option("--tls", is_flag=True, help="Use TLS, and trust the system's authorities.")
        @option("--tls-ca", type=_FILE, help="Use TLS, and trust the authorities in this PEM file.")
        @option("--client-cert", type=_FILE, help="A PEM certificate, for mutual TLS.")
        @option("--client-key", type=_FILE, help="Its private key.")
        @option("--timeout", type=float, metavar="SECONDS", help="A deadline for each call.")
        @functools.wraps(command)
        def run(
            server: str | None, token: str | None, tls: bool, timeout: float | None, **flags: Any
        ) -> None:
            ca, certificate, key = map(flags.pop, ("tls_ca", "client_cert", "client_key"))
            if (certificate is None) != (key is None):
                raise click.UsageError("give --client-cert and --client-key together")
            if server is None:
                return command(None, **flags)
            authorities = certificates.authorities(ca) if ca else None
            identity = certificates.identity(certificate, key) if certificate else (None, None)
            secure = tls or ca or certificate
            credentials = grpc.ssl_channel_credentials(authorities, *identity) if secure else None
            with ts.connect(server, token=token, tls=credentials, timeout=timeout) as client:
                command(client, **flags)

        return run

    return decorate


@contextlib.contextmanager
def showing_progress(client: ts.Client, description: str) -> Iterator[None]:
    """Show a progress bar for the client's transfers during the block."""
    with byte_bar(description) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        client._calls.progress = show
        yield
