"""Lists the tensors of one file, and reads them on demand."""

import functools
import json
import math
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors

from tensorsift import InvalidArgument
from tensorsift._shared import wire
from tensorsift._shared.dtypes import CODE_OF, Array
from tensorsift_server.cli.files import metadata
from tensorsift_server.cli.files.errors import translate_errors
from tensorsift_server.cli.files.metadata import CHECKSUM_KEY, RECORDS_KEY, Description, Layout
from tensorsift_server.errors import quoted

#: A memory map takes a file descriptor, so the tensors of a file share one for as long as any is in use.
_MAPPINGS: weakref.WeakValueDictionary[tuple[int, int], Array] = weakref.WeakValueDictionary()
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its header.


class FileTensor(NamedTuple):
    """A tensor in a file, whose values have not been read yet."""

    name: str
    path: Path
    description: Description
    #: The memory that `read` takes. It is zero where the file is mapped.
    loaded_bytes: int
    reader: Callable[[], Array]
    #: The checksum in the file's metadata, if tensorsift saved the file.
    checksum: str | None = None

    def read(self) -> Array:
        """The array, verified if the file has a checksum for it."""
        with translate_errors(f"{quoted(self.name)} in {self.path}"):
            array = self.reader()
            if self.checksum is not None and self.checksum != checksum_of(array):
                raise metadata.mismatch("it fails its checksum")
        return array


class Unsupported(NamedTuple):
    """A tensor whose dtype the server lacks."""

    name: str
    path: Path
    dtype: str


def checksum_of(array: Array) -> str:
    hasher = Layout(array.dtype, array.shape).hasher()
    for part in wire.pieces(array):
        hasher.update(part.data)
    return hasher.hexdigest()


def list_tensors(path: Path) -> list[FileTensor | Unsupported]:
    with translate_errors(path):
        return list(_LISTERS[path.suffix.lower()](path))


def _make_tensor(
    name: str, path: Path, layout: Layout, is_mapped: bool, reader: Callable[[], Array], record: Any = None
) -> FileTensor | Unsupported:
    if (layout.dtype if layout.dtype.isnative else layout.dtype.newbyteorder()) not in CODE_OF:
        return Unsupported(name, path, "text" if layout.dtype.kind in "SU" else str(layout.dtype))
    record = record or {}
    description = Description(layout, record.get("expires"), record.get("sharded", False))
    loaded_bytes = 0 if is_mapped else layout.nbytes
    return FileTensor(name, path, description, loaded_bytes, reader, record.get("checksum"))


def _list_safetensors(path: Path) -> Iterator[FileTensor | Unsupported]:
    """Parse the header here too: the library validates it, but does not expose each tensor's offset."""
    with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        start = file.tell()
    file_metadata = entries.pop("__metadata__", None) or {}
    records = json.loads(file_metadata.get(RECORDS_KEY, "{}"))
    if RECORDS_KEY in file_metadata or CHECKSUM_KEY in file_metadata:
        metadata.check_records(records, file_metadata.get(CHECKSUM_KEY), entries)
    for name, entry in entries.items():
        if entry["dtype"] not in metadata.SAFETENSORS_DTYPES:
            yield Unsupported(name, path, entry["dtype"])
            continue
        layout = Layout(np.dtype(metadata.SAFETENSORS_DTYPES[entry["dtype"]]), tuple(entry["shape"]))
        reader = functools.partial(_map_tensor, path, layout, start + entry["data_offsets"][0])
        yield _make_tensor(name, path, layout, True, reader, records.get(name))


def _map_tensor(path: Path, layout: Layout, offset: int) -> Array:
    if not math.prod(layout.shape):
        return np.empty(layout.shape, layout.dtype)
    status = path.stat()
    if (whole := _MAPPINGS.get(key := (status.st_dev, status.st_ino))) is None:
        whole = _MAPPINGS[key] = np.memmap(path, np.uint8, "r")
    return np.ndarray(layout.shape, layout.dtype, whole, offset)


def _npy_layout(file: IO[bytes], size: int) -> Layout:
    """Read the header of a .npy file or archive member, and check it against the file's `size`.

    Format versions after 2.0 differ from it only in how the names of fields are encoded.
    """
    is_first = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    layout, present = Layout(dtype, shape), size - file.tell()
    if present != layout.nbytes and not dtype.hasobject:
        cause = "it is cut short" if present < layout.nbytes else "were several arrays saved into it?"
        raise InvalidArgument(
            "BAD_FILE", f"an array has {present:,} bytes, and its header says {layout.nbytes:,}; {cause}"
        )
    return layout


def _list_npy(path: Path) -> Iterator[FileTensor | Unsupported]:
    with path.open("rb") as file:
        layout = _npy_layout(file, path.stat().st_size)
    yield _make_tensor(path.stem, path, layout, True, lambda: np.lib.format.open_memmap(path, "r"))


def _list_npz(path: Path) -> Iterator[FileTensor | Unsupported]:
    """List a .npz file. It stays open for its tensors, since each opening reads every member's entry."""

    def read(member: zipfile.ZipInfo) -> Array:
        with archive.open(member) as stream:
            array: Array = np.lib.format.read_array(stream, allow_pickle=False)
            stream.read()  # Reaching the end is what checks the CRC.
        return array

    archive = zipfile.ZipFile(path)
    members = [
        (member.filename.removesuffix(".npy"), member)
        for member in archive.infolist()
        if not member.is_dir() and not member.filename.startswith("__MACOSX/")
    ]
    records = _npz_records(dict(members), archive.comment)
    for name, member in members:
        with archive.open(member) as stream:
            layout = _npy_layout(stream, member.file_size)
        yield _make_tensor(name, path, layout, False, functools.partial(read, member), records.get(name))


def _npz_records(members: Mapping[str, zipfile.ZipInfo], comment: bytes) -> dict[str, Any]:
    def after(key: str, text: bytes) -> str | None:
        return text.decode().removeprefix(f"{key} ") if text.startswith(f"{key} ".encode()) else None

    texts = {name: after(RECORDS_KEY, member.comment) for name, member in members.items()}
    records = {name: json.loads(text) for name, text in texts.items() if text is not None}
    if (checksum := after(CHECKSUM_KEY, comment)) is not None or records:
        metadata.check_records(records, checksum, members)
    return records


_LISTERS = {".safetensors": _list_safetensors, ".npy": _list_npy, ".npz": _list_npz}
