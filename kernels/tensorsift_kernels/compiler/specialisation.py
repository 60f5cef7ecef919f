"""One kernel for one choice of types and one target, and its place in the cache."""

import ast
import functools
import hashlib
import importlib
import os
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import platformdirs

PACKAGE = Path(__file__).parent.parent


class Specialisation(NamedTuple):
    """Names a kernel object, whose `build(variant, target)` returns machine code."""

    module: str
    name: str
    variant: tuple[str, ...]
    target: str

    def __str__(self) -> str:
        return f"{self.module.rpartition('.')[2]}.{self.name}[{','.join(self.variant)}]"

    def build(self) -> bytes:
        kernel = getattr(importlib.import_module(self.module), self.name)
        code: bytes = kernel.build(self.variant, self.target)
        return code

    @property
    def path(self) -> Path:
        """Its cache file. It depends on the source, but not on where that is installed."""
        stem = "-".join((self.name, *self.variant))
        return cache_folder() / self.target / f"{self.module}-{_fingerprint(self.module)}" / stem


def cache_folder() -> Path:
    return Path(os.environ.get("TENSORSIFT_CACHE_DIR") or platformdirs.user_cache_dir("tensorsift"))


@functools.cache
def _fingerprint(module: str) -> str:
    """A hash of the compiler's version, a module, and every module of this package that it leads to."""
    found, pending = set(), [module]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += _read(name)[1]
    digest = hashlib.sha256(_numba_version().encode())
    for name in sorted(found):
        digest.update(_read(name)[0])
    return digest.hexdigest()[:16]


@functools.cache
def _numba_version() -> str:
    return metadata.version("numba")


@functools.cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """A module's source, and the modules of this package that its top level imports."""
    source = _source_file(module).read_bytes()
    names = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return source, [name for name in names if name.startswith(PACKAGE.name) and _source_file(name).exists()]


def _source_file(module: str) -> Path:
    return PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")
