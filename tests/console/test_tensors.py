"""The list of tensors, and one tensor's facts, drawings and values."""

import math

import numpy as np
import pytest
from playwright.sync_api import expect

import tensorsift as ts
from tests.cluster.simulated import SimulatedCluster
from tests.support.arrays import DTYPES, FLOATS, any_bits, edge_values
from tests.support.browser import MARKUP, cells, enter, fact, fragment, press, settled
from tests.support.servers import Server


def grid(page):
    """The grid's values, without the labels of its rows."""
    return [row[1:] for row in cells(page, "Values")]


def as_text(array):
    return array.astype(str).tolist()


def pixels(page):
    script = """own => {
      const image = own.getContext("2d").getImageData(0, 0, own.width, own.height);
      return [own.height, own.width, [...image.data]];
    }"""
    height, width, data = page.locator(".heat-map canvas").evaluate(script)
    return np.reshape(data, (height, width, 4))[..., :3]


def bars(page):
    titles = page.get_by_role("img", name="Histogram from").locator("title").all_text_contents()
    return [int(title.split()[0].replace(",", "")) for title in titles]


def test_the_list_is_paged_and_searched(visit, c):
    page = visit("tensors")
    expect(page.get_by_role("status")).to_contain_text("Add some with tensorsift put FILE")
    names = [f"layer/{number:02}/weight" for number in range(60)]
    c.run(store=dict.fromkeys(names, np.ones((2, 512), "f4")))
    c.put(MARKUP, [1], ttl=600)
    enter(page, "Search", "")
    first = cells(page, "Tensors")
    assert (first[0][0], first[0][5][-3:]) == (MARKUP, "UTC")
    assert first[1] == [names[0], "float32", "[2, 512]", "4.0 KiB", "cpu", ""]
    seen = [row[0] for row in first]
    for _ in range(2):
        press(page, "Next")
        seen += [row[0] for row in cells(page, "Tensors")]
    assert seen == [MARKUP, *names]
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    press(page, "Previous")
    assert [row[0] for row in cells(page, "Tensors")] == seen[25:50]
    page.get_by_label("Search").press_sequentially("7/WEI")
    expect(page.locator("tbody a")).to_have_text(names[7::10])
    enter(page, "Search", "<b>")
    expect(page.get_by_role("status")).to_contain_text("No name contains “<b>”. Shorten the search")
    enter(page, "Search", "<img")
    page.get_by_role("link", name="onerror").click()
    assert grid(page) == [["1"]]
    assert (page.locator("h1").text_content(), page.title()) == (MARKUP, f"{MARKUP} · tensorsift")
    expect(page.locator("main img, main script")).to_have_count(0)
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("<img")


def test_every_dtype_shows_exactly(visit, c, rng):
    page = visit()
    for dtype in DTYPES:
        x = np.concatenate([edge_values(dtype), any_bits(rng, dtype, 120)])[:120]
        c.put(str(dtype), x)
        page.evaluate("hash => location.hash = hash", "#/" + fragment("tensor", name=str(dtype)))
        expect(fact(page, "Dtype")).to_have_text(str(dtype))
        shown = [cell for row in grid(page) for cell in row]
        assert sum(bars(page)) == sum(map(math.isfinite, x.tolist())), dtype
        if dtype in FLOATS:
            assert {"NaN", "Infinity", "-Infinity", "-0"} <= set(shown)
            assert str(np.array(list(map(float, shown))).astype(dtype).tolist()) == str(x.tolist()), dtype
        else:
            assert shown == [str(value).lower() for value in x.tolist()], dtype
    c.put("float32", np.float32([0.1, 1 / 3, 16777216, 1e-45]))
    page.evaluate("location.hash = '#/tensor?name=float32'")
    expect(page.locator(".values tbody td")).to_have_text(["0.1", "0.33333334", "16777216", "1e-45"])


def test_slices_select_what_numpy_selects(visit, c):
    c.put("x", x := np.arange(4 * 30 * 25).reshape(4, 30, 25))
    page = visit("tensor?name=x")
    assert [fact(page, term).text_content() for term in ("Shape", "Elements", "Size", "Etag")] == [
        "[4, 30, 25]",
        "3,000",
        "23.4 KiB",
        c.stat("x").etag,
    ]
    assert grid(page) == as_text(x[0, :12, :10])
    expect(page.get_by_role("region", name="Values")).to_contain_text("These are of [0, :, :]")
    for subscript in (
        "-1",
        "[:, 3]",
        "..., -2",
        "1, ::-3, 20:2:-1",
        "2,5:99,-99::7,",
        "::-1, 0, -30:",
        "3, :9:100",
    ):
        enter(page, "Slice", subscript)
        part = eval(f"x[{subscript.strip('[]')}]")
        assert (grid(page), sum(bars(page))) == (as_text(part[:12, :10]), part.size), subscript
        assert pixels(page).shape[:2] == part.shape
    enter(page, "Slice", "1, 28:3:-1, 7")
    assert cells(page, "Values")[1] == ["18", *as_text(x[1, 18:8:-1, 7])]
    enter(page, "Slice", "1, 2, 3")
    assert cells(page, "Values") == [[str(x[1, 2, 3])]]
    page.reload()
    assert cells(page, "Values") == [[str(x[1, 2, 3])]]
    for subscript, words in [
        ("4", "out of bounds"),
        ("0,0,0,0", "rank is 3"),
        ("::0", "zero"),
        ("<b>", "'<b>' is"),
    ]:
        enter(page, "Slice", subscript)
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_role("alert")).to_contain_text("Write it as in NumPy")
    enter(page, "Slice", "3:1")
    expect(page.get_by_role("status")).to_contain_text("Widen it")


