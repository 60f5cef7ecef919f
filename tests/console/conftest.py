"""Tests here drive the console in Chromium, against a real server. Screenshots go to build/console."""

import contextlib
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.servers import Server, wait_until

SCREENSHOTS = Path(__file__).parents[2] / "build/console"
#: The only methods that the console may call.
READS = re.compile(r"/tensorsift\.v1\.\w+/(Get\w+|List\w+|SearchRows|Run)$")
expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def server():
    with Server("--device", "cpu", http=True) as shared:
        wait_until(shared.is_serving, 280)
        yield shared
        shared.check_log()


@pytest.fixture
def visit(browser, server, request):
    """Opens a page. It must then never raise, break its policy, write, or fetch from anywhere else."""
    problems, pages = [], []

    def open_page(fragment="", url=server.url, **options):
        def check(sent):
            body = sent.post_data_json if sent.method == "POST" else {}
            is_read = sent.method == "GET" or (
                READS.search(sent.url) and not body.keys() & {"writes", "deletes"}
            )
            if not (sent.url.startswith(url + "/") and is_read):
                problems.append(sent.url)

        context = contexts.enter_context(browser.new_context(**options))
        pages.append(page := context.new_page())
        page.on("request", check)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
        page.goto(f"{url}/#/{fragment}")
        return page

    with contextlib.ExitStack() as contexts:
        yield open_page
        name = re.sub(r"\W+", "-", request.node.name)
        pages[-1].screenshot(path=SCREENSHOTS / f"{name}.png", full_page=True)
    assert problems == []
