"""The CPU's implementation of `Backend` and `ShadowKernels`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorsift_kernels.compiler.signature import commonest_first
from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.cpu.ops.compact import cond_take, nonzero
from tensorsift_kernels.cpu.ops.copy import copy
from tensorsift_kernels.cpu.ops.cumsum import cumsum
from tensorsift_kernels.cpu.ops.elementwise.interpreter import cast, elementwise, where
from tensorsift_kernels.cpu.ops.embedding_bag import embedding_bag
from tensorsift_kernels.cpu.ops.gather import gather, load_commit_kernels, put_rows
from tensorsift_kernels.cpu.ops.gather_elements import gather_elements
from tensorsift_kernels.cpu.ops.gather_ragged import gather_ragged
from tensorsift_kernels.cpu.ops.indices import check_indices, convert_indices, flatten_coordinates
from tensorsift_kernels.cpu.ops.isin import isin_few, isin_range
from tensorsift_kernels.cpu.ops.keys import find_keys, index_keys
from tensorsift_kernels.cpu.ops.masked_sum import masked_sum
from tensorsift_kernels.cpu.ops.reduce import reduce
from tensorsift_kernels.cpu.ops.scatter.dispatch import scatter, scatter_elements
from tensorsift_kernels.cpu.ops.score.dispatch import score
from tensorsift_kernels.cpu.ops.score.listed import score_listed
from tensorsift_kernels.cpu.ops.search import search
from tensorsift_kernels.cpu.ops.shadow.cost import shadow_is_faster
from tensorsift_kernels.cpu.ops.shadow.encode import encode_shadow
from tensorsift_kernels.cpu.ops.shadow.search import load_shadow_kernels, search_shadow
from tensorsift_kernels.cpu.ops.topk.dispatch import topk
from tensorsift_kernels.cpu.ops.topk.masks import most_kept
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
    elementwise = elementwise
    where = where
    cast = cast
    convert_indices = convert_indices
    check_indices = check_indices

    reduce = reduce
    cumsum = cumsum
    masked_sum = masked_sum

    cond_take = cond_take
    nonzero = nonzero

    flatten_coordinates = flatten_coordinates
    gather = gather
    gather_elements = gather_elements
    gather_ragged = gather_ragged
    scatter = scatter
    scatter_elements = scatter_elements
    put_rows = put_rows
    load_commit_kernels = load_commit_kernels
    embedding_bag = embedding_bag

    index_keys = index_keys
    find_keys = find_keys
    isin_few = isin_few
    isin_range = isin_range

    topk = topk
    most_kept = most_kept
    score = score
    score_listed = score_listed
    search = search

    load_shadow_kernels = load_shadow_kernels
    encode_shadow = encode_shadow
    shadow_is_faster = shadow_is_faster
    search_shadow = search_shadow
