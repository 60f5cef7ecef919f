"""What holds on every page: the keyboard, both colour schemes, narrow windows, and the browser's defences."""

import functools
import http.server
import re
import threading

import numpy as np
import pytest
from playwright.sync_api import Error, expect

from tests.support.browser import MARKUP, cells, fragment, settled

NAME = MARKUP + "w" * 100
VIEWS = {
    "server": "server",
    "tensors": "tensors",
    "tensor": fragment("tensor", name=NAME),
    "tables": "tables",
    "table": fragment("table", name=NAME, like="k1"),
}
#: The colour and the background of each element that has text of its own.
COLOURS = """() => [...document.querySelectorAll("body *:not([aria-disabled=true], option, title)")]
  .filter(own => own.checkVisibility())
  .filter(own => [...own.childNodes].some(node => node.nodeType === 3 && node.data.trim()))
  .map(own => {
    let behind = own;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    return [getComputedStyle(own).color, getComputedStyle(behind).backgroundColor];
  })"""


@pytest.fixture
def stored(c, rng):
    c.put(NAME, np.sin(np.add.outer(np.arange(300) / 20, np.arange(200) / 9)))
    rows = {"id": [f"k{n}" for n in range(30)], MARKUP: [MARKUP] * 30, "vec": rng.standard_normal((30, 8))}
    c.create_table(NAME, rows, key="id")


def luminance(colour):
    channels = np.array(re.findall(r"\d+", colour)[:3], float) / 255
    return np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ [
        0.2126,
        0.7152,
        0.0722,
    ]


@pytest.mark.parametrize(("scheme", "width"), [("light", 320), ("dark", 1100)])
@pytest.mark.parametrize("view", VIEWS)
def test_text_is_legible_and_nothing_overflows(visit, stored, view, scheme, width):
    page = visit(VIEWS[view], color_scheme=scheme, viewport={"width": width, "height": 700})
    expect(page.locator("table, .meter").first).to_be_visible()
    settled(page)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for colours in {tuple(pair) for pair in page.evaluate(COLOURS)}:
        darker, lighter = sorted(map(luminance, colours))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, colours  # WCAG's level AA.
    assert (luminance(page.evaluate("getComputedStyle(document.body).backgroundColor")) < 0.1) == (
        scheme == "dark"
    )


def test_the_keyboard_alone_does_every_job(visit, stored):
    def tab_to(role, name, key="Tab"):
        settled(page)
        target = page.get_by_role(role, name=name).first
        for _ in range(80):
            page.keyboard.press(key)
            if target.evaluate("own => own === document.activeElement"):
                assert target.evaluate("own => getComputedStyle(own).outlineStyle") == "solid"
                return
        raise AssertionError(f"{name} cannot be reached")

    def use(role, name, typed="", key="Tab"):
        tab_to(role, name, key)
        page.keyboard.type(typed)
        page.keyboard.press("Enter")

    page = visit()
    use("link", "Tensors")
    expect(page.get_by_role("heading", name="Tensors")).to_be_focused()
    use("searchbox", "Search", "www")
    use("link", "onerror")
    use("textbox", "Slice", "5:")
    tab_to("application", "Heat map")
    page.keyboard.press("ArrowDown")
    use("button", "Down")
    assert cells(page, "Values")[0][0] == "29"
    use("link", "Tables", key="Shift+Tab")
    expect(page.get_by_role("heading", name="Tables")).to_be_focused()
    use("link", "onerror")
    use("textbox", "Filter", "id != 'k0'")
    use("button", "Find similar to k2")
    tab_to("combobox", "Hits")
    page.keyboard.press("ArrowDown")
    assert len(cells(page, "Similar rows")) == 11
    use("button", "Close")
    expect(page.get_by_role("button", name="Find similar to k2", exact=True)).to_be_focused()
    use("button", "Next")
    assert len(cells(page, "Rows")) == 4


def test_a_slow_reply_shows_as_loading_and_never_replaces_a_newer_one(visit, c):
    c.run(store={"one": 1, "two": 2})
    page, held = visit(), []
    page.route("**/ListTensors", lambda route: held.append(route) if len(held) < 1 else route.continue_())
    page.get_by_role("link", name="Tensors").click()
    expect(page.get_by_role("status")).to_contain_text("Loading tensors… If this lasts")
    with page.expect_event("requestfailed"):
        page.get_by_label("Search").fill("two")
    assert [row[0] for row in cells(page, "Tensors")] == ["two"]


def test_the_policy_forbids_markup_and_other_origins(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")
        script = """() => new Promise(resolve => {
          addEventListener("securitypolicyviolation", event => resolve(event.effectiveDirective));
          fetch(location.href.replace("127.0.0.1", "localhost")).catch(() => {});
        })"""
        assert page.evaluate(script) == "connect-src"


def test_a_page_of_another_origin_can_do_nothing(browser, server, c, tmp_path):
    c.put("x", [1])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    script = """async url => Promise.all(
      [["cors", "application/json"], ["no-cors", "application/json"], ["no-cors", "text/plain"]]
        .map(([mode, type]) => ({method: "POST", mode, headers: {"Content-Type": type}}))
        .map(options => fetch(url, {...options, body: '{"deletes": ["x"]}'})
          .then(reply => reply.ok, () => false)))"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site, browser.new_context() as context:
        (tmp_path / "index.html").write_text(f'<iframe src="{server.url}"></iframe>')
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page, run = context.new_page(), f"{server.url}/tensorsift.v1.TensorService/Run"
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        assert page.evaluate(script, run) == [False] * 3
        assert page.frames[1].url.startswith("chrome-error:")
        assert "x" in c
        site.shutdown()
        page.goto(server.url)  # The same script works from the server's own origin.
        assert page.evaluate(script, run) == [True, False, False]
        assert "x" not in c
