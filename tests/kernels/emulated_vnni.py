"""Builds a shadow's kernels as for VNNI, with that instruction spelled out, so that any host runs them.

It runs as a process of its own, since a build disables Numba's JIT: `python -m tests.kernels.emulated_vnni`.
"""

import ctypes
import functools
import pickle
import subprocess
import sys
import types

from llvmlite import ir

from tensorsift_kernels.cpu.ops.shadow import scan
from tensorsift_kernels.cpu.runtime import kernel, object_code, target
from tensorsift_kernels.cpu.simd import byte_products, shuffle

KERNELS = scan.begin, scan.scan


def spelled_out(builder, name, words, total, unsigned, signed):
    """Each lane gains the four products of its unsigned bytes and its signed ones."""
    assert (name, words.count) == ("llvm.x86.avx512.vpdpbusd.512", 16)
    wide = ir.VectorType(words.element, 64)
    products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    for byte in range(4):
        total = builder.add(total, shuffle.shuffle(builder, products, products, range(byte, 64, 4)))
    return total


@functools.cache
def load():
    """The kernels, by their declarations."""
    built = subprocess.run([sys.executable, "-m", __spec__.name], stdout=subprocess.PIPE, check=True).stdout
    loaded = {}
    for declared, code in zip(KERNELS, pickle.loads(built), strict=True):
        signature = declared.signature(())
        kinds = (
            kernel._C_TYPES.get(kind, ctypes.c_void_p) for kind in (signature.return_type, *signature.args)
        )
        loaded[declared] = ctypes.CFUNCTYPE(*kinds)(object_code.load(code))
    return loaded


if __name__ == "__main__":
    byte_products.target = types.SimpleNamespace(building=target.LEVELS["avx512"])
    byte_products.register_bytes, byte_products.call = lambda: 64, spelled_out
    host = target.target_name(target.supported_levels()[0])
    sys.stdout.buffer.write(pickle.dumps([declared.build((), host) for declared in KERNELS]))
