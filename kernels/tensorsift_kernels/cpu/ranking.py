"""The methods of the CPU backend that rank."""

from tensorsift_kernels.cpu.ops import search
from tensorsift_kernels.cpu.ops.score import dispatch
from tensorsift_kernels.cpu.ops.topk import dispatch as topk
from tensorsift_kernels.cpu.ops.topk import masks
from tensorsift_kernels.cpu.runtime.device import Cpu


class Ranking(Cpu):
    topk = topk.topk
    most_kept = masks.most_kept
    score = dispatch.score
    search = search.search
