"""A kernel's code refers to its constants by 32-bit offsets, so both must be loaded close together."""

import subprocess
import sys

#: Leaves one free page above each of some mappings of 4 GiB, and no other gap, and then loads kernels.
SCATTERED = """
import ctypes, mmap
from tensorsift_kernels.compiler.pool import COMPILE_POOL
from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.cpu.runtime import object_code
from tensorsift_kernels.launch import Launch

codes = [COMPILE_POOL.fetch(kernel, Launch(None)) for kernel in CpuBackend().specialisations()[:20]]
object_code.load(codes[0])
plugs = [mmap.mmap(-1, mmap.PAGESIZE, prot=0) for _ in range(20_000)]
large = [mmap.mmap(-1, 4 << 30) for _ in range(40)]
for mapping in large:
    last = ctypes.addressof(ctypes.c_char.from_buffer(mapping, len(mapping) - mmap.PAGESIZE))
    ctypes.CDLL(None).munmap(ctypes.c_void_p(last), ctypes.c_size_t(mmap.PAGESIZE))
print(len(set(map(object_code.load, codes))))
"""


def test_kernels_load_between_large_mappings():
    done = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "20\n"), done.stderr
