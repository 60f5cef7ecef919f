"""The GPU's implementation of `Backend`. Each kernel family is a module of functions that take a `Gpu`."""

from collections.abc import Sequence

from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.cuda import toolkit
from tensorsift_kernels.cuda.kernel import KERNELS
from tensorsift_kernels.cuda.ranking import Ranking


class CudaBackend(Ranking):
    @staticmethod
    def specialisations() -> Sequence[Specialisation]:
        by_kernel = [kernel.specialisations(toolkit.TARGET) for kernel in KERNELS]
        # Kernels list their commonest types first.
        return [one for _, one in sorted(pair for listed in by_kernel for pair in enumerate(listed))]
