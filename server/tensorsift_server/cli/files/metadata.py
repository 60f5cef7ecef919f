"""The metadata of a saved file: checksums, expiry and sharding. docs/storage.md specifies it."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tensorsift import InvalidArgument

#: Keys of a safetensors file's metadata. In a .npz file they start the members' and the archive's comments.
#: One without the other means damage, so that a flipped bit cannot turn verification off.
RECORDS_KEY, CHECKSUM_KEY = "tensorsift.tensors", "tensorsift.checksum"
SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{
        f"{letter}{bits}": f"{kind}{bits}"
        for letter, kind in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}


class Layout(NamedTuple):
    """A tensor's NumPy dtype and shape."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def hasher(self) -> xxhash.xxh3_128:
        """A hasher whose digest, after the tensor's little-endian, row-major bytes, is its checksum."""
        return xxhash.xxh3_128(f"{self.dtype.name} {list(self.shape)}\n".encode())


class Description(NamedTuple):
    """A stored tensor, apart from its values."""

    layout: Layout
    #: Unix microseconds.
    expires: int | None = None
    sharded: bool = False

    def record(self, checksum: str) -> dict[str, Any]:
        optional = {"expires": self.expires, "sharded": self.sharded}
        return {"checksum": checksum} | {key: value for key, value in optional.items() if value}


def encode_json(records: Any) -> str:
    return json.dumps(records, ensure_ascii=False, separators=(",", ":"), sort_keys=True)


def checksum_of(records: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(encode_json(records).encode())


def check_records(records: Mapping[str, Any], checksum: str | None, names: Mapping[str, object]) -> None:
    """Verify the metadata of a file that has any, against its checksum and the file's tensor names."""
    if checksum != checksum_of(records):
        raise mismatch("its metadata fails its checksum")
    if records.keys() != names.keys():
        raise mismatch("it does not have the tensors that its metadata lists")


def mismatch(what: str) -> InvalidArgument:
    return InvalidArgument(
        "BAD_FILE",
        f"{what}, so it was damaged or edited after tensorsift saved it; "
        "if you edited it, save it again without its metadata",
    )
