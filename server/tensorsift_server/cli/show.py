"""`tensorsift show`, which prints a tensor's values. The server selects those that are printed."""

import math
import sys
from typing import Any

import click
import numpy as np

import tensorsift as ts
from tensorsift._shared.dtypes import BFLOAT16, Array
from tensorsift_server.cli.connection import with_client
from tensorsift_server.cli.options import json_flag
from tensorsift_server.cli.progress import print_json
from tensorsift_server.cli.table.records import json_values
from tensorsift_server.cli.tensors import described, listing_row

SUMMARISED_ABOVE, EDGE_ITEMS = 1000, 3  # As NumPy prints.
MAX_VALUES = 1 << 20


@click.command()
@click.argument("name")
@click.option(
    "--slice", "subscript", default="", metavar="ITEMS", help="As in NumPy, such as '0, 10:20, ::2'."
)
@click.option("--all", "everything", is_flag=True, help="Print every value, not just the edges of many.")
@json_flag
@with_client()
def show(client: ts.Client, name: str, subscript: str, everything: bool, as_json: bool) -> None:
    """Print the values of tensor NAME."""
    try:
        handle = client.stat(name)
    except ts.NotFound:
        if name in client.list_tables(name):
            raise click.ClickException(f"{name!r} is a table; use `tensorsift table show`") from None
        raise
    items = _items(subscript, handle.shape)
    positions = [range(extent)[item] for extent, item in zip(handle.shape, items, strict=True)]
    count = math.prod(len(own) for own in positions if isinstance(own, range))
    is_summary = count > SUMMARISED_ABOVE and not (everything or as_json)
    if is_summary:
        values = _edges(client, handle, positions)
    else:
        _check_count(count)
        values = client.run(handle[tuple(items)])
    if as_json:
        return print_json(described(handle) | {"values": json_values(values[None], strict=True)[0]})
    click.echo("  ".join(listing_row(handle)).rstrip())
    printable = values.astype(np.float32) if values.dtype == BFLOAT16 else values
    threshold = 0 if is_summary else sys.maxsize
    return click.echo(
        np.array2string(printable, threshold=threshold, edgeitems=EDGE_ITEMS, floatmode="unique")
    )


def _items(subscript: str, shape: tuple[int, ...]) -> list[int | slice]:
    """An index or a slice for each axis."""
    texts = [text.strip() for text in subscript.strip().removeprefix("[").removesuffix("]").split(",")]
    texts = texts if texts[-1] else texts[:-1]
    at = texts.index("...") if "..." in texts else len(texts)
    before, after = texts[:at], texts[at + 1 :]
    if (spare := len(shape) - len(before) - len(after)) < 0:
        raise click.ClickException(
            f"--slice has {len(shape) - spare} items, and the tensor's rank is {len(shape)}"
        )
    return list(map(_item, [*before, *[":"] * spare, *after], shape))


def _item(text: str, extent: int) -> int | slice:
    try:
        parts = [int(part) if part.strip() else None for part in text.split(":")]
        item: Any = int(text) if len(parts) == 1 else slice(*parts)
        range(extent)[item]
    except IndexError:
        raise click.ClickException(f"index {text} is out of bounds for an axis of {extent}") from None
    except (ValueError, TypeError):
        raise click.ClickException(f"{text!r} is neither an index nor a range, such as 3 or 0:10:2") from None
    return item  # type: ignore[no-any-return]


def _edges(client: ts.Client, handle: ts.Handle, positions: list[Any]) -> Array:
    """The first and last values of each long axis, with one between them for NumPy to print as `...`."""
    chosen = [
        [*own[: EDGE_ITEMS + 1], *own[EDGE_ITEMS + 1 :][-EDGE_ITEMS:]] if isinstance(own, range) else [own]
        for own in positions
    ]
    _check_count(math.prod(map(len, chosen)))
    coordinates = np.stack(np.meshgrid(*chosen, indexing="ij", copy=False), -1)
    shape = [len(edges) for edges, own in zip(chosen, positions, strict=True) if isinstance(own, range)]
    return client.run(ts.gather_nd(handle, coordinates.reshape(-1, len(chosen)))).reshape(shape)


def _check_count(count: int) -> None:
    if count > MAX_VALUES:
        raise click.ClickException(
            f"that is {count:,} values, and show prints at most {MAX_VALUES:,}; "
            "choose fewer with --slice, or save them with `tensorsift get`"
        )
