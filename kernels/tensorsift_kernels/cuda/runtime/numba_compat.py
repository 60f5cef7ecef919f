"""Numba's CUDA compiler, made to work on NumPy 2.5 and on a host with no GPU."""

from collections.abc import Callable
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import numpy as np

# numba-cuda 0.30 overloads np.row_stack, which NumPy 2.5 removed. The overload needs a function of its own.
if "row_stack" not in vars(np):
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)

from numba import cuda
from numba.cuda import extending
from numba.cuda.core import imputils

__all__ = ["CAPABILITY", "TARGET", "compile_ptx", "device_function", "extending", "imputils"]

#: The oldest card that CUDA 13 supports. The driver finishes this PTX for whichever card is present.
CAPABILITY = (7, 5)
TARGET = f"ptx-sm{CAPABILITY[0]}{CAPABILITY[1]}-{metadata.version('numba-cuda')}"


def device_function(function: Callable[..., Any]) -> Any:
    return cuda.jit(device=True, forceinline=True, opt=True)(function)


def compile_ptx(function: Callable[..., Any], signature: Any) -> str:
    """Compile a kernel to PTX.

    No launch bounds are set, since with them ptxas spills registers to fit one more block.
    """
    from unittest import mock  # Slow to import, and only compiler processes need it.

    # Device functions ask the driver which card to compile for.
    card = SimpleNamespace(compute_capability=CAPABILITY)
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=card):
        ptx: str = cuda.compile_ptx(function, signature, cc=CAPABILITY, opt=True)[0]
    return ptx
