"""Tables from the frames of pandas, Polars and Hugging Face's datasets, and from their files."""

import datetime
import decimal

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.support.servers import Server
from tests.support.tables import every_row, table_command

NOON = datetime.datetime(2024, 3, 31, 12, tzinfo=datetime.UTC)
ROWS = {
    "doc id": [0, 1, 2],
    "title": ["Tea; green", None, "Café"],
    "kind": ["b", None, "b"],
    "count": [2**53 + 1, None, -1],
    "ok": [True, None, False],
    "seen": [NOON, None, NOON],
    "vec": [[1.0, 0.5], [0.0, 2.0], [3.0, 4.0]],
    "fixed": [[1.5, 2.0], [3.0, 4.0], [5.0, 6.0]],
    "tags": [["a", "b c"], [], None],
    "refs": [[1, 2], None, [3]],
}
EXPECTED = ROWS | {"seen": [NOON.replace(tzinfo=None), None, NOON.replace(tzinfo=None)]}


def by_pandas():
    frame = pd.DataFrame(
        ROWS | {"count": pd.array(ROWS["count"], "Int64"), "fixed": list(np.float32(ROWS["fixed"]))}
    )
    frame = frame.astype({"kind": "category", "ok": "boolean"}).assign(
        seen=frame["seen"].dt.tz_convert("Europe/Oslo")
    )
    return frame.drop(columns="doc id").set_index(pd.RangeIndex(3, name="doc id"))


def by_polars():
    types = {
        "kind": pl.Categorical,
        "fixed": pl.Array(pl.Float32, 2),
        "seen": pl.Datetime("ms", "Europe/Oslo"),
    }
    return pl.DataFrame(ROWS).cast(types)


def by_datasets():
    own = datasets.Dataset.from_dict(ROWS).cast_column("title", datasets.Value("large_string"))
    return own.cast_column("fixed", datasets.List(datasets.Value("float32"), length=2))


def saved_to_disk(path):
    by_datasets().save_to_disk(path.parent / "saved")
    next((path.parent / "saved").glob("*.arrow")).rename(path)


FRAMES = {
    "pandas": by_pandas,
    "pandas on Arrow": lambda: by_polars().to_pandas(use_pyarrow_extension_array=True),
    "Polars": by_polars,
    "Polars as Arrow": lambda: by_polars().to_arrow(),
    "datasets": lambda: by_datasets().data.table,
}
FILES = {
    "pandas.parquet": lambda path: by_pandas().to_parquet(path),
    "pandas-shuffled.parquet": lambda path: by_pandas().reset_index().set_axis([5, 1, 9]).to_parquet(path),
    "pandas.feather": lambda path: by_pandas().reset_index().to_feather(path),
    "pandas.jsonl": lambda path: (
        by_pandas().reset_index().to_json(path, orient="records", lines=True, date_format="iso")
    ),
    "pandas.csv": lambda path: by_pandas().reset_index().to_csv(path),
    "polars.parquet": lambda path: by_polars().write_parquet(path),
    "polars.arrow": lambda path: by_polars().write_ipc(path),
    "polars.ndjson": lambda path: by_polars().write_ndjson(path),
    "datasets.parquet": lambda path: by_datasets().to_parquet(path),
    "datasets.arrow": saved_to_disk,
}


@pytest.fixture(scope="module")
def server():
    with Server("--device", "cpu") as started:
        yield started


@pytest.mark.parametrize("name", FRAMES)
def test_a_frame(server, name):
    table = server.client.create_table(name, FRAMES[name](), key="doc id")
    assert every_row(table) == EXPECTED
    assert str(table.columns["fixed"]) == "float32[2]"
    assert table.columns["seen"].zone == ("UTC" if name == "datasets" else "Europe/Oslo")
    empty = server.client.create_table(f"{name}, empty", FRAMES[name]()[:0], key="doc id")
    for row in 1, 0, 2:  # The first has nulls alone in most columns.
        empty.upsert(FRAMES[name]()[row : row + 1])
    assert every_row(empty) == {name: [values[1], values[0], values[2]] for name, values in EXPECTED.items()}


@pytest.mark.parametrize("name", FILES)
def test_a_file(server, tmp_path, name):
    FILES[name](tmp_path / name)
    table_command(server)("import", name, tmp_path / name, "--key", "doc id")
    assert every_row(server.client.table(name)) == EXPECTED


def test_nan_is_null_beside_anything_but_floats(server):
    frame = pd.DataFrame({"id": [1, 2], "f": [np.nan, 1], "d": [decimal.Decimal("1.5"), np.nan]})
    frame["s"], frame["tags"] = pd.Series(["a", np.nan], dtype=object), pd.Series([np.nan, ["x"]])
    table = server.client.create_table("nan", frame, key="id")
    assert [table.count(f"{name} is None") for name in ("f", "d", "s", "tags")] == [0, 1, 1, 1]
    assert table.get(frame["id"][frame["f"] > 0])["tags"] == [["x"]]
    assert pd.DataFrame(table.get([1, 2]))["d"].isna().tolist() == [False, True]
