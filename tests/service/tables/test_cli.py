"""`tensorsift table`, and its handling of files as people save them."""

import csv
import datetime
import gzip
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from tensorsift_server.cli.table import exporting, readers
from tests.support.tables import EVERY_TYPE, every_row, table_command

CLEAN = """id,doc title,price,zip,seen,ok,vec,tags
1,"Tea, green",1.5,01234,2024-03-31,true,"[1, 0]","[""a"", ""b c""]"
2,NA,,98765,,false,"[0.5, 2]",[]
3,Café,1200.25,,2020-01-01,,"[0, 1]",
"""
EXPECTED = {
    "id": [1, 2, 3],
    "doc title": ["Tea, green", "NA", "Café"],
    "price": [1.5, None, 1200.25],
    "zip": ["01234", "98765", None],
    "seen": [datetime.date(2024, 3, 31), None, datetime.date(2020, 1, 1)],
    "ok": [True, False, None],
    "vec": [[1, 0], [0.5, 2], [0, 1]],
    "tags": [["a", "b c"], [], None],
}
CELLS = list(csv.reader(CLEAN.splitlines()))


def joined(delimiter, rows=CELLS):
    return "".join(
        delimiter.join('"' + cell.replace('"', '""') + '"' for cell in row) + "\r\n" for row in rows
    )


SAVED = {
    "clean": CLEAN.encode(),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "Excel's Unicode text": joined("\t").encode("utf-16"),
    "semicolons and decimal commas": joined(";")
    .replace('"1.5"', '"1,5"')
    .replace("1200.25", "1.200,25")
    .encode(),
    "grouped thousands": CLEAN.replace("1200.25", '"1,200.25"').encode(),
    "a title": f"sep=;\nPrices, by id;;;\n\n{joined(';')};;;;;;;\n\n".encode(),
    "an index from pandas": joined(
        ",", [[str(at - 1) * bool(at), *row] for at, row in enumerate(CELLS)]
    ).encode(),
    "empty columns and padding": joined("|", [[f" {row[0]} ", *row[1:], "", ""] for row in CELLS]).encode(),
    "spaces after commas": joined(", ", CELLS[1:]).join([", ".join(CELLS[0]) + "\n", ""]).encode(),
    "keys as floats": CLEAN.replace("\n1,", "\n1.0,").encode(),
    "other spellings": CLEAN.replace("true", "TRUE").replace("NA,,", "NA,#N/A,").encode(),
    "lists from NumPy": CLEAN.replace("[0.5, 2]", "[0.5\n 2. ]")
    .replace('""a"", ""b c""', "'a' 'b c'")
    .encode(),
}
REFUSED = [
    ("a.csv", "id,t\n1,é\n".encode("cp1252"), "it is not Unicode text; save it as UTF-8"),
    ("a.csv", b"", "no row names the key, column 'id'; it may be empty"),
    ("a.csv", b"ID;t\n1;2\n", "no row names the key, column 'id'; the first has 'ID', 't'"),
    ("a.csv", b"id,t,t\n", "two columns are named 't'"),
    ("a.csv", b"id,t\n1,2\n2\n", "row 3 has 1 cells, and the header has 2"),
    ("a.csv", b'id,t\n1,2\n2,"open\n3,4\n', "the quotes in row 3 do not pair up"),
    ("a.csv", b"id,,t\n1,2,3\n", "column 2 has values, but no name"),
    ("a.csv", b"id;n\n1;1.234\n", "'1.234' may have decimals or thousands; say which, with --decimal"),
    ("a.csv", b'id,n\n1,"1,234"\n', "'1,234' may have decimals or thousands"),
    ("a.csv", b"id,d\n1,01/02/2024\n", "column 'd': '01/02/2024' is a date in a local form"),
    ("a.csv", b"id,p\n1,$5.00\n", "'$5.00' is a formatted number; save plain ones, or --type 'p=string'"),
    ("a.csv", b"id,d\n1,2024-02-30\n", "a.csv, row 2, column 'd': it is '2024-02-30'"),
    (
        "a.csv",
        b"id,n\n1,1\n2,2\n3,3\nTotal,6\n",
        "row 5, column 'id': it is 'Total', and the column holds numbers",
    ),
    ("a.csv", b"id,n\n1,1\n2,#DIV/0!\n3,3\n4,4\n", "row 3, column 'n': it is '#DIV/0!'"),
    ("a.csv", b"id,v\n1,[0.1 ... 0.9]\n", "its middle was left out when it was saved"),
    ("a.csv", b"Title\nid,n\n1,2\n\n,3\n", "a.csv, row 5, column 'id': a key cannot be null"),
    (
        "a.jsonl",
        b'{"id": 1, "v": [0.5]}\n\n{"id": 2, "v": [0.5, 1]}\n',
        "a.jsonl, line 3, column 'v': it has shape [2]",
    ),
    (
        "a.jsonl",
        b'{"id": 1}\n{"id": 2, "m": {"a": 1}}\n',
        "line 2, column 'm': {'a': 1} is dict; use numbers",
    ),
    ("a.json", b'[\n{"id": 1}\n]', "line 1 is not a JSON object"),
    ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "it is a Git LFS pointer"),
    ("a.arrow", b"ARROW1\0\0\1\2", "cannot read"),
    ("a.xlsx", b"PK\3\4", "It is a spreadsheet; save it as CSV"),
]


