"""The methods of TableService, from a request's bytes to a reply's. They authorise it and charge for it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc
import xxhash

from tensorsift import InvalidArgument
from tensorsift._shared.columns import TERMINATOR, Cells
from tensorsift.v1 import table_pb2 as pb
from tensorsift_server.execute.request import Request
from tensorsift_server.execute.transaction import receipt_key
from tensorsift_server.plan.validate import reject_unknown
from tensorsift_server.rpc.admission import WINDOW_BYTES
from tensorsift_server.rpc.auth import Access
from tensorsift_server.rpc.codec import decode, encode
from tensorsift_server.rpc.codec.decode_cost import decoding_bytes, is_cheap
from tensorsift_server.rpc.codec.readable_rows import readable_size, serialise_readable
from tensorsift_server.rpc.context import RpcContext
from tensorsift_server.rpc.paging import take_page
from tensorsift_server.rpc.service import parse_plain, serialise
from tensorsift_server.tables import fit, reads, search, writes
from tensorsift_server.tables.decode import read_columns
from tensorsift_server.tables.layout import check_table_name
from tensorsift_server.tables.runner import INLINE_BYTES, Operation, Retry, too_many_rows
from tensorsift_server.tables.stored import StoredTable
from tensorsift_server.tables.tables import Tables

#: A request with longer expressions, more strings to hash, or more lists, is compiled off the event loop.
INLINE_EXPRESSION, INLINE_STRINGS, INLINE_LISTS = 512, 2048, 32
#: The memory of a row, a list or a string, beside its bytes: its hash, its spans, and masks and positions.
CELL_BYTES = 64
#: How many copies of a request's values exist at once: as they came, and joined, converted or sorted.
VALUE_COPIES = 2


class Received(NamedTuple):
    """A parsed request, or one message of a stream."""

    message: Any
    #: Its rows, if it has any.
    columns: list[Cells]
    #: Whether handling it could hold up the event loop.
    is_large: bool


class TableService:
    """Each method is named as in the schema, in snake case. Not thread-safe: use it from the event loop."""

    def __init__(self, tables: Tables, access: Access) -> None:
        self._tables, self._access, self._offload = tables, access, tables.executor.engine.offload
        self.get_rows = functools.partial(self._read, pb.GetRowsRequest, reads.get_rows)
        self.list_rows = functools.partial(self._read, pb.ListRowsRequest, reads.list_rows)
        self.count_rows = functools.partial(self._read, pb.CountRowsRequest, reads.count_rows)
        self.search_rows = functools.partial(self._read, pb.SearchRowsRequest, search.search_rows)
        self.create_table = functools.partial(self._write_rows, pb.CreateTableRequest)
        self.upsert_rows = functools.partial(self._write_rows, pb.UpsertRowsRequest)

    async def get_table(self, raw: bytes, request: Request) -> bytes:
        name = self._authorise(request, parse_plain(pb.GetTableRequest, raw))
        return serialise(pb.GetTableResponse(table=self._tables.catalogue.describe(name)), request)

    async def list_tables(self, raw: bytes, request: Request) -> bytes:
        query = parse_plain(pb.ListTablesRequest, raw)
        names = self._tables.names(request.grant.narrowed(query.prefix), query.page_token)
        page, token = take_page((name for name in names if name.startswith(query.prefix)), query, str)
        return serialise(pb.ListTablesResponse(tables=page, next_page_token=token), request)

    async def drop_table(self, raw: bytes, request: Request) -> bytes:
        name = self._authorise(request, message := parse_plain(pb.DropTableRequest, raw))
        retry = _retry(request, message, xxhash.xxh3_128(raw))
        return serialise(await self._tables.drop(request, name, retry), request)

    async def delete_rows(self, raw: bytes, request: Request) -> bytes:
        message, _, is_large = await self._receive(pb.DeleteRowsRequest, raw, request)
        retry = _retry(request, message, xxhash.xxh3_128(message.SerializeToString(deterministic=True)))
        operation = functools.partial(writes.delete_rows, request=message)
        reply = await self._tables.write(
            request, message.table, retry, operation, pb.DeleteRowsResponse, is_large
        )
        return serialise(reply, request)

    async def write_stream(self, raw: bytes, request: Request, rpc: RpcContext) -> bytes:
        """`raw` is the stream's first message."""
        header, first, _ = await self._receive(pb.WriteStreamRequest, raw, request)
        field, digest = header.WhichOneof("request"), xxhash.xxh3_128(raw)
        if not field or header.columns or not first:
            raise InvalidArgument(
                "BAD_STREAM", "a stream starts with its create or upsert, which has its first rows"
            )
        request.charge(WINDOW_BYTES)
        pieces, count = [[cells] for cells in first], first[0].count
        while count <= header.total_rows and (raw := await rpc.receive()) is not grpc.aio.EOF:
            request.trace.received += len(raw)
            request.charge(encode.CALL_BYTES)
            digest.update(raw)
            batch = await self._offload(self._decode_more, raw, request)
            if list(map(_heading, batch)) != list(map(_heading, first)):
                problem = (
                    f"message {len(pieces[0])} must have only rows, with the columns and types of the first"
                )
                raise InvalidArgument("BAD_STREAM", problem)
            for own, cells in zip(pieces, batch, strict=True):
                own.append(cells)
            count += batch[0].count
            del raw, batch
        if count != header.total_rows:
            raise InvalidArgument(
                "BAD_STREAM", f"total_rows is {header.total_rows}, but {count} arrived, so none was written"
            )
        request.grant = self._access.authenticate(rpc.authorization)  # It may have changed during the upload.
        self._authorise(request, message := getattr(header, field))
        columns = [await self._offload(Cells.concatenated, pieces.pop(0)) for _ in first]
        reply = await self._apply_rows(request, Received(message, columns, True), digest)
        return serialise(pb.WriteStreamResponse(**{field: reply}), request)

    async def _read(
        self, message_type: Any, operation: Callable[..., Operation], raw: bytes, request: Request
    ) -> bytes:
        message, _, is_large = await self._receive(message_type, raw, request)
        response = await self._tables.read(
            request, message.table, lambda schema: operation(schema, message, encode.UNARY), is_large
        )
        if not getattr(message, "readable", False):
            return response.SerializeToString()  # type: ignore[no-any-return]
        if (size := readable_size(response)) > encode.READABLE.max_bytes:
            raise too_many_rows()
        request.charge(encode.READABLE.memory(size, ()))
        return (
            await self._offload(serialise_readable, response)
            if size > INLINE_BYTES
            else serialise_readable(response)
        )

    async def _write_rows(self, message_type: Any, raw: bytes, request: Request) -> bytes:
        received = await self._receive(message_type, raw, request)
        return serialise(await self._apply_rows(request, received, xxhash.xxh3_128(raw)), request)

    async def _apply_rows(self, request: Request, received: Received, digest: xxhash.xxh3_128) -> Any:
        message, columns, is_large = received
        retry = _retry(request, message, digest)
        if isinstance(message, pb.CreateTableRequest):
            return await self._tables.create(
                request, message.table, retry, writes.create_table(message, columns), is_large
            )

        def operation(table: StoredTable) -> Operation:
            if growth := fit.growth_bytes(table.schema, columns):
                request.charge(VALUE_COPIES * growth)
            return writes.upsert_rows(table, columns)

        return await self._tables.write(
            request, message.table, retry, operation, pb.UpsertRowsResponse, is_large
        )

    async def _receive(self, message_type: Any, raw: bytes, request: Request) -> Received:
        """Parse and authorise a message, decode its rows, and charge for what handling it will take."""
        if len(raw) <= INLINE_BYTES and is_cheap(raw, message_type):
            return self._decode(message_type, raw, request)
        request.charge(await self._offload(decoding_bytes, raw, message_type))
        return (await self._offload(self._decode, message_type, raw, request))._replace(is_large=True)

    def _decode(self, message_type: Any, raw: bytes, request: Request) -> Received:
        body = message = decode.parse(message_type.FromString, raw)
        reject_unknown(message)
        if message_type is pb.WriteStreamRequest and (field := message.WhichOneof("request")):
            body = getattr(message, field)
        if hasattr(body, "table"):
            self._authorise(request, body)
        has_rows = isinstance(body, pb.CreateTableRequest | pb.UpsertRowsRequest | pb.WriteStreamRequest)
        given = list(body.columns) if has_rows else _key_columns(body)
        expressions = len(getattr(body, "where", "")) + len(getattr(body, "boost", ""))
        is_large = (
            _charge_for(given, raw, request) > INLINE_STRINGS
            or expressions > INLINE_EXPRESSION
            or len(given) > INLINE_LISTS
        )
        return Received(message, read_columns(given) if has_rows else [], is_large)

    def _decode_more(self, raw: bytes, request: Request) -> list[Cells]:
        """The rows of a stream's later message, or none if it has a request too."""
        _parsed = self._tables.executor.pool.host.memory.charge(decoding_bytes(raw, pb.WriteStreamRequest))
        message, columns, _ = self._decode(pb.WriteStreamRequest, raw, request)
        return [] if message.WhichOneof("request") else columns

    def _authorise(self, request: Request, message: Any) -> str:
        """Check the request's table against its grant, and return the name."""
        if hasattr(message, "request_id"):
            request.trace.request_id = decode.checked_request_id(message.request_id)
            self._access.authorise_write(request.grant)
        request.grant.check_name(check_table_name(message.table) + "/")
        return message.table  # type: ignore[no-any-return]


