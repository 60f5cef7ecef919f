"""The methods of the CPU backend that compute on values."""

from tensorsift_kernels.cpu.cpu import Cpu


class Arithmetic(Cpu):
    pass
