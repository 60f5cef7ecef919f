"""Finds the tensors in files and folders, and reports whatever it leaves out."""

import contextlib
import fnmatch
import glob
import json
import os
import re
import resource
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypeAlias

from tensorsift import InvalidArgument
from tensorsift._shared.dtypes import NAMES
from tensorsift_server.cli.files.errors import SUFFIXES, check_suffix, translate_errors
from tensorsift_server.cli.files.read import FileTensor, Unsupported, list_tensors
from tensorsift_server.errors import quoted
from tensorsift_server.plan.validate import check_name

#: A checkpoint's index, such as model.safetensors.index.json or model.safetensors.index.fp16.json.
_INDEX = re.compile(r".*\.safetensors\.index(\.\w+)?\.json", re.IGNORECASE)
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})(?:\.\w+)?\.safetensors)")
_OTHER_TENSORS = (".bin", ".ckpt", ".gguf", ".h5", ".hdf5", ".msgpack", ".onnx", ".pkl", ".pt", ".pth")
_UNFINISHED = (".crdownload", ".incomplete", ".part")
#: Prefixes of macOS's AppleDouble files, and of the second path that Kubernetes gives each mounted file.
_DUPLICATES = ("._", "..")

#: A callback that gets a sentence about each thing that is left out.
Report: TypeAlias = Callable[[str], object]


def find_tensors(
    paths: Iterable[Path], only: Sequence[str] = (), skip: Sequence[str] = (), report: Report = print
) -> dict[str, FileTensor]:
    """The tensors in these files and, recursively, folders, filtered by the globs `only` and `skip`."""
    with contextlib.suppress(ValueError, OSError):  # Files stay open while their tensors are in use.
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    finder = _Finder(report)
    for path in paths:
        finder.add(Path(os.path.abspath(path)))
    for pattern in only:
        if not any(fnmatch.fnmatchcase(tensor.name, pattern) for tensor in finder.tensors):
            raise InvalidArgument("BAD_ARGUMENT", f"--only {shlex.quote(pattern)} matches no tensor's name")
    chosen = [
        tensor
        for tensor in finder.tensors
        if (not only or _matches(tensor.name, only)) and not _matches(tensor.name, skip)
    ]
    if left := len(finder.tensors) - len(chosen):
        report(f"left out {left} of {len(finder.tensors)} tensors, as --only and --skip ask")
    found: dict[str, FileTensor] = {}
    for tensor in chosen:
        if isinstance(tensor, Unsupported):
            _refuse_unsupported([other for other in chosen if isinstance(other, Unsupported)])
        with translate_errors(tensor.path):
            check_name(tensor.name)
        if (first := found.setdefault(tensor.name, tensor)) is not tensor:
            message = f"{quoted(tensor.name)} is in both {first.path} and {tensor.path}; rename one"
            raise InvalidArgument("DUPLICATE_NAME", message)
    return found


def unexpired(tensors: Mapping[str, FileTensor], report: Report) -> dict[str, FileTensor]:
    """Leave out, and report, the tensors whose saved expiry has passed."""
    live, now = {}, time.time()
    for name, tensor in tensors.items():
        if (expires := tensor.description.expires) and expires / 1e6 <= now:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(expires / 1e6))
            report(f"left out {quoted(name)}, which expired at {when} UTC")
        else:
            live[name] = tensor
    return live


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _refuse_unsupported(tensors: list[Unsupported]) -> NoReturn:
    (name, path, dtype), others = tensors[0], f" and {len(tensors) - 1} more" * (len(tensors) > 1)
    pattern = shlex.quote(glob.escape(name)) if name.isprintable() and len(name) < 200 else "GLOB"
    raise InvalidArgument(
        "BAD_DTYPE",
        f"cannot read {quoted(name)}{others} in {path}: dtype {dtype[:100]} is not supported; leave it out "
        f"with --skip {pattern}, choose tensors with --only GLOB, or convert it to one of {', '.join(NAMES)}",
    )


