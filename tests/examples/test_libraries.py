"""The tensors and columns of other libraries, as operands."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import tensorsift as ts
from tests.support.arrays import assert_same

B = 2**60 + 1
ROWS = np.arange(6, dtype="f4").reshape(3, 2)
NEGATED = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
VECTORS = pa.FixedSizeListArray.from_arrays(ROWS.ravel(), 2)


@pytest.fixture(scope="module")
def c():
    with ts.local("--device", "cpu") as client:
        yield client


def test_torch_tensors_are_operands(c):
    x = torch.arange(12.0).reshape(3, 4)
    for tensor in (x, x.T, x.bfloat16()[:, ::2], x.half(), x > 5, torch.nn.Parameter(x), x[1, 1], NEGATED):
        back = c.run(c.put("x", tensor))
        assert f"torch.{back.dtype}" == str(tensor.dtype)
        assert back.astype("f4").tolist() == tensor.tolist()
        assert (
            c.run(ts.cast([1], tensor.dtype)).dtype == c.run(ts.full(1, 1, tensor.dtype)).dtype == back.dtype
        )
    assert c.run(ts.topk(x, torch.tensor(1))[1]).tolist() == [[3]] * 3
    assert c.run(x > c.put("five", np.float32(5))).sum() == 6
    assert c.run(c.put("x", x)[x[:, 0] > 3, 1]).tolist() == [5, 9]


def test_loading_a_torch_checkpoint_names_its_format(tmp_path):
    torch.save({"x": torch.ones(1)}, path := tmp_path / "model.safetensors")
    with pytest.raises(ts.FailedPrecondition, match="a PyTorch checkpoint"):
        ts.local("--load", str(path))


def test_the_workers_of_a_data_loader_reconnect(c):
    c.put("a", [7])
    loader = torch.utils.data.DataLoader(
        ["a"], None, num_workers=1, collate_fn=c.get, multiprocessing_context="spawn"
    )
    assert [batch.tolist() for batch in loader] == [[7]]


ACCEPTED = {
    "torch in a list": ([NEGATED, NEGATED], np.float32([[-2, 4]] * 2)),
    "torch scalars in a list": ([NEGATED[0], 1], np.float64([-2, 1])),
    "torch integers in a list": ([torch.tensor(B), 2.0], np.int64([B, 2])),
    "torch bfloat16 in a list": (
        [torch.ones(1, dtype=torch.bfloat16), np.float32([2])],
        np.float32([[1], [2]]),
    ),
    "series": (pd.Series([1.5, np.nan], index=[9, 0]), np.array([1.5, np.nan])),
    "nullable series": (pd.Series([B, 1], dtype="Int64"), np.int64([B, 1])),
    "nullable mask": (pd.Series([True, False], dtype="boolean"), np.array([True, False])),
    "categories": (pd.Series([B, 7, B], dtype="category"), np.int64([B, 7, B])),
    "index": (pd.RangeIndex(2), np.int64([0, 1])),
    "series of vectors": (pd.Series(list(ROWS)), ROWS),
    "series of arrow vectors": (pd.Series(pd.arrays.ArrowExtensionArray(VECTORS)), ROWS),
    "frame": (pd.DataFrame({"id": [B], "weight": [2.0]}), np.int64([[B, 2]])),
    "arrow bools": (pa.array([True, False, True])[1:], np.array([False, True])),
    "chunked": (pa.chunked_array([[B], [], [2]]), np.int64([B, 2])),
    "fixed-size lists": (VECTORS[1:], ROWS[1:]),
    "chunked lists": (pa.chunked_array([VECTORS[:1], VECTORS[1:]]), ROWS),
    "no lists": (VECTORS[:0], ROWS[:0]),
    "lists": (pa.array([[0], [1, 2], [3, 4]])[1:], np.int64([[1, 2], [3, 4]])),
    "dictionary": (pa.array([B, 7, B]).dictionary_encode(), np.int64([B, 7, B])),
    "arrow tensors": (pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS[:, None]), ROWS[:, None]),
    "table": (pa.table({"a": [B], "b": [2.0]}), np.int64([[B, 2]])),
    "polars": (pl.Series([B, 1]), np.int64([B, 1])),
    "polars arrays": (pl.Series(ROWS), ROWS),
    "polars lists": (pl.Series([[B], [2]]), np.int64([[B], [2]])),
}
REFUSED = {
    "complex": (torch.ones(1) * 1j, "complex64"),
    "sparse": (torch.eye(2).to_sparse(), "torch Tensor cannot be read as a dense array"),
    "meta": (torch.ones(1, device="meta"), "torch Tensor|host memory"),
    "nullable series": (pd.Series([1, None], dtype="Int64"), r"\[1\] is missing"),
    "series of vectors": (pd.Series([ROWS[0], None]), r"\[1\] is missing"),
    "ragged series": (pd.Series([ROWS[0], ROWS[0, :1]]), r"\[1\] is of shape \[1\]"),
    "strings": (pd.Series(["a"]), r"\[0\] is 'a'"),
    "dates": (pd.Series(pd.to_datetime(["2020-01-01"])), "datetime64"),
    "frame": (pd.DataFrame({"id": [B], "weight": [0.5]}), str(B)),
    "chunked": (pa.chunked_array([[1], [2, None]]), r"\[2\] is missing"),
    "null list": (pa.array([[1], None]), r"\[1\] is missing"),
    "null in a list": (pa.array([[1, 2], [3, None]], pa.list_(pa.int8(), 2)), r"\[1, 1\] is missing"),
    "polars": (pl.Series([B, None]), r"\[1\] is missing"),
    "polars lists": (pl.Series([[1, 2], [3, None]]), r"\[1, 1\] is missing"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_an_operand_arrives_with_the_values_that_its_library_shows(c, name):
    operand, expected = ACCEPTED[name]
    assert_same(c.run(c.put("x", operand)), expected)


@pytest.mark.parametrize("name", REFUSED)
def test_an_unusable_operand_is_refused_with_its_cause(c, name):
    operand, words = REFUSED[name]
    with pytest.raises(ts.InvalidArgument, match=words):
        c.put("x", operand)
