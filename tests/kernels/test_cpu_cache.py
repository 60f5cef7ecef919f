"""The kernel cache: its key, and compiler processes that share it."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorsift_kernels.compiler import specialisation, worker
from tensorsift_kernels.compiler.pool import read_cached
from tensorsift_kernels.compiler.specialisation import Specialisation

SPEC = Specialisation("tensorsift_kernels.cpu.ops.abs", "_absolute", ("int8",), "any")


def test_concurrent_workers_build_a_kernel_once_despite_a_stale_temporary_file(tmp_path, monkeypatch):
    builds = []

    def build(spec):
        builds.append(spec)
        threading.Event().wait(0.05)
        return b"code"

    monkeypatch.setenv("TENSORSIFT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Specialisation, "build", build)
    SPEC.path.parent.mkdir(parents=True)
    SPEC.path.with_name(f"{SPEC.path.name}.draft").write_bytes(b"left by a killed compiler")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(worker._compile, [SPEC] * 4))
    assert builds == [SPEC]
    assert read_cached(SPEC) == b"code"
    assert list(SPEC.path.parent.iterdir()) == [SPEC.path]


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the package, which the key is computed from on every use."""
    copy = shutil.copytree(
        specialisation.PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(specialisation, "PACKAGE", copy)
    monkeypatch.setattr(specialisation, "_source_digest", specialisation._source_digest.__wrapped__)
    return copy


def test_the_key_does_not_depend_on_where_the_package_is_installed(request):
    installed = SPEC.path
    request.getfixturevalue("sources")
    assert SPEC.path == installed


def test_an_edit_to_any_file_outside_the_other_backend_changes_the_key(sources):
    for source in sources.rglob("*.py"):
        before = SPEC.path
        source.write_text(source.read_text() + "\n")
        assert (SPEC.path == before) == source.is_relative_to(sources / "cuda"), source


@pytest.mark.parametrize("compiler", ["numba", "llvmlite"])
def test_another_version_of_a_compiler_changes_the_key(sources, monkeypatch, compiler):
    before, version = SPEC.path, specialisation.metadata.version
    monkeypatch.setattr(
        specialisation.metadata, "version", lambda name: "0" if name == compiler else version(name)
    )
    assert SPEC.path != before
