"""Compiles the kernels for an image: `bake.py FOLDER TARGETS`.

Only the current kernels are copied to FOLDER, since the build's cache may also hold older ones. TARGETS is a
comma-separated list of vector levels, `host` for the best level of this machine, or `cuda`.
"""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from tensorsift_kernels.compiler.pool import COMPILE_POOL
from tensorsift_kernels.compiler.specialisation import Specialisation, cache_folder
from tensorsift_kernels.cpu.backend import CpuBackend
from tensorsift_kernels.cpu.runtime.target import LEVELS, target_name


def specialisations(target: str) -> Sequence[Specialisation]:
    if target == "cuda":
        from tensorsift_kernels.cuda.backend import CudaBackend

        return CudaBackend.specialisations()
    for_host = CpuBackend().specialisations()
    if target == "host":
        return for_host
    if target not in LEVELS:
        sys.exit(f"{target!r} is not a vector level; use host, {', '.join(LEVELS)}")
    return [kernel._replace(target=target_name(target)) for kernel in for_host]


def main(folder: str, targets: str) -> None:
    wanted = [kernel for target in targets.split(",") for kernel in specialisations(target)]
    futures = COMPILE_POOL.submit(wanted)
    print(f"compiling {len(futures)} of {len(wanted)} kernels", flush=True)
    for future in futures:
        future.result()
    for kernel in wanted:
        copy = Path(folder, kernel.path.relative_to(cache_folder()))
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(kernel.path, copy)


if __name__ == "__main__":
    main(*sys.argv[1:])
