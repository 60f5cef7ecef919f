"""The CPU's implementation of `Backend`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels.compiler.signature import commonest_first
from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.cpu.ops.abs import absolute
from tensorsift_kernels.cpu.ops.cast import cast
from tensorsift_kernels.cpu.ops.compact import cond_take, nonzero
from tensorsift_kernels.cpu.ops.compare import compare, isclose
from tensorsift_kernels.cpu.ops.copy import copy
from tensorsift_kernels.cpu.ops.embedding_bag import embedding_bag
from tensorsift_kernels.cpu.ops.gather import gather, load_commit_kernels, put_rows
from tensorsift_kernels.cpu.ops.gather_elements import gather_elements
from tensorsift_kernels.cpu.ops.indices import convert_indices, flatten_coordinates
from tensorsift_kernels.cpu.ops.masked_sum import masked_sum
from tensorsift_kernels.cpu.ops.match import match
from tensorsift_kernels.cpu.ops.scatter.dispatch import scatter, scatter_elements
from tensorsift_kernels.cpu.ops.score.dispatch import score
from tensorsift_kernels.cpu.ops.search import search
from tensorsift_kernels.cpu.ops.topk.dispatch import topk
from tensorsift_kernels.cpu.ops.topk.masks import most_kept
from tensorsift_kernels.cpu.ops.where import where
from tensorsift_kernels.cpu.runtime import memory, target
from tensorsift_kernels.cpu.runtime.device import Cpu
from tensorsift_kernels.cpu.runtime.kernel import KERNELS
from tensorsift_kernels.view import View


class CpuBackend(Cpu):
    """Host memory, and a table of the ops. Each op is a function whose first parameter is a `Cpu`."""

    def __init__(self, threads: int | None = None, level: str | None = None) -> None:
        super().__init__(threads, level)
        self.name = "cpu"
        self.description = f"{self.threads} threads, {self.level}"

    def specialisations(self) -> Sequence[Specialisation]:
        return commonest_first(KERNELS, target.target_name(self.level))

    allocate = staticmethod(memory.allocate)
    resize = staticmethod(memory.resize)
    shrink = staticmethod(memory.shrink)

    def upload(self, data: NDArray[np.uint8], out: View) -> None:
        memory.host_bytes(out.buffer, out.offset * out.dtype.size, out.nbytes)[:] = data

    def download(self, x: View, out: NDArray[np.uint8]) -> None:
        out[:] = memory.host_bytes(x.buffer, x.offset * x.dtype.size, x.nbytes)

    def synchronize(self) -> None:
        """Do nothing: CPU kernels are synchronous."""

    copy = copy
    where = where
    compare = compare
    match = match
    isclose = isclose
    absolute = absolute
    cast = cast
    convert_indices = convert_indices
    masked_sum = masked_sum

    cond_take = cond_take
    nonzero = nonzero

    flatten_coordinates = flatten_coordinates
    gather = gather
    gather_elements = gather_elements
    scatter = scatter
    scatter_elements = scatter_elements
    put_rows = put_rows
    load_commit_kernels = load_commit_kernels
    embedding_bag = embedding_bag

    topk = topk
    most_kept = most_kept
    score = score
    search = search
