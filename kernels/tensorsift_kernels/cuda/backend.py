"""The GPU's implementation of `Backend`. Each kernel family is a module of functions that take a `Gpu`."""

from collections.abc import Sequence

from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.cuda.ops import cast as casting
from tensorsift_kernels.cuda.ops import compact, indices
from tensorsift_kernels.cuda.ops import compare as comparing
from tensorsift_kernels.cuda.ops import copy as copying
from tensorsift_kernels.cuda.ops import embedding_bag as pooling
from tensorsift_kernels.cuda.ops import gather as gathering
from tensorsift_kernels.cuda.ops import masked_sum as summing
from tensorsift_kernels.cuda.ops import scatter as scattering
from tensorsift_kernels.cuda.ops.search import Ranking
from tensorsift_kernels.cuda.runtime import numba_compat
from tensorsift_kernels.cuda.runtime.kernel import KERNELS


class CudaBackend(Ranking):
    @staticmethod
    def specialisations() -> Sequence[Specialisation]:
        by_kernel = [kernel.specialisations(numba_compat.TARGET) for kernel in KERNELS]
        # Kernels list their commonest types first.
        return [one for _, one in sorted(pair for listed in by_kernel for pair in enumerate(listed))]

    copy = copying.copy
    where = copying.where
    compare = comparing.compare
    match = comparing.match
    isclose = comparing.isclose
    absolute = comparing.absolute
    cast = casting.cast
    convert_indices = casting.convert_indices
    masked_sum = summing.masked_sum
    cond_take = compact.cond_take
    nonzero = compact.nonzero
    flatten_coordinates = indices.flatten_coordinates
    gather = gathering.gather
    gather_elements = gathering.gather_elements
    put_rows = gathering.put_rows
    load_put_rows = gathering.load_put_rows
    scatter = scattering.scatter
    scatter_elements = scattering.scatter_elements
    embedding_bag = pooling.embedding_bag