@pytest.fixture
def run(server, c):
    return table_command(server)


@pytest.fixture
def tiny_batches(monkeypatch):
    """So that a type is decided across batches."""
    monkeypatch.setattr(readers, "MAX_BATCH_ROWS", 1)
    monkeypatch.setattr(exporting, "BATCH_BYTES", 1)


@pytest.mark.parametrize("kind", SAVED)
def test_a_csv_as_it_is_saved_gives_the_clean_result(run, c, tmp_path, kind, tiny_batches):
    (tmp_path / "a.csv").write_bytes(SAVED[kind])
    assert run("import", "t", tmp_path / "a.csv", "--key", "id").startswith("inserted 3 rows and updated 0\n")
    assert every_row(c.table("t")) == EXPECTED


def test_a_bad_file_is_refused_with_its_cause_and_changes_nothing(run, c, tmp_path, tiny_batches):
    for name, content, message in REFUSED:
        (tmp_path / name).write_bytes(content)
        assert message in run("import", "t", tmp_path / name, "--key", "id", status=1)
        assert c.list() == []


@pytest.mark.parametrize("cell", ["{}", "[{}, 1]"])
def test_a_float_in_another_batch_rounds_no_integer_unasked(run, c, tmp_path, cell, tiny_batches):
    path = tmp_path / "a.jsonl"
    cells = [cell.format(n) for n in (2**60, 2**60 + 1, 0.5)] + ["null"] * (cell == "{}")
    path.write_text("".join(f'{{"id": {key}, "n": {text}}}\n' for key, text in enumerate(cells)))
    message = run("import", "t", path, "--key", "id", status=1)
    assert f"line 2, column 'n': it has {2**60 + 1}, and other rows need float64" in message
    assert c.list() == []
    run("import", "t", path, "--key", "id", "--type", "n=float64")
    assert every_row(c.table("t"))["n"][:3] == [json.loads(cell.format(n)) for n in (2**60, 2**60, 0.5)]


def test_flags_settle_what_a_file_leaves_open(run, c, tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"id;n;d;v;x\n007;1.234;1/2/24;[1, 2];?\n"))
    flags = "--decimal", ",", "--type", "d=string", "--type", "v=float16", "--type", "n=int16", "--skip", "x"
    described = json.loads(run("import", "t", tmp_path / "a.csv.gz", "--key", "id", *flags, "--json"))
    assert described["columns"] == {"id": "string", "n": "int16", "d": "string", "v": "float16[2]"}
    assert every_row(c.table("t")) == {"id": ["007"], "n": [1234], "d": ["1/2/24"], "v": [[1, 2]]}


