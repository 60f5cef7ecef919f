"""`table export`. It saves a snapshot of the tensors beside the output, and converts that in batches."""

import csv
import io
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet

import tensorsift as ts
from tensorsift._shared.columns import DAYS, LISTS, TEXTS, Cells, Kind
from tensorsift._shared.dtypes import BFLOAT16, Array
from tensorsift._table_calls import rows_of
from tensorsift.v1 import table_pb2
from tensorsift_server.cli import files, snapshot
from tensorsift_server.cli.files.write import check_replaceable, replacing
from tensorsift_server.cli.progress import bar
from tensorsift_server.cli.table.readers import BATCH_BYTES
from tensorsift_server.cli.table.records import records_of
from tensorsift_server.ir.selection import expand
from tensorsift_server.tables import selection
from tensorsift_server.tables.layout import Schema, schema_name

#: A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_Batches = Iterator[list[Cells]]


def export_table(client: ts.Client, name: str, path: Path) -> int:
    """Write the table to a file, which replaces any other once it is whole, and return the number of rows."""
    if not (write := _WRITERS.get(path.suffix.lower())):
        raise click.UsageError(f"cannot write {path}: use {', '.join(_WRITERS)}")
    check_replaceable(path)
    with replacing(path) as file:
        schema, arrays = _snapshot(client, name, Path(file.name).with_name("snapshot.safetensors"))
        write(file, _batches(schema, arrays))
    return len(arrays[schema.key_tensor])


def _snapshot(client: ts.Client, name: str, path: Path) -> tuple[Schema, dict[str, Array]]:
    for _ in range(snapshot.ATTEMPTS):
        client.table(name)
        try:
            snapshot.save(client, [handle.name for handle in client.list(name + "/")], path)
        except ts.NotFound:
            continue
        arrays = {own: tensor.read() for own, tensor in files.find_tensors([path]).items()}
        schema = Schema.decode(name, arrays.pop(schema_name(name)).tobytes())
        if schema.tensors.keys() == arrays.keys():  # Otherwise a column gained a tensor after the listing.
            return schema, arrays
    raise click.ClickException(f"the table's columns changed during each of {snapshot.ATTEMPTS} attempts")


def _batches(schema: Schema, arrays: Mapping[str, Array]) -> _Batches:
    """At least one batch. Each has about `BATCH_BYTES`, however the rows' sizes vary."""
    count, columns = len(arrays[schema.key_tensor]), list(schema.columns.values())
    row_bytes = sum(array[:1].nbytes for name, array in arrays.items() if name not in schema.heaps)
    most, start = max(1, BATCH_BYTES // max(1, row_bytes)), 0

    def take_runs(heap: str, starts: Array, lengths: Array) -> tuple[Array, Array]:
        return arrays[heap][expand(starts, lengths)[1]], lengths.cumsum() - lengths

    with bar("writing", unit=" rows", unit_scale=True, total=count) as progress:
        while True:
            sizes = np.full(min(most, count - start), row_bytes)
            for spans in schema.heaps.values():
                lengths = np.diff(arrays[spans][start : start + most])
                sizes += 8 * lengths.sum(tuple(range(1, lengths.ndim)))  # Each item gets a position.
            rows = slice(
                start, start := min(count, start + max(1, int(sizes.cumsum().searchsorted(BATCH_BYTES))))
            )
            outputs = selection.taken(schema, columns, lambda name, rows=rows: arrays[name][rows], take_runs)  # type: ignore[misc]
            yield list(selection.cells_from(columns, iter(outputs)))
            progress.update(rows.stop - rows.start)
            if start == count:
                return


def _to_arrow(cells: Cells) -> Any:
    """Arrow has no bfloat16, so that becomes float32, which holds it exactly."""
    kind, dtype, shape, zone = cells.type
    nulls = cells.nulls if cells.has_nulls else None
    if kind is Kind.UNKNOWN:
        return pa.nulls(cells.count)
    if kind is Kind.TIMESTAMP:
        own = pa.date32() if dtype == DAYS else pa.timestamp(np.datetime_data(dtype)[0], zone or None)
        return pa.array(cells.values, mask=nulls).cast(own)
    is_nested = kind in LISTS or bool(shape)
    if kind in TEXTS:
        array = pa.array(cells.strings(), pa.string(), mask=None if is_nested else nulls)
    else:
        flat = cells.values.reshape(-1)
        array = pa.array(
            flat.astype(np.float32) if dtype == BFLOAT16 else flat, mask=None if is_nested else nulls
        )
    mask = None if nulls is None else pa.array(nulls)
    if cells.lengths is not None:
        if nulls is not None:  # Parquet refuses a null list that has items.
            array = array.filter(pa.array(np.repeat(~nulls, cells.lengths)))
        lengths = cells.lengths * ~cells.is_null()
        items = pa.nulls(0) if kind is Kind.LIST else array
        return pa.ListArray.from_arrays(
            np.concatenate([[0], lengths.cumsum()]).astype(np.int32), items, mask=mask
        )
    for axis, extent in reversed(list(enumerate(shape))):
        array = pa.FixedSizeListArray.from_arrays(array, extent, mask=None if axis else mask)
    return array


def _write_arrow(file: IO[bytes], batches: _Batches, writer_type: Any = pa.ipc.new_file) -> None:
    tables = (pa.table({cells.name: _to_arrow(cells) for cells in batch}) for batch in batches)
    with writer_type(file, (first := next(tables)).schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _records(batch: list[Cells]) -> list[dict[str, Any]]:
    selection.write_columns(batch, message := table_pb2.GetRowsResponse())
    return records_of(rows_of(message.columns))


def _write_json_lines(file: IO[bytes], batches: _Batches) -> None:
    for batch in batches:
        file.write(
            "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in _records(batch)).encode()
        )


def _write_csv(file: IO[bytes], batches: _Batches) -> None:
    """Lists are written as JSON. An apostrophe keeps a spreadsheet from running text as a formula."""
    text, escaped = io.TextIOWrapper(file, "utf-8-sig", newline=""), 0

    def cell(value: Any) -> Any:
        nonlocal escaped
        if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
            escaped += 1
            return "'" + value
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value

    writer = csv.writer(text)
    for number, batch in enumerate(batches):
        writer.writerows([[cell(cells.name) for cells in batch]] * (not number))
        writer.writerows(map(cell, record.values()) for record in _records(batch))
    text.detach()
    if escaped:
        click.echo(
            f"put an apostrophe before {escaped:,} cells that looked like formulas; other formats keep them",
            err=True,
        )


_WRITERS: dict[str, Any] = {
    ".parquet": lambda file, batches: _write_arrow(file, batches, pyarrow.parquet.ParquetWriter),
    ".arrow": _write_arrow,
    ".jsonl": _write_json_lines,
    ".csv": _write_csv,
}
