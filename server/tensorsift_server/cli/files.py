"""Reads and writes tensor files: .safetensors, .npy and .npz."""

import contextlib
import functools
import json
import math
import os
import tempfile
import warnings
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
import safetensors

from tensorsift._dtypes import BFLOAT16, Array, code_of, unsupported
from tensorsift._errors import Error, InvalidArgument
from tensorsift_server.plan.messages import check_name, quoted

SUFFIXES = (".safetensors", ".npy", ".npz")
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{
        f"{letter}{bits}": f"{kind}{bits}"
        for letter, kind in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_SAFETENSORS_LABELS = {name: label for label, name in _SAFETENSORS_DTYPES.items()}
#: A mapping takes a file descriptor, so the tensors of a file share one for as long as any is in use.
_MAPPINGS: weakref.WeakValueDictionary[tuple[int, int], Array] = weakref.WeakValueDictionary()

#: The next bytes of one tensor.
Chunk: TypeAlias = bytes | memoryview


class Layout(NamedTuple):
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FileTensor(NamedTuple):
    name: str
    path: Path
    #: The memory that `read` takes. It is zero where the file is mapped.
    loaded_bytes: int
    reader: Callable[[], Array]

    def read(self) -> Array:
        with _blamed(f"{quoted(self.name)} in {self.path}"):
            array = self.reader()
            code_of(array.dtype)
        return array


def find_tensors(paths: Iterable[Path]) -> dict[str, FileTensor]:
    """The tensors of these files, and of those in these folders at any depth."""
    found: dict[str, FileTensor] = {}
    for path in dict.fromkeys(Path(os.path.abspath(file)) for given in paths for file in _files(given)):
        with _blamed(path):
            listed = list(_LISTERS[path.suffix.lower()](path))
            for tensor in listed:
                check_name(tensor.name)
        for tensor in listed:
            if (first := found.setdefault(tensor.name, tensor)) is not tensor:
                raise InvalidArgument(
                    "DUPLICATE_NAME", f"{quoted(tensor.name)} is in both {first.path} and {path}; rename one"
                )
    return found


def check_writable(path: Path) -> None:
    _check_suffix(path)
    if not path.parent.is_dir():
        raise InvalidArgument("BAD_FILE", f"cannot write {path}: there is no folder {path.parent}")


def write_tensors(path: Path, layouts: Mapping[str, Layout], chunks: Iterator[Chunk]) -> None:
    """`chunks` has their bytes in order. The file is replaced at once: a failure leaves the older one."""
    suffix = path.suffix.lower()
    if problem := _unfit(suffix, layouts):
        raise InvalidArgument("BAD_FILE", f"cannot write {path}: {problem}")
    with (
        _blamed(path, "write", (OSError, safetensors.SafetensorError)),
        tempfile.TemporaryDirectory(prefix=".tensorsift-", dir=path.parent) as folder,
    ):
        draft = Path(folder, f"draft{suffix}")
        with draft.open("wb") as file:
            _WRITERS[suffix](file, layouts, chunks)
            file.flush()
            os.fsync(file)
        if suffix == ".safetensors":  # The library limits the size of the header that it will read.
            with safetensors.safe_open(draft, "numpy"):
                pass
        draft.replace(path)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            descriptor = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _unfit(suffix: str, layouts: Mapping[str, Layout]) -> str | None:
    if suffix == ".safetensors":
        return "safetensors reserves the name __metadata__; use .npz" if "__metadata__" in layouts else None
    if any(layout.dtype == BFLOAT16 for layout in layouts.values()):
        return "NumPy's formats have no bfloat16; use .safetensors"
    if suffix == ".npy" and len(layouts) != 1:
        return f"a .npy file holds one tensor, not {len(layouts)}; use .safetensors or .npz"
    return None


def _write_safetensors(file: IO[bytes], layouts: Mapping[str, Layout], chunks: Iterator[Chunk]) -> None:
    """The library's own writer needs every tensor in memory."""
    entries, end = {}, 0
    for name, layout in layouts.items():
        start, end = end, end + layout.nbytes
        label = _SAFETENSORS_LABELS[layout.dtype.name]
        entries[name] = {"dtype": label, "shape": layout.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    file.writelines(chunks)


def _write_npy(file: IO[bytes], layouts: Mapping[str, Layout], chunks: Iterator[Chunk]) -> None:
    (layout,) = layouts.values()
    np.lib.format.write_array_header_1_0(
        file, {"descr": layout.dtype.str, "fortran_order": False, "shape": layout.shape}
    )
    left = layout.nbytes
    while left:
        left -= file.write(next(chunks))


def _write_npz(file: IO[bytes], layouts: Mapping[str, Layout], chunks: Iterator[Chunk]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, layout in layouts.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, {name: layout}, chunks)


@contextlib.contextmanager
def _blamed(
    what: object, verb: str = "read", failures: tuple[type[Exception], ...] = (Exception,)
) -> Iterator[None]:
    """The readers of these formats fail in many ways on a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except failures as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        reason = error.reason if isinstance(error, Error) else "BAD_FILE"
        raise InvalidArgument(reason, f"cannot {verb} {what}: {' '.join(cause.split())[:300]}") from None


def _check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidArgument("BAD_FILE", f"{path} is not a tensor file; use {', '.join(SUFFIXES)}")


def _files(given: Path) -> list[Path]:
    if not given.exists():
        raise InvalidArgument("BAD_FILE", f"there is no file or folder {given}")
    if not given.is_dir():
        _check_suffix(given)
        return [given]
    # Hidden files include the `._NAME` twins that macOS leaves in archives and on shared drives.
    visible = (
        path for path in given.rglob("*") if not any(part[0] == "." for part in path.relative_to(given).parts)
    )
    if files := sorted(path for path in visible if path.suffix.lower() in SUFFIXES and not path.is_dir()):
        return files
    raise InvalidArgument("BAD_FILE", f"the folder {given} has no {', '.join(SUFFIXES)} file")


def _list_safetensors(path: Path) -> Iterator[FileTensor]:
    """The library checks the header. Its tensors fill the end of the file, so they can be mapped."""
    with safetensors.safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        layouts = {name: (one.get_dtype(), tuple(one.get_shape())) for name, one in slices.items()}
    end = path.stat().st_size
    for name, (label, shape) in reversed(layouts.items()):
        if label not in _SAFETENSORS_DTYPES:
            raise unsupported(f"{label} of {quoted(name)}")
        dtype = np.dtype(_SAFETENSORS_DTYPES[label])
        end -= math.prod(shape) * dtype.itemsize
        yield FileTensor(name, path, 0, functools.partial(_mapped, path, dtype, end, shape))


def _mapped(path: Path, dtype: np.dtype[np.generic], offset: int, shape: tuple[int, ...]) -> Array:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    status = path.stat()
    if (whole := _MAPPINGS.get(key := (status.st_dev, status.st_ino))) is None:
        whole = _MAPPINGS[key] = np.memmap(path, np.uint8, "r")
    return np.ndarray(shape, dtype, whole, offset)


def _list_npy(path: Path) -> Iterator[FileTensor]:
    yield FileTensor(path.stem, path, 0, lambda: np.lib.format.open_memmap(path, "r"))


def _list_npz(path: Path) -> Iterator[FileTensor]:
    def read(member: zipfile.ZipInfo) -> Array:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            array: Array = np.lib.format.read_array(stream, allow_pickle=False)
            if stream.read(1):  # Reaching the end is also what checks the CRC.
                raise ValueError("it has more bytes than its header says")
        return array

    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir() and not member.filename.startswith("__MACOSX/"):
                name = member.filename.removesuffix(".npy")
                yield FileTensor(name, path, member.file_size, functools.partial(read, member))


_LISTERS = {".safetensors": _list_safetensors, ".npy": _list_npy, ".npz": _list_npz}
_WRITERS = {".safetensors": _write_safetensors, ".npy": _write_npy, ".npz": _write_npz}