def test_the_drawings_show_the_values_and_move_the_grid(visit, c):
    x = np.add.outer(np.arange(40.0), np.arange(100.0))
    x[1, :3] = np.nan, np.inf, -np.inf
    c.put("x", x)
    page = visit("tensor?name=x")
    settled(page)
    assert bars(page) == np.bincount(x[np.isfinite(x)].astype(int) // 3).tolist()
    expect(page.get_by_role("region", name="Histogram").locator("li")).to_have_text(
        ["NaN: 1", "Infinity: 1", "-Infinity: 1"]
    )
    colours = pixels(page)
    assert (np.diff(colours[20, :, 1]) >= 0).all()
    assert len({tuple(colour) for colour in (*colours[1, :3], colours[0, 0], colours[-1, -1])}) == 5
    heat_map = page.get_by_label("Arrow keys move the grid")
    box = heat_map.bounding_box()
    heat_map.click(position={"x": 0.55 * box["width"], "y": 0.7 * box["height"]})
    assert cells(page, "Values")[0][:2] == ["24", "74"]
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowLeft")
    assert grid(page) == as_text(x[36:, 40:50].astype(int))
    expect(page.get_by_role("button", name="Down")).to_be_disabled()
    press(page, "Right")
    assert grid(page) == as_text(x[36:, 50:60].astype(int))
    expect(page.get_by_role("button", name="Right")).to_be_focused()
    c.put("x", x + 0.5)
    press(page, "Show")
    settled(page)
    assert bars(page) == np.histogram(x[np.isfinite(x)], 64)[0].tolist()


@pytest.mark.parametrize("shape", [(3 << 30,), (1 << 14, 1 << 14), (2, 1 << 26, 2)], ids=str)
def test_a_large_tensor_is_sampled_by_the_server(visit, c, shape):
    c.put("x", ts.full(shape, 0, "uint8"))
    c.put("x", ts.scatter(c["x"], [-1], 1, axis=len(shape) - 1))
    page = visit("tensor?name=x")
    settled(page)
    expect(page.get_by_role("region", name="Histogram")).to_contain_text(
        f"16,384 of the {math.prod(shape):,} values"
    )
    assert sum(bars(page)) == 16384
    assert shape[-1] > 2 or 7500 < bars(page)[1] < 8900  # An even stride would see only one of the columns.
    script = """performance.getEntriesByType("resource")
      .filter(own => own.name.includes(".v1.")).map(own => own.encodedBodySize)"""
    assert 16384 < sum(page.evaluate(script)) < 64 << 10
    enter(page, "Slice", "..., -1")
    assert {row[-1] for row in cells(page, "Values")} == {"1"}


def test_scalars_and_empty_missing_or_vanished_tensors(visit, c):
    c.run(store={"scalar": np.nan, "empty": np.zeros((0, 2**40)), "gone": np.arange(500)})
    assert cells(visit("tensor?name=scalar"), "Values") == [["NaN"]]
    expect(visit("tensor?name=empty").get_by_role("status")).to_contain_text("has no elements")
    page = visit("tensor?name=gone")
    settled(page)
    c.delete("gone")
    press(page, "Next")
    expect(page.get_by_role("alert")).to_contain_text(
        "No tensor is named 'gone'.It may have expired or been deleted."
    )
    c.put("gone", -np.arange(500))
    press(page, "Try again")
    assert grid(page)[0][:2] == ["-120", "-121"]


def test_a_sharded_tensor_is_drawn_from_its_shards(visit):
    with SimulatedCluster(3) as cluster:
        cluster.client.put("x", x := np.arange(5000 * 6 * 3).reshape(5000, 6, 3), sharded=True)
        page = visit("tensor?name=x", cluster.url)
        assert (grid(page), fact(page, "Device").text_content()) == (as_text(x[:12, :, 0]), "shards")
        for subscript in "3000::-400, 2", "4097", "1020:1030, ::-2, 1":
            enter(page, "Slice", subscript)
            assert grid(page) == as_text(eval(f"x[{subscript}]")), subscript
        page.get_by_role("link", name="Server").click()
        expect(page.locator("li.stored")).to_contain_text(["288.0 KiB", "271.1 KiB", "144.0 KiB"])


def test_a_full_server_can_still_be_looked_at(visit):
    with Server("--device", "cpu", "--memory", "8MiB", http=True) as server:
        server.client.put("x", x := np.arange(700_000).reshape(-1, 100))
        with pytest.raises(ts.ResourceExhausted):
            [server.client.put(f"filler {n}", ts.full(50_000, 0, "uint8")) for n in range(100)]
        page = visit("tensor?name=x", server.url)
        expect(page.get_by_role("alert")).to_contain_text("Ask for less, such as a small slice")
        enter(page, "Slice", ":5, :5")
        assert grid(page) == as_text(x[:5, :5])
