"""`ls`, `put`, `get`, `rm` and `info`."""

import contextlib
import math
import resource
from collections.abc import Iterable
from pathlib import Path

import click

import tensorsift as ts
from tensorsift_server.cli import files, snapshot
from tensorsift_server.cli.connection import connected, showing_progress
from tensorsift_server.cli.progress import readable_size


@click.command()
@connected()
def info(client: ts.Client) -> None:
    """Describe the server and its devices."""
    server = client.info()
    storage = "kept on disk" if server.durable else "in memory only"
    access = ", read-only" if server.read_only else ""
    click.echo(f"tensorsift {server.version} at {client.address}; tensors are {storage}{access}")
    _table(
        [
            device.name,
            device.description,
            f"FAILED: {device.fault}"
            if device.fault
            else f"{readable_size(device.memory_used)} of {readable_size(device.memory_limit)} in use",
        ]
        for device in server.devices
    )


@click.command()
@click.argument("prefix", default="")
@connected()
def ls(client: ts.Client, prefix: str) -> None:
    """List the stored tensors whose names start with PREFIX."""
    _table(map(_row, client.list(prefix)))


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--name", help="For a file of one tensor: its name on the server.")
@click.option("--ttl", type=float, metavar="SECONDS", help="Delete them after this long.")
@click.option("--device", metavar="cpu|cuda|cuda:N", help="Where to keep them.")
@click.option("--sharded", is_flag=True, help="Spread their rows over the server's shards.")
@connected()
def put(
    client: ts.Client, file: Path, name: str | None, ttl: float | None, device: str | None, sharded: bool
) -> None:
    """Store the tensors of a .safetensors, .npy or .npz FILE, or of a folder of them, in one commit."""
    found = files.find_tensors([file])
    if name is not None and len(found) != 1:
        raise click.ClickException(f"{file} holds {len(found)} tensors, and --name is for a file of one")
    with contextlib.suppress(ValueError, OSError):  # Every mapped file stays open.
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    arrays = {key if name is None else name: tensor.read() for key, tensor in found.items()}
    for names in snapshot.batches(arrays):
        batch = {one: arrays[one] for one in names}
        with showing_progress(client, "sending"):
            handles = client._drive(client._calls.put(batch, ttl, {}, True, device, sharded, None))
        _table(map(_row, handles))


@click.command()
@click.argument("names", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every tensor: a backup, which `put` restores.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .safetensors, .npy or .npz file.",
)
@connected()
def get(client: ts.Client, names: tuple[str, ...], everything: bool, output: Path) -> None:
    """Save tensors, all as they were at one moment."""
    if bool(names) == everything:
        raise click.UsageError("give either names or --all")
    files.check_writable(output)
    saved = snapshot.save(client, None if everything else names, output)
    size = readable_size(sum(layout.nbytes for layout in saved.values()))
    click.echo(f"saved {len(saved)} tensor{'s' * (len(saved) != 1)}, {size}, to {output}")


@click.command()
@click.argument("names", nargs=-1, required=True)
@connected()
def rm(client: ts.Client, names: tuple[str, ...]) -> None:
    """Delete tensors: all of them, or if one does not exist, none."""
    client.run(delete=list(dict.fromkeys(names)))


def _row(handle: ts.Handle) -> list[str]:
    expiry = f"expires {handle.expires:%Y-%m-%d %H:%M:%S} UTC" if handle.expires else ""
    size = readable_size(math.prod(handle.shape) * handle.dtype.itemsize)
    return [handle.name, str(handle.dtype), str(list(handle.shape)), size, handle.device, expiry]


def _table(cells: Iterable[list[str]]) -> None:
    rows = list(cells)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
