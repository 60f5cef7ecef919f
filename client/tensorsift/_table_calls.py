"""Encodes the requests of TableService and decodes its replies, without I/O. `_calls` explains the form."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorsift._actions import Pause, Stream
from tensorsift._arguments import bad_argument, check_name, check_real, check_text
from tensorsift._calls import Call, Calls, call_unary, request_fields
from tensorsift._cells import to_datetime64
from tensorsift._columns import TableData, cells_of, columns_of
from tensorsift._errors import Error, InvalidArgument
from tensorsift._replies import inline_array
from tensorsift._shared import wire
from tensorsift._shared.columns import KINDS, LISTS, TERMINATOR, TEXTS, TIME_DTYPES, Cells, Kind
from tensorsift.v1 import table_pb2 as pb

#: Rows by column: arrays, which are masked if they have nulls, or lists for strings and lists.
Rows: TypeAlias = dict[str, Any]

#: A larger write is streamed, in messages of about this size.
BATCH_BYTES = 2 << 20
_ROW_BYTES = 8  # More than a row's length and null take in a message.


def create(
    calls: Calls,
    name: str,
    data: TableData,
    key: str,
    sharded: bool,
    device: str | None,
    request_id: str | None,
    timeout: float | None,
) -> Call[pb.TableInfo]:
    fields = request_fields(True, None, device, request_id)
    request = pb.CreateTableRequest(
        table=check_name(name), key=check_text("key", key), sharded=bool(sharded), **fields
    )
    return (yield from write_rows(calls, request, columns_of(data), timeout)).table  # type: ignore[no-any-return]


def describe(calls: Calls, name: str, timeout: float | None) -> Call[pb.TableInfo]:
    return (yield from send(calls, pb.GetTableRequest(table=check_name(name)), timeout)).table  # type: ignore[no-any-return]


def list_names(calls: Calls, prefix: str, timeout: float | None) -> Call[list[str]]:
    request, names = pb.ListTablesRequest(prefix=check_name(prefix)), list[str]()
    while True:
        page = yield from send(calls, request, timeout)
        names += page.tables
        if not page.next_page_token:
            return sorted(names)
        request.page_token = page.next_page_token


def drop(calls: Calls, name: str, request_id: str | None, timeout: float | None) -> Call[None]:
    fields = request_fields(True, None, None, request_id)
    yield from send(calls, pb.DropTableRequest(table=check_name(name), **fields), timeout)


def send(calls: Calls, request: Any, timeout: float | None) -> Call[Any]:
    """Call the method that takes this message, and return its response."""
    method, request_id = request.DESCRIPTOR.name.removesuffix("Request"), getattr(request, "request_id", None)
    if len(raw := request.SerializeToString()) > wire.MAX_MESSAGE_BYTES:
        raise _too_large("the request", len(raw), "send fewer keys, queries or params at a time")
    reply = yield from call_unary(method, raw, calls.attempts(timeout, request_id), bool(request_id))
    return getattr(pb, f"{method}Response").FromString(reply)


def write_rows(
    calls: Calls,
    request: pb.CreateTableRequest | pb.UpsertRowsRequest,
    columns: list[Cells],
    timeout: float | None,
) -> Call[Any]:
    """Send the request with these rows, in one message or in a stream, and return its response."""
    first, *others = _batches(columns)
    _write_columns(first, request)
    if not others:
        return (yield from send(calls, request, timeout))
    field = "create" if isinstance(request, pb.CreateTableRequest) else "upsert"
    header = pb.WriteStreamRequest(total_rows=columns[0].count, **{field: request})  # type: ignore[arg-type]

    def messages() -> Iterator[bytes]:
        yield header.SerializeToString()
        for batch in others:
            _write_columns(batch, message := pb.WriteStreamRequest())
            yield message.SerializeToString()

    attempts, replies = calls.attempts(timeout, request.request_id), list[bytes]()
    while True:
        time_left = attempts.time_left()
        try:
            yield Stream(messages(), replies.append, time_left, True, "WriteStream")
            return getattr(pb.WriteStreamResponse.FromString(replies[-1]), field)
        except Error as error:
            yield Pause(attempts.pause_after(error))


def _batches(columns: list[Cells]) -> list[tuple[Cells, ...]]:
    """The rows, in batches that each fit a message."""
    if sum(cells.values.nbytes + _ROW_BYTES * cells.count for cells in columns) <= BATCH_BYTES:
        return [tuple(columns)]
    starts = sum(
        cells.bounds() * (cells.values.itemsize * math.prod(cells.type.shape))
        + _ROW_BYTES * np.arange(cells.count + 1)
        for cells in columns
    )
    if (sizes := np.diff(starts)).max() > (most := wire.MAX_MESSAGE_BYTES - 2 * BATCH_BYTES):
        raise _too_large(f"row {sizes.argmax()}", int(sizes.max()), "make it smaller", most)
    edges = [0, *(np.flatnonzero(np.diff(starts[:-1] // BATCH_BYTES)) + 1).tolist(), len(sizes)]  # type: ignore[index]
    return list(zip(*(cells.split(edges) for cells in columns), strict=True))


def _write_columns(columns: Iterable[Cells], message: Any) -> None:
    for cells in columns:
        cells.write(message.columns.add())


def _too_large(what: str, nbytes: int, advice: str, most: int = wire.MAX_MESSAGE_BYTES) -> InvalidArgument:
    return InvalidArgument(
        "REQUEST_TOO_LARGE", f"{what} has {nbytes:,} bytes, and the limit is {most:,}; {advice}"
    )


def write_keys(label: str, keys: Any, message: pb.Column) -> None:
    """One key stands for a list of one."""
    is_single = isinstance(keys, str | np.generic) or not hasattr(keys, "__iter__")
    cells_of(label, [keys] if is_single else keys).write(message)
    message.SetInParent()


def write_columns_wanted(columns: Iterable[str] | None, request: Any) -> None:
    if columns is not None:
        if not isinstance(columns, Iterable):
            raise bad_argument("columns", columns, "a list of names")
        names = [columns] if isinstance(columns, str) else columns
        request.columns.SetInParent()
        request.columns.names.extend([check_text("a column's name", name) for name in names])


def write_filter(where: str | None, params: Mapping[str, Any] | None, request: Any) -> None:
    if where is not None:
        request.where = check_text("where", where, "BAD_EXPRESSION")
    if not isinstance(params, Mapping | None):
        raise bad_argument("params", params, "a dict of names and values")
    for name, value in (params or {}).items():
        _write_param(f"params[{name!r}]", value, request.params[check_text("a param's name", name)])


def _write_param(label: str, value: Any, param: pb.Param) -> None:
    if isinstance(value, str):
        param.string_value = check_text(label, value)
    elif isinstance(value, bool | np.bool_):
        param.bool_value = bool(value)
    elif isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**64:
        setattr(param, "int_value" if int(value) < 2**63 else "uint_value", int(value))
    elif isinstance(value, numbers.Number):
        param.float_value = check_real(label, value)
    elif isinstance(value, Iterable) and getattr(value, "shape", None) != ():
        cells_of(label, value).write(param.list_value)
    elif not (cells := cells_of(label, [value])).has_nulls:
        if cells.type.kind is Kind.TIMESTAMP:
            seconds = (moment := to_datetime64(value)).astype("M8[s]")
            param.time_value.seconds = int(seconds.astype(np.int64))
            param.time_value.nanos = int((moment - seconds) // np.timedelta64(1, "ns"))
        else:
            _write_param(
                label, cells.strings()[0] if cells.type.kind is Kind.STRING else cells.values.item(), param
            )


def rows_of(columns: Iterable[pb.Column]) -> Rows:
    return {column.name: _values_of(column) for column in columns}


def _values_of(column: pb.Column) -> Any:
    kind, nulls = KINDS[column.kind], column.nulls[:]
    if kind in (Kind.NUMBER, Kind.TIMESTAMP):
        array = inline_array(column.tensor)
        array = array.view(TIME_DTYPES[column.time_unit]) if kind is Kind.TIMESTAMP else array
        if not nulls:
            return array
        mask = np.zeros(array.shape, bool)
        mask[nulls] = True
        return np.ma.MaskedArray(array, mask)
    values: list[Any] = [None] * len(nulls) if kind is Kind.UNKNOWN else []
    if kind in TEXTS:
        values = [encoded.decode(errors="replace") for encoded in column.text.split(TERMINATOR)[:-1]]
    elif kind is Kind.INTEGER_LIST:
        values = inline_array(column.tensor).tolist()
    if kind in LISTS:
        edges = itertools.accumulate(column.lengths, initial=0)
        values = [values[start:stop] for start, stop in itertools.pairwise(edges)]
    return (
        [None if is_null else value for value, is_null in zip(values, nulls, strict=True)]
        if nulls
        else values
    )
