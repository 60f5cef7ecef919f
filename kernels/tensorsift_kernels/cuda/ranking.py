"""The ranking methods of the CUDA backend."""

from tensorsift_kernels.cuda.gpu import Gpu


class Ranking(Gpu):
    pass
