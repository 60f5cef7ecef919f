"""Plants a fault in a copy of the CUDA sources, to show that a conformance test notices.

The kernel cache is keyed on all those sources, so the copy shares no compiled code with the original. Each
fault compiles every kernel that its test loads before it fails: choose a test that loads few.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tensorsift_kernels.compiler.specialisation import PACKAGE

ROOT = Path(__file__).parents[2]


def assert_caught(folder, file, right, wrong, test):
    """Assert that `test`, a pytest id, fails once the only `right` in `cuda/<file>` has become `wrong`."""
    shutil.copytree(PACKAGE, folder / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    path = folder / PACKAGE.name / "cuda" / file
    source = path.read_text()
    assert source.count(right) == 1, f"{file} has {source.count(right)} places for this fault"
    path.write_text(source.replace(right, wrong))
    search_path = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "--backend=ptx", "-x", "--tb=line", "-p", "no:cacheprovider", test],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, f"the fault went unnoticed:\n{run.stdout}"
    # A wrong result, or a fault while running, and not just a kernel that no longer compiles.
    assert "AssertionError" in run.stdout or "CUDA error 719" in run.stdout, run.stdout
