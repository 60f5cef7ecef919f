"""Reads Parquet, Arrow, JSON Lines and CSV files, a batch of rows at a time."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tensorsift import InvalidArgument
from tensorsift_server.cli.files.errors import identify, translate_errors
from tensorsift_server.errors import quoted

BATCH_BYTES = 8 << 20
MAX_BATCH_ROWS = 1 << 16
#: A CSV's header is looked for in this many rows, which may have titles, notes or blanks before it.
HEADER_ROWS = 100
_COMPRESSED = (".gz", ".bz2", ".zst")
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


class Batch(NamedTuple):
    #: By name: arrays, or from a text file, lists of Python objects.
    columns: dict[str, Any]
    #: Each row's number in its file, from 1.
    numbers: Sequence[int]
    #: What those numbers count.
    unit: str = "row"
    #: For a CSV, whose values are all strings or null.
    delimiter: str = ""


def read_batches(path: Path, key: str) -> Iterator[Batch]:
    """Yields at least one batch, if the file names any columns."""
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    with translate_errors(path, failures=(OSError, pa.ArrowException, csv.Error)):
        if suffix not in _READERS:
            kind = "a spreadsheet; save it as CSV" if suffix in (".xlsx", ".xls", ".ods") else identify(path)
            raise _bad_file(path, f"use {', '.join(_READERS)}" + (f". It is {kind}" if kind else ""))
        try:
            yield from _READERS[suffix](path, key)
        except UnicodeError:
            raise _bad_file(path, f"it is {identify(path) or 'not Unicode text; save it as UTF-8'}") from None
        except pa.ArrowInvalid as error:
            kind = identify(path) if _READERS[suffix] is not _read_csv else None
            raise _bad_file(path, f"it is {kind}" if kind else " ".join(str(error).split())[:300]) from None


def _bad_file(path: Path, problem: str) -> InvalidArgument:
    return InvalidArgument("BAD_FILE", f"cannot read {path}: {problem}")


def _checked_names(path: Path, names: list[str]) -> list[str]:
    if repeated := [name for name in set(names) if names.count(name) > 1]:
        raise _bad_file(path, f"two columns are named {quoted(repeated[0])}; rename one")
    return names


# Parquet and Arrow


def _read_parquet(path: Path, key: str) -> Iterator[Batch]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        # A dictionary can make a column far smaller on disk, so each value counts too.
        values = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
        nbytes = sum(group.total_byte_size for group in groups) + 4 * values
        rows = max(1, min(MAX_BATCH_ROWS, BATCH_BYTES * file.metadata.num_rows // max(1, nbytes)))
        batches = (
            batch
            for group in range(len(groups))
            for batch in file.iter_batches(rows, [group], use_threads=False)
        )
        yield from _from_arrow(path, key, file.schema_arrow, batches)


def _read_arrow(path: Path, key: str) -> Iterator[Batch]:
    with pa.OSFile(str(path)) as source:
        is_file = source.read(6) == b"ARROW1"  # Hugging Face's datasets save streams.
        source.seek(0)
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from _from_arrow(path, key, reader.schema, batches)


def _from_arrow(path: Path, key: str, schema: Any, batches: Iterator[Any]) -> Iterator[Batch]:
    """pandas saves an index as a column, or if it is a range, as a note. Only a named one is data."""
    names = [
        name
        for name in _checked_names(path, schema.names)
        if name == key or not _UNNAMED_INDEX.fullmatch(name)
    ]
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = [index for index in indexes if isinstance(index, dict) and index["name"] not in (None, *names)]
    done = 0
    for whole in itertools.chain(
        [pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)], batches
    ):
        step = max(1, min(MAX_BATCH_ROWS, BATCH_BYTES * len(whole) // max(1, whole.nbytes)))
        for start in range(0, max(1, len(whole)), step):
            batch = whole.slice(start, step)
            rows = np.arange(done, done := done + len(batch))
            columns = {str(index["name"]): index["start"] + index["step"] * rows for index in ranges}
            yield Batch(columns | {name: batch[name] for name in names}, (rows + 1).tolist())


# Text


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """UTF-8 or UTF-16, with or without a byte-order mark."""
    with pa.input_stream(str(path)) as head:
        encoding = json.detect_encoding(head.read(4))
    with io.TextIOWrapper(pa.input_stream(str(path), buffer_size=1 << 20), encoding, newline="") as text:
        yield text


def _read_json_lines(path: Path, key: str) -> Iterator[Batch]:
    """Python's parser keeps integers of 64 bits exact, which pyarrow's does not. An absent field is null."""
    with _open_text(path) as text:
        lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
        while True:
            rows, size = {}, 0
            for number, line in lines:
                try:
                    rows[number] = json.loads(line)
                except (ValueError, RecursionError) as error:
                    rows[number] = error
                if not isinstance(rows[number], dict):
                    cause = f" ({rows[number].msg})" if isinstance(rows[number], json.JSONDecodeError) else ""
                    problem = f"line {number} is not a JSON object{cause}"
                    raise _bad_file(path, f"{problem}; save one on each line, as pandas does with lines=True")
                if (size := size + len(line)) > BATCH_BYTES // 2 or len(rows) == MAX_BATCH_ROWS:
                    break
            if not rows:
                return
            names = dict.fromkeys(itertools.chain.from_iterable(rows.values()))
            yield Batch(
                {name: [row.get(name) for row in rows.values()] for name in names}, list(rows), "line"
            )


def _read_csv(path: Path, key: str) -> Iterator[Batch]:
    """Rows are numbered as a spreadsheet shows them. An empty cell is null, and an empty row is skipped."""
    csv.field_size_limit(2 * BATCH_BYTES)
    delimiter, header_number, header = _find_header(path, key)
    names = [" ".join(name.split()) for name in header]
    _checked_names(path, list(filter(None, names)))
    named = max(position for position, name in enumerate(names, 1) if name)
    with _open_text(path) as text:
        is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        rows = itertools.islice(enumerate(reader, 1), header_number, None)
        number, is_first = header_number, True
        while True:
            kept, size = {}, 0
            try:
                for number, row in rows:
                    if not (length := len("".join(row).strip())):
                        continue
                    if len(row) < named or any(map(str.strip, row[len(names) :])):
                        raise _bad_file(
                            path, f"row {number} has {len(row)} cells, and the header has {len(names)}"
                        )
                    kept[number] = row
                    if (size := size + length + len(row)) > BATCH_BYTES // 2 or len(kept) == MAX_BATCH_ROWS:
                        break
            except csv.Error as error:
                raise _bad_file(path, f"the quotes in row {number + 1} do not pair up ({error})") from None
            if not kept and not is_first:
                return
            yield Batch(_named_columns(path, names, list(kept.values())), list(kept), "row", delimiter)
            is_first = False


def _named_columns(path: Path, names: list[str], rows: list[list[str]]) -> dict[str, list[str | None]]:
    """A first column with no name is an index that pandas wrote."""
    columns = {}
    for position, (name, *values) in enumerate(itertools.zip_longest(names, *rows, fillvalue="")):
        if name:
            columns[name] = [value or None for value in values]
        elif position and any(map(str.strip, values)):
            raise _bad_file(path, f"column {position + 1} has values, but no name in the header")
    return columns


def _find_header(path: Path, key: str) -> tuple[str, int, list[str]]:
    """The delimiter, and the number and cells of the first row that names the key."""
    found, first_rows = [], []
    for delimiter in ",;\t|":
        with _open_text(path) as text, contextlib.suppress(csv.Error):
            for number, row in enumerate(
                itertools.islice(csv.reader(text, delimiter=delimiter), HEADER_ROWS), 1
            ):
                first_rows += [row] * (number == 1)
                if key in (" ".join(cell.split()) for cell in row):
                    found.append((delimiter, number, row))
                    break
    if not found:
        first = ", ".join(map(quoted, max(first_rows, key=len, default=[])[:10]))
        raise _bad_file(
            path,
            f"no row names the key, column {quoted(key)}; "
            + (f"the first has {first}" if first else "it may be empty"),
        )
    return max(found, key=lambda own: (len(own[2]), -own[1]))


_READERS = {
    **dict.fromkeys([".parquet", ".pq"], _read_parquet),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], _read_arrow),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json_lines),
    **dict.fromkeys([".csv", ".tsv"], _read_csv),
}