class _Finder:
    """Collects the tensors of paths, adding each file only once."""

    def __init__(self, report: Report) -> None:
        self.tensors: list[FileTensor | Unsupported] = []
        self._report = report
        self._added: set[Path] = set()

    def add(self, given: Path) -> None:
        if not given.exists():
            raise InvalidArgument("BAD_FILE", f"there is no file or folder {given}")
        if given.is_dir():
            if not sum(self._add_folder(given, *listing) for listing in _walk(given)):
                raise InvalidArgument("BAD_FILE", f"the folder {given} has no {', '.join(SUFFIXES)} file")
        elif _INDEX.fullmatch(given.name):
            self._add_checkpoint(given)
        else:
            check_suffix(given, is_input=True)
            self._add_file(given)

    def _add_folder(self, top: Path, folder: Path, names: list[str]) -> int:
        """Add the tensor files directly in `folder`, and return how many there are."""
        is_hidden = any(part[0] == "." for part in folder.relative_to(top).parts)
        visible = set() if is_hidden else {name for name in names if name[0] != "."}
        indexes = [folder / name for name in names if name in visible and _INDEX.fullmatch(name)]
        indexed = {shard for index in indexes for shard in self._add_checkpoint(index)}
        if not indexes:
            _check_shards(folder, visible)
        count = len(indexes)
        for path in (folder / name for name in names if folder / name not in indexed):
            if (suffix := path.suffix.lower()) in (*_OTHER_TENSORS, *_UNFINISHED):
                if path.name in visible:
                    self._report(f"left out {path}, which is not a {', '.join(SUFFIXES)} file")
            elif suffix in SUFFIXES and path.name not in visible:
                self._report(f"left out {path}, which is hidden")
            elif suffix == ".safetensors" and indexes:
                self._report(f"left out {path}, which {indexes[0].name} does not name")
            elif suffix in SUFFIXES:
                self._add_file(path)
                count += 1
        return count

    def _add_checkpoint(self, index: Path) -> set[Path]:
        """Add the shard files that a checkpoint's index names, and return their paths."""
        shard_of = _read_index(index)
        shards, missing = set(shard_of.values()), dict(shard_of)
        for shard in sorted(shards):
            if not shard.is_file():
                raise InvalidArgument("BAD_FILE", f"{index} names the shard {shard}, which is missing")
        for shard in sorted(shards):
            check_suffix(shard, is_input=True)
            for tensor in list_tensors(shard):
                if shard_of.get(tensor.name, shard) != shard:
                    self._report(f"left out {quoted(tensor.name)} in {shard}: {index.name} has it elsewhere")
                    continue
                missing.pop(tensor.name, None)
                if shard not in self._added:
                    self.tensors.append(tensor)
        for name, shard in missing.items():
            raise InvalidArgument("BAD_FILE", f"{index} has {quoted(name)} in {shard}, which lacks it")
        self._added |= shards
        return shards

    def _add_file(self, path: Path) -> None:
        if path not in self._added:
            self._added.add(path)
            self.tensors += (tensors := list_tensors(path))
            if not tensors:
                self._report(f"{path} holds no tensors")


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder once, following links, with the sorted names of its files."""

    def fail(error: OSError) -> None:
        raise InvalidArgument("BAD_FILE", f"cannot read the folder {error.filename}: {error.strerror}")

    seen: set[str] = set()
    for folder, folders, names in os.walk(top, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(folder))
        paths = {name: os.path.join(folder, name) for name in sorted(folders)}
        # A hidden folder is entered only to report what it holds.
        folders[:] = [
            name
            for name, path in paths.items()
            if os.path.realpath(path) not in seen
            and not name.startswith((*_DUPLICATES, "lost+found"))
            and (name[0] != "." or (os.access(path, os.R_OK | os.X_OK) and not os.path.islink(path)))
        ]
        yield Path(folder), sorted(name for name in names if not name.startswith(_DUPLICATES))


def _read_index(index: Path) -> dict[str, Path]:
    """Read a checkpoint's index: the shard file of each tensor."""
    with translate_errors(index):
        content = json.loads(index.read_bytes())
    shard_of = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise InvalidArgument("BAD_FILE", f"{index} has no weight_map of tensors' names to their files")
    for shard in set(shard_of.values()):
        if os.path.isabs(shard) or ".." in Path(shard).parts or not shard.isprintable():
            raise InvalidArgument("BAD_FILE", f"{index} names {quoted(shard)}, which is not in its folder")
    return {name: index.parent / shard for name, shard in shard_of.items()}


def _check_shards(folder: Path, names: set[str]) -> None:
    """Detect a missing shard without an index, from names such as model-00001-of-00003.safetensors."""
    series: dict[tuple[str, str, int, int], set[int]] = {}
    for found in filter(None, map(_SHARD.fullmatch, names)):
        series.setdefault((found[1], found[3], len(found[2]), int(found[4])), set()).add(int(found[2]))
    for (start, end, digits, total), numbers in series.items():
        first = 0 if 0 in numbers else 1
        if missing := set(range(first, first + total)) - numbers:
            shard = folder / f"{start}{min(missing):0{digits}}{end}"
            raise InvalidArgument("BAD_FILE", f"the shard {shard} is missing; or name the files one by one")
