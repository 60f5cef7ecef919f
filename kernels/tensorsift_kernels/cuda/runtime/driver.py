"""The few calls of the CUDA driver API that the backend makes, with failures as exceptions."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from tensorsift_kernels.backend import DeviceError, DeviceFault

LIBRARY = "libcuda.so.1"

# Constants, named as in cuda.h.
CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NO_DEVICE = 100
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115
CU_EVENT_DISABLE_TIMING = 2
CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4
CU_STREAM_NON_BLOCKING = 1

#: The errors that leave a context unusable.
STICKY_ERRORS = {
    4: "DEINITIALIZED",
    46: "DEVICE_UNAVAILABLE",
    214: "ECC_UNCORRECTABLE",
    220: "NVLINK_UNCORRECTABLE",
    226: "CONTAINED",
    700: "ILLEGAL_ADDRESS",
    702: "LAUNCH_TIMEOUT",
    709: "CONTEXT_IS_DESTROYED",
    710: "ASSERT",
    714: "HARDWARE_STACK_ERROR",
    715: "ILLEGAL_INSTRUCTION",
    716: "MISALIGNED_ADDRESS",
    717: "INVALID_ADDRESS_SPACE",
    718: "INVALID_PC",
    719: "LAUNCH_FAILED",
    721: "TENSOR_MEMORY_LEAK",
    810: "MPS_CLIENT_TERMINATED",
    911: "EXTERNAL_DEVICE",
    999: "UNKNOWN",
}

#: Each function's parameters. Handles and host pointers are `c_void_p`; device addresses are `c_uint64`.
PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [c_void_p],
    "cuGetErrorString": [c_int, c_void_p],
    "cuDeviceGetCount": [c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceGetAttribute": [c_void_p, c_int, c_int],
    "cuDeviceGetDefaultMemPool": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuMemGetInfo_v2": [c_void_p, c_void_p],
    "cuMemPoolSetAttribute": [c_void_p, c_int, c_void_p],
    "cuMemPoolTrimTo": [c_void_p, c_size_t],
    "cuMemAllocAsync": [c_void_p, c_size_t, c_void_p],
    "cuMemFreeAsync": [c_uint64, c_void_p],
    "cuMemHostAlloc": [c_void_p, c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamDestroy_v2": [c_void_p],
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventDestroy_v2": [c_void_p],
    "cuModuleLoadData": [c_void_p, c_void_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_void_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}


class DriverError(DeviceError):
    def __init__(self, call: str, status: int) -> None:
        text = c_char_p()
        _function("cuGetErrorString")(status, ctypes.byref(text))
        super().__init__(f"{call} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")
        self.status = status


class StickyError(DriverError, DeviceFault):
    """Every later call on this card fails too, until the process ends."""


@functools.cache
def _function(name: str) -> Callable[..., int]:
    function = getattr(ctypes.CDLL(LIBRARY), name)
    function.argtypes = PROTOTYPES[name]
    return function  # type: ignore[no-any-return]


def call(name: str, *arguments: Any) -> None:
    """Raises `MemoryError` or `DriverError`, or `OSError` if there is no driver. The GIL is released."""
    if status := _function(name)(*arguments):
        error = (StickyError if status in STICKY_ERRORS else DriverError)(name, status)
        raise MemoryError(str(error)) if status == CUDA_ERROR_OUT_OF_MEMORY else error


def ask(name: str, *arguments: Any) -> int:
    """Make a call whose first parameter receives a handle, an address or a count, and return that."""
    answer = c_uint64()  # Every host of CUDA is little-endian, so this also receives an int.
    call(name, ctypes.byref(answer), *arguments)
    return answer.value
