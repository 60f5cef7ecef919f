"""The types of a table's columns, and a column's values in memory and on the wire."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsift._errors import InvalidArgument
from tensorsift._shared.dtypes import BFLOAT16, CODE_OF, Array
from tensorsift._shared.wire import flat_bytes
from tensorsift.v1 import table_pb2

#: Ends each string of a column's text. UTF-8 never has this byte.
TERMINATOR = b"\xff"
DAYS, MICROSECONDS, NANOSECONDS = np.dtype("M8[D]"), np.dtype("M8[us]"), np.dtype("M8[ns]")
TIME_DTYPES: dict[int, np.dtype[Any]] = {
    table_pb2.TIME_UNIT_UNSPECIFIED: MICROSECONDS,
    table_pb2.TIME_UNIT_DAY: DAYS,
    table_pb2.TIME_UNIT_MICROSECOND: MICROSECONDS,
    table_pb2.TIME_UNIT_NANOSECOND: NANOSECONDS,
}
TIME_UNITS: dict[np.dtype[Any], Any] = {dtype: unit for unit, dtype in TIME_DTYPES.items()}
_INT64 = np.dtype(np.int64)


class Kind(enum.StrEnum):
    """What each row of a column holds, in the order of the schema's `ColumnKind`."""

    #: Only nulls so far.
    UNKNOWN = "unknown"
    NUMBER = "number"
    TIMESTAMP = "timestamp"
    STRING = "string"
    #: Only empty lists so far.
    LIST = "list"
    INTEGER_LIST = "integer list"
    STRING_LIST = "string list"


KINDS = list(Kind)
KIND_CODES: dict[Kind, Any] = {kind: code for code, kind in enumerate(KINDS)}
LISTS = frozenset([Kind.LIST, Kind.INTEGER_LIST, Kind.STRING_LIST])
TEXTS = frozenset([Kind.STRING, Kind.STRING_LIST])


class ColumnType(NamedTuple):
    """The type of a table's column. It prints as `float32[384]`, `string` or `list of int64`."""

    kind: Kind
    #: Of numbers, timestamps and the items of integer lists.
    dtype: np.dtype[Any] = _INT64
    #: Of each row's numbers.
    shape: tuple[int, ...] = ()
    #: The time zone that timestamps came with. They are kept and returned in UTC.
    zone: str = ""

    @property
    def is_vector(self) -> bool:
        """Whether each row is floats of rank 1, which can be searched."""
        return len(self.shape) == 1 and (self.dtype.kind == "f" or self.dtype == BFLOAT16)

    def __str__(self) -> str:
        if self.kind is Kind.NUMBER:
            return f"{self.dtype}{list(self.shape) or ''}"
        if self.kind is Kind.TIMESTAMP:
            details = ", ".join(filter(None, [np.datetime_data(self.dtype)[0], self.zone]))
            return "date" if self.dtype == DAYS else f"timestamp[{details}]"
        if self.kind is Kind.INTEGER_LIST:
            return f"list of {self.dtype}"
        return "list of strings" if self.kind is Kind.STRING_LIST else self.kind.value


class BadCell(InvalidArgument):
    """An error in one row of a column, whose parts let a caller number the row differently."""

    column: str
    row: int
    problem: str


def bad_cell(reason: str, column: str, row: int, problem: str) -> BadCell:
    error = BadCell(reason, f"column {column[:100]!r}, row {row}: {problem}")
    error.column, error.row, error.problem = column, int(row), problem
    return error


def joined(strings: Iterable[str]) -> Array:
    """The text of these strings, as bytes. It raises `UnicodeEncodeError` for a lone surrogate."""
    return np.frombuffer(TERMINATOR.join([*map(str.encode, strings), b""]), np.uint8)


