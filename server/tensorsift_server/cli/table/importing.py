"""`table import`. It reads its files several times: to find the types, check every row, and send them."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path

import click
import numpy as np

import tensorsift as ts
from tensorsift import _table_calls
from tensorsift._calls import request_fields
from tensorsift._columns import cells_of
from tensorsift._exact import is_exact_in
from tensorsift._shared.columns import BadCell, Cells, ColumnType, Kind, bad_cell
from tensorsift.v1 import table_pb2
from tensorsift_server.cli.progress import bar
from tensorsift_server.cli.table.readers import Batch, read_batches
from tensorsift_server.cli.table.text_values import Form, Guess
from tensorsift_server.cli.table.types import Override, widened
from tensorsift_server.errors import prefixed, quoted
from tensorsift_server.tables import fit
from tensorsift_server.tables.layout import Column, Schema, listed

_UNKNOWN = ColumnType(Kind.UNKNOWN)


class Import:
    """One import of some files, which must have the same columns. Only a batch of rows is ever in memory."""

    def __init__(
        self,
        client: ts.Client,
        name: str,
        paths: Sequence[Path],
        key: str | None,
        overrides: Mapping[str, Override],
        skipped: Set[str],
        decimal: str | None,
    ) -> None:
        self._client, self._name, self._paths = client, name, paths
        self._overrides, self._skipped, self._decimal = overrides, skipped, decimal
        self._table = client.table(name) if name in client.list_tables(name) else None
        if self._table and key not in (None, self._table.key):
            raise click.ClickException(
                f"the key of table {quoted(name)} is {quoted(self._table.key)}, not {quoted(key or '')}"
            )
        if not (chosen := self._table.key if self._table else key):
            raise click.UsageError(f"there is no table {quoted(name)} yet, so name its key with --key COLUMN")
        self._key = chosen
        #: The types that the files do not decide.
        self._decided = {name: own.type for name, own in overrides.items() if not own.takes_shape}
        if self._table:
            self._decided |= {
                name: own
                for name, own in self._table.columns.items()
                if own.kind not in (Kind.UNKNOWN, Kind.LIST)
            }
        self._names: list[str] = []
        self._rows = 0
        #: For the strings of text files, by column and delimiter.
        self._guesses: dict[tuple[str, str], Guess] = {}
        self._forms: dict[tuple[str, str], Form | None] = {}

    def run(self, sharded: bool, device: str | None) -> tuple[int, int]:
        """Return how many rows were inserted, and how many updated."""
        self._survey()
        schema = self._choose_schema()
        for path, batch in self._batches("checking"):
            with _locating(path, batch):
                self._check_present(path, batch, self._fitted(schema, batch))
        calls, inserted, updated = self._client._calls, 0, 0
        if not self._table:
            request = table_pb2.CreateTableRequest(
                table=self._name, key=self._key, sharded=sharded, **request_fields(True, None, device, None)
            )
            empty = [Cells.blank(name, column.type, 0) for name, column in schema.columns.items()]
            self._client._drive(_table_calls.write_rows(calls, request, empty, None))
        for _, batch in self._batches("sending"):
            upsert = table_pb2.UpsertRowsRequest(table=self._name, **request_fields(True, None, None, None))
            try:
                reply = self._client._drive(
                    _table_calls.write_rows(calls, upsert, list(self._fitted(schema, batch).values()), None)
                )
            except ts.Error as error:
                raise prefixed(
                    error, f"stopped after {inserted + updated:,} rows, and can be run again"
                ) from None
            inserted, updated = inserted + reply.inserted, updated + reply.updated
        return inserted, updated

    def _batches(self, description: str) -> Iterator[tuple[Path, Batch]]:
        with bar(description, unit=" rows", unit_scale=True, total=self._rows or None) as progress:
            for path in self._paths:
                for batch in read_batches(path, self._key):
                    yield path, batch
                    progress.update(len(batch.numbers))

    def _survey(self) -> None:
        """Find the columns, the number of rows, and what each column's strings stand for."""
        names: dict[str, None] = {}
        headers: dict[Path, Set[str]] = {}
        rows = 0
        for path, batch in self._batches("reading"):
            names, rows = names | dict.fromkeys(batch.columns), rows + len(batch.numbers)
            if batch.unit != "line":
                headers[path] = batch.columns.keys()
            for name in batch.columns.keys() - self._skipped:
                if (strings := _strings(batch, name)) is not None:
                    if (name, batch.delimiter) not in self._guesses:
                        self._guesses[name, batch.delimiter] = Guess(
                            batch.delimiter, self._decimal, name == self._key
                        )
                    self._guesses[name, batch.delimiter].add(strings)
        for flag, name in (
            *(("--type", name) for name in self._overrides),
            *(("--skip", name) for name in self._skipped),
            ("the key", self._key),
        ):
            if name not in names:
                raise click.ClickException(
                    f"{flag} is column {quoted(name)}, and the files have {listed(names) or 'no columns'}"
                )
        self._names, self._rows = [name for name in names if name not in self._skipped], rows
        for path, header in headers.items():
            if absent := [name for name in self._names if name not in header]:
                raise click.ClickException(f"{path} lacks {listed(absent)}, which the other files have")
        for (name, delimiter), guess in self._guesses.items():
            try:
                self._forms[name, delimiter] = guess.form(name, self._decided.get(name))
            except ValueError as error:
                raise click.ClickException(str(error)) from None

    def _choose_schema(self) -> Schema:
        types = {name: self._decided.get(name, _UNKNOWN) for name in self._names}
        if undecided := [name for name in types if name not in self._decided]:
            for path, batch in self._batches("typing"):
                with _locating(path, batch):
                    for name in undecided:
                        cells = self._cells(batch, name)
                        if (
                            cells.type.kind is Kind.INTEGER_LIST
                            and name in self._overrides
                            and cells.lengths is not None
                            and len(cells.lengths)
                        ):
                            types[name] = widened(
                                types[name],
                                ColumnType(
                                    Kind.NUMBER, shape=(int(cells.lengths[cells.is_null().argmin()]),)
                                ),
                            )
                        else:
                            types[name] = widened(types[name], cells.type)
        for name in self._overrides.keys() & undecided:
            types[name] = self._overrides[name].type._replace(shape=types[name].shape)
        if self._table:
            for name in types:
                Schema(
                    self._name, self._key, {own: Column(own, _UNKNOWN) for own in self._table.columns}
                ).column(name)
        return Schema(self._name, self._key, {name: Column(name, own) for name, own in types.items()}).check()

    def _cells(self, batch: Batch, name: str) -> Cells:
        if (strings := _strings(batch, name)) is not None and (
            guess := self._guesses.get((name, batch.delimiter))
        ):
            return guess.cells(name, strings, self._forms[name, batch.delimiter])
        return cells_of(name, batch.columns.get(name, [None] * len(batch.numbers)))

    def _fitted(self, schema: Schema, batch: Batch) -> dict[str, Cells]:
        given = [self._cells(batch, name) for name in self._names]
        fitted = fit.fit_rows(schema, given, 0)[1]
        for cells in given:
            if cells.name not in self._decided and cells.name not in self._overrides:
                _check_unrounded(cells, fitted[cells.name].type)
        return fitted

    def _check_present(self, path: Path, batch: Batch, columns: dict[str, Cells]) -> None:
        """Rows that lack some of the table's columns must all have keys that it has."""
        if self._table and (absent := [name for name in self._table.columns if name not in columns]):
            keys = columns[self._key]
            try:
                self._table.get(keys.strings() if keys.type.kind is Kind.STRING else keys.values, [])
            except ts.NotFound as error:
                key = error.message.rpartition(", keys[")[0]
                raise click.ClickException(
                    f"{path} lacks {listed(absent)}, which a new row needs, and {key}"
                ) from None


