"""The commands that call a server: `ls`, `put`, `get`, `rm` and `info`."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

import tensorsift as ts
from tensorsift._calls import timestamp, write_options
from tensorsift_server.cli import files, snapshot
from tensorsift_server.cli.connection import showing_progress, with_client
from tensorsift_server.cli.options import json_flag, name_filters
from tensorsift_server.cli.progress import print_json, print_table, readable_size
from tensorsift_server.device.allocator import tight_capacity
from tensorsift_server.plan.validate import MAX_ITEMS
from tensorsift_server.store.catalogue import table_prefix_of_schema
from tensorsift_server.store.entry import entry_bytes
from tensorsift_server.tables.layout import SHARDED_PARTS, table_groups


@click.command()
@json_flag
@with_client()
def info(client: ts.Client, as_json: bool) -> None:
    """Describe the server and its devices."""
    server = client.info()
    if as_json:
        print_json({"address": client.address} | dataclasses.asdict(server))
        return
    storage = "kept on disk" if server.durable else "in memory only"
    access = ", read-only" if server.read_only else ""
    click.echo(f"tensorsift {server.version} at {client.address}; tensors are {storage}{access}")
    print_table(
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
@json_flag
@with_client()
def ls(client: ts.Client, prefix: str, as_json: bool) -> None:
    """List the stored tensors whose names start with PREFIX."""
    if as_json:
        print_json(list(map(described, client.list(prefix))))
    else:
        print_table(map(listing_row, client.list(prefix)))


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--name", help="For a file of one tensor: its name on the server.")
@click.option("--ttl", type=float, metavar="SECONDS", help="Delete them after this long; 0 is never.")
@click.option("--device", metavar="cpu|cuda|cuda:N", help="Where to keep them.")
@click.option("--sharded", is_flag=True, help="Spread their rows over the server's shards.")
@name_filters(click.option)
@with_client()
def put(
    client: ts.Client,
    file: Path,
    name: str | None,
    ttl: float | None,
    device: str | None,
    sharded: bool,
    only: tuple[str, ...],
    skip: tuple[str, ...],
) -> None:
    """Store the tensors of a .safetensors, .npy or .npz FILE, or of a folder of them, in one commit.

    A backup's tensors get back their expiry, unless --ttl is given, and their sharding.
    """
    report = functools.partial(click.echo, err=True)
    found = files.find_tensors([file], only, skip, report)
    if name is not None and len(found) != 1:
        raise click.ClickException(f"{file} holds {len(found)} tensors, and --name is for a file of one")
    if ttl is None:
        found = files.unexpired(found, lambda line: report(f"{line}; --ttl would restore it"))
    writes, unsharded = {}, _kept_on_gateway(found)
    for key, tensor in found.items():
        options = write_options(ttl, True, (sharded and key not in unsharded) or tensor.description.sharded)
        if ttl is None and (expires := tensor.description.expires):
            options += (("expire_time", timestamp(expires)),)
        writes[key if name is None else name] = tensor.read(), options
    most, is_split = MAX_ITEMS, False
    while names := next(snapshot.batches(writes, most, keep_tables=True), None):
        is_split |= len(names) < len(writes)
        try:
            with showing_progress(client, "sending"):
                call = client._calls.put(
                    [(key, *writes[key]) for key in names],
                    None,
                    device,
                    None,
                    None,
                    _left_over(client, names),
                )
                handles = client._drive(call)
        except ts.ResourceExhausted as error:
            smaller = snapshot.smaller_batch(error, len(names))
            sizes = {key: array.nbytes for key, (array, _) in writes.items()}
            if not smaller or not _can_put_in_parts(client, sizes, is_split):
                raise
            if not is_split:
                report(
                    "the server has too little memory for one commit of so many names, so this makes several"
                )
            most = smaller
            continue
        print_table(map(listing_row, handles))
        for key in names:
            del writes[key]


def _kept_on_gateway(names: Iterable[str]) -> set[str]:
    """Those of the names that belong to tables, and are never sharded."""
    return {
        name
        for schema, group in table_groups(names).items()
        if (prefix := table_prefix_of_schema(schema))
        for name in group
        if name.removeprefix(prefix).partition("/")[0] not in SHARDED_PARTS
    }


def _left_over(client: ts.Client, names: list[str]) -> list[str]:
    """The tensors of the stored tables that these replace, which the new versions do not have."""
    stored = (client.list(prefix) for prefix in map(table_prefix_of_schema, names) if prefix)
    tables = (own for own in stored if any(table_prefix_of_schema(handle.name) for handle in own))
    return sorted({handle.name for own in tables for handle in own}.difference(names))


def _can_put_in_parts(client: ts.Client, sizes: dict[str, int], is_split: bool) -> bool:
    """Whether tensors of these sizes fit, and a put that would have been one commit replaces nothing."""
    needed = sum(tight_capacity(nbytes) + entry_bytes(name) for name, nbytes in sizes.items())
    room = sum(device.memory_limit - device.memory_used for device in client.info().devices)
    return needed <= room and (is_split or not any(handle.name in sizes for handle in client.list()))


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
@with_client()
def get(client: ts.Client, names: tuple[str, ...], everything: bool, output: Path) -> None:
    """Save tensors, all as they were at one moment."""
    if bool(names) == everything:
        raise click.UsageError("give either names or --all")
    files.check_writable(output)
    saved = snapshot.save(client, None if everything else names, output)
    size = readable_size(sum(description.layout.nbytes for description in saved.values()))
    click.echo(f"saved {len(saved)} tensor{'s' * (len(saved) != 1)}, {size}, to {output}")


@click.command()
@click.argument("names", nargs=-1, required=True)
@with_client()
def rm(client: ts.Client, names: tuple[str, ...]) -> None:
    """Delete tensors: all of them, or if one does not exist, none."""
    client.run(delete=list(dict.fromkeys(names)))


def listing_row(handle: ts.Handle) -> list[str]:
    expiry = f"expires {handle.expires:%Y-%m-%d %H:%M:%S} UTC" if handle.expires else ""
    size = readable_size(_size(handle))
    return [handle.name, str(handle.dtype), str(list(handle.shape)), size, handle.device, expiry]


def described(handle: ts.Handle) -> dict[str, Any]:
    """A tensor's metadata, for JSON."""
    return {
        "name": handle.name,
        "dtype": str(handle.dtype),
        "shape": handle.shape,
        "bytes": _size(handle),
        "device": handle.device,
        "etag": handle.etag,
        "expires": handle.expires and handle.expires.isoformat(),
        "derived": handle.derived,
    }


def _size(handle: ts.Handle) -> int:
    return math.prod(handle.shape) * handle.dtype.itemsize
