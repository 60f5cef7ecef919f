"""The sample that `make test-levels` runs."""

import subprocess
import sys

from tests.kernels.levels import FOLDER, selection

NOT_OPS = ("test_cgroups", "test_cpu_")


def test_the_sample_has_tests_of_every_op():
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-k", selection(), FOLDER]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    modules = [path.name for path in FOLDER.glob("test_*.py") if not path.name.startswith(NOT_OPS)]
    assert modules
    assert [module for module in modules if f"{module}::" not in listed] == []
