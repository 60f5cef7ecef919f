"""The methods of the CPU backend that rank."""

from tensorsift_kernels.cpu.cpu import Cpu
from tensorsift_kernels.cpu.rank import masks, score, search, topk


class Ranking(Cpu):
    topk = topk.topk
    most_kept = masks.most_kept
    score = score.score
    search = search.search
