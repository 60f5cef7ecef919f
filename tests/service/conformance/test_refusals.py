"""Programs that are refused, with the reason and the words that name the cause."""

import numpy as np
import pytest

import tensorsift as ts

T, F = True, False
X = np.arange(6, dtype="f4").reshape(2, 3)
COUNT = ts.nonzero([0, 1, 1])  # Its shape is (1, 2), which only running it shows.
WIDE = ts.full(2**31, 1, "uint8")

REFUSED = [
    (
        ts.where([T, F], np.uint8([1, 2]), 300),
        "LITERAL_DOES_NOT_FIT",
        "node 0 (where): y: 300 does not fit uint8",
    ),
    (ts.where(T, np.float16([1]), -1e9), "LITERAL_DOES_NOT_FIT", "float16"),
    (ts.where(T, np.int32([1]), 2.5), "LITERAL_DOES_NOT_FIT", "2.5"),
    (ts.where(T, np.int64([1]), 2.0**63), "LITERAL_DOES_NOT_FIT", "int64"),
    (ts.where(T, np.int64([1]), -(2**63) - 1), "LITERAL_DOES_NOT_FIT", "int64"),
    (ts.where(T, np.int32([1]), np.nan), "LITERAL_DOES_NOT_FIT", "nan"),
    (ts.where([2], 1, 0), "LITERAL_DOES_NOT_FIT", "bool"),
    (ts.where(T, X, X.astype("f8")), "DTYPE_MISMATCH", "x is float32 but y is float64"),
    (ts.where(X, 1, 0), "BAD_DTYPE", "condition is float32"),
    (ts.where([T, F], X, 0), "SHAPE_MISMATCH", "condition [2], x [2, 3]"),
    (ts.where([T, F, T], COUNT, 0), "SHAPE_MISMATCH", "x [1, 2]"),
    (ts.where_grad(T, np.int32([1]), (1,), (1,)), "BAD_DTYPE", "grad is int32"),
    (ts.where_grad(T, X, (3,), ()), "SHAPE_MISMATCH", "grad has shape [2, 3]"),
    (ts.where_grad(T, X, (-2, 3), ()), "BAD_SHAPE", "negative"),
    (ts.cond_take(X, [T, F, T]), "SHAPE_MISMATCH", "mask [3]"),
    (ts.cond_take(X, X > 1, index_dtype="uint8"), "BAD_DTYPE", "int64 or int32"),
    (ts.cond_take(WIDE, WIDE > 0, index_dtype="int32"), "INDEX_DTYPE_TOO_SMALL", "int32"),
    (ts.nonzero(X, tolerance=-1), "BAD_TOLERANCE", "-1"),
    (ts.isclose(X, X, np.nan), "BAD_TOLERANCE", "nan"),
    (ts.gather([10, 20, 30], [0, 3]), "INDEX_OUT_OF_BOUNDS", "indices[1] is 3, but axis 0 has size 3"),
    (ts.gather(X, np.int8([[0, 1], [-4, 9]]), 1), "INDEX_OUT_OF_BOUNDS", "indices[1, 0] is -4"),
    (ts.gather(X, np.uint64([2**64 - 1])), "INDEX_OUT_OF_BOUNDS", f"is {2**64 - 1}"),
    (ts.gather(np.empty((3, 0)), [3]), "INDEX_OUT_OF_BOUNDS", "is 3"),
    (ts.gather(np.empty((0, 2)), 0), "INDEX_OUT_OF_BOUNDS", "indices is 0"),
    (ts.gather(ts.transpose(np.ones((3, 90))), [5, 0, 90]), "INDEX_OUT_OF_BOUNDS", "indices[2] is 90"),
    (
        ts.gather(X, ts.topk([[1], [2]], 1, mask=[[T], [F]])[1]),
        "INDEX_OUT_OF_BOUNDS",
        f"[1, 0] is {2**63 - 1}",
    ),
    (ts.gather(X, [1.0]), "BAD_DTYPE", "indices is float64"),
    (ts.gather(X, [T, F]), "BAD_DTYPE", "indices is bool"),
    (ts.gather(X, [0], 2), "BAD_AXIS", "[-2, 2)"),
    (ts.gather(5, 0), "BAD_AXIS", "scalar"),
    (ts.gather(X, [0], ts.gather([0], 0)), "BAD_AXIS", "node's output"),
    (ts.gather(X, [0], fill=[1, 2, 3]), "BAD_RANK", "fill"),
    (ts.gather(np.ones((1,) * 20), np.zeros((1,) * 20, int)), "RANK_TOO_LARGE", "39"),
    (ts.gather_nd(X, [[0, 3]]), "INDEX_OUT_OF_BOUNDS", "indices[0, 1] is 3, but axis 1 has size 3"),
    (ts.gather_nd(np.empty((2, 0)), [[2]]), "INDEX_OUT_OF_BOUNDS", "is 2"),
    (ts.gather_nd(X, [[0, 0, 0]]), "BAD_INDEX_DEPTH", "at most 2"),
    (ts.gather_nd(X, COUNT), "BAD_INDEX_DEPTH", "depends on data"),
    (ts.gather_nd(X, [[0]], batch_dims=1), "SHAPE_MISMATCH", "first 1 extents"),
    (ts.gather_nd(X, [[0]], batch_dims=-1), "BAD_BATCH_DIMS", "-1"),
    (ts.gather_elements(X, [[0, 0, 0, 0]]), "SHAPE_MISMATCH", "no larger"),
    (ts.gather_elements(X, [0]), "BAD_RANK", "rank 2"),
    (ts.gather_elements(X, [[0, 2]]), "INDEX_OUT_OF_BOUNDS", "indices[0, 1] is 2"),
    (ts.topk(X, 4), "BAD_K", "use 0 to 3"),
    (ts.topk(X, -1, mask=T), "BAD_K", "k is -1"),
    (ts.topk(COUNT, 3), "BAD_K", "size 2"),
    (ts.topk(X, ts.gather([7], 0)), "BAD_K", "k is 7"),
    (ts.topk(X, np.array(1.0)), "BAD_DTYPE", "k_from"),
    (ts.topk(X, [1]), "BAD_RANK", "k_from"),
    (ts.topk(X, 1, -3), "BAD_AXIS", "-3"),
    (ts.topk(X, 1, mask=[[[T]]]), "SHAPE_MISMATCH", "broadcasts to [2, 3]"),
    (ts.scatter(X, [0, 2], 1), "INDEX_OUT_OF_BOUNDS", "indices[1] is 2"),
    (ts.scatter(np.empty((2, 0)), [2], 1), "INDEX_OUT_OF_BOUNDS", "is 2"),
    (ts.scatter(X, [0], X), "SHAPE_MISMATCH", "broadcasts to [1, 3]"),
    (ts.scatter_nd(X, [[1, -4]], 1), "INDEX_OUT_OF_BOUNDS", "axis 1"),
    (ts.scatter_elements(X, [[0, 5]], 1, 1), "INDEX_OUT_OF_BOUNDS", "indices[0, 1] is 5"),
    (ts.embedding_bag(X, [0, 1], [0, 5, 1]), "BAD_OFFSETS", "offsets[1] is 5"),
    (ts.embedding_bag(X, [0, 1], [1]), "BAD_OFFSETS", "offsets[0] is 1"),
    (ts.embedding_bag(X, [0, 2], [0]), "INDEX_OUT_OF_BOUNDS", "indices[1] is 2"),
    (ts.embedding_bag(X, [0], [0], mode="max", weights=[1]), "BAD_WEIGHTS", "sum"),
    (ts.embedding_bag([[1]], [0], [0]), "BAD_DTYPE", "table is int64"),
    (ts.embedding_bag(X, [0, 1, -1], [0]), "INDEX_OUT_OF_BOUNDS", "padding_idx=-1"),
    (ts.score(X, [[1, 2, 3], [4, np.nan, 6]]), "BAD_QUERY", "queries[1, 1] is nan"),
    (ts.score(X[:0], np.float16([1, 2, -np.inf]), metric="cosine"), "BAD_QUERY", "queries[2] is -inf"),
    (ts.topk(ts.score(X, np.float32([np.inf, 2, 3])), 0)[0], "BAD_QUERY", "queries[0] is inf"),
    (ts.score(np.float32(X), np.float64([1, 1e39, 3]), metric="l2"), "BAD_QUERY", "fit float32"),
    (ts.topk([1, 2], 3)[0], "BAD_K", "mask=True"),
    (ts.score(X, [1, 2]), "SHAPE_MISMATCH", "last extents"),
    (ts.score(X[0], [1, 2, 3]), "BAD_RANK", "table"),
    (ts.cast([1, np.nan], "int32"), "CAST_OUT_OF_RANGE", "x[1] is nan"),
    (ts.cast([[256]], "uint8"), "CAST_OUT_OF_RANGE", "0 to 255"),
    (ts.reshape(X, (4, -1)), "SHAPE_MISMATCH", "6 elements"),
    (ts.reshape(X, (-1, -1)), "BAD_SHAPE", "-1"),
    (ts.reshape(COUNT, 3), "SHAPE_MISMATCH", "2 elements"),
    (ts.transpose(X, (0, 0)), "BAD_AXIS", "each axis once"),
    (COUNT[0, 2], "INDEX_OUT_OF_BOUNDS", "size 2"),
    (COUNT[0, 0, 0], "BAD_SUBSCRIPT", "at most 2"),
    (COUNT[::0], "BAD_SUBSCRIPT", "step"),
    (COUNT[..., ...], "BAD_SUBSCRIPT", "one ellipsis"),
    (COUNT & T, "BAD_DTYPE", "x is int64"),
    (ts.concat([]), "MISSING_FIELD", "values"),
    (ts.concat([X, X[:, :2]]), "SHAPE_MISMATCH", "values[1] [2, 2]"),
    (ts.full((2**40, 2**40), 0, "int8"), "SHAPE_OVERFLOW", "64 bits"),
    (ts.full(2, 1.5, "int8"), "LITERAL_DOES_NOT_FIT", "1.5"),
]


@pytest.mark.parametrize(("program", "reason", "words"), REFUSED, ids=[case[1] for case in REFUSED])
def test_refused(c, program, reason, words):
    with pytest.raises(ts.InvalidArgument) as caught:
        c.run(program)
    assert caught.value.reason == reason
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "update",
    [
        lambda t: ts.scatter(t, [0, 9], 1),
        lambda t: ts.scatter_nd(t, [[0, 0], [0, 9]], 1),
        lambda t: ts.scatter_elements(t, [[0, 9]], 1),
    ],
)
def test_a_patch_names_a_bad_index_as_a_plain_scatter_does(c, update):
    table = c.put("t", X)
    with pytest.raises(ts.InvalidArgument) as plain:
        c.run(update(table))
    with pytest.raises(ts.InvalidArgument) as patch:
        c.put("t", update(table))
    assert str(patch.value) == str(plain.value)
    assert "is 9" in str(patch.value)
    assert c.stat("t").etag == table.etag
