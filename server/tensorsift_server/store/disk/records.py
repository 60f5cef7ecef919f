"""The database's records of tensors and prepared transactions: JSON, with a checksum."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import xxhash

from tensorsift_kernels.view import Shape
from tensorsift_server.store.disk.errors import Corruption
from tensorsift_server.store.journal import Receipt

CHECKSUM_BYTES = 8


def with_checksum(data: bytes, key: bytes = b"") -> bytes:
    """`data` preceded by a checksum, which also covers the key that it is stored under."""
    return xxhash.xxh3_64_digest(key + data) + data


def without_checksum(checksummed: object, key: bytes = b"") -> bytes:
    """The inverse of `with_checksum`. Raises `Corruption` unless the checksum matches."""
    if not isinstance(checksummed, bytes) or with_checksum(checksummed[CHECKSUM_BYTES:], key) != checksummed:
        raise Corruption("a record in the catalogue fails its checksum")
    return checksummed[CHECKSUM_BYTES:]


class Record(NamedTuple):
    """A version of a tensor. Its bytes are the segments of `chain`, from the latest whole one to `last`."""

    name: str
    dtype: str
    shape: Shape
    etag: str
    expires: float | None
    device: str
    chain: str
    last: int

    def encode(self) -> bytes:
        return with_checksum(json.dumps(self._asdict()).encode())

    @classmethod
    def decode(cls, checksummed: object) -> Record:
        return cls.from_json(json.loads(without_checksum(checksummed)))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Record:
        return cls(**fields)._replace(shape=tuple(fields["shape"]))


class Update(NamedTuple):
    """What a commit changes in the database, apart from its segments."""

    records: list[Record]
    deletes: list[str]
    receipt: Receipt | None
    notes: dict[str, bytes | None]

    def encode(self, transaction: str) -> bytes:
        fields = {
            "records": [record._asdict() for record in self.records],
            "deletes": self.deletes,
            "receipt": self.receipt,
            "notes": self.notes,
        }
        return with_checksum(json.dumps(fields, default=bytes.hex).encode(), transaction.encode())

    @classmethod
    def decode(cls, transaction: str, checksummed: object) -> Update:
        fields = json.loads(without_checksum(checksummed, transaction.encode()))
        return cls(
            [Record.from_json(record) for record in fields["records"]],
            fields["deletes"],
            Receipt(*map(bytes.fromhex, fields["receipt"])) if fields["receipt"] else None,
            {key: None if text is None else bytes.fromhex(text) for key, text in fields["notes"].items()},
        )
