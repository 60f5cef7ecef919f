"""Reads and writes tensor files: .safetensors, .npy and .npz."""

import contextlib
import functools
import math
import os
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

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


def write_tensors(path: Path, arrays: Mapping[str, Array]) -> None:
    """Replace the file at once, so that a failure leaves an older one whole."""
    suffix = path.suffix.lower()
    with (
        _blamed(path, "write"),
        tempfile.TemporaryDirectory(prefix=".tensorsift-", dir=path.parent) as folder,
    ):
        draft = Path(folder, f"draft{suffix}")
        if suffix == ".safetensors":
            if "__metadata__" in arrays:
                raise ValueError("safetensors reserves the name __metadata__; use .npz")
            safetensors.numpy.save_file(dict(arrays), draft)
        elif any(array.dtype == BFLOAT16 for array in arrays.values()):
            raise ValueError("NumPy's formats have no bfloat16; use .safetensors")
        elif suffix == ".npz":
            with zipfile.ZipFile(draft, "w") as archive:  # np.savez would take some names as its options.
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        elif len(arrays) == 1:
            np.save(draft, next(iter(arrays.values())))
        else:
            raise ValueError(f"a .npy file holds one tensor, not {len(arrays)}; use .safetensors or .npz")
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)


@contextlib.contextmanager
def _blamed(what: object, verb: str = "read") -> Iterator[None]:
    """The readers of these formats fail in many ways on a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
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
    return np.memmap(path, dtype, "r", offset, math.prod(shape)).reshape(shape)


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
