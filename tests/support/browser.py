"""Chromium, and ways to read the console as a user does."""

import contextlib
import os
import shutil
from urllib.parse import urlencode

from playwright.sync_api import expect, sync_playwright

#: Text that would run, or at least make an element, if it were taken for markup, a URL or code.
MARKUP = """<img src=x onerror=alert(1)><script>alert(2)</script> &amp; "'`$(id)\\ #?%41 é😀"""


@contextlib.contextmanager
def chromium():
    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "install Chromium, or set CHROMIUM to its path"
    # It looks up no name, so it reaches nothing but the test's servers.
    flags = [
        "--disable-quic",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as browser,
    ):
        yield browser


def fragment(view, **settings):
    return f"{view}?{urlencode(settings)}"


def settled(page):
    """Wait until nothing is loading."""
    expect(page.locator("h1")).to_be_visible()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def cells(page, label):
    """The text of each cell in the body of a table, by rows."""
    settled(page)
    rows = page.get_by_role("table", name=label, exact=True).locator("tbody tr")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
    settled(page)


def fact(page, term):
    return page.locator(f"dt:text-is('{term}') + dd")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()
