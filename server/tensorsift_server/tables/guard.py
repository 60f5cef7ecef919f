"""Keeps programs from breaking a table, whose tensors they can name like any others."""

import bisect
import contextlib
from collections.abc import Iterable, Iterator, Mapping

from tensorsift import Conflict, FailedPrecondition
from tensorsift._shared.dtypes import DTYPE_OF
from tensorsift_server.errors import quoted
from tensorsift_server.execute.call import Call
from tensorsift_server.store.catalogue import table_prefix_of_schema
from tensorsift_server.store.entry import Entry
from tensorsift_server.store.store import Store
from tensorsift_server.tables.layout import HEAPS, SHARDED_PARTS, TEXT_BLOCK, Part, listed, schema_name
from tensorsift_server.tables.stored import SHARDS, TableCatalogue, read_schema


class TableGuard:
    """The executor's `Guard`. Not thread-safe: use it from the event loop.

    A call may update a column of numbers or timestamps, other than the key, or write or delete a whole table.
    """

    def __init__(self, store: Store, tables: TableCatalogue) -> None:
        self._store, self._catalogue, self._tables = store, store.catalogue, tables
        #: For each commit that is under way, and so not in the catalogue: its names, and its tables.
        self._committing: dict[object, tuple[list[str], tuple[str, ...]]] = {}

    @contextlib.contextmanager
    def __call__(self, call: Call, entries: list[Entry]) -> Iterator[None]:
        names = [entry.name for entry in entries]
        prefixes = tuple(filter(None, map(table_prefix_of_schema, names)))
        if prefixes or self._catalogue.table_prefixes:
            self._check(call, {entry.name: entry for entry in entries}, prefixes)
        for _, created in self._committing.values():
            self._refuse_names_under(created, names)
        self._refuse_names_under(
            tuple(filter(None, map(table_prefix_of_schema, self._store.pending_names()))), names
        )
        self._committing[ticket := object()] = names, prefixes
        try:
            yield
        finally:
            del self._committing[ticket]

    def check_unused(self, table: str) -> None:
        """Refuse a new table whose prefix is in use."""
        prefix = table + "/"
        if owner := self._catalogue.table_prefix(prefix):
            problem = (
                "a table is already named" if owner == prefix else f"{quoted(table)} would be inside table"
            )
            raise Conflict("NAME_EXISTS", f"{problem} {quoted(owner[:-1])}")
        if entry := next(self._catalogue.listed(prefix), None):
            problem = f"a table needs every name that starts with {quoted(prefix)}"
            raise Conflict("NAME_EXISTS", f"{problem}, and {quoted(entry.name)} is in use")

    def _check(self, call: Call, written: Mapping[str, Entry], prefixes: tuple[str, ...]) -> None:
        deleted = set(call.program.deletes)
        whole = {*prefixes, *filter(None, map(table_prefix_of_schema, deleted))}
        for name in (*written, *deleted):
            if (prefix := self._catalogue.table_prefix(name)) and prefix not in whole:
                self._check_update(
                    prefix[:-1], name, written.get(name) if name in call.program.updated else None
                )
        in_order = sorted(written) if whole else []
        for prefix in whole:
            own = in_order[
                bisect.bisect_left(in_order, prefix) : bisect.bisect_left(in_order, prefix + "\U0010ffff")
            ]
            kept = [
                entry.name
                for entry in self._catalogue.listed(prefix)
                if entry.name not in written and entry.name not in deleted
            ]
            if kept:
                raise _refusal(prefix[:-1], f"the call must also write or delete {listed(kept)}")
            if prefix in prefixes:
                self._check_whole(prefix[:-1], {name: written[name] for name in own})
                for others in (
                    self._store.pending_names(),
                    *(names for names, _ in self._committing.values()),
                ):
                    self._refuse_names_under((prefix,), others)

    def _check_update(self, table: str, name: str, new: Entry | None) -> None:
        schema, _ = self._tables.schema(table)
        if (
            new
            and name != schema.key_tensor
            and name in schema.tensors
            and schema.tensors[name][0] is Part.VALUES
        ):
            before, after = self._catalogue.get(name).info(), new.info()
            is_moved = (before.device == SHARDS) != (after.device == SHARDS)
            if (
                (before.dtype, before.shape) == (after.dtype, after.shape)
                and new.expires is None
                and not is_moved
            ):
                return
        raise FailedPrecondition(
            "TABLE_TENSOR",
            f"{quoted(name)} belongs to table {quoted(table)}; use upsert, delete or drop_table. "
            "A program may only update a column of numbers or timestamps, other than the key, "
            "from its own value and keeping its type",
        )

    def _check_whole(self, table: str, written: dict[str, Entry]) -> None:
        if any(entry.expires is not None for entry in written.values()):
            raise _refusal(table, "its tensors cannot expire")
        schema = read_schema(table, written.pop(schema_name(table)))
        if lacking := schema.tensors.keys() - written:
            raise _refusal(table, f"the call must also write {listed(sorted(lacking))}")
        if extra := written.keys() - schema.tensors:
            raise _refusal(table, f"its schema has no place for {listed(sorted(extra))}")
        key = written[schema.key_tensor].info()
        for name, (part, (dtype, row)) in schema.tensors.items():
            info = written[name].info()
            shape = [*(info.shape[:1] if part in HEAPS else key.shape[:1]), *row]
            if (DTYPE_OF[info.dtype], list(info.shape)) != (dtype, shape) or len(shape) == len(row):
                given = f"{DTYPE_OF[info.dtype]}{list(info.shape)}"
                raise _refusal(table, f"{quoted(name)} is {given}, and the schema needs {dtype}{shape}")
            if part is Part.TEXT and shape[0] % TEXT_BLOCK:
                raise _refusal(table, f"the length of {quoted(name)} must be a multiple of {TEXT_BLOCK}")
            if (info.device == SHARDS) != (is_sharded := key.device == SHARDS and part in SHARDED_PARTS):
                raise _refusal(table, f"{quoted(name)} {'must' if is_sharded else 'cannot'} be sharded")

    @staticmethod
    def _refuse_names_under(prefixes: tuple[str, ...], names: Iterable[str]) -> None:
        if prefixes and (name := next((name for name in names if name.startswith(prefixes)), None)):
            raise Conflict(
                "NAME_EXISTS", f"one call is writing {quoted(name)}, and another a table that needs that name"
            )


def _refusal(table: str, problem: str) -> FailedPrecondition:
    return FailedPrecondition(
        "TABLE_TENSOR", f"table {quoted(table)} is written or deleted only as a whole: {problem}"
    )