@dataclasses.dataclass(frozen=True, slots=True)
class Cells:
    """One column of some rows."""

    name: str
    type: ColumnType
    count: int
    #: Numbers or timestamps, a row each; the joined items of integer lists; or the bytes of text.
    values: Array
    #: For lists: the items in each row.
    lengths: Array | None = None
    #: Whether each row is null, if any may be. Such a row still has a value.
    nulls: Array | None = None

    @classmethod
    def blank(cls, name: str, column_type: ColumnType, count: int) -> Cells:
        """Rows that are all null."""
        kind, dtype, shape, _ = column_type
        is_list = kind in LISTS
        filled = 0 if is_list else count
        values = joined([""] * filled) if kind in TEXTS else np.zeros((filled, *shape), dtype)
        lengths = np.zeros(count, np.int64) if is_list else None
        return cls(name, column_type, count, values, lengths, np.ones(count, bool))

    @classmethod
    def concatenated(cls, parts: Sequence[Cells]) -> Cells:
        """The rows of several, which have one type."""
        first, count = parts[0], sum(part.count for part in parts)
        lengths = None if first.lengths is None else np.concatenate([part.lengths for part in parts])
        values, nulls = np.concatenate([part.values for part in parts]), [part.is_null() for part in parts]
        return cls(first.name, first.type, count, values, lengths, np.concatenate(nulls))

    @property
    def has_nulls(self) -> bool:
        return self.nulls is not None and bool(self.nulls.any())

    def is_null(self) -> Array:
        return np.zeros(self.count, bool) if self.nulls is None else self.nulls

    def encoded_strings(self) -> list[bytes]:
        """The UTF-8 of each string or item."""
        return self.values.tobytes().split(TERMINATOR)[:-1]

    def strings(self) -> list[str]:
        return [encoded.decode(errors="replace") for encoded in self.encoded_strings()]

    def bounds(self) -> Array:
        """Where each row begins in `values`, and then where the last ends."""
        bounds = np.arange(self.count + 1)
        if self.lengths is not None:
            np.cumsum(self.lengths, out=bounds[1:])
        if self.type.kind in TEXTS:
            return np.concatenate([[0], np.flatnonzero(self.values == TERMINATOR[0]) + 1])[bounds]
        return bounds

    def split(self, edges: Sequence[int]) -> list[Cells]:
        """The rows between each edge and the next."""
        bounds = self.bounds()
        return [
            self._with_rows(slice(start, stop), stop - start, self.values[bounds[start] : bounds[stop]])
            for start, stop in itertools.pairwise(edges)
        ]

    def filtered(self, kept: Array) -> Cells:
        """The rows where the mask is true."""
        if (count := int(np.count_nonzero(kept))) == self.count:
            return self
        is_ragged = self.type.kind in LISTS | TEXTS
        values = self.values[np.repeat(kept, np.diff(self.bounds())) if is_ragged else kept]
        return self._with_rows(kept, count, values)

    def write(self, message: table_pb2.Column) -> None:
        """Fill in the message, with the values as bytes."""
        kind, dtype, _, zone = self.type
        message.name, message.kind = self.name, KIND_CODES[kind]
        if kind in TEXTS:
            message.text = self.values.tobytes()
        elif kind not in (Kind.UNKNOWN, Kind.LIST):
            if kind is Kind.TIMESTAMP:
                message.time_unit, message.time_zone, dtype = TIME_UNITS[dtype], zone, _INT64
            message.tensor.dtype, message.tensor.data = CODE_OF[dtype], flat_bytes(self.values).tobytes()
            message.tensor.shape.extend(self.values.shape)
        if self.lengths is not None:
            message.lengths.extend(self.lengths.tolist())
        if self.has_nulls:
            message.nulls.extend(self.is_null().tolist())

    def _with_rows(self, rows: slice | Array, count: int, values: Array) -> Cells:
        lengths, nulls = (None if whole is None else whole[rows] for whole in (self.lengths, self.nulls))
        return Cells(self.name, self.type, count, values, lengths, nulls)
