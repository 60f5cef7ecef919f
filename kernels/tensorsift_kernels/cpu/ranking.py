"""The methods of the CPU backend that rank."""

from tensorsift_kernels.cpu.cpu import Cpu


class Ranking(Cpu):
    pass
