"""Table format 1: a table's schema, and the tensors that hold its columns. docs/storage.md specifies it."""

from __future__ import annotations

import bisect
import dataclasses
import enum
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorsift import FailedPrecondition, InvalidArgument
from tensorsift._shared.columns import LISTS, TERMINATOR, TEXTS, TIME_UNITS, Cells, ColumnType, Kind
from tensorsift._shared.dtypes import CODE_OF, Array
from tensorsift_server.errors import quoted
from tensorsift_server.store.catalogue import SCHEMA_NAME, table_prefix_of_schema

FORMAT = 1
MAX_COLUMNS = 256  # So that a program on all of them is within the limit on nodes.
MAX_TABLE_NAME_BYTES, MAX_COLUMN_NAME_BYTES, MAX_ZONE_BYTES = 512, 256, 256
MAX_SCHEMA_BYTES = 1 << 20
MAX_LISTED = 20
HASH_BYTES = 16
#: Text is added in blocks of this many bytes, because a patch costs eight bytes more for each of its rows.
TEXT_BLOCK = 64
_BOOL, _UINT8, _INT64 = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.int64)
_HASHED_AT_ONCE = 1 << 20  # Bytes of text, each of whose strings becomes two Python objects.


class Part(enum.StrEnum):
    """A kind of tensor. The columns of text share the last two, and any other belongs to one column."""

    VALUES = "values"
    #: False where the row is null.
    VALID = "valid"
    HASHES = "hashes"
    #: Of lists: integers, or the hashes of strings.
    ITEMS = "items"
    ITEM_SPANS = "item-spans"
    TEXT = "text"
    TEXT_SPANS = "text-spans"


#: A *heap* has runs in any order, some of them dead. Its *spans* have the start and stop of each live one.
HEAPS = frozenset([Part.TEXT, Part.ITEMS])
#: The others stay on a cluster's gateway.
SHARDED_PARTS = frozenset([Part.VALUES, Part.VALID, Part.HASHES])


class PartType(NamedTuple):
    dtype: np.dtype[Any]
    #: The shape after the first axis.
    row: tuple[int, ...] = ()


_PAIRS = PartType(_INT64, (2,))


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of a table."""

    name: str
    type: ColumnType
    #: Whether it has ever held a null.
    nullable: bool = False

    @functools.cached_property
    def parts(self) -> dict[Part, PartType]:
        """Its own tensors. The first is the one by which values are compared."""
        kind, dtype, shape, _ = self.type
        if kind is Kind.STRING:
            parts = {Part.HASHES: _PAIRS}
        elif kind is Kind.STRING_LIST:
            parts = {Part.ITEMS: _PAIRS, Part.ITEM_SPANS: _PAIRS}
        elif kind in LISTS:
            parts = {Part.ITEMS: PartType(dtype), Part.ITEM_SPANS: _PAIRS}
        else:
            parts = {Part.VALUES: PartType(_INT64 if kind is Kind.TIMESTAMP else dtype, shape)}
        return parts | {Part.VALID: PartType(_BOOL)} if self.nullable else parts

    @property
    def compared_part(self) -> Part:
        return next(iter(self.parts))


@dataclasses.dataclass(frozen=True)
class Schema:
    """A table's name, key and columns."""

    table: str
    key: str
    columns: Mapping[str, Column]

    @property
    def key_column(self) -> Column:
        return self.columns[self.key]

    @property
    def key_tensor(self) -> str:
        return self.tensor(self.key_column, self.key_column.compared_part)

    def tensor(self, column: Column, part: Part) -> str:
        return f"{self.table}/{part.value}/{column.name}"

    @property
    def text(self) -> str:
        return f"{self.table}/{Part.TEXT.value}"

    @property
    def text_spans(self) -> str:
        return f"{self.table}/{Part.TEXT_SPANS.value}"

    @functools.cached_property
    def text_slots(self) -> dict[str, int]:
        """For each column of text, its position among a row's spans."""
        names = [name for name, column in self.columns.items() if column.type.kind in TEXTS]
        return {name: slot for slot, name in enumerate(names)}

    @functools.cached_property
    def tensors(self) -> dict[str, tuple[Part, PartType]]:
        """Every tensor but the schema's own, by name."""
        tensors = {
            self.tensor(column, part): (part, part_type)
            for column in self.columns.values()
            for part, part_type in column.parts.items()
        }
        if self.text_slots:
            tensors[self.text] = Part.TEXT, PartType(_UINT8)
            tensors[self.text_spans] = Part.TEXT_SPANS, PartType(_INT64, (len(self.text_slots), 2))
        return tensors

    @functools.cached_property
    def heaps(self) -> dict[str, str]:
        """The name of each heap, and of its spans."""
        lists = [column for column in self.columns.values() if column.type.kind in LISTS]
        heaps = {self.tensor(column, Part.ITEMS): self.tensor(column, Part.ITEM_SPANS) for column in lists}
        return heaps | {self.text: self.text_spans} if self.text_slots else heaps

    def column(self, name: str) -> Column:
        if name not in self.columns:
            problem = f"table {quoted(self.table)} has no column {quoted(name)}"
            raise InvalidArgument("UNKNOWN_COLUMN", f"{problem}; it has {listed(self.columns)}")
        return self.columns[name]

    def check(self) -> Schema:
        """Refuse names and types that no table may have."""
        check_table_name(self.table)
        check_column_count(len(self.columns))
        for name, column in self.columns.items():
            _check_name("a column", name, MAX_COLUMN_NAME_BYTES)
            if len(column.type.zone.encode()) > MAX_ZONE_BYTES:
                raise InvalidArgument("BAD_NAME", f"the time zone of column {quoted(name)} is too long")
        kind, dtype, shape, _ = own = self.column(self.key).type
        if kind not in (Kind.STRING, Kind.UNKNOWN) and (
            kind is not Kind.NUMBER or dtype.kind not in "iu" or shape
        ):
            raise InvalidArgument(
                "WRONG_TYPE", f"the key, column {quoted(self.key)}, holds {own}; use integers or strings"
            )
        return self

    def encode(self) -> Array:
        columns = [
            {
                "name": name,
                "kind": own.kind,
                "dtype": own.dtype.name,
                "shape": own.shape,
                "zone": own.zone,
                "nullable": column.nullable,
            }
            for name, column in self.columns.items()
            for own in [column.type]
        ]
        document = {"format": FORMAT, "key": self.key, "columns": columns}
        return np.frombuffer(json.dumps(document, ensure_ascii=False).encode(), np.uint8)

    @classmethod
    def decode(cls, table: str, data: bytes) -> Schema:
        try:
            document = json.loads(data)
            if document["format"] == FORMAT:
                columns = {fields["name"]: _decode_column(**fields) for fields in document["columns"]}
                return cls(table, document["key"], columns).check()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            problem = f"{quoted(schema_name(table))} is not a table's schema: {str(error)[:200]}"
            raise FailedPrecondition("BAD_TABLE", problem) from None
        problem = f"table {quoted(table)} has format {quoted(str(document['format']))}"
        raise FailedPrecondition("NEWER_FORMAT", f"{problem}, and this release reads {FORMAT}; upgrade it")


