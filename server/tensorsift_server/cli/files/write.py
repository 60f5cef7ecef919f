"""Streams tensors into a file, which atomically replaces any older one once it is complete."""

import contextlib
import json
import os
import stat
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import safetensors

from tensorsift import InvalidArgument
from tensorsift._shared.dtypes import BFLOAT16
from tensorsift_server.cli.files import metadata
from tensorsift_server.cli.files.errors import check_suffix, translate_errors
from tensorsift_server.cli.files.metadata import CHECKSUM_KEY, RECORDS_KEY, Description, Layout

#: A file is synced this often as it is written. One long sync would stall a server's commits to that disk.
SYNC_BYTES = 8 << 20
_SAFETENSORS_LABELS = {name: label for label, name in metadata.SAFETENSORS_DTYPES.items()}

#: The next bytes of one tensor.
Chunk: TypeAlias = bytes | memoryview
_Tensors: TypeAlias = Mapping[str, Description]


def check_writable(path: Path) -> None:
    check_suffix(path, is_input=False)
    check_replaceable(path)


def check_replaceable(path: Path) -> None:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise InvalidArgument("BAD_FILE", f"cannot write {path}: there is no folder {target.parent}")
    if os.path.lexists(target) and not target.is_file():
        raise InvalidArgument("BAD_FILE", f"cannot write {path}: {target} is not a regular file")


def write_tensors(path: Path, tensors: _Tensors, chunks: Iterator[Chunk]) -> None:
    """Write `tensors`, whose bytes `chunks` yields in order."""
    if problem := _format_problem(suffix := path.suffix.lower(), tensors):
        raise InvalidArgument("BAD_FILE", f"cannot write {path}: {problem}")
    with replacing(path) as file:
        _WRITERS[suffix](file, tensors, _synced_in_steps(file, chunks))
        for _ in chunks:  # Exhaust the iterator, which may have checks after the last byte.
            raise InvalidArgument("BAD_FILE", f"cannot write {path}: more bytes came than it has room for")
        file.flush()
        if suffix == ".safetensors":  # The library limits the size of the header that it will read.
            with safetensors.safe_open(file.name, "numpy"):
                pass


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file in a private folder, which replaces `path`, or the target of that link, once it is whole."""
    target = Path(os.path.realpath(path))
    with (
        translate_errors(path, "write", (OSError, safetensors.SafetensorError)),
        tempfile.TemporaryDirectory(prefix=".tensorsift-", dir=target.parent) as folder,
    ):
        temporary = Path(folder, f"draft{path.suffix.lower()}")
        with temporary.open("wb") as file:
            yield file
            file.flush()
            _copy_access(target, temporary)
            os.fsync(file)
        temporary.replace(target)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            descriptor = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _synced_in_steps(file: IO[bytes], chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    unsynced = 0
    for chunk in chunks:
        if unsynced >= SYNC_BYTES:
            os.fsync(file)
            unsynced = 0
        unsynced += len(chunk)
        yield chunk


def _copy_access(old: Path, new: Path) -> None:
    """Give `new` the mode of `old` and, if allowed, its owner and group. Without `old`, make it private."""
    if not old.exists():
        return new.chmod(0o600)
    status = old.stat()
    for owners in (status.st_uid, -1), (-1, status.st_gid):
        with contextlib.suppress(OSError):
            os.chown(new, *owners)
    has_group = new.stat().st_gid == status.st_gid
    new.chmod(stat.S_IMODE(status.st_mode) & ~(0 if has_group else stat.S_IRWXG))


def _format_problem(suffix: str, tensors: _Tensors) -> str | None:
    if suffix == ".safetensors":
        return "safetensors reserves the name __metadata__; use .npz" if "__metadata__" in tensors else None
    if any(tensor.layout.dtype == BFLOAT16 for tensor in tensors.values()):
        return "NumPy's formats have no bfloat16; use .safetensors"
    if suffix == ".npy" and len(tensors) != 1:
        return f"a .npy file holds one tensor, not {len(tensors)}; use .safetensors or .npz"
    return None


def _write_values(file: IO[bytes], layout: Layout, chunks: Iterator[Chunk]) -> str:
    """Write one tensor's bytes, and return its checksum."""
    hasher, left = layout.hasher(), layout.nbytes
    while left:
        hasher.update(chunk := next(chunks))
        left -= file.write(chunk)
    return hasher.hexdigest()


def _write_safetensors(file: IO[bytes], tensors: _Tensors, chunks: Iterator[Chunk]) -> None:
    """A streaming writer, since the library's own needs every tensor in memory.

    Checksums have a fixed length, so the header is written first with placeholders, and again at the end.
    """
    entries: dict[str, Any] = {}
    end = 0
    for name, (layout, _, _) in tensors.items():
        start, end = end, end + layout.nbytes
        label = _SAFETENSORS_LABELS[layout.dtype.name]
        entries[name] = {"dtype": label, "shape": layout.shape, "data_offsets": (start, end)}

    def write_header(checksums: Mapping[str, str]) -> None:
        records = {name: tensor.record(checksums[name]) for name, tensor in tensors.items()}
        file_metadata = {
            RECORDS_KEY: metadata.encode_json(records),
            CHECKSUM_KEY: metadata.checksum_of(records),
        }
        file_metadata["format"] = "pt"  # Transformers refuses metadata that lacks it.
        header = json.dumps(
            {"__metadata__": file_metadata} | entries, ensure_ascii=False, separators=(",", ":")
        )
        data = header.encode()
        data += b" " * (-len(data) % 8)
        file.seek(0)
        file.write(len(data).to_bytes(8, "little") + data)

    write_header(dict.fromkeys(tensors, metadata.checksum_of({})))
    write_header({name: _write_values(file, tensor.layout, chunks) for name, tensor in tensors.items()})


def _write_npy(file: IO[bytes], tensors: _Tensors, chunks: Iterator[Chunk]) -> str:
    ((layout, _, _),) = tensors.values()
    np.lib.format.write_array_header_1_0(
        file, {"descr": layout.dtype.str, "fortran_order": False, "shape": layout.shape}
    )
    return _write_values(file, layout, chunks)


def _write_npz(file: IO[bytes], tensors: _Tensors, chunks: Iterator[Chunk]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        records = {}
        for name, tensor in tensors.items():
            with archive.open(member := zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as stream:
                records[name] = tensor.record(_write_npy(stream, {name: tensor}, chunks))
            member.comment = f"{RECORDS_KEY} {metadata.encode_json(records[name])}".encode()
        archive.comment = f"{CHECKSUM_KEY} {metadata.checksum_of(records)}".encode()


_WRITERS = {".safetensors": _write_safetensors, ".npy": _write_npy, ".npz": _write_npz}