def _strings(batch: Batch, name: str) -> list[str | None] | None:
    """The column, if it is from a text file and has only strings."""
    values = batch.columns.get(name)
    is_text = batch.delimiter or (isinstance(values, list) and set(map(type, values)) <= {str, type(None)})
    return values if is_text else None


def _check_unrounded(cells: Cells, inferred: ColumnType) -> None:
    """A float in another batch must not cost an integer its last digits, as it would not in the same one."""
    if cells.type.dtype.kind not in "iu" or inferred.dtype.kind in "iu" or inferred.kind is not Kind.NUMBER:
        return
    present = ~cells.is_null()
    values = cells.filtered(present).values.reshape(int(present.sum()), math.prod(inferred.shape))
    if not (is_exact := is_exact_in(values, inferred.dtype)).all():
        problem = (
            f"it has {values[~is_exact][0]}, and other rows need {inferred.dtype}, which would round that"
        )
        raise bad_cell("BAD_VALUE", cells.name, np.flatnonzero(present)[is_exact.all(1).argmin()], problem)


@contextlib.contextmanager
def _locating(path: Path, batch: Batch) -> Iterator[None]:
    """Name the file in an error, and number its row as the file does."""
    try:
        yield
    except BadCell as bad:
        place = f"{path}, {batch.unit} {batch.numbers[bad.row]}, column {quoted(bad.column)}"
        advice = "; --skip leaves a column out, and --type sets its type" * (
            bad.reason in ("WRONG_TYPE", "BAD_VALUE")
        )
        raise ts.InvalidArgument(bad.reason, f"{place}: {bad.problem}{advice}") from None
    except ts.InvalidArgument as error:
        raise prefixed(error, path) from None
