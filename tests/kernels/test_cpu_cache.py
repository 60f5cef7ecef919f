"""Compiler processes that share a cache."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tensorsift_kernels.compiler import child
from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.compiler.workshop import cached

WANTED = Specialisation("tensorsift_kernels.cpu.signs", "_absolute", ("int8",), "any")


def test_a_kernel_that_many_want_is_built_once_over_a_stale_draft(tmp_path, monkeypatch):
    builds = []

    def build(wanted):
        builds.append(wanted)
        threading.Event().wait(0.05)
        return b"code"

    monkeypatch.setenv("TENSORSIFT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Specialisation, "build", build)
    WANTED.path.parent.mkdir(parents=True)
    WANTED.path.with_name(f"{WANTED.path.name}.draft").write_bytes(b"left by a killed compiler")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(child._compile, [WANTED] * 4))
    assert builds == [WANTED]
    assert cached(WANTED) == b"code"
    assert list(WANTED.path.parent.iterdir()) == [WANTED.path]
