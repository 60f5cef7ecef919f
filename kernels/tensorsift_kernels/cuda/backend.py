"""The GPU's implementation of `Backend`: a `Gpu`, and a table of op functions that each take it first."""

from collections.abc import Sequence

from tensorsift_kernels.compiler.signature import commonest_first
from tensorsift_kernels.compiler.specialisation import Specialisation
from tensorsift_kernels.cuda.ops.cast import cast, convert_indices
from tensorsift_kernels.cuda.ops.compact import cond_take, nonzero
from tensorsift_kernels.cuda.ops.copy import copy
from tensorsift_kernels.cuda.ops.elementwise.interpreter import elementwise
from tensorsift_kernels.cuda.ops.embedding_bag import embedding_bag
from tensorsift_kernels.cuda.ops.gather import gather, load_commit_kernels, put_rows
from tensorsift_kernels.cuda.ops.gather_elements import gather_elements
from tensorsift_kernels.cuda.ops.gather_ragged import gather_ragged
from tensorsift_kernels.cuda.ops.indices import check_indices, flatten_coordinates
from tensorsift_kernels.cuda.ops.isin import isin_few, isin_range
from tensorsift_kernels.cuda.ops.keys import find_keys, index_keys
from tensorsift_kernels.cuda.ops.masked_sum import masked_sum
from tensorsift_kernels.cuda.ops.reduce import cumsum, reduce
from tensorsift_kernels.cuda.ops.scatter import scatter, scatter_elements
from tensorsift_kernels.cuda.ops.score.dispatch import score
from tensorsift_kernels.cuda.ops.score.listed import score_listed
from tensorsift_kernels.cuda.ops.search import search
from tensorsift_kernels.cuda.ops.topk.dispatch import topk
from tensorsift_kernels.cuda.ops.topk.masks import most_kept
from tensorsift_kernels.cuda.ops.where import where
from tensorsift_kernels.cuda.runtime import numba_compat
from tensorsift_kernels.cuda.runtime.device import Gpu
from tensorsift_kernels.cuda.runtime.kernel import KERNELS


class CudaBackend(Gpu):
    @staticmethod
    def specialisations() -> Sequence[Specialisation]:
        return commonest_first(KERNELS, numba_compat.TARGET)

    copy = copy
    elementwise = elementwise
    where = where
    cast = cast
    convert_indices = convert_indices
    check_indices = check_indices
    reduce = reduce
    cumsum = cumsum
    masked_sum = masked_sum
    cond_take = cond_take
    nonzero = nonzero
    flatten_coordinates = flatten_coordinates
    gather = gather
    gather_elements = gather_elements
    gather_ragged = gather_ragged
    scatter = scatter
    scatter_elements = scatter_elements
    put_rows = put_rows
    load_commit_kernels = load_commit_kernels
    embedding_bag = embedding_bag
    index_keys = index_keys
    find_keys = find_keys
    isin_few = isin_few
    isin_range = isin_range
    topk = topk
    most_kept = most_kept
    score = score
    score_listed = score_listed
    search = search
