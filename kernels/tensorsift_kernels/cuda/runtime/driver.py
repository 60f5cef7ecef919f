"""Calls the CUDA driver API through `cuda.bindings`, and raises its failures as exceptions.

Handles and addresses are plain integers. A function is named as libcuda exports it, with any `_v2`, which is
also how error messages name it.
"""

import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as api

from tensorsift_kernels.backend import DeviceError, DeviceFault

__all__ = ["DriverError", "api", "call", "create_stream", "device_attribute", "query"]

#: The errors that leave a context unusable.
STICKY_ERRORS = frozenset(
    getattr(api.CUresult, f"CUDA_ERROR_{name}")
    for name in (
        "DEINITIALIZED",
        "DEVICE_UNAVAILABLE",
        "ECC_UNCORRECTABLE",
        "NVLINK_UNCORRECTABLE",
        "CONTAINED",
        "ILLEGAL_ADDRESS",
        "LAUNCH_TIMEOUT",
        "CONTEXT_IS_DESTROYED",
        "ASSERT",
        "HARDWARE_STACK_ERROR",
        "ILLEGAL_INSTRUCTION",
        "MISALIGNED_ADDRESS",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "LAUNCH_FAILED",
        "TENSOR_MEMORY_LEAK",
        "MPS_CLIENT_TERMINATED",
        "EXTERNAL_DEVICE",
        "UNKNOWN",
    )
)


class DriverError(DeviceError):
    """A driver call returned an error."""

    def __init__(self, call: str, status: int) -> None:
        _, text = api.cuGetErrorString(status)
        super().__init__(f"{call} failed with CUDA error {int(status)}: {(text or b'unknown').decode()}")
        self.status = status


class StickyError(DriverError, DeviceFault):
    """An error after which every call on the card fails, until the process ends."""


@functools.cache
def _function(name: str) -> Callable[..., tuple[Any, ...]]:
    function: Callable[..., tuple[Any, ...]] = getattr(api, name.removesuffix("_v2"))
    return function


def call(name: str, *arguments: Any) -> tuple[Any, ...]:
    """Call a driver function with the GIL released, and return its outputs.

    Raises `MemoryError` or `DeviceError`.
    """
    try:
        results = _function(name)(*arguments)
    except (KeyError, ValueError) as unknown_status:
        # The bindings raise either, by their version, for a status that only a newer driver knows.
        raise DeviceError(f"{name} failed: {unknown_status}") from None
    if status := results[0]:
        error = (StickyError if status in STICKY_ERRORS else DriverError)(name, status)
        raise MemoryError(str(error)) if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY else error
    return results[1:]


def query(name: str, *arguments: Any) -> int:
    """`call`, for a function whose first output is a handle, an address or a count."""
    return int(call(name, *arguments)[0])


def device_attribute(device: int, name: str) -> int:
    """The attribute `CU_DEVICE_ATTRIBUTE_<name>`."""
    return query(
        "cuDeviceGetAttribute", getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
    )


def create_stream() -> int:
    """A stream on the current card that never waits for the default stream."""
    return query("cuStreamCreate", api.CUstream_flags.CU_STREAM_NON_BLOCKING)
