"""`Specialisation`: a kernel for one choice of types and one target, and its path in the cache."""

import functools
import hashlib
import importlib
import os
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import platformdirs

PACKAGE = Path(__file__).parent.parent
BACKENDS = ("cpu", "cuda")
COMPILERS = ("numba", "llvmlite")


class Specialisation(NamedTuple):
    """Identifies compiled code. `module.name` is a kernel whose `build(variant, target)` returns it."""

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
        """The cache file. The path depends on the source, but not on where that is installed."""
        _, backend, module = self.module.split(".", 2)
        stem = "-".join((self.name, *self.variant))
        return cache_folder() / self.target / _source_digest(backend) / module / stem


def cache_folder() -> Path:
    return Path(os.environ.get("TENSORSIFT_CACHE_DIR") or platformdirs.user_cache_dir("tensorsift"))


@functools.cache
def _source_digest(backend: str) -> str:
    """A hash of the compilers' versions and of every source file outside the other backends' folders.

    Following imports would recompile less, but one that is missed would serve stale machine code.
    """
    digest = hashlib.sha256(" ".join(map(metadata.version, COMPILERS)).encode())
    for source in sorted(PACKAGE.rglob("*.py")):
        relative = source.relative_to(PACKAGE)
        if relative.parts[0] == backend or relative.parts[0] not in BACKENDS:
            digest.update(relative.as_posix().encode() + hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()[:16]