def _charge_for(columns: list[pb.Column], raw: bytes, request: Request) -> int:
    """Charge for what these columns of a message will take, and return how many strings they have."""
    strings = lists = rows = numbers = 0
    for column in columns:
        strings += column.text.count(TERMINATOR) + len(column.strings)
        lists, tensor = lists + len(column.lengths), column.tensor
        listed = len(tensor.ints) + len(tensor.uints) + len(tensor.bools) + len(tensor.floats)
        rows = max(rows, len(column.nulls), tensor.shape[0] if tensor.shape else listed)
        numbers = numbers + listed
    nbytes = CELL_BYTES * (strings + lists + min(rows, len(raw))) + VALUE_COPIES * (len(raw) + 8 * numbers)
    if nbytes > encode.CALL_BYTES:
        request.charge(nbytes)
    return strings


def _key_columns(message: Any) -> list[pb.Column]:
    """The lists of a request that has no rows."""
    lists = [
        param.list_value for param in getattr(message, "params", {}).values() if param.HasField("list_value")
    ]
    return lists + [
        getattr(message, field)
        for field in ("keys", "exclude")
        if hasattr(message, field) and message.HasField(field)
    ]


def _heading(cells: Cells) -> tuple[str, object]:
    return cells.name, cells.type


def _retry(request: Request, message: Any, digest: xxhash.xxh3_128) -> Retry | None:
    if not message.request_id:
        return None
    digest.update(message.DESCRIPTOR.name.encode())
    return Retry(message.request_id, receipt_key(request, message.request_id), digest.digest())
