"""The methods of the CPU backend that rank."""

from tensorsift_kernels.cpu.cpu import Cpu
from tensorsift_kernels.cpu.rank import masks, topk


class Ranking(Cpu):
    topk = topk.topk
    most_kept = masks.most_kept
