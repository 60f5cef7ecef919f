"""Errors for tensor files. They name the file and, if it is in another format, say which."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from tensorsift import Error, InvalidArgument

SUFFIXES = (".safetensors", ".npy", ".npz")
_CONVERT = "load it with its own library, and save its tensors as .safetensors"
#: A pattern for a file's first bytes, the suffix that such a file should have if any, and its description.
_KINDS = (
    (rb"\Z", "", "empty; its download or copy may have failed"),
    (rb"version https://git-lfs", "", "a Git LFS pointer, not the data; run `git lfs pull`"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)", "", "a web page; download the file that it links to"),
    (rb"\x93NUMPY", ".npy", "a .npy file; rename it"),
    (rb"PK\x03\x04.{26}.{0,255}?/data\.pkl", "", f"a PyTorch checkpoint; {_CONVERT}"),
    (rb"PK\x03\x04.{26}.{0,255}?\.npy", ".npz", "a .npz file; rename it"),
    (rb"PK\x03\x04", "", "a zip archive of other files; unpack it"),
    (rb".{4}\0{4}\{\s*[\"}]", ".safetensors", "a .safetensors file; rename it"),
    (rb"\x80[\x02-\x05]", "", f"a pickle, such as an old PyTorch checkpoint; {_CONVERT}"),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh", "", "compressed; decompress it"),
    (rb"GGUF", "", f"a GGUF model; {_CONVERT}"),
    (rb"\x89HDF", "", f"an HDF5 file; {_CONVERT}"),
    (rb"PAR1", ".parquet", "a Parquet file, which `tensorsift table import` reads"),
    (rb"(\xef\xbb\xbf)?[\t\n\r -~]+\Z", "", "text, such as JSON, CSV or an error message"),
)
_HEAD_BYTES = 512


def identify(path: Path) -> str | None:
    """Describe the file, if it is of a known kind that does not match its suffix."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        for start, suffix, kind in _KINDS:
            if re.match(start, head, re.DOTALL):
                return None if suffix and suffix == path.suffix.lower() else kind
    return None


def check_suffix(path: Path, is_input: bool) -> None:
    if path.suffix.lower() not in SUFFIXES:
        kind = identify(path) if is_input else None
        message = f"{path} is not a tensor file; use {', '.join(SUFFIXES)}"
        raise InvalidArgument("BAD_FILE", f"{message}. It is {kind}" if kind else message)


@contextlib.contextmanager
def translate_errors(
    what: object, verb: str = "read", failures: tuple[type[Exception], ...] = (Exception,)
) -> Iterator[None]:
    """Turn `failures` into an `InvalidArgument` that names `what`.

    The default is every exception, since the readers of these formats fail in many ways on a damaged file.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except failures as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        if verb == "read" and isinstance(what, Path) and not isinstance(error, Error | OSError):
            kind = identify(what) if what.suffix.lower() in SUFFIXES else None
            cause = f"it is {kind}" if kind else f"it is damaged or cut short ({cause})"
        reason = error.reason if isinstance(error, Error) else "BAD_FILE"
        raise InvalidArgument(reason, f"cannot {verb} {what}: {' '.join(cause.split())[:400]}") from None
