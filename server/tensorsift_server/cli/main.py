"""The entry point of the `tensorsift` command, and its subcommands."""

import sys

import click

import tensorsift
from tensorsift_server.cli.compile import compile_kernels
from tensorsift_server.cli.demo import demo
from tensorsift_server.cli.health import health
from tensorsift_server.cli.serve import serve
from tensorsift_server.cli.show import show
from tensorsift_server.cli.table.commands import table
from tensorsift_server.cli.tensors import get, info, ls, put, rm


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(tensorsift.__version__, prog_name="tensorsift")
def cli() -> None:
    """A gRPC service that picks elements out of tensors."""


for command in (serve, demo, compile_kernels, health, info, ls, show, put, get, rm, table):
    cli.add_command(command)


def main() -> None:
    try:
        cli(prog_name="tensorsift")
    except tensorsift.Error as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
