"""The methods of the CPU backend that compute on values."""

from tensorsift_kernels.cpu import casting, comparing, pooling, scattering, signs, summing
from tensorsift_kernels.cpu.cpu import Cpu


class Arithmetic(Cpu):
    absolute = signs.absolute
    cast = casting.cast
    compare = comparing.compare
    isclose = comparing.isclose
    masked_sum = summing.masked_sum
    scatter = scattering.scatter
    scatter_elements = scattering.scatter_elements
    embedding_bag = pooling.embedding_bag
