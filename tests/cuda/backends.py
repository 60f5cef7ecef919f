"""CUDA backends for tests: on a real card, or on the PTX runner, which stands in for the driver."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
from llvmlite import binding

from tensorsift_kernels.compiler.specialisation import cache_folder
from tensorsift_kernels.cuda.discovery import DRIVER_LIBRARY, CudaUnavailable, open_gpus

RUNNER = Path(__file__).parent / "runner"
TOOLKIT = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
# Wrapping integers, and floats rounded at every step, as on a GPU.
FLAGS = "-std=c++20 -O2 -march=native -fwrapv -ffp-contract=off -fno-math-errno -fno-strict-aliasing"


@functools.cache
def runner_library():
    """Build the stand-in driver, unless it is cached."""
    digest = hashlib.sha256((FLAGS + binding.get_host_cpu_features().flatten()).encode())
    for source in sorted(RUNNER.iterdir()):
        digest.update(source.read_bytes())
    library = cache_folder() / "ptx-runner" / digest.hexdigest()[:16] / DRIVER_LIBRARY
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_name("draft")
            command = ["g++", *FLAGS.split(), "-shared", "-fPIC", f"-Wl,-soname,{DRIVER_LIBRARY}"]
            subprocess.run([*command, f"-I{TOOLKIT}/include", RUNNER / "driver.cc", "-o", draft], check=True)
            draft.replace(library)
    return library


def emulated_environment(devices, fault_folder):
    """Variables that give a process `devices` GPUs. GPU N fails once `fault_folder` has a file named N."""
    folders = [str(runner_library().parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(folders),
        "EMULATED_GPUS": str(devices),
        "EMULATED_GPU_FAULTS": str(fault_folder),
    }


def cuda_backends(setting):
    """A new backend for each card. "ptx" has two cards, with limits that small inputs exceed."""
    if setting == "ptx":
        os.environ["EMULATED_GPUS"] = "2"
        ctypes.CDLL(runner_library())  # Later loads of the driver by name get this library.
    try:
        backends = open_gpus()
    except CudaUnavailable as error:
        pytest.exit(f"--backend {setting} needs a GPU: {error}", returncode=1)
    for backend in backends:
        assert backend.description.startswith("Emulated") == (setting == "ptx"), backend.description
        if setting == "ptx":
            backend.max_blocks, backend.stage_bytes = 5, 1 << 16
    return backends


def cuda_backend(setting):
    return cuda_backends(setting)[0]
