"""The GPU's implementation of `Backend`. Each kernel family is a module of functions that take a `Gpu`."""

from collections.abc import Sequence

from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.cuda import (
    casting,
    compaction,
    comparing,
    copying,
    gathering,
    pooling,
    positions,
    scattering,
    summing,
    toolkit,
)
from tensorsift_kernels.cuda.kernel import KERNELS
from tensorsift_kernels.cuda.ranking import Ranking


class CudaBackend(Ranking):
    @staticmethod
    def specialisations() -> Sequence[Specialisation]:
        by_kernel = [kernel.specialisations(toolkit.TARGET) for kernel in KERNELS]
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
    cond_take = compaction.cond_take
    nonzero = compaction.nonzero
    flatten_coordinates = positions.flatten_coordinates
    gather = gathering.gather
    gather_elements = gathering.gather_elements
    put_rows = gathering.put_rows
    load_put_rows = gathering.load_put_rows
    scatter = scattering.scatter
    scatter_elements = scattering.scatter_elements
    embedding_bag = pooling.embedding_bag
