"""Small programs with known answers. Each guards against a bug that users of other libraries have met."""

import numpy as np
from ml_dtypes import bfloat16

import tensorsift as ts

T, F, nan, inf = True, False, np.nan, np.inf
i64, f32, f64 = (lambda x, t=t: np.array(x, t) for t in (np.int64, np.float32, np.float64))
ZEROS = f64([-0.0, 0.0, -0.0])
BAG = f32([[-1, -2], [-3, -6]])
WITH_NAN_ROW = [[1, 0], [nan, 0], [0, 1], [0.9, 0.1]]
FAR_FROM_ORIGIN = f32([[50000, 50002], [50001, 50000]])

#: By name: a lazy value or a tuple of them, and the exact arrays expected.
CASES = {
    "nan is largest": (ts.topk([4, nan, 9, 1], 2), (f64([nan, 9]), i64([1, 2]))),
    "nan is not smallest": (ts.topk([4, nan, 9, 1], 2, largest=False), (f64([1, 4]), i64([3, 0]))),
    "zeros tie": (ts.topk(ZEROS, 2), (ZEROS[:2], i64([0, 1]))),
    "zeros tie, smallest": (ts.topk(ZEROS, 2, largest=False), (ZEROS[:2], i64([0, 1]))),
    "ties go low": (ts.topk([7] * 6, 3), (i64([7] * 3), i64([0, 1, 2]))),
    "ties are a prefix": (ts.topk([7] * 6, 4)[1], i64([0, 1, 2, 3])),
    "k is 0": (ts.topk(np.ones((2, 3), "f2"), 0), (np.empty((2, 0), "f2"), np.empty((2, 0), "i8"))),
    "k over 32": (ts.topk(range(1, 41), 33)[0], np.arange(40, 7, -1)),
    "mask": (ts.topk([5, 9, 7, 1], 3, mask=[T, F, F, T]), (i64([5, 1]), i64([0, 3]))),
    "k over n with a mask": (ts.topk([5, 9], 2**40, mask=True)[0], i64([9, 5])),
    "short rows": (
        ts.topk(np.int8([[3, 8, 6], [4, 2, 9]]), 2, mask=[[T, T, F], [T, F, F]]),
        (np.int8([[8, 3], [4, -128]]), i64([[1, 0], [0, 2**63 - 1]])),
    ),
    "short rows, int32": (
        ts.topk([[1.0, 2], [3, 4]], 2, mask=[[T, T], [F, F]], index_dtype="int32"),
        (f64([[2, 1], [-inf, -inf]]), np.int32([[1, 0], [2**31 - 1] * 2])),
    ),
    "k from a node": (ts.topk([3, 1, 2], ts.gather([9, 2], 1))[0], i64([3, 2])),
    "axis from an input": (ts.topk([[1, 4], [3, 2]], np.array(1, "u1"), np.array(0, "i2"))[0], i64([[3, 4]])),
    "denormals": (ts.nonzero(f32([0, 1e-40, -0.0, 1e-7])), i64([[1, 3]])),
    "tolerance": (ts.nonzero(f32([0, 1e-40, -0.0, 1e-7]), tolerance=1e-6), np.empty((1, 0), "i8")),
    "tolerance is exact": (ts.nonzero(f32([0.1, 0.7, nan]), tolerance=0.7), i64([[2]])),
    "tolerance is strict": (ts.nonzero(f32([0.25, -0.5]), tolerance=0.5), i64([[1]])),
    "scalar nonzero": ((ts.nonzero(5), ts.nonzero(-0.0)), (np.empty((0, 1), "i8"), np.empty((0, 0), "i8"))),
    "odd bools": (
        ts.cond_take([1, 2, 3, 4], np.uint8([2, 0, 255, 1]).view(bool)),
        (i64([1, 3, 4]), i64([0, 2, 3])),
    ),
    "nothing taken": (ts.cond_take(np.int16([1, 2]), [F, F]), (np.int16([]), i64([]))),
    "signed zeros": (ts.where([T, F], [-0.0, 1], [1, -0.0]), f64([-0.0, -0.0])),
    "nan gradient": (ts.where_grad([T, F], [nan, 2], (2,), (2,)), (f64([nan, 0]), f64([0, 2]))),
    "half sums": (ts.where_grad(T, np.ones(4096, "f2"), (), (4096,))[0], np.float16(4096)),
    "negative indices": (ts.gather([10, 20, 30], [-1, -3]), i64([30, 10])),
    "scalar index": (ts.gather([[1, 2], [3, 4]], 1, axis=1), i64([2, 4])),
    "no indices": (ts.gather(f32([1, 2]), []), f32([])),
    "huge index with fill": (ts.gather([1, 2], [2**64 - 1, 0], fill=-1), i64([-1, 1])),
    "batch": (ts.gather_nd([[0, 1, 2], [3, 4, 5]], [[2], [0]], batch_dims=1), i64([2, 3])),
    "depth 0": (ts.gather_nd([1, 2], [[], []]), i64([[1, 2], [1, 2]])),
    "cropping": (ts.gather_elements([[1, 2], [3, 4]], [[1], [0], [1]]), i64([[3], [1], [3]])),
    "many adds": (ts.scatter(f32([0]), np.zeros(200_000, "i4"), 1, reduce="add"), f32([200_000])),
    "last wins": (ts.scatter([0, 0], [1, 1, 1], [7, 8, 9]), i64([0, 9])),
    "scalar update": (ts.scatter_elements([[1, 5], [3, 4]], [[1], [0]], 4, 1), i64([[1, 4], [4, 4]])),
    "far l2": (ts.score(FAR_FROM_ORIGIN, [50000, 50000], metric="l2"), f32([4, 1])),
    "far l2, batched": (ts.score(FAR_FROM_ORIGIN, [[50000, 50000]] * 32, metric="l2"), f32([[4, 1]] * 32)),
    "zero cosine": (ts.score(f32([[0, 0], [0, 2]]), [0, 5], metric="cosine"), f32([0, 1])),
    "a nan row ranks last": (ts.topk(ts.score(WITH_NAN_ROW, [1, 0]), 2)[1], i64([0, 3])),
    "a nan row is farthest": (ts.score(WITH_NAN_ROW, [1, 0], metric="l2")[:3], f64([0, inf, 2])),
    "an infinite row": (ts.score(f32([[inf, 0], [1, 0]]), [1, 0]), f32([-inf, 1])),
    "cosines of extreme rows": (
        ts.score(f32([[1e20, 0], [-1e-25, 0], [0, 1e-45]]), [3, 0], metric="cosine"),
        f32([1, -1, 0]),
    ),
    "cosines of extreme queries": (
        ts.score(f32([[2, 0]]), [[1e20, 0], [-1e-25, 0], [1e300, 0], [1e-320, 0], [0, 0]], metric="cosine"),
        f32([[1], [-1], [1], [1], [0]]),
    ),
    "cosines of extreme doubles": (
        ts.score(f64([[1e300, 0], [-5e-324, 0]]), f64([1e-300, 0]), metric="cosine"),
        f64([1, -1]),
    ),
    "padding": (ts.embedding_bag(BAG, [0, 1, -1], [0], mode="mean", padding_idx=-1), f32([[-2, -4]])),
    "a row as padding": (ts.embedding_bag(BAG, [0, 1, 0], [0, 2], padding_idx=0), f32([[-3, -6], [0, 0]])),
    "empty bags": (ts.embedding_bag(BAG, [0, 1], [0, 0, 2], mode="max"), f32([[0, 0], [-1, -2], [0, 0]])),
    "big integers": (
        ts.where([T, F], np.uint64([2**64 - 1, 0]), 2**63 + 1),
        np.uint64([2**64 - 1, 2**63 + 1]),
    ),
    "literal rounds once": (ts.full((), 1 + 2**-8 + 2**-40, "bfloat16"), np.array(1 + 2**-7, bfloat16)),
    "numpy scalar takes its partner's dtype": (ts.where(F, np.int8([1]), np.float64(3)), np.int8([3])),
    "numpy scalars alone": (ts.where(F, np.float32(1), np.float32(2)), f32(2)),
    "literals alone": (ts.where(T, 1, 2.5), f64(1)),
    "one literal, two roles": (ts.gather(both := [1, 0], both), i64([0, 1])),
    "ints against a fraction": (ts.cast([2, 3], "int8") > 2.5, np.array([F, T])),
    "bytes against 300": (ts.cast([0, 255], "uint8") < 300, np.array([T, T])),
    "int64 against a float": (ts.reshape([2**53, 2**53 + 1], -1) == 2.0**53, np.array([T, F])),
    "halves against a huge number": (ts.cast([65504, inf], "float16") == 1e9, np.array([F, T])),
    "huge integers": (
        (ts.reshape([-(2**63)], -1) > -(2**63) - 1, ts.reshape([1], -1) < 10**400),
        (np.array([T]), np.array([T])),
    ),
    "array on the left": (np.array([T, F]) & (np.array([1, 5]) < ts.full(2, 3, "int64")), np.array([T, F])),
    "slices of a count": (ts.nonzero([0, 1, 1, 0, 1])[0, ::-2], i64([4, 1])),
    "coordinates of nonzero": (
        ts.gather_nd([[0, 7], [8, 0]], ts.transpose(ts.nonzero([[0, 7], [8, 0]]))),
        i64([7, 8]),
    ),
    "read-only bytes": (
        ts.topk(np.frombuffer(b"\0" + f32([1, 3, 2]).tobytes(), "f4", offset=1), 1)[0],
        f32([3]),
    ),
    "big-endian": (ts.topk(np.array([1, 256, 2], ">i4"), 1)[0], np.int32([256])),
    "integers wrap": (
        (ts.cast([127, -128], "int8") + 1, -ts.cast([-128, 1], "int8"), 2 * ts.cast([200], "uint8")),
        (np.int8([-128, -127]), np.int8([-128, -1]), np.uint8([144])),
    ),
    "bools add as or": ((ts.reshape([T, T, F], -1) + [T, F, F]), np.array([T, T, F])),  # noqa: RUF005
    "shifts past the width": (
        (ts.cast([1, -8], "int8") << [8, -1], ts.cast([64, -8, -8], "int8") >> [8, 8, -1]),
        (np.int8([0, 0]), np.int8([0, -1, -1])),
    ),
    "division by zero": (ts.reshape([1.0, 1, 0], -1) / [0.0, -0.0, 0], f64([inf, -inf, nan])),
    "extremes of zeros": (
        (ts.minimum(ZEROS, 0), ts.maximum(ZEROS, 0), ts.min(ZEROS), ts.max(ZEROS)),
        (f64([-0.0, 0, -0.0]), f64([0, 0, 0]), f64(-0.0), f64(0)),
    ),
    "halves round at each op": (ts.cast([2048], "float16") + 1 + 1, np.float16([2048])),
    "no fused multiply-add": (ts.cast([1 + 2**-12], "f4") * (1 + 2**-12) - (1 + 2**-11), f32([0])),
    "half sums run wider": (
        (ts.sum(np.ones(4097, "f2"), dtype="f4"), ts.cumsum(np.ones(4096, bfloat16))[-1]),
        (f32(4097), np.array(4096, bfloat16)),
    ),
    "sums have 64 bits": (
        (ts.sum(np.uint8([255, 255])), ts.sum([T, T]), ts.cumsum(np.int8([127, 1])), ts.sum([2**62] * 2)),
        (np.uint64(510), i64(2), i64([127, 128]), i64(-(2**63))),
    ),
    "sums of negative zeros": ((ts.sum(ZEROS[::2]), ts.cumsum(ZEROS)), (f64(0), f64([-0.0, 0, 0]))),
    "reductions of nothing": (
        (ts.sum(f32([])), ts.any(f32([])), ts.all(np.empty((0, 2)), 0), ts.max(np.empty((0, 2)), 1)),
        (f32(0), np.array(F), np.array([T, T]), f64([])),
    ),
    "nan in reductions": (
        (ts.max([1, -nan]), ts.min([nan, -inf]), ts.all([nan])),
        (f64(nan), f64(nan), np.array(T)),
    ),
    "axes with a gap": (ts.sum(np.arange(8).reshape(2, 2, 2), (0, -1), True), i64([[[10], [18]]])),
    "first of equal keys": (ts.index_of([7, 3, 7], [[7, 3], [4, 7]]), i64([[0, 1], [2**63 - 1, 0]])),
    "no keys": (ts.index_of(i64([]), 5), i64(2**63 - 1)),
    "wide keys": (ts.index_of([[1, 2], [2, 1]], [[2, 1], [2, 2]]), i64([1, 2**63 - 1])),
    "keys of no width": (ts.index_of(np.empty((2**40, 0), "i8"), np.empty((2, 0), "i8")), i64([0, 0])),
    "64-bit keys": (ts.index_of(np.uint64([2**64 - 1, 2**63 - 1]), [2**63 - 1, 2**64 - 1]), i64([1, 0])),
    "isin of floats": (ts.isin([nan, -0.0, 1, -nan], [0.0, nan, -nan]), np.array([F, T, F, F])),
    "isin of nothing": (ts.isin([1, 2], []), np.array([F, F])),
    "ragged": (
        ts.gather_ragged([[1, 2], [3, 4]], [2, 1, 0], [0, 1, 2]),
        (i64([[3, 4], [1, 2], [3, 4]]), i64([0, 0, 1])),
    ),
    "arange of a count": (ts.arange(ts.sum([T, F, T])), i64([0, 1])),
    "a missing key is not excluded": (
        ts.topk([5, 9, 7], 5, exclude=ts.index_of([1, 2, 3], [2, 8]))[1],
        i64([2, 0]),
    ),
    "excluded by row": (
        ts.topk([[1, 2], [3, 4]], 2, exclude=[[0, -1], [0, 1]]),
        (i64([[1, -(2**63)], [4, 3]]), i64([[0, 2**63 - 1], [1, 0]])),
    ),
    "padded candidates": (
        ts.score(ts.gather(BAG, [[1, 2**63 - 1], [-2, 2]], fill=nan), [[1, 0], [0, 1]]),
        f32([[-3, -inf], [-2, -inf]]),
    ),
    "huge and empty": (ts.topk(np.empty((2**40, 0, 3), "u1"), 2)[0], np.empty((2**40, 0, 2), "u1")),
}
