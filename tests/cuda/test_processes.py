"""Tests that need a fresh process: discovery, the loss of a card, and the compiler's imports."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from tensorsift_kernels.cuda.discovery import DRIVER_LIBRARY
from tests.cuda.backends import emulated_environment
from tests.cuda.planting import ROOT

OPEN = """
from tensorsift_kernels.cuda.discovery import CudaUnavailable, open_gpus
try:
    print(*(backend.name for backend in open_gpus()))
except CudaUnavailable as error:
    print(error)
"""


def output(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout.strip()


def test_cards_are_found(tmp_path):
    assert output(OPEN, **emulated_environment(3, tmp_path)) == "cuda:0 cuda:1 cuda:2"


def test_a_broken_card_is_left_out_or_named(tmp_path):
    (tmp_path / "0").touch()
    assert output(OPEN, **emulated_environment(2, tmp_path)) == "cuda:1"
    assert "ECC error" in output(OPEN, **emulated_environment(1, tmp_path))


def test_no_card(tmp_path):
    assert "no NVIDIA card was found" in output(OPEN, **emulated_environment(0, tmp_path))


def test_no_driver():
    script = (
        "from tensorsift_kernels.cuda import discovery; discovery.DRIVER_LIBRARY = 'libabsent.so.1'" + OPEN
    )
    assert "install NVIDIA's driver" in output(script)


@pytest.mark.parametrize(
    ("version", "status", "words"),
    [(11_080, 0, "supports CUDA 11, not 13"), (0, 34, "CUDA error 34"), (13_000, 0, "cuInit|cuGetProc")],
    ids=["old", "stub", "incomplete"],
)
def test_a_driver_that_the_bindings_cannot_load(tmp_path, version, status, words):
    source = f"int cuDriverGetVersion(int *version) {{ *version = {version}; return {status}; }}"
    command = ["g++", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{DRIVER_LIBRARY}"]
    subprocess.run([*command, "-o", tmp_path / DRIVER_LIBRARY], input=source, text=True, check=True)
    message = output(OPEN, LD_LIBRARY_PATH=str(tmp_path))
    assert re.search(words, message)
    assert "install NVIDIA's driver" in message


def test_no_extra():
    script = (
        "import sys; sys.modules['numba_cuda'] = sys.modules['numba'] = sys.modules['cuda'] = None" + OPEN
    )
    assert "pip install 'tensorsift[cuda]'" in output(script)


def test_one_card_fails_for_good_and_the_other_works(tmp_path):
    script = """
        import os, pathlib, numpy as np, pytest
        from tensorsift_kernels.backend import DeviceFault, NONZERO
        from tensorsift_kernels.cuda.discovery import open_gpus
        from tests.support.harness import Harness

        lost, sound = map(Harness, open_gpus())
        held = lost.put(np.arange(3))
        fault = pathlib.Path(os.environ["EMULATED_GPU_FAULTS"], "0")
        fault.touch()
        pytest.raises(DeviceFault, lost.get, held)
        fault.unlink()
        pytest.raises(DeviceFault, lost.backend.allocate, 1)
        del lost, held
        print(sound.get(sound.backend.nonzero(sound.launch, sound.put(np.int8([0, 5, 7])), NONZERO)))
    """
    cold = {"TENSORSIFT_CACHE_DIR": str(tmp_path / "cache")}
    assert output(script, **emulated_environment(2, tmp_path), **cold) == "[[1 2]]"


@pytest.mark.parametrize("order", ["cpu cuda cpu", "cuda cpu cuda"])
def test_one_compiler_process_serves_both_backends_without_row_stack(order):
    """NumPy 2.5 removed `row_stack`, which numba-cuda 0.30 still refers to."""
    script = f"""
        import numba.np.arrayobj, numpy  # Numba itself goes by the version number.
        vars(numpy).pop("row_stack", None)
        numpy.__all__ = [name for name in numpy.__all__ if name != "row_stack"]  # SciPy imports them all.

        def cpu():
            from tensorsift_kernels.cpu.backend import CpuBackend
            return CpuBackend().specialisations()

        def cuda():
            from tensorsift_kernels.cuda.backend import CudaBackend
            return CudaBackend.specialisations()

        for turn, backend in enumerate({order!r}.split()):
            wanted = [each for each in globals()[backend]() if each.module.endswith(".ops.copy")][turn]
            print(b".entry" in wanted.build())
    """
    assert output(script, NUMBA_OPT="0").split() == [str(name == "cuda") for name in order.split()]
