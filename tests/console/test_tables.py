"""A table's schema and rows, its filter, and "find similar" with the code that it offers."""

import json
import os
import runpy
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

import tensorsift as ts
from tests.support.browser import MARKUP, cells, enter, fragment, press, settled
from tests.support.servers import Server


def test_every_kind_of_cell_shows_as_exact_text(visit, c):
    page = visit("tables")
    expect(page.get_by_role("status")).to_contain_text("Add some with tensorsift table import")
    long = "😀" + MARKUP * 5
    rows = {
        "id": np.uint64([2**64 - 1, 2**53 + 1, 0]),
        MARKUP: [MARKUP, None, long],
        "f": np.float32([np.nan, -np.inf, 0.1]),
        "n": [-(2**63), None, 2**53 + 1],
        "ok": [True, False, None],
        "day": np.array(["2020-02-29", "NaT", "1969-12-31"], "M8[D]"),
        "tags": [[], None, ["<b>", "a, b"]],
        "ints": [[2**63 - 1, 2], [], [3]],
        "box": np.arange(12).reshape(3, 2, 2),
        "unset": [None] * 3,
        "none": [[], [], []],
        "image": np.zeros((3, 8, 8), "u1"),
    }
    c.create_table(MARKUP, rows, key="id")
    enter(page, "Search", "<IMG")
    assert cells(page, "Tables")[0][:3] == [MARKUP, "3", "12"]
    page.get_by_role("link", name="onerror").click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    schema = cells(page, "Schema")
    assert [row[0] for row in schema] == list(rows)
    assert [row[1:3] for row in (schema[0], schema[7], schema[-1])] == [
        ["uint64", "Key"],
        ["list of int64", ""],
        ["uint8[8, 8]", "Too large for the rows below"],
    ]
    press(page, "More")
    assert [list(column) for column in zip(*cells(page, "Rows"), strict=True)] == [
        ["18446744073709551615", "9007199254740993", "0"],
        [MARKUP, "null", f"{long} Less"],
        ["NaN", "-Infinity", "0.1"],
        ["-9223372036854775808", "null", "9007199254740993"],
        ["true", "false", "null"],
        ["2020-02-29", "null", "1969-12-31"],
        ["[]", "null", '["<b>", "a, b"]'],
        ["[9223372036854775807, 2]", "[]", "[3]"],
        ["[[0, 1], [2, 3]]", "[[4, 5], [6, 7]]", "[[8, 9], [10, 11]]"],
        ["null"] * 3,
        ["[]"] * 3,
    ]
    expect(page.locator("main img, main script, main b")).to_have_count(0)
    expect(page.get_by_role("region", name="Rows")).to_contain_text("a table needs a vector column")
    page.get_by_role("link", name="Values of box").click()
    assert cells(page, "Values")[1] == ["1", "4", "5"]


def test_rows_are_paged_and_filtered(visit, c):
    table = c.create_table("t", {"id": np.arange(60), "year": np.arange(60) % 2}, key="id")
    page = visit("table?name=t")

    def keys():
        return [int(row[0]) for row in cells(page, "Rows")]

    assert keys() == list(range(25))
    press(page, "Next")
    assert keys() == list(range(25, 50))
    enter(page, "Filter", "year == 1")
    press(page, "Next")
    settled(page)
    page.reload()
    assert keys() == [51, 53, 55, 57, 59]
    expect(page.get_by_role("status")).to_have_text("Rows 26 to 30 of 30")
    page.get_by_label("Rows a page").select_option("10")
    settled(page)
    press(page, "Previous")
    assert keys() == list(range(31, 51, 2))
    enter(page, "Filter", "yaer > 1")
    expect(page.get_by_role("alert")).to_contain_text("'yaer'")
    expect(page.get_by_role("alert")).to_contain_text("A filter is a Python expression")
    enter(page, "Filter", "year > 1")
    expect(page.get_by_role("status")).to_contain_text("Loosen it")
    table.delete(where="True")
    enter(page, "Filter", " ")
    expect(page.get_by_role("status")).to_contain_text("no rows yet. Add some")


def test_rows_that_are_too_large_for_a_page_can_be_shown_singly(visit, c):
    c.create_table("t", {"id": [1, 2], "text": ["x" * (9 << 20)] * 2}, key="id")
    page = visit("table?name=t")
    expect(page.get_by_role("alert")).to_contain_text("Show fewer at a time")
    page.get_by_label("Rows a page").select_option("1")
    assert cells(page, "Rows") == [["1", "x" * 160 + "… More"]]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_find_similar_equals_the_sdk_and_so_does_its_code(visit, rng, tmp_path, monkeypatch, dtype):
    (tmp_path / "tokens").write_text("s3cret")
    monkeypatch.setenv("TENSORSIFT_TOKEN", "s3cret")
    keys = [f"{MARKUP}\nJSON\n\u202e{n}" for n in range(40)] if dtype == "float16" else np.arange(40) + 2**62
    vectors = rng.standard_normal((2, 40, 24)).astype(dtype)
    rows = {"id": keys, "score": np.arange(40), "first": vectors[0], MARKUP: vectors[1]}
    with Server("--device", "cpu", "--token-file", tmp_path / "tokens", http=True) as server:
        client = ts.connect(server.address, token="s3cret")
        table = client.create_table(MARKUP, rows, key="id")
        page = visit(
            fragment("table", name=MARKUP), server.url, permissions=["clipboard-read", "clipboard-write"]
        )
        enter(page, "Token", "s3cret")
        page.get_by_role("button", name="Find similar").nth(3).click()
        expect(page.get_by_role("heading", name="Similar to")).to_be_focused()
        page.get_by_label("Vector").select_option(index=1)
        page.get_by_label("Metric").select_option("l2")
        enter(page, "Filter", where := """score < 30 and id not in [] and "'" != '$HOME'""")
        options = {"column": MARKUP, "metric": "l2", "where": where, "exclude": [keys[3]], "score_name": "s"}
        expected = table.search(vectors[1, 3], 5, **options)
        origin, *hits = cells(page, "Similar rows")
        assert origin == ["This row", str(keys[3]), "", "3"]
        assert [row[1::2] for row in hits] == [[str(keys[n]), str(n)] for n in expected["score"]]
        assert np.array([row[2] for row in hits], expected["s"].dtype).tolist() == expected["s"].tolist()
        expect(page.get_by_role("region", name="Similar rows")).to_contain_text("s in the server, and")

        def copied(language):
            press(page, f"Copy {language}")
            expect(page.get_by_text("Copied")).to_have_count(1 + (language == "curl"))
            text = page.evaluate("navigator.clipboard.readText()")
            assert "s3cret" not in text
            return text

        (tmp_path / "search.py").write_text(copied("Python"))
        assert runpy.run_path(tmp_path / "search.py")["hits"]["score_"].tolist() == expected["s"].tolist()
        printed = subprocess.check_output(["bash", "-c", copied("curl")], env=os.environ | {"no_proxy": "*"})
        assert json.loads(printed)["scores"]["floats"] == expected["s"].tolist()

        page.get_by_role("table", name="Similar rows").get_by_role("button").first.click()
        assert cells(page, "Similar rows")[0][3] == hits[0][3]
        table.delete([keys[int(hits[0][3])]])
        page.get_by_label("Hits").select_option("10")
        expect(page.get_by_role("alert")).to_contain_text("Choose another")
        press(page, "Close")
        expect(page.get_by_role("region", name="Similar rows")).to_be_hidden()
        client.close()
