"""The entry point."""

import sys

import click

import tensorsift
from tensorsift_server.cli.serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(tensorsift.__version__, prog_name="tensorsift")
def cli() -> None:
    """A gRPC service that picks elements out of tensors."""


cli.add_command(serve)


def main() -> None:
    try:
        cli(prog_name="tensorsift")
    except tensorsift.Error as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
