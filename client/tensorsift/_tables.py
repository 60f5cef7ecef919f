"""`Table`, for the blocking and the asyncio client. Each method is written once, as a generator."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeVar

from tensorsift import _table_calls as calls
from tensorsift._arguments import bad_argument, check_integer, check_text
from tensorsift._arrays import to_array
from tensorsift._calls import Call, request_fields
from tensorsift._columns import TableData, columns_of
from tensorsift._errors import InvalidArgument, NotFound
from tensorsift._ops import METRICS, enum_value
from tensorsift._replies import inline_array
from tensorsift._shared.columns import KINDS, TIME_DTYPES, ColumnType, Kind
from tensorsift._shared.dtypes import DTYPE_OF, code_of
from tensorsift._shared.wire import flat_bytes
from tensorsift._table_calls import Rows
from tensorsift._values import Handle, Operand
from tensorsift.v1 import table_pb2 as pb

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Upserted(NamedTuple):
    """How many of an upsert's keys were new, and how many were there before."""

    inserted: int
    updated: int


class BaseTable:
    """A table's description, and the logic of its methods."""

    def __init__(self, client: Any, info: pb.TableInfo) -> None:
        self._client, self._info = client, info
        self.name: str = info.name
        self.key: str = info.key
        self.device: str = info.device
        self.columns: dict[str, ColumnType] = {column.name: _type_of(column) for column in info.columns}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._client, self._info)

    def __repr__(self) -> str:
        columns = (f"{name} {own}{' (key)' * (name == self.key)}" for name, own in self.columns.items())
        return f"<Table {self.name!r}: {', '.join(columns)}>"

    def __getitem__(self, column: str) -> Handle:
        """A column of numbers or timestamps, as a lazy value. Its rows move whenever some are deleted."""
        if not (info := next((info for info in self._info.columns if info.name == column), None)):
            raise NotFound("UNKNOWN_COLUMN", f"table {self.name!r} has no column {column!r}")
        if not info.HasField("tensor"):
            problem = f"column {column!r} holds {self.columns[column]}, which is no tensor"
            raise InvalidArgument("WRONG_TYPE", f"{problem}; read it with get, rows or search")
        return Handle(info.tensor)

    __iter__ = None  # Otherwise Python would try table[0], table[1] and so on.

    def _upsert(
        self, data: TableData, *, request_id: str | None = None, timeout: float | None = None
    ) -> Call[Upserted]:
        """Add the rows whose keys are new, and update the others, in one commit of any size.

        `data` is a dict of arrays or lists, a list of dicts, a pandas or Polars frame, or anything with
        Arrow's stream interface. The last row of a repeated key wins. Existing keys may give only some
        columns.
        """
        request = pb.UpsertRowsRequest(table=self.name, **request_fields(True, None, None, request_id))
        reply = yield from calls.write_rows(self._client._calls, request, columns_of(data), timeout)
        return Upserted(reply.inserted, reply.updated)

    def _delete(
        self,
        keys: Any = None,
        *,
        where: str | None = None,
        params: Mapping[str, Any] | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Call[int]:
        """Delete the rows that have these keys, or that pass `where`, and return how many went."""
        if (keys is None) == (where is None):
            raise bad_argument("where", where, 'either keys or where=; where="True" deletes every row')
        request = pb.DeleteRowsRequest(table=self.name, **request_fields(True, None, None, request_id))
        calls.write_filter(where, params, request)
        if keys is not None:
            calls.write_keys("keys", keys, request.keys)
        return int((yield from calls.send(self._client._calls, request, timeout)).deleted)

    def _get(
        self, keys: Any, columns: Iterable[str] | None = None, *, timeout: float | None = None
    ) -> Call[Rows]:
        """Return the rows that have these keys, in that order, or raise `NotFound`.

        The result has the key and `columns`, which by default are all but the vectors.
        """
        request = pb.GetRowsRequest(table=self.name)
        calls.write_keys("keys", keys, request.keys)
        calls.write_columns_wanted(columns, request)
        return calls.rows_of((yield from calls.send(self._client._calls, request, timeout)).columns)

    def _rows(
        self,
        where: str | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        columns: Iterable[str] | None = None,
        limit: int = 100,
        offset: int = 0,
        timeout: float | None = None,
    ) -> Call[Rows]:
        """Return up to `limit` of the rows that pass `where`. Only a delete changes their order."""
        request = pb.ListRowsRequest(
            table=self.name, limit=check_integer("limit", limit), offset=check_integer("offset", offset)
        )
        calls.write_filter(where, params, request)
        calls.write_columns_wanted(columns, request)
        return calls.rows_of((yield from calls.send(self._client._calls, request, timeout)).columns)

    def _count(
        self,
        where: str | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Call[int]:
        """Count the rows, or those that pass `where`."""
        calls.write_filter(where, params, request := pb.CountRowsRequest(table=self.name))
        return int((yield from calls.send(self._client._calls, request, timeout)).count)

    def _search(
        self,
        query: Operand,
        k: int = 10,
        *,
        column: str | None = None,
        metric: Literal["cosine", "dot", "l2"] = "cosine",
        columns: Iterable[str] | None = None,
        where: str | None = None,
        params: Mapping[str, Any] | None = None,
        boost: str | None = None,
        exclude: Any = None,
        group_by: str | None = None,
        offset: int = 0,
        score_name: str = "score",
        timeout: float | None = None,
    ) -> Call[Any]:
        """Return up to `k` rows nearest to `query`, best first. A batch `[q, d]` gives a list of results.

        Args:
            column: The vector column. It may be left out if only one could be meant.
            metric: As for `score`, so "l2" is the squared distance.
            columns: What to return beside the key and the score. By default, all but the vectors.
            where: A filter, such as "year >= since and 'red' in tags".
            params: The values that `where` and `boost` name. Put callers' input here, never in the text.
            boost: An expression that is added to each similarity, or subtracted from each distance.
            exclude: Keys to leave out.
            group_by: Keep only the best row for each value of this column.
            offset: How many of the best hits to skip.
            score_name: The name of the scores in the result.
        """
        queries, _ = to_array(query)
        request = pb.SearchRowsRequest(
            table=self.name,
            k=check_integer("k", k),
            metric=enum_value("metric", metric, METRICS),  # type: ignore[arg-type]
            offset=check_integer("offset", offset),
        )
        request.query.dtype, request.query.data = code_of(queries.dtype), flat_bytes(queries).tobytes()
        request.query.shape.extend(queries.shape)
        for field, text in ("column", column), ("boost", boost), ("group_by", group_by):
            if text is not None:
                setattr(request, field, check_text(field, text))
        calls.write_filter(where, params, request)
        calls.write_columns_wanted(columns, request)
        if exclude is not None:
            calls.write_keys("exclude", exclude, request.exclude)
        reply = yield from calls.send(self._client._calls, request, timeout)
        hits = calls.rows_of(reply.columns)
        if check_text("score_name", score_name) in hits:
            raise bad_argument("score_name", score_name, "a name that no returned column has")
        hits[score_name] = inline_array(reply.scores)
        if queries.ndim == 1:
            return hits
        edges = itertools.pairwise(itertools.accumulate(reply.counts, initial=0))
        return [{name: values[start:stop] for name, values in hits.items()} for start, stop in edges]


def _type_of(info: pb.ColumnInfo) -> ColumnType:
    if (kind := KINDS[info.kind]) is Kind.TIMESTAMP:
        return ColumnType(kind, TIME_DTYPES[info.time_unit], (), info.time_zone)
    return ColumnType(kind, DTYPE_OF[info.dtype], tuple(info.shape)) if info.dtype else ColumnType(kind)


def _blocking(
    call: Callable[Concatenate[BaseTable, _Arguments], Call[_Result]],
) -> Callable[Concatenate[BaseTable, _Arguments], _Result]:
    @functools.wraps(call, assigned=["__doc__"])
    def method(table: BaseTable, /, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        return table._client._drive(call(table, *arguments, **options))  # type: ignore[no-any-return]

    return method


def _awaited(
    call: Callable[Concatenate[BaseTable, _Arguments], Call[_Result]],
) -> Callable[Concatenate[BaseTable, _Arguments], Coroutine[Any, Any, _Result]]:
    @functools.wraps(call, assigned=["__doc__"])
    async def method(
        table: BaseTable, /, *arguments: _Arguments.args, **options: _Arguments.kwargs
    ) -> _Result:
        return await table._client._drive(call(table, *arguments, **options))  # type: ignore[no-any-return]

    return method


class Table(BaseTable):
    """A stored table, from `Client.create_table` or `Client.table`. Every method is one atomic call.

    Results are dicts of columns: NumPy arrays, which are masked if they have nulls, or lists for strings and
    lists. `table[column]` is a column of numbers as a lazy value.

    Attributes:
        name, key: The names of the table and of its key column.
        columns: Each column's `ColumnType`, as of the call that returned the table.
        device: Where it is kept: "cpu", "cuda:N" or "shards".

    >>> points = c.create_table("points", {"id": ["a", "b"], "at": [[1.0, 0.0], [0.0, 1.0]]}, key="id")
    >>> points.search([0, 2], k=1)
    {'id': ['b'], 'score': array([1.])}
    """

    upsert = _blocking(BaseTable._upsert)
    delete = _blocking(BaseTable._delete)
    get = _blocking(BaseTable._get)
    rows = _blocking(BaseTable._rows)
    count = _blocking(BaseTable._count)
    search = _blocking(BaseTable._search)


class AsyncTable(BaseTable):
    """A table of the asyncio client, which has the methods of `tensorsift.Table` as coroutines."""

    upsert = _awaited(BaseTable._upsert)
    delete = _awaited(BaseTable._delete)
    get = _awaited(BaseTable._get)
    rows = _awaited(BaseTable._rows)
    count = _awaited(BaseTable._count)
    search = _awaited(BaseTable._search)
