"""Finds the usable GPUs. No CUDA package is imported until NVIDIA's driver has been found."""

from __future__ import annotations

import ctypes
import importlib.util
from typing import TYPE_CHECKING

from tensorsift_kernels.backend import DeviceError

if TYPE_CHECKING:
    from tensorsift_kernels.cuda.backend import CudaBackend

DRIVER_LIBRARY = "libcuda.so.1"
_DRIVER_VERSION = 13_000  # An older driver rejects the compiler's PTX.
_DRIVER_ADVICE = "install NVIDIA's driver, release 580 or later (in a container, run it with `--gpus all`)"


class CudaUnavailable(Exception):
    """No GPU can be used. The message says what to install."""


def open_gpus() -> list[CudaBackend]:
    """A backend for each usable card, named by its CUDA ordinal. Raises `CudaUnavailable` if none is."""
    if importlib.util.find_spec("numba_cuda") is None:
        raise CudaUnavailable(
            "the CUDA compiler is missing; install it with `pip install 'tensorsift[cuda]'`"
        )
    _check_driver()
    backends, refusals = [], []
    for ordinal in range(_count_cards()):
        try:
            backends.append(_open(ordinal))
        except (CudaUnavailable, DeviceError, MemoryError) as error:
            refusals.append(f"cuda:{ordinal}: {error}")
    if not backends:
        raise CudaUnavailable("; ".join(refusals) or "no NVIDIA card was found; check `nvidia-smi`")
    return backends


def _check_driver() -> None:
    """Check the driver's version through ctypes, since the bindings cannot load a very old driver.

    A host with no driver is also spared their import.
    """
    try:
        library = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        raise CudaUnavailable(f"{DRIVER_LIBRARY} was not found; {_DRIVER_ADVICE}") from None
    version = ctypes.c_int()
    if status := library.cuDriverGetVersion(ctypes.byref(version)):
        raise CudaUnavailable(f"cuDriverGetVersion failed with CUDA error {status}; {_DRIVER_ADVICE}")
    if version.value < _DRIVER_VERSION:
        raise CudaUnavailable(f"the driver supports CUDA {version.value // 1000}, not 13; {_DRIVER_ADVICE}")


def _count_cards() -> int:
    from tensorsift_kernels.cuda.runtime import driver

    try:
        driver.call("cuInit", 0)
        return driver.query("cuDeviceGetCount")
    except (DeviceError, RuntimeError) as error:  # The bindings raise the latter if a function is missing.
        if getattr(error, "status", None) == driver.api.CUresult.CUDA_ERROR_NO_DEVICE:
            return 0
        raise CudaUnavailable(f"{error}; {_DRIVER_ADVICE}") from None


def _open(ordinal: int) -> CudaBackend:
    from tensorsift_kernels.cuda.backend import CudaBackend
    from tensorsift_kernels.cuda.runtime import driver
    from tensorsift_kernels.cuda.runtime.numba_compat import CAPABILITY

    device = driver.query("cuDeviceGet", ordinal)
    major, minor, has_pools = (
        driver.device_attribute(device, name)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MEMORY_POOLS_SUPPORTED")
    )
    if (major, minor) < CAPABILITY:
        needed = ".".join(map(str, CAPABILITY))
        raise CudaUnavailable(f"its compute capability is {major}.{minor}, and {needed} or more is needed")
    if not has_pools:
        raise CudaUnavailable("it does not support CUDA's memory pools")
    return CudaBackend(ordinal)
