"""A table as the store has it at one moment."""

from collections.abc import Mapping
from typing import NamedTuple

import cachetools
import numpy as np

from tensorsift import FailedPrecondition, NotFound
from tensorsift._shared.columns import KIND_CODES, LISTS, TIME_UNITS, Kind
from tensorsift._shared.dtypes import CODE_OF, DTYPE_OF
from tensorsift.v1 import table_pb2, tensor_pb2
from tensorsift_kernels.backend import DeviceError
from tensorsift_kernels.view import UINT8
from tensorsift_server.errors import quoted
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.store import Store, pending_error
from tensorsift_server.tables.layout import MAX_SCHEMA_BYTES, Part, Schema, schema_name

SHARDS = "shards"
CACHED_COLUMNS = 8192


class StoredTable(NamedTuple):
    """What a write needs to know of a table. It holds no memory of the table's."""

    schema: Schema
    #: The first extent of each tensor. A table that is yet to be created has none.
    lengths: Mapping[str, int]
    #: The etags that show that the schema, the keys and the heaps are as they were.
    etags: dict[str, str]
    device: str

    @property
    def rows(self) -> int:
        return self.lengths.get(self.schema.key_tensor, 0)

    @property
    def is_sharded(self) -> bool:
        return self.device == SHARDS


class TableCatalogue:
    """Finds tables in the store, and caches their schemas. Not thread-safe: use it from the event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: By the etag of the schema's tensor.
        self._schemas: cachetools.LRUCache[str, Schema] = cachetools.LRUCache(
            CACHED_COLUMNS, lambda schema: len(schema.columns)
        )

    def entry(self, table: str) -> Entry:
        """The entry of the table's schema."""
        if (name := schema_name(table)) in self._store.pending_names():
            raise pending_error(table)
        if not (entry := self._store.catalogue.find(name)):
            raise NotFound("NO_SUCH_TABLE", f"no table is named {quoted(table)}")
        return entry

    def schema(self, table: str) -> tuple[Schema, dict[str, str]]:
        """The schema, and the etag that a program which relies on it must check."""
        entry = self.entry(table)
        if not (schema := self._schemas.get(entry.etag)):
            schema = self._schemas[entry.etag] = read_schema(table, self._store.check_readable(entry))
        return schema, {entry.name: entry.etag}

    def find(self, table: str) -> StoredTable:
        schema, etags = self.schema(table)
        # A damaged tensor's length may be unknown, and a table that seemed empty would be overwritten.
        entries = [
            self._store.check_readable(self._store.catalogue.get(name))
            for name in (schema.key_tensor, *schema.heaps)
        ]
        key = entries[0].info()
        lengths, etags[key.name] = dict.fromkeys(schema.tensors, key.shape[0]), key.etag
        for heap in entries[1:]:
            etags[heap.name], lengths[heap.name] = heap.etag, heap.view.shape[0]
        return StoredTable(schema, lengths, etags, key.device)

    def describe(self, table: str) -> table_pb2.TableInfo:
        schema, _ = self.schema(table)
        if pending := self._store.pending_names() & schema.tensors.keys():
            raise pending_error(min(pending))
        return describe(
            schema, {name: self._store.catalogue.get(name).full_info() for name in schema.tensors}
        )


def read_schema(table: str, entry: Entry) -> Schema:
    view = entry.view
    if view.dtype != UINT8 or view.size > MAX_SCHEMA_BYTES or entry.info().device == SHARDS:
        accepted = "JSON as uint8, and is never sharded"
        raise FailedPrecondition(
            "BAD_TABLE", f"{quoted(entry.name)} is not a table's schema, which is {accepted}"
        )
    try:
        entry.device.backend.download(view, data := np.empty(view.size, np.uint8))
    except DeviceError as failure:
        raise entry.device.error_for(failure) from None
    return Schema.decode(table, data.tobytes())


def describe(schema: Schema, infos: Mapping[str, tensor_pb2.TensorInfo]) -> table_pb2.TableInfo:
    key = infos[schema.key_tensor]
    table = table_pb2.TableInfo(name=schema.table, key=schema.key, rows=key.shape[0], device=key.device)
    table.stored_bytes = sum(
        int(np.prod(infos[name].shape)) * DTYPE_OF[infos[name].dtype].itemsize for name in schema.tensors
    )
    for column in schema.columns.values():
        kind, dtype, shape, zone = column.type
        info = table.columns.add(name=column.name, kind=KIND_CODES[kind], shape=shape, time_zone=zone)
        if kind is Kind.TIMESTAMP:
            info.time_unit = TIME_UNITS[dtype]
        elif kind in (Kind.NUMBER, Kind.INTEGER_LIST):
            info.dtype = CODE_OF[dtype]
        if kind not in LISTS and kind is not Kind.STRING:
            info.tensor.CopyFrom(infos[schema.tensor(column, Part.VALUES)])
    return table