def test_an_import_into_a_table_uses_its_types_and_checks_every_row_first(run, c, tmp_path, tiny_batches):
    table = c.create_table("t", {"id": ["1", "2"], "n": np.int8([0, 0]), "code": ["", ""]}, key="id")
    for content, message in [
        ("id,n\n1,5\n2,300\n", "a.csv, row 3, column 'n': 300 does not fit int8"),
        ("id,n\n1,5\n2,many\n", "a.csv, row 3, column 'n': it is 'many'"),
        (
            "id,n\n1,5\n3,6\n",
            "lacks 'code', which a new row needs, and table 't' has no row with the key '3'",
        ),
        ("id,m\n1,5\n", "table 't' has no column 'm'"),
    ]:
        (tmp_path / "a.csv").write_text(content)
        assert message in run("import", "t", tmp_path / "a.csv", status=1)
        assert table.count("n == 0") == 2
    (tmp_path / "a.csv").write_text("code,id\n1.50,2\n")
    (tmp_path / "b.jsonl").write_text('{"id": "1", "code": "2024-01-01"}\n')
    assert run("import", "t", tmp_path / "a.csv", tmp_path / "b.jsonl").startswith(
        "inserted 0 rows and updated 2"
    )
    assert every_row(table) == {"id": ["1", "2"], "n": [0, 0], "code": ["2024-01-01", "1.50"]}


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".jsonl", ".csv"])
def test_an_export_imports_as_the_same_rows(run, c, tmp_path, suffix, tiny_batches):
    rows = EVERY_TYPE | {"id": ["a", "b", "日本"]}
    c.create_table("t", rows, key="id")
    c.create_table("none", {"id": np.empty(0, int), "v": np.empty((0, 2), "f4")}, key="id")
    assert "saved 0 rows" in run("export", "none", "-o", tmp_path / f"t{suffix}")
    *_, report = run("export", "t", "-o", tmp_path / f"t{suffix}", "--json").splitlines()
    assert json.loads(report)["rows"] == 3
    assert [path.name for path in tmp_path.iterdir()] == [f"t{suffix}"]
    run("import", "copy", tmp_path / f"t{suffix}", "--key", "id")
    if suffix == ".csv":  # A spreadsheet must not run it.
        rows["doc title"] = ["'=1+1", *rows["doc title"][1:]]
    assert every_row(c.table("copy")) == rows


def test_a_large_file_is_imported_in_bounded_memory(run, c, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(readers, "BATCH_BYTES", 1 << 20)
    vectors = rng.random((40_000, 128), np.float32)
    rows = pa.table({"id": np.arange(40_000), "vec": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 128)})
    pyarrow.parquet.write_table(rows, tmp_path / "a.parquet")
    default = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(default))
    tracemalloc.start()
    try:
        run("import", "t", tmp_path / "a.parquet", "--key", "id")
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() < vectors.nbytes / 2
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)
    assert np.array_equal(c.run(c.table("t")["vec"]), vectors)


def test_tables_are_listed_shown_searched_and_removed(run, c):
    c.create_table("docs", EVERY_TYPE, key="id")
    assert run("ls").split()[:5] == ["docs", "3", "rows", "13", "columns"]
    assert [own["key"] for own in json.loads(run("ls", "do", "--json"))] == ["id"]
    shown = run("show", "docs")
    assert '\\nbreak, "quoted"\\x1b[31m' in shown
    assert all(line.isprintable() for line in shown.splitlines())
    by_key = json.loads(run("show", "docs", "", "--select", "price", "--select", "day", "--json"))
    assert by_key["data"] == [{"id": "", "price": "Infinity", "day": "2024-02-29"}]
    filtered = json.loads(run("show", "docs", "--where", "t in tags", "--param", "t=x", "--json"))
    assert [row["seen"] for row in filtered["data"]] == ["2024-03-31T09:30:00.000005Z"]
    assert run("search", "docs", "--like", "a", "--select", "flag").split() == [
        "id",
        "flag",
        "score",
        "日本",
        "null",
        "0.6",
        "false",
        "0",
    ]
    hits = run(
        "search", "docs", "--query", "[0, 1]", "-k", "1", "--metric", "dot", "--select", "id", "--json"
    )
    assert json.loads(hits) == [{"id": "日本", "score": 4}]
    assert "no table is named 'other'" in run("rm", "docs", "other", status=1)
    assert (run("rm", "docs"), c.list()) == ("", [])
