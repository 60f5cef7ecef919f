"""`tensorsift health`, for a container's health check."""

import click
from grpc_health.v1 import health_pb2

import tensorsift as ts
from tensorsift._actions import Unary
from tensorsift_server.cli.connection import with_client

TIMEOUT_SECONDS = 5.0


@click.command()
@with_client()
def health(client: ts.Client) -> None:
    """Exit with status 0 if the server is ready, and 1 if not. It needs no token, and tries once."""
    raw = client._perform(Unary("Check", b"", client._timeout or TIMEOUT_SECONDS))
    if health_pb2.HealthCheckResponse.FromString(raw).status != health_pb2.HealthCheckResponse.SERVING:
        raise click.ClickException(
            "the server is compiling kernels, is stopping, or has a device that failed"
        )
    click.echo("ok")