def _decode_column(name: str, kind: str, dtype: str, shape: list[int], zone: str, nullable: bool) -> Column:
    dtypes = {known.name: known for known in (TIME_UNITS if kind == Kind.TIMESTAMP else CODE_OF)}
    own = ColumnType(Kind(kind), dtypes[dtype], tuple(shape), zone)
    if (shape and own.kind is not Kind.NUMBER) or any(
        type(extent) is not int or extent < 1 for extent in shape
    ):
        raise ValueError(f"column {name!r} cannot have shape {shape}")
    if own.kind is not Kind.NUMBER and own.dtype.kind not in "iuM":
        raise ValueError(f"column {name!r} cannot have dtype {dtype}")
    return Column(name, own, bool(nullable))


def schema_name(table: str) -> str:
    return f"{table}/{SCHEMA_NAME}"


def check_table_name(name: str) -> str:
    _check_name("a table", name, MAX_TABLE_NAME_BYTES)
    return name


def check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        advice = "join columns of numbers into a vector"
        raise InvalidArgument(
            "TOO_MANY_COLUMNS", f"there are {count} columns, and a table has at most {MAX_COLUMNS}; {advice}"
        )


def _check_name(what: str, name: str, max_bytes: int) -> None:
    if not name.isprintable() or not 0 < len(name.encode()) <= max_bytes or f"/{SCHEMA_NAME}" in f"/{name}":
        accepted = f"1 to {max_bytes} bytes of printable Unicode, without {SCHEMA_NAME}"
        raise InvalidArgument("BAD_NAME", f"{quoted(name)} cannot name {what}; use {accepted}")


def listed(names: Iterable[str]) -> str:
    every = list(names)
    others = f" and {len(every) - MAX_LISTED} more" if len(every) > MAX_LISTED else ""
    return ", ".join(map(quoted, every[:MAX_LISTED])) + others


def hashes_of(text: Array) -> Array:
    """The hash of each string, as two int64s. It is cryptographic, so that no caller can forge a match."""
    data, blake2b, digests, start = text.tobytes(), hashlib.blake2b, [], 0
    while start < len(data):
        stop = data.find(TERMINATOR, start + _HASHED_AT_ONCE) + 1 or len(data)
        strings, start = data[start : stop - 1].split(TERMINATOR), stop
        distinct = {string: blake2b(string, digest_size=HASH_BYTES).digest() for string in set(strings)}
        digests.append(b"".join(map(distinct.__getitem__, strings)))
    return np.frombuffer(b"".join(digests), _INT64).reshape(-1, 2)


def compared_values(cells: Cells) -> Array:
    """What `Column.compared_part` holds for these cells."""
    if cells.type.kind in TEXTS:
        return hashes_of(cells.values)
    return cells.values.view(_INT64) if cells.type.kind is Kind.TIMESTAMP else cells.values


def table_groups(names: Iterable[str]) -> dict[str, list[str]]:
    """The names of each table among these, by its schema's name. Any other name is a group by itself."""
    listed_names = list(names)
    prefixes = sorted(filter(None, map(table_prefix_of_schema, listed_names)))
    groups: dict[str, list[str]] = {}
    for name in listed_names:
        prefix = prefixes[bisect.bisect_right(prefixes, name) - 1] if prefixes else None
        groups.setdefault(prefix + SCHEMA_NAME if prefix and name.startswith(prefix) else name, []).append(
            name
        )
    return groups
