"""The methods of the CPU backend that compute on values."""

from tensorsift_kernels.cpu.ops import abs
from tensorsift_kernels.cpu.ops import cast as casting
from tensorsift_kernels.cpu.ops import compare as comparing
from tensorsift_kernels.cpu.ops import embedding_bag as pooling
from tensorsift_kernels.cpu.ops import masked_sum as summing
from tensorsift_kernels.cpu.ops.scatter import dispatch
from tensorsift_kernels.cpu.runtime.device import Cpu


class Arithmetic(Cpu):
    absolute = abs.absolute
    cast = casting.cast
    compare = comparing.compare
    isclose = comparing.isclose
    masked_sum = summing.masked_sum
    scatter = dispatch.scatter
    scatter_elements = dispatch.scatter_elements
    embedding_bag = pooling.embedding_bag
