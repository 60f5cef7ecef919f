"""The commands of `tensorsift table`. Those that need pyarrow import it as they run, since that is slow."""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np

import tensorsift as ts
from tensorsift._shared.columns import Kind
from tensorsift_server.cli import files
from tensorsift_server.cli.connection import with_client
from tensorsift_server.cli.options import json_flag
from tensorsift_server.cli.progress import print_json, print_table, readable_size
from tensorsift_server.cli.table.records import records_of
from tensorsift_server.cli.table.types import Override, parse_override

CELL_CHARACTERS = 60
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _param(text: str) -> tuple[str, Any]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise click.BadParameter(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _filter_options(command: Any) -> Any:
    where = click.option("--where", metavar="EXPRESSION", help='A filter, such as "year >= 2020".')
    params = click.option(
        "--param",
        "params",
        type=_param,
        multiple=True,
        metavar="NAME=VALUE",
        help="Repeatable. JSON, or else a string.",
    )
    columns = click.option(
        "--select",
        "columns",
        multiple=True,
        metavar="COLUMN",
        help="Repeatable. By default, all but the vectors.",
    )
    offset = click.option("--offset", default=0, help="How many rows to skip.")
    return where(params(columns(offset(json_flag(command)))))


@click.group()
def table() -> None:
    """Import, inspect, search, export and delete keyed tables."""


@table.command("import")
@click.argument("name")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=_FILE)
@click.option("--key", metavar="COLUMN", help="The column of unique ids. A new table needs it.")
@click.option(
    "--type",
    "types",
    type=parse_override,
    multiple=True,
    metavar="COLUMN=TYPE",
    help="Repeatable. Such as vec=float32 or zip=string.",
)
@click.option("--skip", multiple=True, metavar="COLUMN", help="Repeatable. Leave this column out.")
@click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="For CSV: the decimal mark. The other then groups thousands.",
)
@click.option("--device", metavar="cpu|cuda|cuda:N", help="For a new table: where to keep it.")
@click.option("--sharded", is_flag=True, help="For a new table: spread its rows over the server's shards.")
@json_flag
@with_client()
def import_files(
    client: ts.Client,
    name: str,
    paths: tuple[Path, ...],
    key: str | None,
    types: tuple[tuple[str, Override], ...],
    skip: tuple[str, ...],
    decimal: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Create or upsert table NAME from Parquet, Arrow, JSON Lines and CSV files.

    Every row is checked before the first is written.
    """
    from tensorsift_server.cli.table.importing import Import

    inserted, updated = Import(client, name, paths, key, dict(types), set(skip), decimal).run(**options)
    stored = client.table(name)
    if as_json:
        return print_json(_described(stored) | {"inserted": inserted, "updated": updated})
    click.echo(f"inserted {inserted:,} rows and updated {updated:,}")
    return _print_schema(stored)


@table.command()
@click.argument("prefix", default="")
@json_flag
@with_client()
def ls(client: ts.Client, prefix: str, as_json: bool) -> None:
    """List the tables whose names start with PREFIX."""
    tables = []
    for name in client.list_tables(prefix):
        try:
            tables.append(_described(client.table(name)))
        except ts.NotFound:  # It was dropped meanwhile.
            pass
        except (ts.DataLoss, ts.FailedPrecondition) as error:
            click.echo(f"left out {name!r}: {error}", err=True)
    if as_json:
        return print_json(tables)
    return print_table(
        [
            own["name"],
            f"{own['rows']:,} rows",
            f"{len(own['columns'])} columns",
            readable_size(own["bytes"]),
            own["device"],
        ]
        for own in tables
    )


@table.command()
@click.argument("name")
@click.argument("keys", nargs=-1)
@click.option("--limit", default=10, help="The most rows to show.")
@_filter_options
@with_client()
def show(
    client: ts.Client,
    name: str,
    keys: tuple[str, ...],
    params: Any,
    columns: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Show a table's columns and its first rows, or the rows that have these KEYS."""
    if keys and options["where"] is not None:
        raise click.UsageError("give either keys or --where")
    stored = client.table(name)
    if keys:
        rows = stored.get([_key(stored, key) for key in keys], columns or None)
    else:
        rows = stored.rows(params=dict(params), columns=columns or None, **options)
    if as_json:
        return print_json(_described(stored) | {"data": records_of(rows, strict=True)})
    _print_schema(stored)
    click.echo()
    return _print_rows(rows)


@table.command()
@click.argument("name")
@click.option("--query", metavar="JSON|FILE", help="A vector, such as '[0.6, 0.8]', or a file of one tensor.")
@click.option("--like", metavar="KEY", help="Search for this row's vector, and leave the row out.")
@click.option("-k", default=10, help="The most hits.")
@click.option("--column", help="The vector column, if the table has several.")
@click.option("--metric", type=click.Choice(["cosine", "dot", "l2"]), default="cosine")
@click.option(
    "--boost", metavar="EXPRESSION", help="Added to each similarity, or subtracted from each distance."
)
@click.option("--group-by", metavar="COLUMN", help="Keep only the best row for each value.")
@click.option("--score-name", default="score", help="The name of the scores' column.")
@_filter_options
@with_client()
def search(
    client: ts.Client,
    name: str,
    query: str | None,
    like: str | None,
    params: Any,
    columns: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Show the rows nearest to a vector, best first."""
    stored = client.table(name)
    if like is not None and query is None:
        vectors = [own for own, column_type in stored.columns.items() if column_type.is_vector]
        if len(chosen := [options["column"]] if options["column"] else vectors) != 1:
            raise click.UsageError(
                f"--like needs one vector column, and there are {len(chosen)}; name it with --column"
            )
        options["exclude"] = [_key(stored, like)]
        vector = stored.get(options["exclude"], chosen)[chosen[0]][0]
    elif query is not None and like is None:
        vector = _read_query(query)
    else:
        raise click.UsageError("give either --query or --like")
    found = stored.search(vector, params=dict(params), columns=columns or None, **options)
    if as_json:
        return print_json(
            [records_of(hits, strict=True) for hits in found]
            if isinstance(found, list)
            else records_of(found, strict=True)
        )
    for hits in found if isinstance(found, list) else [found]:
        _print_rows(hits)
    return None


@table.command()
@click.argument("name")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .parquet, .arrow, .jsonl or .csv file.",
)
@json_flag
@with_client()
def export(client: ts.Client, name: str, output: Path, as_json: bool) -> None:
    """Save a table's rows, all as they were at one moment."""
    from tensorsift_server.cli.table.exporting import export_table

    rows = export_table(client, name, output)
    click.echo(
        json.dumps({"name": name, "rows": rows, "file": str(output)})
        if as_json
        else f"saved {rows:,} rows to {output}"
    )


@table.command()
@click.argument("names", nargs=-1, required=True)
@with_client()
def rm(client: ts.Client, names: tuple[str, ...]) -> None:
    """Delete tables. If one does not exist, it deletes none."""
    for name in names:
        if name not in client.list_tables(name):
            raise click.ClickException(f"no table is named {name!r}")
    for name in dict.fromkeys(names):
        client.drop_table(name)


def _key(stored: ts.Table, text: str) -> str | int:
    if stored.columns[stored.key].kind is not Kind.NUMBER:
        return text
    try:
        return int(text)
    except ValueError:
        raise click.UsageError(f"{text!r} is not a key of this table, whose keys are integers") from None


def _read_query(text: str) -> Any:
    if text.lstrip().startswith("["):
        try:
            return json.loads(text)
        except ValueError as error:
            raise click.UsageError(f"--query is not a list in JSON: {error}") from None
    if len(found := files.find_tensors([Path(text)])) != 1:
        raise click.UsageError(f"{text} holds {len(found)} tensors, and --query is for a file of one")
    return np.asarray(found.popitem()[1].read())


def _described(stored: ts.Table) -> dict[str, Any]:
    columns, info = {name: str(own) for name, own in stored.columns.items()}, stored._info
    return {
        "name": stored.name,
        "key": stored.key,
        "rows": info.rows,
        "bytes": info.stored_bytes,
        "device": stored.device,
        "columns": columns,
    }


def _print_schema(stored: ts.Table) -> None:
    own = _described(stored)
    click.echo(f"{stored.name}: {own['rows']:,} rows, {readable_size(own['bytes'])}, on {stored.device}")
    print_table(
        [f"  {name}", _shown(text), "key" * (name == stored.key)] for name, text in own["columns"].items()
    )


def _print_rows(rows: dict[str, Any]) -> None:
    print_table([list(rows), *([_shown(value) for value in record.values()] for record in records_of(rows))])


def _shown(value: Any) -> str:
    """A value on one line, with no character that a terminal would act on."""
    text = (
        value
        if isinstance(value, str)
        else f"{value:.6g}"
        if isinstance(value, float)
        else json.dumps(value, ensure_ascii=False)
    )
    shortened = text if len(text) <= CELL_CHARACTERS else text[: CELL_CHARACTERS - 3] + "..."
    return "".join(own if own.isprintable() else repr(own)[1:-1] for own in shortened)
