"""The live view of the server, tokens, and the demo."""

import os
import re
import signal
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

import tensorsift as ts
from tests.support.browser import cells, enter, fact, press, settled
from tests.support.servers import COMMAND, Server


def test_calls_latency_and_memory_are_drawn_live_through_a_restart(visit):
    with Server("--device", "cpu", "--memory", "64MiB", http=True) as server:
        page = visit("server", server.url)
        expect(fact(page, "Status")).to_have_text("Ready")
        expect(page.get_by_text("No call has come yet")).to_be_visible()
        stored = server.client.put("x", ts.full(16 << 20, 1, "uint8"))
        for _ in range(200):
            server.client.run(stored[:1])
        with pytest.raises(ts.NotFound):
            server.client.get("absent")
        expect(fact(page, "Calls in all")).to_have_text("202")
        expect(fact(page, "Failed in all")).to_have_text("1")
        expect(fact(page, "Median")).to_have_text(re.compile(r"[\d.]+ [µm]s"))
        for chart in "Calls a second over", "Latency over":  # A line leaves the axis, which is at 1.
            line = page.get_by_role("img", name=chart).locator(".first")
            expect(line).to_have_attribute("d", re.compile(r" 0(\.\d+)?\b"))
        expect(page.get_by_role("region", name="Devices")).to_contain_text("of 64.0 MiB in use")
        expect(page.locator("li.stored")).to_have_text("stored 16.0 MiB")
        expect(page.locator(".meter .stored")).to_have_attribute("style", "width: 25%;")
    expect(page.get_by_role("alert")).to_contain_text("Check that the server is running")
    with Server("--device", "cpu", http=server.url.removeprefix("http://")):
        expect(fact(page, "Calls in all")).to_have_text("0")
        expect(page.get_by_role("alert")).to_have_count(0)


def test_a_token_is_asked_for_kept_and_forgotten(visit, tmp_path):
    (tokens := tmp_path / "tokens").write_text("all\nguest read team/")
    with Server("--device", "cpu", "--token-file", tokens, http=True) as server:
        with ts.connect(server.address, token="all") as owner:
            owner.run(store={"team/x": [1], "secret": [2]})
        page = visit("tensors", server.url)
        expect(page.get_by_label("Token")).to_be_focused()
        for wrong, words in ("é", "one word of printable ASCII"), ("other", "does not know that token"):
            enter(page, "Token", wrong)
            expect(page.get_by_role("alert")).to_contain_text(words)
        enter(page, "Token", " guest ")
        page.reload()
        assert [row[0] for row in cells(page, "Tensors")] == ["team/x"]
        assert "guest" not in page.url + page.content() + str(page.context.storage_state())
        page.goto(f"{server.url}/#/tensor?name=secret")
        expect(page.get_by_role("alert")).to_contain_text("Use a token that covers this name")
        press(page, "Forget token")
        enter(page, "Token", "guest")
        page.get_by_role("link", name="Server").click()
        expect(page.get_by_role("region", name="Calls")).to_contain_text("confined to a prefix")
        tokens.write_text("all")
        expect(page.get_by_role("heading", name="This server needs a token")).to_be_visible()


def test_the_demo_opens_the_console_on_its_data(visit, tmp_path):
    env = os.environ | {"BROWSER": f"sh -c 'echo \"$0\" > {tmp_path}/opened' %s"}
    with subprocess.Popen(
        [*COMMAND, "demo", "--console"], stdout=subprocess.PIPE, text=True, env=env
    ) as demo:
        try:
            url = next(line for line in demo.stdout if line.startswith("The console is at")).split()[-1]
            page = visit(*reversed(url.split("/#/")))
            page.get_by_role("button", name="Find similar").first.click()
            origin, best, *_ = cells(page, "Similar rows")
            assert np.isin(best[3].split(), origin[3].split()).sum() >= 3
            page.get_by_role("link", name="Tensors").click()
            page.get_by_role("link", name="demo/logits").click()
            expect(fact(page, "Expires")).to_have_text("Never")
            settled(page)
        finally:
            demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
    assert (tmp_path / "opened").read_text().strip() == url
