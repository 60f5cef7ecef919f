"""The CPU's implementation of `Backend`. Each kernel family is a module of functions that take a `Cpu`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.cpu.arithmetic import Arithmetic
from tensorsift_kernels.cpu.ops import compact, indices
from tensorsift_kernels.cpu.ops import copy as copying
from tensorsift_kernels.cpu.ops import gather as gathering
from tensorsift_kernels.cpu.ops import gather_elements as elements
from tensorsift_kernels.cpu.ops import match as matching
from tensorsift_kernels.cpu.ops import where as choosing
from tensorsift_kernels.cpu.ranking import Ranking
from tensorsift_kernels.cpu.runtime import memory, target
from tensorsift_kernels.cpu.runtime.kernel import KERNELS
from tensorsift_kernels.view import View


class CpuBackend(Arithmetic, Ranking):
    def __init__(self, threads: int | None = None, level: str | None = None) -> None:
        super().__init__(threads, level)
        self.name = "cpu"
        self.description = f"{self.threads} threads, {self.level}"

    def specialisations(self) -> Sequence[Specialisation]:
        name = target.target_name(self.level)
        by_kernel = [kernel.specialisations(name) for kernel in KERNELS]
        # Kernels list their commonest types first.
        return [one for _, one in sorted(pair for listed in by_kernel for pair in enumerate(listed))]

    allocate = staticmethod(memory.allocate)
    resize = staticmethod(memory.resize)

    def upload(self, data: NDArray[np.uint8], out: View) -> None:
        memory.host_bytes(out.buffer, out.offset * out.dtype.size, out.nbytes)[:] = data

    def download(self, x: View, out: NDArray[np.uint8]) -> None:
        out[:] = memory.host_bytes(x.buffer, x.offset * x.dtype.size, x.nbytes)

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    copy = copying.copy
    where = choosing.where
    match = matching.match
    convert_indices = indices.convert_indices
    cond_take = compact.cond_take
    nonzero = compact.nonzero
    flatten_coordinates = indices.flatten_coordinates
    gather = gathering.gather
    gather_elements = elements.gather_elements
    put_rows = gathering.put_rows
    load_put_rows = gathering.load_put_rows
